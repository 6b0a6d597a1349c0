"""AWQ in the GEMM layout, from AutoAWQ and GPTQModel.

    qweight  [K, N * bits / 32]       packed along N
    scales   [groups, N]
    qzeros   [groups, N * bits / 32]  packed along N

It has 4 bits. AutoRound writes 5, 6 and 7 so too, as a stream.
"""

import torch
from torch import Tensor

from blockq_kernels.bitstream import join_bytes
from blockq_kernels.format import FLOAT_TYPES, middle_code
from vllm_blockq.checkpoint.formats.dynamic import DynamicFormat, Scheme
from vllm_blockq.checkpoint.formats.groups import Grouping, Values
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.settings import (
    Settings,
    flag,
    group_size,
    refuse_features,
    require_layout,
    stated,
)
from vllm_blockq.checkpoint.formats.words import split_words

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
        size, bits = scheme.size_for(columns, groups), scheme.bits
        if not _BITS <= bits < 8 or 4 * words % bits:  # rows come in eights
            raise ValueError(f"its settings give {bits} bits, which its words do not hold as AWQ's")
        rows = 32 * words // bits
        parts.require("qweight", (columns, words), [torch.int32])
        parts.require("scales", (groups, rows), FLOAT_TYPES)
        parts.require("qzeros", (groups, words), [torch.int32])
        symmetric = bool((_unpacked(parts.read("qzeros"), bits) == middle_code(bits)).all())
        if scheme.symmetric and not symmetric:  # some kernels read them, and some do not
            raise ValueError(
                "its settings call it symmetric, and its qzeros hold other values than "
                f"{middle_code(bits)}"
            )
        return Grouping.of(rows, columns, bits, size, symmetric)

    def values(self, parts: Parts, grouping: Grouping) -> Values:
        codes, zeros = (
            _unpacked(parts.read(each), grouping.bits) for each in ("qweight", "qzeros")
        )
        return Values(join_bytes(codes.contiguous(), grouping.bits), parts.read("scales").T, zeros)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Unpack to [N, K]. Eight codes in a row are those of the rows 0, 2, 4, 6, 1, 3, 5, 7."""
    return split_words(words, bits).view(len(words), -1, 2, 4).transpose(2, 3).flatten(1).T
