"""Checkpoints of other tools' integer or FP4 codes, read with no second rounding."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from blockq_kernels.slicing import stack, stacked_format
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.base import Checkpoint, SourceFormat
from vllm_blockq.checkpoint.formats.decoded import DecodedCheckpoint
from vllm_blockq.checkpoint.formats.fp4 import Fp4
from vllm_blockq.checkpoint.formats.groups import LACKING_WIDTH, Grouping, Values
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.settings import carrying_over
from vllm_blockq.checkpoint.manifest import MatrixHeader
from vllm_blockq.checkpoint.shards import Header
from vllm_blockq.modules import is_embedding, is_head

_FUSED_MLP = ("phi3", "glm", "glm4")


class CodeFormat(SourceFormat):
    """A format whose codes carry over. Its `ValueError`s hold only the cause."""

    SUFFIXES: ClassVar[tuple[str, ...]]  # of a quantized module's tensors, the codes' first
    GROUP_INDEX: ClassVar[str]  # the one that gives each column's group, under act-order
    ties_table = False  # whatever the model's own config says
    floats_follow_recipe = False  # or else the tool has left them so on purpose

    @abstractmethod
    def reader(self, parts: Parts) -> "IntegerFormat | Fp4": ...

    def modules(self, folder: Folder) -> dict[str, Parts]:
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for tensor in folder.headers:
            name, _, suffix = tensor.rpartition(".")
            if suffix in self.SUFFIXES:
                found[name][suffix] = tensor
        return {name: Parts(folder, name, tensors) for name, tensors in found.items()}

    def open(self, folder: Folder, method: str) -> Checkpoint:
        return _ForeignCheckpoint(folder, method, self)

    def tie(self, tensors: Collection[str]) -> bool | None:
        """Untie a table of which one side is quantized, as the tools leave the flag set."""
        split = [tensor.rpartition(".") for tensor in tensors]
        tables = [suffix for module, _, suffix in split if is_head(module) or is_embedding(module)]
        stores_head = any(is_head(module) and "weight" in suffix for module, _, suffix in split)
        if stores_head and any(suffix.endswith(self.SUFFIXES) for suffix in tables):
            return False
        return self.ties_table or None


class IntegerFormat(CodeFormat):
    """A format of integer codes in groups."""

    @abstractmethod
    def grouping(self, parts: Parts) -> Grouping:
        """Check the module's tensors, without reading its codes or scales."""

    @abstractmethod
    def values(self, parts: Parts, grouping: Grouping) -> Values: ...

    def reader(self, parts: Parts) -> "IntegerFormat | Fp4":
        return self


class _ForeignCheckpoint(DecodedCheckpoint):
    """Opening one checks every module, and reads no codes or scales."""

    def __init__(self, folder: Folder, method: str, source: CodeFormat) -> None:
        super().__init__(folder, method, source)
        self._source = source
        with carrying_over(folder.name):
            self._parts = source.modules(self.as_saved)
        if not (self._parts or self.folder.decoders):
            raise ValueError(
                f"config.json says that {folder.name} is quantized with {method}, and it "
                f"holds no {source.SUFFIXES[0]} tensor, and none in FP8."
            )
        self._groupings: dict[str, Grouping] = {}  # of those in integers
        self._readers, headers = {}, {}
        for name, parts in self._parts.items():
            with carrying_over(name), torch.device("cpu"):
                reader = self._readers[name] = source.reader(parts)
                if isinstance(reader, Fp4):
                    headers[name] = reader.header(parts)
                else:
                    self._groupings[name] = reader.grouping(parts)
                    headers[name] = self._groupings[name].header
        members = {name: [name] for name in headers}
        _join_halves(members, folder.config.get("model_type"), self._groupings)
        self._members = {self.float_name(name): stored for name, stored in members.items()}
        modules = {n: _stacked([headers[each] for each in own]) for n, own in self._members.items()}
        self.complete(modules, {n: parts.tensors.values() for n, parts in self._parts.items()})
        sevens = {name for name, each in self._groupings.items() if each.bits == LACKING_WIDTH}
        self.of_7_bits = {name for name, own in self._members.items() if sevens.intersection(own)}

    def matrix(self, name: str) -> QuantizedMatrix:
        with carrying_over(name), torch.device("cpu"):
            return stack([self._stored_matrix(member) for member in self._members[name]])

    def column_order(self, name: str) -> Tensor:
        return self._stored_order(self._members[name][0])

    def headers(self, name: str) -> list[Header]:
        members = (self._parts[member] for member in self._members[name])
        return [parts.header(suffix) for parts in members for suffix in parts.tensors]

    def follows_recipe(self, modules: Iterable[str]) -> bool:
        if self._source.floats_follow_recipe:
            return self.modules.keys().isdisjoint(m.removesuffix(".weight") for m in modules)
        return super().follows_recipe(modules)

    def is_filler(self, tensor: str) -> bool:
        """Tell the bias of zeros that AutoGPTQ gives every quantized module that has none."""
        name, _, suffix = tensor.rpartition(".")
        return suffix == "bias" and name in self.modules and not self.tensor(tensor).any()

    def _stored_matrix(self, name: str) -> QuantizedMatrix:
        reader, parts = self._readers[name], self._parts[name]
        if isinstance(reader, Fp4):
            return reader.matrix(parts)
        grouping = self._groupings[name]
        order = self._stored_order(name) if grouping.format.reordered else None
        return grouping.matrix(reader.values(parts, grouping), order)

    def _stored_order(self, name: str) -> Tensor:
        """Sort the columns by group, stably, so that equal groups give equal orders."""
        return self._parts[name].read(self._source.GROUP_INDEX).argsort(stable=True).int()


def module_names(folder: Folder) -> list[str]:
    """List a folder's modules, quantized or not."""
    return list(dict.fromkeys(tensor.rpartition(".")[0] for tensor in folder.headers))


def _join_halves(
    members: dict[str, list[str]], model_type: object, stored: Collection[str]
) -> None:
    """List the `stored` modules that hold each one's rows, as GPTQModel splits `gate_up_proj`."""
    for name in stored if model_type in _FUSED_MLP else ():
        mlp, _, leaf = name.rpartition(".")
        if leaf == "gate_proj" and f"{mlp}.up_proj" in stored:
            members[f"{mlp}.gate_up_proj"] = members.pop(name) + members.pop(f"{mlp}.up_proj")


def _stacked(parts: Sequence[MatrixHeader]) -> MatrixHeader:
    """Describe what `stack` makes of their matrices."""
    format = stacked_format([part.format for part in parts])
    return MatrixHeader(sum(part.rows for part in parts), parts[0].columns, format)
