"""Spending a size on formats: what each module may take, and the choice that loses least."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product

import torch

from blockq_kernels.format import BLOCK_SIZES, WIDTHS, Format, ceil_div
from vllm_blockq.convert.checkpoint_source import CheckpointSource
from vllm_blockq.convert.driver import plan_conversion
from vllm_blockq.convert.forecast import Forecast
from vllm_blockq.modules import Role
from vllm_blockq.plan import Plan, plan
from vllm_blockq.recipe import Recipe

Harms = Mapping[str, Mapping[Format, float]]  # a module's KL divergence in each format

_STEPS = 1 << 17  # that the spare bytes are counted in. Each group wastes at most one.


@dataclass(frozen=True)
class _Group:
    """Weights that share a format, so that they run as one GEMM."""

    weights: list[str]  # as a plan names them
    modules: list[str]  # as they are stored
    sizes: dict[Format, int]


class Budget:
    """Making one refuses a size that cannot be met."""

    def __init__(self, source: CheckpointSource, recipe: Recipe, size: int) -> None:
        if "bits" in recipe.model_fields_set:
            raise ValueError(
                "--target-size chooses each module's bits. Leave out --bits, or fix some modules' "
                "with --overrides."
            )
        self._size, planned = size, plan_conversion(source, recipe)
        self._default = {weight.name: planned[weight.name] for weight in source.weights.values()}
        self._forecast = Forecast(source)
        self._groups = list(self._find_groups(source, recipe))
        self.candidates = {name: list(g.sizes) for g in self._groups for name in g.modules}
        self._spare_bytes(self._groups)

    def spend(self, harms: Harms) -> Plan:
        """A group that no sample reaches keeps the recipe's format: nothing tells what it needs."""
        groups = [g for g in self._groups if any(module in harms for module in g.modules)]
        options = [
            [
                (size, sum(harms[module][format] for module in group.modules if module in harms))
                for format, size in group.sizes.items()
            ]
            for group in groups
        ]
        chosen = least_harm(options, self._spare_bytes(groups))
        formats = (list(group.sizes)[number] for group, number in zip(groups, chosen, strict=True))
        return self._plan_with(groups, list(formats))

    def _spare_bytes(self, groups: Sequence[_Group]) -> int:
        """Count what is left when these take their smallest formats."""
        smallest = [min(group.sizes, key=group.sizes.__getitem__) for group in groups]
        least = self._forecast.total_bytes(self._plan_with(groups, smallest))
        if least > self._size:
            raise ValueError(
                f"The model does not fit in {self._size:,} bytes. With these options the least is "
                f"--target-size {ceil_div(least, 10_000) / 100:.2f}MB."
            )
        return self._size - least

    def _plan_with(self, groups: Sequence[_Group], formats: Sequence[Format]) -> Plan:
        pairs = zip(groups, formats, strict=True)
        return self._default | {name: format for group, format in pairs for name in group.weights}

    def _find_groups(self, source: CheckpointSource, recipe: Recipe) -> Iterator[_Group]:
        members: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for tensor, weight in source.weights.items():
            # Each more format in a fused layer costs a launch, so only an override splits one.
            patterns = recipe.overrides if weight.role is Role.LINEAR else ()
            own = [pattern for pattern in patterns if fnmatchcase(weight.name, pattern)]
            if self._default[weight.name]:
                members[weight.group, weight.role.name, *own].append(tensor)
        variants = _variants_of(recipe)
        for tensors in members.values():
            formats = _formats_of(source, tensors, variants)
            yield _Group(
                [source.weights[tensor].name for tensor in tensors],
                [name for t in tensors for name, *_ in self._forecast.modules_of(t, formats[0])],
                {f: sum(self._forecast.bytes_of(t, f) for t in tensors) for f in formats},
            )


def _variants_of(recipe: Recipe) -> list[Recipe]:
    """Vary what the user has left open. Patterns and the tables' rules then hold as ever."""
    sizes = [recipe.block_size] if "block_size" in recipe.model_fields_set else BLOCK_SIZES
    return [
        recipe.model_copy(update={"bits": bits, "block_size": size, "symmetric": symmetric})
        for bits, size, symmetric in product(WIDTHS, sizes, sorted({recipe.symmetric, True}))
    ]


def _formats_of(
    source: CheckpointSource, tensors: Collection[str], variants: Sequence[Recipe]
) -> list[Format]:
    weights, formats = [source.weights[tensor] for tensor in tensors], []
    for recipe in variants:
        with suppress(ValueError):  # an override for one expert, which the others must match
            planned = plan(weights, recipe, tied=source.config_ties, has_head=source.has_head)
            formats.append(planned[weights[0].name])
    return [format for format in dict.fromkeys(formats) if format]


def least_harm(groups: Sequence[Sequence[tuple[int, float]]], spare: int) -> list[int]:
    """Pick one (bytes, harm) of each group, within `spare` bytes over the smallest: a knapsack."""
    extras = [[size - min(group)[0] for size, _ in group] for group in groups]
    step = max(ceil_div(min(spare, sum(map(max, extras))), _STEPS), 1)
    costs = [[ceil_div(extra, step) for extra in group] for group in extras]
    room = min(spare // step, sum(map(max, costs)))
    best, picks = torch.zeros(room + 1, dtype=torch.float64), []  # for each number of steps
    for group, own_costs in zip(groups, costs, strict=True):
        totals = best.new_full((len(group), room + 1), torch.inf)
        for total, (_, harm), cost in zip(totals, group, own_costs, strict=True):
            total[cost:] = best[: max(room + 1 - cost, 0)] + harm
        best, pick = totals.min(0)
        picks.append(pick.byte())
    chosen = []
    for pick, own_costs in zip(reversed(picks), reversed(costs), strict=True):
        chosen.append(int(pick[room]))
        room -= own_costs[chosen[-1]]
    return chosen[::-1]
