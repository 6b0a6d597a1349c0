"""The linear layer: `pack` loads its kernels, and `linear` launches `cuda/linear.cu`.

The kernel is chosen inside the custom op, where a compiler cannot freeze the token count.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from blockq_kernels import reference
from blockq_kernels.epilogue import IDENTITY, Epilogue
from blockq_kernels.folding import with_gains
from blockq_kernels.format import QuantizedMatrix, check_tensor, check_type
from blockq_kernels.heuristics.linear import choose_tilings, multiplies_in_int8, uses_cublas
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.layout import STRIP_ROWS, Layout, PackedMatrix, check_activation_bits, to_strips
from blockq_kernels.ops import launch
from blockq_kernels.ops.cublas import linear_on_cublas
from blockq_kernels.ops.embedding import embedding_kernel, embedding_variant
from blockq_kernels.ops.persistent import launch_persistent
from blockq_kernels.ops.quantize_tokens import quantize_tokens, quantize_tokens_variant
from blockq_kernels.runtime import jit
from blockq_kernels.runtime.device import Gpu, describe

_PROJECT_THREADS = 256

Bucket = tuple[int, Tiling, jit.Kernel]  # the most tokens that it is for, and how it runs


def pack(matrix: QuantizedMatrix, *, activation_bits: int = 16) -> PackedMatrix:
    """Reorder a matrix for `linear` and `embedding`, and on a GPU load their kernels for it.

    With `activation_bits=8`, `linear` takes it at either width.
    """
    check_activation_bits(activation_bits)
    packed = PackedMatrix(to_strips(matrix), Layout.of(matrix))
    if activation_bits == 8:
        packed = with_gains(packed)
    for bits in {16, activation_bits}:
        prepare(packed, bits)
    return packed


def prepare(weight: PackedMatrix, activation_bits: int = 16, epilogue: Epilogue = IDENTITY) -> None:
    """Load a matrix's kernels, which must not happen in a request or under graph capture.

    Call it after the last write to the weights: kernels read them ahead of their PDL wait.
    """
    if weight.data.is_cuda:
        layout, index = weight.layout, weight.data.get_device()
        plan_for(layout.key, epilogue.key, layout.scale_dtype, index, activation_bits)
        torch.cuda.current_stream(weight.data.device).synchronize()


def linear(
    x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, activation_bits: int = 16
) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape [..., K], summed in float32 in a fixed order.

    With `activation_bits=8`, a large batch multiplies in INT8, as `folding.py` describes.
    """
    check_type("weight", weight, PackedMatrix)
    w, device = weight.layout, weight.data.device
    check_activation_bits(activation_bits)
    if activation_bits < w.activation_bits:
        raise ValueError("activation_bits=8 needs a matrix from pack(matrix, activation_bits=8)")
    check_tensor("x", x, None, (w.scale_dtype,), device)
    if x.dim() == 0 or x.shape[-1] != w.columns:
        raise ValueError(f"x must have shape [..., {w.columns}], got {list(x.shape)}")
    if bias is not None:
        check_tensor("bias", bias, (w.rows,), (x.dtype,), device)
    keys = w.key, IDENTITY.key
    return torch.ops.blockq.linear.default(x, weight.data, bias, *keys, activation_bits)


def can_gate(layout: Layout) -> bool:
    """Whether a gated epilogue can run on it: each half is whole strips, with no correction."""
    return layout.rows % (2 * STRIP_ROWS) == 0 and not layout.format.rank


@dataclass(frozen=True)
class Plan:
    """Every kernel that one layout can need, loaded."""

    layout: Layout
    outputs: int  # of each token
    buckets: tuple[Bucket, ...]
    prelude: jit.Kernel | None  # what a correction or a column order first does to x
    quantize: jit.Kernel | None  # x, for the buckets in INT8
    dequantize: jit.Kernel | None  # for cuBLAS, if that takes over past the last bucket

    def multiply(
        self,
        y: Tensor,
        x: Tensor,
        data: Tensor,
        bias: Tensor | None,
        projections: Tensor | None = None,
        token_scales: Tensor | None = None,
    ) -> None:
        """Launch the GEMM of a bucket on `x`, which is aligned rows or INT8 codes to suit it."""
        tokens, rows = y.numel() // self.outputs, self.layout.rows
        for bucket in self.buckets:
            if tokens <= bucket[0]:
                break
        _, tiling, kernel = bucket
        bias = None if bias is None else bias.contiguous()
        if tiling.is_persistent:
            return launch_persistent(kernel, tiling, (data, bias, rows), (x, token_scales), y)
        inputs = (data, launch.as_input(x, tiling), bias, projections)
        kernel.launch(tiling.output_tiles(rows, tokens), *inputs, y, tokens, rows, token_scales)


@cache
def plan_for(
    layout_key: str, epilogue_key: str, dtype: torch.dtype, index: int, activation_bits: int = 16
) -> Plan:
    """Compile and load a layout's kernels on GPU `index`, for activations of `dtype`."""
    layout, epilogue = Layout.from_key(layout_key), Epilogue.from_key(epilogue_key)
    if epilogue.gated and not can_gate(layout):
        raise ValueError(f"a gated epilogue needs whole pairs of plain strips, got {layout}")
    gpu = describe(index)
    tilings = choose_tilings(layout, gpu, epilogue, activation_bits)
    variants = linear_variants(layout, gpu, dtype, epilogue, activation_bits)
    _, *kernels = launch.load_kernels([embedding_variant(layout), *variants], dtype, index)
    lookup = embedding_kernel(layout_key, index)  # which has just compiled beside the others
    # cuBLAS makes its handle on first use, which it cannot do under capture.
    square = torch.zeros(16, 16, dtype=dtype, device=torch.device("cuda", index))
    torch.mm(square, square)
    named = {variant.name: kernel for variant, kernel in zip(variants, kernels, strict=True)}
    return Plan(
        layout,
        outputs=layout.rows // epilogue.branches,
        buckets=tuple(zip(tilings, tilings.values(), kernels, strict=False)),
        prelude=named.get("project") or named.get("reorder"),
        quantize=named.get("quantize_tokens"),
        dequantize=lookup if activation_bits == 16 and uses_cublas(layout, gpu, epilogue) else None,
    )


def linear_variants(
    layout: Layout,
    gpu: Gpu,
    dtype: torch.dtype,
    epilogue: Epilogue = IDENTITY,
    activation_bits: int = 16,
) -> list[jit.Variant]:
    """The GEMM of each bucket, and then any kernels that come before it."""
    variants = [
        launch.gemm_variant("linear", layout, tiling, dtype, epilogue)
        for tiling in choose_tilings(layout, gpu, epilogue, activation_bits).values()
    ]
    if layout.format.rank:
        constants = launch.layout_constants(layout) | {
            "kActivationType": launch.type_constant(dtype)
        }
        variants.append(launch.variant("project", _PROJECT_THREADS, **constants))
    if layout.format.reordered:
        variants.append(launch.reorder_variant(layout))
    if activation_bits == 8:
        variants.append(quantize_tokens_variant(layout, dtype))
    return variants


def _on_gpu(
    x: Tensor, data: Tensor, bias: Tensor | None, layout: str, epilogue: str, activation_bits: int
) -> Tensor:
    """`epilogue(x @ weight.T + bias)`, given the keys of a `Layout` and an `Epilogue`."""
    plan = plan_for(layout, epilogue, x.dtype, x.get_device(), activation_bits)
    *batch, columns = x.shape
    y, tokens = x.new_empty(*batch, plan.outputs), x.numel() // columns
    if tokens == 0:
        return y
    x, projections, token_scales = launch.in_aligned_rows(x), None, None
    if plan.prelude:
        format, common = plan.layout.format, data.data_ptr() + plan.layout.strips * data.shape[1]
        if format.reordered:
            x = launch.reorder(x, plan.prelude, common, tokens)
        else:
            projections = x.new_empty(tokens * (format.rank + 1), dtype=torch.float32)
            plan.prelude.launch(len(projections), common, x, projections)
    if plan.quantize and multiplies_in_int8(tokens):
        x, token_scales = quantize_tokens(x, plan.quantize)
    if plan.dequantize and tokens > plan.buckets[-1][0]:
        x = x.view(tokens, -1)[:, :columns]
        linear_on_cublas(y.view(tokens, -1), plan.dequantize, x, data, bias)
    else:
        plan.multiply(y, x, data, bias, projections, token_scales)
    return y


def _on_cpu(
    x: Tensor, data: Tensor, bias: Tensor | None, layout: str, epilogue: str, activation_bits: int
) -> Tensor:
    weight = PackedMatrix(data, Layout.from_key(layout))
    int8 = activation_bits == 8 and multiplies_in_int8(x.numel() // x.shape[-1])
    return reference.linear(x, weight, bias, Epilogue.from_key(epilogue), int8)


def _fake(
    x: Tensor, data: Tensor, bias: Tensor | None, layout: str, epilogue: str, activation_bits: int
) -> Tensor:
    outputs = Layout.from_key(layout).rows // Epilogue.from_key(epilogue).branches
    return x.new_empty(*x.shape[:-1], outputs)


launch.define("linear", cuda=_on_gpu, cpu=_on_cpu, fake=_fake)
