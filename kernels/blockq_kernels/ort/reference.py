"""What the two operators mean, in plain PyTorch. This is also the CPU path.

Each function takes the arguments of the Triton launcher of the same name.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockq_kernels.bitstream import split_bytes
from blockq_kernels.format import middle_code, row_chunks


def matmul_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    bias: Tensor | None,
    bits: int,
    block_size: int,
) -> None:
    """Fill `out` with `a @ weights.T + bias`, computed in float32 and rounded once."""
    wide_a, rows, columns = a.float(), len(b), a.shape[1]
    block = torch.arange(columns, device=a.device) // block_size if g_idx is None else g_idx
    for part in row_chunks(rows, columns, a.device):
        zeros = None if zero_points is None else zero_points.view(rows, -1)[part]
        weights = _weights(b[part].flatten(1), scales.view(rows, -1)[part], zeros, block, bits)
        sums = wide_a @ weights.T
        out[:, part] = sums if bias is None else sums + bias[part]


def gather_into(
    out: Tensor,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    shape: Sequence[int],
    gather_axis: int,
    quantize_axis: int,
    bits: int,
    block_size: int,
    packing: str,
) -> None:
    """Fill `out` with the picked weights, each a float32 product that is rounded once."""
    size, indices = shape[gather_axis], indices.flatten().long()
    picks = indices % size
    if packing == "uint8":
        zeros = None if zero_points is None else zero_points[picks]
        block = torch.arange(shape[-1], device=data.device) // block_size
        weights = _weights(data[picks], scales[picks], zeros, block, bits)
    else:
        axes = [
            picks if axis == gather_axis else torch.arange(length, device=data.device)
            for axis, length in enumerate(shape)
        ]
        steps = _nibbles(data, _places(axes, shape), packing)
        axes[quantize_axis] = axes[quantize_axis] // block_size
        block = _places(axes, scales.shape)
        if zero_points is not None:
            steps -= _nibbles(zero_points, block, packing)
        weights = steps * scales.flatten()[block].float()
    weights.movedim(gather_axis, 0)[(indices < -size) | (indices >= size)] = 0
    out.copy_(weights.reshape(out.shape))


def _weights(
    packed: Tensor, scales: Tensor, zeros: Tensor | None, block: Tensor, bits: int
) -> Tensor:
    """Rows of bytes as float32, where column k belongs to `block[k]`."""
    steps = split_bytes(packed, bits)[..., : len(block)].float()
    if zeros is None:
        steps -= middle_code(bits)
    else:
        steps -= (zeros if zeros.is_floating_point() else split_bytes(zeros, bits))[..., block]
    return steps.mul_(scales[..., block])


def _places(axes: list[Tensor], shape: Sequence[int]) -> Tensor:
    """The flat position in `shape` of every combination of one coordinate from each axis."""
    places = axes[0]
    for coordinates, length in zip(axes[1:], shape[1:], strict=True):
        places = places[..., None] * length + coordinates
    return places


def _nibbles(packed: Tensor, places: Tensor, packing: str) -> Tensor:
    codes = packed[places // 2] >> places % 2 * 4 & 15
    return (torch.where(codes < 8, codes, codes - 16) if packing == "int4" else codes).float()
