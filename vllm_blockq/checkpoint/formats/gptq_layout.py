"""How a GPTQ checkpoint's words are read, which depends on the tool and release that wrote them.

gptq     zero points less one; 3 bits as a stream
gptq_v2  true zero points; 3 bits as a stream
gptq_p   true zero points; 3, 5, 6 and 7 bits in planes
"""

import re

import torch
from torch import Tensor

from vllm_blockq.checkpoint.formats.settings import LAYOUT_KEYS, Settings, section
from vllm_blockq.checkpoint.formats.words import Packing, divides_a_word, split_words

LESS_ONE, TRUE_ZEROS, PLANAR = "gptq", "gptq_v2", "gptq_p"
AUTOROUND_RELEASE = "autoround_version"

_GPTQMODEL = re.compile(r"gptqmodel(:v?(\d+)\.(\d+)\.(\d+))?")
# GPTQModel subtracts the ones from whole words, so a zero point of 0 borrows from the next.
# At 3 bits it took these for the ones, until it went field by field.
_ONES_OF_3_BITS = (0x24924924, 0x92492492, 0x49249249)
_FIELD_BY_FIELD = (7, 0, 0)
# Before this release, every module got the ones of the checkpoint's width, and not of its own.
_OWN_WIDTH = (7, 3, 2)


class GptqLayout:
    def __init__(self, settings: Settings) -> None:
        self._names = sorted({str(settings[k]).lower() for k in LAYOUT_KEYS if settings.get(k)})
        self._usual_bits: int = settings["bits"]
        self._gptqmodel = _GPTQMODEL.search(str(section(settings, "meta").get("quantizer")).lower())
        self.is_by_autoround = AUTOROUND_RELEASE in settings and not self._gptqmodel

    def packing(self, bits: int) -> Packing:
        is_planar = not divides_a_word(bits) and PLANAR in self._names and self._name() == PLANAR
        return Packing.PLANES if is_planar else Packing.STREAM

    def zeros(self, words: Tensor, bits: int) -> Tensor:
        """Give the true zero points of each group, one to a byte."""
        if self._name() != LESS_ONE:
            return split_words(words, bits, self.packing(bits))
        if self._gptqmodel and (ones := self._ones_subtracted(words, bits)) is not None:
            return split_words(words + ones, bits)
        zeros = (split_words(words, bits) + 1) & ((1 << bits) - 1)
        if self.is_by_autoround and not zeros.all():
            raise ValueError(
                "its qzeros hold -1, which AutoRound reads as no code, and which its earlier "
                "releases wrote over the neighbouring zero points"
            )
        return zeros

    def _name(self) -> str:
        if len(self._names) > 1:  # GPTQModel goes by format, and transformers by the other key
            raise ValueError(
                f"its format and checkpoint_format say both {' and '.join(self._names)}, which "
                "read its tensors differently"
            )
        return self._names[0] if self._names else LESS_ONE

    def _ones_subtracted(self, words: Tensor, bits: int) -> Tensor | None:
        """Give what GPTQModel took from each word of a row, or None if it went field by field."""
        is_usual = bits == self._usual_bits
        width = bits if is_usual or self._release() >= _OWN_WIDTH else self._usual_bits
        if divides_a_word(width):
            return torch.tensor(sum(1 << place for place in range(0, 8 * words.itemsize, width)))
        if self._release() < _FIELD_BY_FIELD:
            return torch.tensor(_ONES_OF_3_BITS).int()[torch.arange(words.shape[1]) % 3]
        if width != bits:
            raise ValueError(
                f"its release of GPTQModel changed its zero points of {bits} bits as if they had "
                f"{width}. Save it again with the format {TRUE_ZEROS}"
            )
        return None

    def _release(self) -> tuple[int, ...]:
        assert self._gptqmodel
        if not self._gptqmodel[1]:
            raise ValueError(
                "its zero points depend on the release of GPTQModel, which its quantizer omits"
            )
        return tuple(map(int, self._gptqmodel.groups()[1:]))
