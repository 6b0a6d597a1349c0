"""The launch of `cuda/persistent_gemm.cu`, which linear layers and experts share."""

from torch import Tensor

from blockq_kernels.format import ceil_div
from blockq_kernels.heuristics.persistent import token_tiles
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.ops.launch import as_input
from blockq_kernels.runtime import jit
from blockq_kernels.runtime.device import describe


def launch_persistent(
    kernel: jit.Kernel,
    tiling: Tiling,
    weights: tuple[Tensor, Tensor | None, int],
    inputs: tuple[Tensor, Tensor | None],
    y: Tensor,
    groups: Tensor | None = None,
) -> None:
    """`weights` are the matrices, their bias and the rows of one. `inputs` are x and its scales."""
    (matrices, bias, rows), (x, scales) = weights, inputs
    ctas = describe(x.get_device()).multiprocessors
    tokens, row_tiles = x.numel() // x.shape[-1], ceil_div(rows, tiling.rows)
    bits = tiling.activation_bits
    count = token_tiles(tokens, row_tiles, ctas, bits) if groups is None else len(groups)
    arguments = (matrices, as_input(x, tiling), bias, scales, groups, count, tokens, rows)
    kernel.launch(min(count * row_tiles, ctas), *arguments, y, y.shape[-1])
