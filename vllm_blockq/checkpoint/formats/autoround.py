"""AutoRound's own format: GPTQ's or AWQ's tensors, as its `packing_format` says.

    auto_round:auto_gptq              GPTQ's, with zero points less one
    auto_round, auto_round:gptqmodel  GPTQ's, with true zero points
    auto_round:auto_awq               AWQ's

Codes of every width are a stream of bits.
Before 0.5 the key was `backend`, and a kernel's name could follow, as in auto_round:exllamav2.
A symmetric scale has the sign that puts its group's peak on the lowest code.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations
from reprlib import repr as brief

from vllm_blockq.checkpoint.formats.awq import Awq
from vllm_blockq.checkpoint.formats.dynamic import DynamicFormat, Scheme
from vllm_blockq.checkpoint.formats.gptq import Gptq
from vllm_blockq.checkpoint.formats.gptq_layout import AUTOROUND_RELEASE, LESS_ONE, TRUE_ZEROS
from vllm_blockq.checkpoint.formats.groups import Grouping, Values, require_width
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.rules import EXPRESSION
from vllm_blockq.checkpoint.formats.settings import (
    Settings,
    flag,
    group_size,
    refuse_features,
    section,
    whole_number,
)

_AWQ = "gemm"  # as AWQ names its layout
_PACKINGS = {
    LESS_ONE: r"(auto_round:)?(auto_)?gptq(:\w+)?",
    TRUE_ZEROS: r"auto_round(:(gptqmodel|exllamav2|triton|tritonv2))?",
    _AWQ: r"(auto_round:)?(auto_)?awq(:\w+)?",
}
# These differ only in how they chose the codes.
_INTEGERS = re.compile(r"(opt_)?(rtn_)?int(_a?sym(_gptq|_neuqi)?)?|fp8_to_int_sym")
_FLOAT_BITS = 16
_PLAIN_NAME = re.compile(r"[\w.]+")


class AutoRound(DynamicFormat):
    SUFFIXES = Gptq.SUFFIXES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._packing = _packing(settings)
        # Each module's scheme gives its own bits.
        layout = {"bits": 4, "format": self._packing, AUTOROUND_RELEASE: None}
        self._layout = Awq(layout) if self._packing == _AWQ else Gptq(layout)

    def scheme(self, settings: Settings) -> Scheme:
        refuse_features(
            settings,
            rotation_config="a rotation",
            spinquant_config="a rotation",
            super_bits="GGUF's quantized scales",
            desc_act="an activation order",
        )
        if (bits := whole_number("bits", settings["bits"], 1)) >= _FLOAT_BITS:
            return Scheme(bits, None, None)
        if not _INTEGERS.fullmatch(str(data_type := settings.get("data_type") or "int")):
            raise ValueError(f"its data_type is {brief(data_type)}, and blockq reads only int")
        require_width(bits)
        return Scheme(bits, group_size(settings, "group_size"), flag(settings, "sym"))

    def overrides(self, settings: Settings) -> dict[str, Settings]:
        extra = section(settings, "extra_config")
        return {key: {**settings, **section(extra, key)} for key in extra}

    def rules(self, modules: Collection[str]) -> Iterator[tuple[str, Scheme]]:
        """A module's own entry comes first, and then whatever is found within its name."""
        names = set(modules)
        yield from ((key, scheme) for key, scheme in self.schemes.items() if key in names)
        others = {key: scheme for key, scheme in self.schemes.items() if key not in names}
        holders = _holders({key for key in others if _PLAIN_NAME.fullmatch(key)}, modules)
        for key, scheme in others.items():
            if _PLAIN_NAME.fullmatch(key):
                yield from ((module, scheme) for module in holders.get(key, [key]))
            else:
                is_searched = key.startswith((".*", "^")) and "|" not in key
                yield EXPRESSION + (key if is_searched else f".*(?:{key})"), scheme

    def fit(self, parts: Parts, scheme: Scheme) -> Grouping:
        if scheme.bits >= _FLOAT_BITS:
            raise ValueError(f"it stores codes, and its settings give it {scheme.bits} bits")
        if self._packing == _AWQ and "g_idx" in parts:
            raise ValueError("it stores a g_idx, and AWQ's packing has none")
        grouping = self._layout.fit(parts, scheme)
        if grouping.format.reordered:
            raise ValueError("its g_idx gives an activation order, which AutoRound does not have")
        if scheme.symmetric and not grouping.format.symmetric:
            raise ValueError(
                "its settings call it symmetric, and under their packing_format its qzeros hold "
                "other values than the middle code"
            )
        return grouping

    def values(self, parts: Parts, grouping: Grouping) -> Values:
        return self._layout.values(parts, grouping)


def _packing(settings: Settings) -> str:
    """Find the layout. Beside a `packing_format`, a `backend` may name only a kernel."""
    given = {
        key: settings[key]
        for key in ("packing_format", "backend")
        if settings.get(key) not in (None, "auto")
    }
    layouts = {
        key: layout
        for key, name in given.items()
        for layout, spelling in _PACKINGS.items()
        if re.fullmatch(spelling, str(name))
    }
    if not given or given == {"backend": "marlin"}:
        return LESS_ONE  # as transformers and vLLM assume
    if (key := next(iter(given))) not in layouts:
        raise ValueError(
            f"its {key} is {brief(given[key])}, a layout that blockq does not read; it reads "
            "auto_round, auto_round:auto_gptq, auto_round:auto_awq and auto_round:gptqmodel"
        )
    if len(set(layouts.values())) > 1:
        raise ValueError(
            f"its packing_format is {brief(given['packing_format'])}, and its backend "
            f"{brief(given['backend'])} reads another layout"
        )
    if "gptqmodel" in given[key] and str(settings.get(AUTOROUND_RELEASE)).startswith("0.5."):
        return LESS_ONE  # those releases took the name for auto_gptq's
    return layouts[key]


def _holders(keys: Collection[str], modules: Collection[str]) -> dict[str, list[str]]:
    """Find the modules that have each key between dots. Thousands of experts may have a key
    each, too many to try on each other."""
    holders = defaultdict(list)
    for module in modules if keys else ():
        steps = module.split(".")
        for start, end in combinations(range(len(steps) + 1), 2):
            if (run := ".".join(steps[start:end])) in keys:
                holders[run].append(module)
    return holders
