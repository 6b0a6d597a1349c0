"""GPTQ, from GPTQModel, AutoGPTQ and Optimum.

    qweight  [K * bits / 32, N]       packed along K
    scales   [groups, N]
    qzeros   [groups, N * bits / 32]  packed along N, and read as `gptq_layout.py` says
    g_idx    [K]                      each column's group

Under `sym` the zero point is the middle code. vLLM never reads such a module's qzeros, so
checkpoints are in use that hold anything there. AutoRound's are read even so, as it
sets `sym` though some modules have zero points.
"""

from dataclasses import replace

import torch
from torch import Tensor

from blockq_kernels.format import FLOAT_TYPES, middle_code
from vllm_blockq.checkpoint.formats.dynamic import DynamicFormat, Scheme
from vllm_blockq.checkpoint.formats.gptq_layout import LESS_ONE, PLANAR, TRUE_ZEROS, GptqLayout
from vllm_blockq.checkpoint.formats.groups import Grouping, Values, is_reordered, require_width
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.settings import (
    LAYOUT_KEYS,
    Settings,
    flag,
    group_size,
    refuse_features,
    require_layout,
    whole_number,
)
from vllm_blockq.checkpoint.formats.words import Packing, as_stream, divides_a_word
from vllm_blockq.modules import is_embedding

_WORDS = (torch.int32, torch.int64, torch.int16, torch.int8)


class Gptq(DynamicFormat):
    SUFFIXES = ("qweight", "scales", "qzeros", "g_idx")
    GROUP_INDEX = "g_idx"

    def __init__(self, settings: Settings) -> None:
        require_width(settings["bits"])
        super().__init__(settings)
        self._layout = GptqLayout(settings)

    def scheme(self, settings: Settings) -> Scheme:
        require_layout(settings, LAYOUT_KEYS, LESS_ONE, TRUE_ZEROS, PLANAR)
        refuse_features(
            settings,
            is_marlin_format="the prepacked marlin layout",
            rotation="a rotation",
            adapter="an adapter",
        )
        return Scheme(
            whole_number("bits", settings["bits"], 1),
            group_size(settings, "group_size"),
            flag(settings, "sym"),
            flag(settings, "desc_act"),
            bool(flag(settings, "static_groups")),
        )

    def fit(self, parts: Parts, scheme: Scheme) -> Grouping:
        if is_embedding(parts.owner):
            raise ValueError("GPTQ groups an embedding across tokens, and blockq within each")
        require_width(bits := scheme.bits)
        (words, rows), (groups, _) = parts.sides("qweight"), parts.sides("scales")
        word = parts.header("qweight").dtype
        word_bits, packing = 8 * word.itemsize, self._layout.packing(bits)
        columns, size, reordered = _groups(parts, scheme, words * word_bits // bits, groups)
        parts.require("qweight", (words, rows), _WORDS if divides_a_word(bits) else [torch.int32])
        parts.require("scales", (groups, rows), FLOAT_TYPES)
        if packing.words_for(columns, bits, word_bits) != words:
            raise ValueError(
                f"its settings give {bits} bits, and its qweight has {words * word_bits} bits for "
                f"the {columns} columns of its g_idx"
            )
        reads_zeros = not scheme.symmetric or self._layout.is_by_autoround
        if reads_zeros:
            parts.require_whole_zeros("qzeros")
        if "qzeros" in parts or reads_zeros:
            types = [word if reads_zeros else parts.header("qzeros").dtype]
            parts.require("qzeros", (groups, packing.words_for(rows, bits, word_bits)), types)
        symmetric = not reads_zeros or (self._zeros(parts, rows, bits) == middle_code(bits)).all()
        return Grouping.of(rows, columns, bits, size, bool(symmetric), reordered)

    def values(self, parts: Parts, grouping: Grouping) -> Values:
        bits = grouping.bits
        return Values(
            as_stream(parts.read("qweight").T, bits, self._layout.packing(bits)),
            parts.read("scales").T,
            None if grouping.format.symmetric else self._zeros(parts, grouping.rows, bits),
        )

    def grouping(self, parts: Parts) -> Grouping:
        grouping = super().grouping(parts)
        # GPTQModel would read planes, and vLLM a stream. `fit` also serves AutoRound's streams.
        if grouping.bits in (5, 6, 7) and self._layout.packing(grouping.bits) is not Packing.PLANES:
            raise ValueError(
                f"it has codes of {grouping.bits} bits, whose order only the format {PLANAR} fixes"
            )
        return grouping

    def _zeros(self, parts: Parts, rows: int, bits: int) -> Tensor:
        return self._layout.zeros(parts.read("qzeros"), bits)[:, :rows].T


def _groups(parts: Parts, scheme: Scheme, most_columns: int, groups: int) -> tuple[int, int, bool]:
    """Find the number of columns, the size of a group, and whether its columns are scattered."""
    if "g_idx" in parts and parts.header("g_idx").nbytes:
        columns = parts.header("g_idx").nbytes // parts.header("g_idx").dtype.itemsize
        parts.require("g_idx", (columns,), _WORDS)
        index = parts.read("g_idx")
        # As in ExLlama, a g_idx that is empty or all zeros for several groups was never set.
        if groups == 1 or index.any():
            if scheme.group_size is None:
                scheme = replace(scheme, group_size=max(int((index == 0).sum()), 1))
            size = scheme.size_for(columns, groups)
            reordered = is_reordered(index, size)
            if reordered and scheme.act_order is False:  # some kernels follow it, and some do not
                raise ValueError("its g_idx gives an activation order, and its desc_act is false")
            return columns, size, reordered
    if scheme.act_order and not scheme.static_groups and groups > 1:
        raise ValueError("it has activation order (desc_act), and no g_idx that gives it")
    return most_columns, scheme.size_for(most_columns, groups), False
