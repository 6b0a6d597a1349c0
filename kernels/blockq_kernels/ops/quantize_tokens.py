"""Activations as INT8 codes and a scale for each token, on `cuda/quantize_tokens.cu`."""

import torch
from torch import Tensor

from blockq_kernels.folding import OPERAND_COLUMNS, rotated_run
from blockq_kernels.format import ceil_div
from blockq_kernels.layout import Layout
from blockq_kernels.ops import launch
from blockq_kernels.runtime import jit

_MOST_WARP_COLUMNS = 1024  # of a token that one warp holds
_CTA_WARPS = 4  # of such tokens


def quantize_tokens_variant(
    layout: Layout, dtype: torch.dtype, routes_per_row: int = 0
) -> jit.Variant:
    """With `routes_per_row`, it is for `quantize_routes`."""
    constants = {"kColumns": layout.columns, "kRotatedRun": rotated_run(layout.format)}
    constants |= {"kActivationType": launch.type_constant(dtype), "kRoutesPerRow": routes_per_row}
    tokens = _cta_tokens(layout.columns)
    # Two passes keep more bytes in flight than one.
    threads = 32 * tokens if tokens > 1 else launch.token_threads(ceil_div(layout.columns, 2))
    return launch.variant("quantize_tokens", threads, kCtaTokens=tokens, **constants)


def empty_codes(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Room for rows of codes and their scales. The main loops move two codes as 16 bits."""
    width = ceil_div(x.shape[-1], OPERAND_COLUMNS) * OPERAND_COLUMNS // 2
    return x.new_empty(rows, width, dtype=torch.int16), x.new_empty(rows, dtype=torch.float32)


def quantize_tokens(x: Tensor, kernel: jit.Kernel, relay_ctas: int = 0) -> tuple[Tensor, Tensor]:
    """The codes and scales of aligned rows."""
    codes, scales = empty_codes(x, tokens := x.numel() // x.shape[-1])
    ctas = ceil_div(tokens, _cta_tokens(x.shape[-1]))
    kernel.launch(ctas + relay_ctas, x, codes, scales, tokens, None, None)
    return codes, scales


def quantize_routes(
    x: Tensor, kernel: jit.Kernel, places: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The same with a row for each route, in its sorted place."""
    codes, scales = empty_codes(x, len(places))
    ctas = ceil_div(len(x), _cta_tokens(x.shape[-1]))
    kernel.launch(ctas, x, codes, scales, len(x), places, weights)
    return codes, scales


def _cta_tokens(columns: int) -> int:
    return _CTA_WARPS if columns <= _MOST_WARP_COLUMNS else 1
