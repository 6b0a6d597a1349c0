"""Olive, whose bytes are already ONNX Runtime's.

    qweight  [N, K * bits / 8]
    scales   [N, groups]             [1, 1] for a whole tensor
    qzeros   [N, groups * bits / 8]  unless symmetric

Up to 0.13 these are `MODULE.qweight` and so on. Later they follow their parameter's name, as in
`MODULE.weight_qweight`, or `experts.gate_up_proj_qweight` for a stack of experts.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from blockq_kernels.bitstream import split_bytes
from blockq_kernels.format import FLOAT_TYPES, ceil_div
from blockq_kernels.ort.checks import WIDTHS
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.foreign import IntegerFormat
from vllm_blockq.checkpoint.formats.groups import Grouping, Values, require_width
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.rules import Rules
from vllm_blockq.checkpoint.formats.settings import WHOLE_ROW, Settings, flag, section, whole_number
from vllm_blockq.modules import is_embedding, is_head

_TENSOR = re.compile(r"(?P<owner>.+?)(\.weight_|[._])(?P<suffix>qweight|scales|qzeros)")
_STACK = re.compile(r"(?P<layer>.+\.experts)\.(?P<projection>gate_up_proj|up_proj|down_proj)")
_WHOLE_TENSOR = 0  # as a group_size


class _Scheme(NamedTuple):
    bits: int
    group_size: int
    symmetric: bool

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        if (symmetric := flag(settings, "symmetric")) is None:
            raise KeyError("symmetric")
        size = whole_number("group_size", settings["group_size"], WHOLE_ROW)
        return cls(whole_number("bits", settings["bits"], 1), size, symmetric)


class Olive(IntegerFormat):
    SUFFIXES = ("qweight", "scales", "qzeros", "weight_qweight")

    def __init__(self, settings: Settings) -> None:
        require_width(settings["bits"], WIDTHS)
        self._default, overrides = _Scheme.parse(settings), section(settings, "overrides")
        schemes = {key: _Scheme.parse({**settings, **section(overrides, key)}) for key in overrides}
        self._overrides = Rules(schemes.items(), match_whole=True)
        self.ties_table = bool(flag(settings, "tie_word_embeddings"))

    def modules(self, folder: Folder) -> dict[str, Parts]:
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for tensor in folder.headers:
            if match := _TENSOR.fullmatch(tensor):
                found[match["owner"]][match["suffix"]] = tensor
        self._overrides.match({*found, *(owner.rpartition(".")[0] for owner in found)})
        stored = [Parts(folder, owner, tensors) for owner, tensors in found.items()]
        if self.ties_table:
            _require_one_table(stored)
        return {name: each for parts in stored for name, each in _unstacked(parts)}

    def grouping(self, parts: Parts) -> Grouping:
        parts.require_whole_zeros("qzeros")
        names = [parts.owner, parts.owner.rpartition(".")[0]] if parts.within else [parts.owner]
        bits, size, symmetric = next(iter(self._overrides.of(*names)), self._default)
        require_width(bits, WIDTHS)
        rows, row_bytes = parts.sides("qweight")
        columns = row_bytes * 8 // bits
        grouping = Grouping.of(rows, columns, bits, size if size > 0 else columns, symmetric)
        height = 1 if size == _WHOLE_TENSOR else rows
        parts.require("qweight", (rows, row_bytes), [torch.uint8])
        parts.require("scales", (height, grouping.groups), FLOAT_TYPES)
        if not grouping.format.symmetric:
            parts.require("qzeros", (height, ceil_div(grouping.groups * bits, 8)), [torch.uint8])
        elif "qzeros" in parts:
            raise ValueError("it stores qzeros, and config.json calls it symmetric")
        return grouping

    def values(self, parts: Parts, grouping: Grouping) -> Values:
        zeros = None
        if not grouping.format.symmetric:
            zeros = split_bytes(parts.read("qzeros"), grouping.format.bits)[:, : grouping.groups]
        return Values(parts.read("qweight"), parts.read("scales"), zeros)


def _require_one_table(stored: list[Parts]) -> None:
    """Refuse a stored head that differs from the embedding, which Olive would use instead."""
    head = next((parts for parts in stored if is_head(parts.owner)), None)
    table = next((parts for parts in stored if is_embedding(parts.owner)), None)
    if head and table:
        same = (s in table and head.read(s).equal(table.read(s)) for s in head.tensors)
        if not all(same):
            raise ValueError(
                f"its tie_word_embeddings is true, and {head.owner} differs from {table.owner}"
            )


def _unstacked(parts: Parts) -> Iterator[tuple[str, Parts]]:
    """Split a stack into each expert's projections. The first half of its rows is the gate."""
    stack = _STACK.fullmatch(parts.owner)
    if not stack:
        yield parts.owner, parts
        return
    count, rows = parts.stack_sides()
    halves = {"gate_proj": slice(0, rows // 2), "up_proj": slice(rows // 2, rows)}
    whole = {stack["projection"]: slice(0, rows)}
    for expert in range(count):
        for name, run in (halves if "gate_up_proj" in whole else whole).items():
            yield f"{stack['layer']}.{expert}.{name}", parts.of_expert(expert, run)
