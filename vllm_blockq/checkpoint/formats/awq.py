"""AWQ in the GEMM layout, from AutoAWQ and GPTQModel.

qweight  [K, N / 8]       packed along N
scales   [groups, N]
qzeros   [groups, N / 8]  packed along N
"""

import torch
from torch import Tensor

from blockq_kernels.format import FLOAT_TYPES, join_bytes, middle_code, split_bytes
from vllm_blockq.checkpoint.formats.dynamic import DynamicFormat, Scheme
from vllm_blockq.checkpoint.formats.groups import Grouping, Values, bytes_of
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.settings import (
    Settings,
    flag,
    group_size,
    refuse_features,
    require_layout,
    stated,
)

_BITS = 4


class Awq(DynamicFormat):
    SUFFIXES = ("qweight", "scales", "qzeros")

    def scheme(self, settings: Settings) -> Scheme:
        require_layout(settings, ("version", "checkpoint_format", "format"), "gemm")
        refuse_features(settings, rotation="a rotation", adapter="an adapter")
        if settings.get("backend") == "llm-awq":
            raise ValueError("it has the prepacked layout of llm-awq (backend)")
        if (bits := stated(settings, "bits", "w_bit")) != _BITS:
            raise ValueError(f"it has codes of {bits!r} bits, and AWQ's GEMM layout holds {_BITS}")
        symmetric, has_zeros = flag(settings, "sym"), flag(settings, "zero_point")
        if has_zeros is not None and symmetric == has_zeros:
            raise ValueError(f"its sym and its zero_point are both {str(symmetric).lower()}")
        size = group_size(settings, "group_size", "q_group_size")
        return Scheme(_BITS, size, symmetric or has_zeros is False)

    def fit(self, parts: Parts, scheme: Scheme) -> Grouping:
        if list(parts.tensors) == ["scales"]:
            raise ValueError("it is a scaled activation, which blockq does not run")
        parts.require_whole_zeros("qzeros")
        (columns, words), (groups, _) = parts.sides("qweight"), parts.sides("scales")
        size = scheme.size_for(columns, groups)
        parts.require("qweight", (columns, words), [torch.int32])
        parts.require("scales", (groups, 8 * words), FLOAT_TYPES)
        parts.require("qzeros", (groups, words), [torch.int32])
        symmetric = bool((_unpacked(parts.read("qzeros")) == middle_code(_BITS)).all())
        if scheme.symmetric and not symmetric:  # some kernels read them, and some do not
            raise ValueError(
                "its settings call it symmetric, and its qzeros hold other values than 8"
            )
        return Grouping.of(8 * words, columns, _BITS, size, symmetric)

    def values(self, parts: Parts, grouping: Grouping) -> Values:
        codes = join_bytes(_unpacked(parts.read("qweight")).contiguous(), _BITS)
        return Values(codes, parts.read("scales").T, _unpacked(parts.read("qzeros")))


def _unpacked(words: Tensor) -> Tensor:
    """Unpack to [N, K]. The nibbles of a word hold its rows 0, 2, 4, 6, 1, 3, 5, 7."""
    nibbles = split_bytes(bytes_of(words), _BITS).view(len(words), -1, 2, 4)
    return nibbles.transpose(2, 3).flatten(1).T
