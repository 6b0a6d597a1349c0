"""What the launchers share: registration, compile-time constants and the form of activations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels.epilogue import FUNCTIONS, IDENTITY, Epilogue
from blockq_kernels.format import ceil_div
from blockq_kernels.heuristics.tiling import STEP_BYTES, TOKEN_UNIT, Tiling
from blockq_kernels.layout import Layout
from blockq_kernels.runtime import jit
from blockq_kernels.runtime.device import describe, require_supported

_RASTER_TOKENS = 1024  # whose activations stay in L2 while every row meets them
_REORDER_THREADS = 512
_MOST_TOKEN_THREADS = 512
_MOST_HELD_COLUMNS = (99 << 10) // 2  # fill the least shared memory of any supported card

PART_TYPES = {16: torch.float32, 8: torch.bfloat16}  # of an expert's outputs, by activation bits

Routing = tuple[Tensor | None, Tensor | None, int, int]  # as in `cuda/routing.cuh`

# Not `torch.library.custom_op`, whose autograd wrapper runs in Python on every call.
_library = torch.library.Library("blockq", "DEF")


def _plainly(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Run a CPU form, which is PyTorch code, without the caller's autocast and autograd."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return operator(*arguments)


def define(
    name: str, *, cuda: Callable[..., Any], cpu: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """Register `torch.ops.blockq.<name>`, with the signature of `cuda`."""
    _library.define(name + torch.library.infer_schema(cuda, mutates_args=()))
    _library.impl(name, cuda, "CUDA")
    _library.impl(name, partial(_plainly, cpu), "CPU")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # there is no gradient
    torch.library.register_fake(f"blockq::{name}", fake, lib=_library)


def load_kernels(variants: list[jit.Variant], dtype: torch.dtype, index: int) -> list[jit.Kernel]:
    """Compile and load the variants on GPU `index`, or say why they cannot run there."""
    require_supported(describe(index).capability, dtype)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("call `pack` on this GPU before capturing a graph: it loads the kernels")
    for each in variants:
        if each.shared_bytes > (most := describe(index).shared_bytes):
            raise ValueError(
                f"this layer is too large for the kernel {each.name}, which would need "
                f"{each.shared_bytes} bytes of shared memory where this GPU has {most}"
            )
    return jit.load(variants, index)


def variant(name: str, threads: int, shared_bytes: int = 0, **constants: int) -> jit.Variant:
    """A kernel that is no GEMM. Its count of threads is also its constant `kThreads`."""
    return jit.Variant(name, (("kThreads", threads), *constants.items()), threads, shared_bytes)


def token_threads(columns: int) -> int:
    """The threads of a CTA that holds one token, eight columns at a time in each."""
    return min(ceil_div(columns, 8 * 32) * 32, _MOST_TOKEN_THREADS)


def gemm_variant(
    name: str,
    layout: Layout,
    tiling: Tiling,
    activation_dtype: torch.dtype,
    epilogue: Epilogue = IDENTITY,
    **more: int,
) -> jit.Variant:
    """A kernel that is built on a main loop of `cuda/gemm/`, or the persistent one in its place."""
    shared_bytes = tiling.shared_bytes(layout)
    constants = layout_constants(layout) | {
        "kActivationType": type_constant(activation_dtype),
        "kActivationBits": tiling.activation_bits,
        "kTokens": tiling.tokens,
        "kWarpStrips": tiling.warp_strips,
        "kSliceWarps": tiling.slice_warps,
        "kSlices": tiling.slices,
        "kStages": tiling.stages,
        "kCtasPerSm": tiling.ctas_per_sm,
        "kRasterGroup": _RASTER_TOKENS // tiling.tokens if tiling.tokens >= 64 else 0,
        "kSharedBytes": shared_bytes,
        "kGateStrips": layout.strips // 2 if name.endswith("linear") and epilogue.gated else 0,
        "kFunction": FUNCTIONS.index(epilogue.function),
        "kGated": epilogue.gated,
        "kLimitBits": jit.float_bits(math.inf if epilogue.limit is None else epilogue.limit),
        "kAlphaBits": jit.float_bits(epilogue.alpha),
        "kBetaBits": jit.float_bits(epilogue.beta),
    }
    cta = (tiling.warps * 32, shared_bytes)
    if tiling.is_persistent:
        constants |= {
            "kGrouped": name != "linear",
            "kOutputType": type_constant(PART_TYPES[8] if name == "moe_down" else activation_dtype),
            "kTokenUnit": TOKEN_UNIT,
        }
        return jit.Variant("persistent_gemm", (*constants.items(),), *cta)
    mainloop = "gemm/mainloop_sm90.cuh" if tiling.wgmma else "gemm/mainloop_sm80.cuh"
    return jit.Variant(name, (*constants.items(), *more.items()), *cta, (mainloop,), tiling.cluster)


def layout_constants(layout: Layout) -> dict[str, int]:
    """What `cuda/weights.cuh` needs. Rows are left to run time, so matrices can share kernels."""
    return {
        "kColumns": layout.columns,
        "kBits": layout.format.bits,
        "kBlockSize": layout.format.block_size,
        "kSymmetric": layout.format.symmetric,
        "kFp4": layout.format.is_fp4,
        "kHasGains": layout.activation_bits == 8,
        "kRank": layout.format.rank,
        "kScaleType": type_constant(layout.scale_dtype),
        "kStripBytes": layout.shape[1],
    }


def type_constant(dtype: torch.dtype) -> int:
    """The `Type` of `cuda/ptx/sm80.cuh`. `load_kernels` refuses all other types."""
    return dtype == torch.bfloat16


def in_aligned_rows(x: Tensor) -> Tensor:
    """`x` with each row on 16 bytes, which is what a kernel copies at a time."""
    if x.shape[-1] % 8:
        x = F.pad(x, (0, -x.shape[-1] % 8))
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def as_input(x: Tensor, tiling: Tiling) -> Tensor | jit.TensorMap:
    """Aligned rows as this tiling's main loop reads them in order: by address, or through TMA."""
    if not tiling.wgmma:
        return x
    shape = (x.numel() // x.shape[-1], x.shape[-1])
    box = (TOKEN_UNIT if tiling.is_persistent else tiling.tokens, STEP_BYTES // 2)
    return jit.tensor_map(x.get_device(), x.data_ptr(), shape, box)


def reorder_variant(layout: Layout, top_k: int = 1) -> jit.Variant:
    held = min(ceil_div(layout.columns, 8) * 8, _MOST_HELD_COLUMNS)
    constants = {"kColumns": layout.columns, "kHeldColumns": held, "kTopK": top_k}
    return variant("reorder", _REORDER_THREADS, held * 2, **constants)


def reorder(
    x: Tensor,
    kernel: jit.Kernel,
    orders: Tensor | int | None,
    rows: int,
    routing: Routing = (None, None, 0, 0),
) -> Tensor:
    """Permute aligned rows, into one for each token or, with a routing, for each route."""
    out = x.new_empty(rows, x.shape[-1])
    kernel.launch(rows, *routing, orders, x, out)
    return out
