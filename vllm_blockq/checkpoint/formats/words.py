"""Codes of 2 to 8 bits in a row of words, which fill from the low bits up.

The tools agree on 2, 4 and 8 bits. For a width that does not divide a word, each has its own way.
"""

from enum import Enum, auto

import torch
from torch import Tensor

from blockq_kernels.bitstream import join_bytes, split_bytes
from blockq_kernels.format import ceil_div, row_chunks

_WORD_BITS = 32


class Packing(Enum):
    STREAM = auto()  # end to end, so a code may span two words
    PADDED = auto()  # as many whole codes as fit a word
    PLANES = auto()  # for each 32 codes, the words of their low bits, and then those of the others

    def words_for(self, count: int, bits: int, word_bits: int = _WORD_BITS) -> int:
        if self is Packing.PADDED:
            return ceil_div(count, word_bits // bits)
        if self is Packing.PLANES:
            return ceil_div(count, word_bits) * bits
        return ceil_div(count * bits, word_bits)


def divides_a_word(bits: int) -> bool:
    return _WORD_BITS % bits == 0


def split_words(words: Tensor, bits: int, packing: Packing = Packing.STREAM) -> Tensor:
    """Give each row's codes one to a byte. Spare ones may follow."""
    if packing is Packing.PADDED:
        return _fields(words, bits, _WORD_BITS // bits).flatten(1)
    if packing is Packing.PLANES:
        return _from_planes(words.unflatten(1, (-1, bits))).flatten(1)
    return split_bytes(_bytes_of(words), bits)


def as_stream(words: Tensor, bits: int, packing: Packing) -> Tensor:
    """Give each row's codes end to end, in bytes."""
    if packing is Packing.STREAM:
        return _bytes_of(words)
    runs = row_chunks(len(words), words.shape[1] * _WORD_BITS // bits, words.device)
    return torch.cat([join_bytes(split_words(words[rows], bits, packing), bits) for rows in runs])


def _bytes_of(words: Tensor) -> Tensor:
    return words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Cut each word into `count` fields, along a new last axis."""
    shifts = bits * torch.arange(count, dtype=words.dtype, device=words.device)
    return (words[..., None] >> shifts).to(torch.uint8) & ((1 << bits) - 1)


def _from_planes(words: Tensor) -> Tensor:
    """Join [..., bits] words into 32 codes. A plane of 4, 2 or 1 bits takes as many words."""
    codes, low = words.new_zeros((*words.shape[:-1], _WORD_BITS), dtype=torch.uint8), 0
    for width in (width for width in (4, 2, 1) if words.shape[-1] & width):
        codes |= (
            _fields(words[..., low : low + width], width, _WORD_BITS // width).flatten(-2) << low
        )
        low += width
    return codes
