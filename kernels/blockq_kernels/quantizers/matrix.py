"""Quantizing a whole matrix to a `Format`."""

import torch
from torch import Tensor

from blockq_kernels.format import (
    FLOAT_TYPES,
    Format,
    QuantizedMatrix,
    check_tensor,
    check_type,
    from_fields,
    row_chunks,
)
from blockq_kernels.quantizers.fp4 import round_rows
from blockq_kernels.quantizers.low_rank import quantize_corrected
from blockq_kernels.quantizers.search import block_shares, quantize_rows


def quantize(
    weight: Tensor,
    bits: int = 4,
    block_size: int = 32,
    symmetric: bool = False,
    *,
    importance: Tensor | None = None,
) -> QuantizedMatrix:
    """Quantize an [N, K] matrix on its own device. The scales take the weight's type.

    `importance` [K] weighs each column's squared error. The mean square of its input is best.
    """
    return quantize_to(weight, Format(bits, block_size, symmetric), importance=importance)


@torch.no_grad()
def quantize_to(
    weight: Tensor,
    format: Format,
    *,
    importance: Tensor | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> QuantizedMatrix:
    """Quantize an [N, K] matrix to `format`, with its correction if the format has a rank.

    Only runs of rows are moved to `device` and `dtype`, which default to the weight's own.
    `importance` lies with the weight, and has no say in a corrected matrix or in FP4.
    """
    check_type("weight", weight, Tensor)
    if weight.dim() != 2 or weight.numel() == 0:
        raise ValueError(f"weight must be a non-empty matrix, got shape {list(weight.shape)}")
    check_tensor("weight", weight, None, FLOAT_TYPES, weight.device)
    device, dtype = torch.device(device or weight.device), dtype or weight.dtype
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"dtype must be {' or '.join(map(str, FLOAT_TYPES))}, got {dtype}")
    if format.reordered:
        raise ValueError("quantizing makes no column order, so the format must have none")
    if format.rank:
        return quantize_corrected(weight, format, device, dtype)
    rows, columns = weight.shape
    shares = None
    if importance is not None:
        check_tensor("importance", importance, (columns,), FLOAT_TYPES, weight.device)
        shares = block_shares(importance.to(device), format.block_size)
    runs = (weight[chunk].to(device, dtype) for chunk in row_chunks(rows, columns, device))
    if format.is_fp4:
        return from_fields((round_rows(run, format, dtype) for run in runs), columns, format)
    return from_fields((quantize_rows(run, format, dtype, shares) for run in runs), columns, format)
