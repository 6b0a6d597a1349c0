"""What happens to a layer's heads between the qkv GEMM and attention.

`reference.rope` computes it in PyTorch, and `cuda/rope.cu` on the GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

MOST_HEAD_SIZE = 256  # a warp's eight columns a lane


@dataclass(frozen=True)
class Rope:
    """An optional RMS norm of each query and key head, and then a rotation of its first columns."""

    query_heads: int
    kv_heads: int
    head_size: int
    rotated: int  # columns of a head
    interleaved: bool  # whether neighbours form a pair, and not the same column of each half
    angle_per_column: bool = False  # as transformers has them; vLLM has one for each pair
    epsilon: float | None = None  # of the norm, if there is one

    @property
    def heads(self) -> tuple[int, int, int]:
        return self.query_heads, self.kv_heads, self.kv_heads

    @property
    def has_kernel(self) -> bool:
        is_whole = self.head_size % 8 == 0 and self.rotated % 16 == 0
        return is_whole and 0 < self.rotated <= self.head_size <= MOST_HEAD_SIZE


class Angles(NamedTuple):
    """Tables whose rows lie `Rope.rotated` apart. Without positions, token t has row t."""

    cosines: Tensor
    sines: Tensor
    positions: Tensor | None = None


class PagedCache(NamedTuple):
    """`pages` is [block, head, token, key and value], in any strides but the last.

    A token with a negative slot, or with none, is not written. With scales the pages are FP8 E4M3.
    """

    pages: Tensor
    slots: Tensor | None
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None
