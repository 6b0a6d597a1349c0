"""What the conversion driver needs of a model, whichever files it comes in."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from torch import Tensor

from blockq_kernels import QuantizedMatrix
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.convert.output.companions import Companions
from vllm_blockq.modules import Module


@dataclass(frozen=True)
class Weight(Module):
    """A float tensor that holds one matrix, or the same projections of many experts."""

    is_transposed: bool = False
    stacked: tuple[str, ...] = ()  # the projections that it holds for each expert
    is_storable: bool = True  # not experts that lie in a way of their own

    def matrices(self, tensor: Tensor) -> dict[str, Tensor]:
        """Split the tensor into [N, K] views, by the names that they are stored under."""
        tensor = tensor.mT if self.is_transposed else tensor
        if not self.stacked:
            return {self.name: tensor}
        return {
            f"{self.layer}.{number}.{projection}": rows
            for number, expert in enumerate(tensor)
            for projection, rows in zip(self.stacked, expert.chunk(len(self.stacked)), strict=True)
        }


class Source(ABC):
    """Making one checks the model against its config. All names are those of the output."""

    folders: list[Folder]  # that it reads, the model's own first
    config: dict[str, Any]  # for the output
    weights: dict[str, Weight]  # by tensor: those that the recipe may quantize
    modules: Collection[str] = ()  # that a pattern may name beside those
    is_quantized: bool  # by another tool, so that `weights` holds only what that left to us
    is_original: bool = False  # so that `eval` may be given it
    config_ties: bool
    has_head: bool
    tied_table: str | None  # the embedding that is stored once, for the head too
    cache_scales: Mapping[str, float] = MappingProxyType({})  # for an FP8 KV cache
    placeholders: Collection[str] = ()  # the float model's stacks of experts that come apart

    @property
    @abstractmethod
    def progress(self) -> tuple[int, int]:
        """Count the bytes that have been read, and their total."""

    @abstractmethod
    def tensors(self, last: Collection[str]) -> Iterator[tuple[str, Tensor | QuantizedMatrix]]:
        """Read one tensor at a time. Those that `last` names will be quantized."""

    @abstractmethod
    def companions(self) -> Companions:
        """Fetch the files that travel with the weights."""

    def report(self) -> None:
        """Warn of tensors that did not carry over."""
        return None

    def importance(self, module: str, weight: Tensor) -> Tensor | None:
        """Estimate how much each column's error counts. None weighs all alike."""
        return None
