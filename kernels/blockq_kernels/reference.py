"""What each operator means, in plain PyTorch. This is also the CPU path."""

from dataclasses import replace

import torch
from torch import Tensor

from blockq_kernels.format import Fields, QuantizedMatrix, check_type, row_chunks
from blockq_kernels.layout import STRIP_ROWS, PackedMatrix, read_rows


def dequantize(matrix: QuantizedMatrix) -> Tensor:
    """The [N, K] weights, each an exact product rounded once to the type of the scales."""
    check_type("matrix", matrix, QuantizedMatrix)
    weight = matrix.scales.new_empty(matrix.rows, matrix.columns)
    for rows in row_chunks(matrix.rows, matrix.columns, matrix.device):
        weight[rows] = _weights(matrix._fields(rows), matrix.columns)
    return weight


def linear(x: Tensor, weight: PackedMatrix, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once."""
    layout, wide_x = weight.layout, x.float()
    y = x.new_empty(*x.shape[:-1], layout.rows)
    for rows in row_chunks(layout.rows, layout.columns, x.device, STRIP_ROWS):
        sums = wide_x @ _weights(read_rows(weight, rows), layout.columns).float().T
        y[..., rows] = sums if bias is None else sums + bias[rows]
    return y


def embedding(ids: Tensor, table: PackedMatrix) -> Tensor:
    """The rows at `ids`. As in ONNX Runtime, -N to -1 wrap and other strays give zeros."""
    layout, ids = table.layout, ids.long()
    found = (ids >= -layout.rows) & (ids < layout.rows)
    rows = ids % layout.rows
    strips, strip_of_id = (rows // STRIP_ROWS).unique(return_inverse=True)
    if len(strips) == 0:
        return table.data.new_empty(*ids.shape, layout.columns, dtype=layout.dtype)
    height = len(strips) * STRIP_ROWS
    touched = PackedMatrix(table.data[strips], replace(layout, rows=height))
    weights = _weights(read_rows(touched, slice(0, height)), layout.columns)
    return torch.where(found[..., None], weights[strip_of_id * STRIP_ROWS + rows % STRIP_ROWS], 0)


def _weights(fields: Fields, columns: int) -> Tensor:
    steps = fields.codes.float().sub_(fields.zeros[..., None].float())
    weights = steps.mul_(fields.scales[..., None].float()).to(fields.scales.dtype)
    return weights.flatten(1)[:, :columns]
