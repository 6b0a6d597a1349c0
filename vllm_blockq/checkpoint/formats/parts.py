"""The tensors that store one of another tool's modules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.shards import Header


@dataclass(frozen=True)
class Parts:
    """The tensors of one quantized module, by their suffixes."""

    folder: Folder
    owner: str  # the name that the checkpoint's own config knows the module by
    tensors: Mapping[str, str]
    within: tuple[int, slice] | None = None  # its expert and its rows, if the tensors are stacks

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.tensors

    def header(self, suffix: str) -> Header:
        if suffix not in self:
            raise ValueError(f"it lacks the tensor {suffix}")
        shape, dtype = self.folder.headers[self.tensors[suffix]]
        if self.within:
            shape = (len(range(shape[1])[self.within[1]]), *shape[2:])
        return Header(shape, dtype)

    def sides(self, suffix: str) -> tuple[int, int]:
        shape = self.header(suffix).shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"its {suffix} has the shape {list(shape)}, and must be a matrix")
        return shape[0], shape[1]

    def stack_sides(self) -> tuple[int, int]:
        """Count the experts of stacked tensors, and the rows of one."""
        headers = [self.header(suffix) for suffix in self.tensors]
        sides = {each.shape[:2] for each in headers}
        if len(sides) > 1 or not all(len(each.shape) > 2 and each.nbytes for each in headers):
            raise ValueError(
                f"the tensors of {self.owner} are not stacks of the same experts and rows"
            )
        experts, rows = sides.pop()
        return experts, rows

    def of_expert(self, expert: int, rows: slice) -> Self:
        return replace(self, within=(expert, rows))

    def require(self, suffix: str, shape: tuple[int, ...], types: Collection[torch.dtype]) -> None:
        found = self.header(suffix)
        if found.shape != shape or found.dtype not in types:
            raise ValueError(
                f"its {suffix} is {found.dtype} of shape {list(found.shape)}, and must be "
                f"{' or '.join(map(str, types))} of shape {list(shape)}"
            )

    def require_whole_zeros(self, suffix: str) -> None:
        if suffix in self and self.header(suffix).dtype.is_floating_point:
            raise ValueError(f"its {suffix} holds fractional zero points")

    def read(self, suffix: str) -> Tensor:
        return self.folder.read(self.tensors[suffix], self.within)
