"""What an export holds in more bytes than the checkpoint did, and why."""

from collections import defaultdict
from dataclasses import dataclass, field

from vllm_blockq.checkpoint import ranges

_MOST_NAMED = 4


@dataclass
class _Entry:
    names: list[str] = field(default_factory=list)
    before: int = 0
    after: int = 0


class Growth:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = defaultdict(_Entry)

    def add(self, name: str, cause: str, before: int, after: int) -> None:
        entry = self._entries[cause]
        entry.names.append(name)
        entry.before += before
        entry.after += after

    def lines(self) -> list[str]:
        """Give a line for each cause, the costliest first."""
        entries = sorted(self._entries.items(), key=lambda pair: pair[1].before - pair[1].after)
        return [
            f"{_some(entry.names)}: from {in_units(entry.before)} to {in_units(entry.after)}. {why}"
            for why, entry in entries
        ]


def in_units(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size:,} bytes"


def _some(names: list[str]) -> str:
    folded = list(ranges.fold(dict.fromkeys(names)))
    more = sum(map(ranges.count, folded[_MOST_NAMED:]))
    return ", ".join(folded[:_MOST_NAMED]) + (f" and {more:,} more" if more else "")
