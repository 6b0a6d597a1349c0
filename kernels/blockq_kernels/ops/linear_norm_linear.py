"""Two linear layers with a residual sum and an RMS norm between them.

For a few tokens the norm has no kernel: `cuda/linear_add.cu` and `cuda/normed_linear.cu` share it.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from blockq_kernels.epilogue import IDENTITY, Epilogue
from blockq_kernels.heuristics.linear import choose_tiling
from blockq_kernels.layout import STRIP_ROWS, Layout
from blockq_kernels.ops import launch
from blockq_kernels.ops.add_norm import add_norm
from blockq_kernels.ops.norm_linear import can_take_codes, norm_linear
from blockq_kernels.runtime import jit
from blockq_kernels.runtime.device import Gpu, describe

MOST_TOKENS = 8  # one tile, whose rows of a token fit in a warp


def can_share_norm(first: Layout, second: Layout) -> bool:
    """Whether two GEMMs can. Values cross before they are normalized, and may overflow FP16."""
    is_plain = not any(each.format.rank or each.format.reordered for each in (first, second))
    return is_plain and first.scale_dtype == torch.bfloat16 and first.rows % (2 * STRIP_ROWS) == 0


def sharing_variants(
    first: Layout, second: Layout, epilogue: Epilogue, epsilon: float, gpu: Gpu
) -> dict[jit.Variant, int]:
    """The two kernels, each with its count of CTAs."""
    before = choose_tiling(first, MOST_TOKENS, gpu)
    after = choose_tiling(second, MOST_TOKENS, gpu, epilogue)
    parts, dtype = before.output_tiles(first.rows, 1), first.scale_dtype
    norm = {"kParts": parts, "kEpsilonBits": jit.float_bits(epsilon)}
    normed = launch.gemm_variant("normed_linear", second, after, dtype, epilogue, **norm)
    return {
        launch.gemm_variant("linear_add", first, before, dtype): parts,
        normed: after.output_tiles(second.rows, 1),
    }


@cache
def sharing_kernels(
    first: str, second: str, epilogue: str, epsilon: float, index: int
) -> list[tuple[jit.Kernel, int]]:
    layouts = Layout.from_key(first), Layout.from_key(second)
    variants = sharing_variants(*layouts, Epilogue.from_key(epilogue), epsilon, describe(index))
    kernels = launch.load_kernels(list(variants), layouts[0].scale_dtype, index)
    return list(zip(kernels, variants.values(), strict=True))


def _in_steps(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, data, bias, layout, *norm, next_data, next_bias, next_layout, epilogue = arguments
    linear, second = torch.ops.blockq.linear.default, Layout.from_key(next_layout)
    y = linear(x, data, bias, layout, IDENTITY.key, Layout.from_key(layout).activation_bits)
    inputs = y.view(norm[0].shape), *norm
    layer = next_data, next_bias, next_layout, epilogue
    if can_take_codes(second):
        return tuple(norm_linear(*inputs, *layer))
    normed, total = add_norm(*inputs)
    return linear(normed, *layer, second.activation_bits), total


def _on_gpu(
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    layout: str,
    residual: Tensor,
    weight: Tensor,
    epsilon: float,
    next_data: Tensor,
    next_bias: Tensor | None,
    next_layout: str,
    epilogue: str,
) -> tuple[Tensor, Tensor]:
    """The second layer's output and the sum. Each layer has its layout's width of activations."""
    # The first call loads them whatever its size, so that none is left to compile in a request.
    kernels = sharing_kernels(layout, next_layout, epilogue, epsilon, x.get_device())
    *batch, width = residual.shape
    if not 0 < (tokens := residual.numel() // width) <= MOST_TOKENS:
        norm, layer = (residual, weight, epsilon), (next_data, next_bias, next_layout, epilogue)
        return _in_steps(x, data, bias, layout, *norm, *layer)
    (before, parts), (after, ctas) = kernels
    rows = Layout.from_key(next_layout).rows
    total, weighted = x.new_empty(residual.shape), x.new_empty(tokens, width)
    squares = x.new_empty(tokens, parts, dtype=torch.float32)
    y = x.new_empty(*batch, rows // Epilogue.from_key(epilogue).branches)
    bias, next_bias = (each if each is None else each.contiguous() for each in (bias, next_bias))
    inputs = data, launch.in_aligned_rows(x), bias, residual.contiguous(), weight.contiguous()
    before.launch(parts, *inputs, total, weighted, squares, tokens, width)
    after.launch(ctas, next_data, weighted, squares, next_bias, y, tokens, rows)
    return y, total


launch.define("linear_norm_linear", cuda=_on_gpu, cpu=_in_steps, fake=_in_steps)
linear_norm_linear = torch.ops.blockq.linear_norm_linear.default
