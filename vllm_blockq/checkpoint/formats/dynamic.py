"""What GPTQ, AWQ and AutoRound share: one scheme, which rules override for some modules."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from blockq_kernels.format import ceil_div
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.foreign import IntegerFormat, module_names
from vllm_blockq.checkpoint.formats.groups import Grouping
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.rules import EXPRESSION, Rules
from vllm_blockq.checkpoint.formats.settings import WHOLE_ROW, Settings, section

_WITH, _WITHOUT = "+:", "-:"  # the second leaves a module in float, which its tensors show too
_OTHER_KEYS = {"bits": "w_bit", "group_size": "q_group_size", "sym": "zero_point"}  # AutoAWQ's


@dataclass(frozen=True)
class Scheme:
    """None is what the config does not say."""

    bits: int
    group_size: int | None
    symmetric: bool | None
    act_order: bool | None = None
    static_groups: bool = False  # which stay in place, whatever order they were quantized in

    def size_for(self, columns: int, groups: int) -> int:
        """Give the size of a group, which must give as many as there are scales."""
        if self.group_size is None and groups > 1:
            raise ValueError(f"it has {groups} groups in a row, and its settings no group_size")
        size = columns if self.group_size in (None, WHOLE_ROW) else min(self.group_size, columns)
        if ceil_div(columns, size) != groups:
            raise ValueError(
                f"its settings give {self.bits} bits and a group_size of {self.group_size}, and "
                f"its tensors then hold {columns} columns in {groups} groups"
            )
        return size


class DynamicFormat(IntegerFormat):
    def __init__(self, settings: Settings) -> None:
        self._default = self.scheme(settings)
        self.schemes = {key: self.scheme(each) for key, each in self.overrides(settings).items()}

    @abstractmethod
    def scheme(self, settings: Settings) -> Scheme: ...

    @abstractmethod
    def fit(self, parts: Parts, scheme: Scheme) -> Grouping:
        """Refuse tensors that the scheme does not describe."""

    def overrides(self, settings: Settings) -> dict[str, Settings]:
        """Give the whole settings under each key of GPTQModel's `dynamic`."""
        dynamic = section(settings, "dynamic")
        keys = (key for key in dynamic if not key.startswith(_WITHOUT))
        return {key: _merged(settings, section(dynamic, key)) for key in keys}

    def rules(self, modules: Collection[str]) -> Iterable[tuple[str, Scheme]]:
        """Spell the keys of `schemes` as `Rules` reads them, the strongest first."""
        return ((EXPRESSION + key.removeprefix(_WITH), each) for key, each in self.schemes.items())

    def modules(self, folder: Folder) -> dict[str, Parts]:
        names = module_names(folder)
        self._rules = Rules(self.rules(names))
        self._rules.match(names)
        self._strays = set(self._rules.strays)
        return super().modules(folder)

    def grouping(self, parts: Parts) -> Grouping:
        """Fit the first rule that matches. One for vLLM's names, such as qkv_proj, matches no
        stored module, so the tensors must show where it applies."""
        own = next(iter(self._rules.of(parts.owner)), self._default)
        strays = self._strays
        try:
            grouping = self.fit(parts, own)
        except ValueError:
            others = (s for s in strays if (s.bits, s.group_size) != (own.bits, own.group_size))
            if len(groupings := self._fitting(parts, others)) != 1:
                raise
            return groupings.pop()
        if own.symmetric and self._fitting(parts, (s for s in strays if not s.symmetric)) - {
            grouping
        }:
            raise ValueError(
                "it is called symmetric and stores other zero points, which a dynamic rule that "
                "matches no module may mean. Give that rule the names of the checkpoint"
            )
        return grouping

    def _fitting(self, parts: Parts, schemes: Iterable[Scheme]) -> set[Grouping]:
        groupings = set()
        for scheme in schemes:
            with suppress(ValueError):
                groupings.add(self.fit(parts, scheme))
        return groupings


def _merged(settings: Settings, override: Settings) -> Settings:
    replaced = {_OTHER_KEYS[key]: None for key in override if key in _OTHER_KEYS}
    return {**settings, **replaced, **override}
