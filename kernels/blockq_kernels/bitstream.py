"""Values of 2 to 8 bits, end to end in bytes, with the low bits first."""

import torch
import torch.nn.functional as F
from torch import Tensor


def join_bytes(values: Tensor, bits: int) -> Tensor:
    """Pack the last axis into bytes. Zeros fill up the last one."""
    if 8 % bits:
        return _join_eights(values, bits)
    per_byte = 8 // bits
    values = F.pad(values, (0, -values.shape[-1] % per_byte))
    joined = values[..., ::per_byte].contiguous()
    for place in range(1, per_byte):
        joined |= values[..., place::per_byte] << place * bits
    return joined


def split_bytes(joined: Tensor, bits: int) -> Tensor:
    """The inverse of `join_bytes`. Spare values may follow."""
    if 8 % bits:
        return _split_eights(joined, bits)
    # Widen each byte to an integer and spread its values over that one's bytes: no strided copy.
    wide = {8: torch.uint8, 4: torch.int16, 2: torch.int32}[bits]
    spread = joined.to(wide, copy=True, memory_format=torch.contiguous_format)
    for shift in {8: (), 4: (4,), 2: (12, 6)}[bits]:
        spread |= spread << shift
    spread &= {8: 0xFF, 4: 0x0F0F, 2: 0x03030303}[bits]
    return spread.flatten().view(torch.uint8).view(*joined.shape[:-1], -1)


def _join_eights(values: Tensor, bits: int) -> Tensor:
    """Eight values fill `bits` bytes. As one integer, its runs of 1, 2 and 4 close up in turn."""
    *outer, count = values.shape
    eights = F.pad(values, (0, -count % 8)).flatten().view(torch.int64)
    for run in (1, 2, 4):
        first = eights & _first_runs(run, bits)
        eights = (eights ^ first).bitwise_right_shift_(run * (8 - bits)).bitwise_or_(first)
    joined = eights.view(torch.uint8).view(*outer, -1, 8)[..., :bits].flatten(-2)
    return joined[..., : -(-count * bits // 8)].contiguous()


def _split_eights(joined: Tensor, bits: int) -> Tensor:
    whole = F.pad(joined, (0, -joined.shape[-1] % bits)).reshape(-1, bits)
    eights = F.pad(whole, (0, 8 - bits)).flatten().view(torch.int64)
    for run in (4, 2, 1):
        first = eights & _first_runs(run, bits)
        eights.bitwise_xor_(first).bitwise_left_shift_(run * (8 - bits)).bitwise_or_(first)
    return eights.view(torch.uint8).view(*joined.shape[:-1], -1)


def _first_runs(run: int, bits: int) -> int:
    """The mask of `run` values at the start of every `2 * run` bytes."""
    return sum((1 << run * bits) - 1 << start for start in range(0, 64, 16 * run))
