"""Which modules are quantized, and to what format. Every host asks here."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from blockq_kernels.format import Format
from vllm_blockq.modules import HEAD, TABLES, Module, Role, stays_float
from vllm_blockq.recipe import FLOAT_BITS, Recipe

logger = logging.getLogger(__name__)

Plan = dict[str, Format | None]  # by module; None is float

WIDEST_CORRECTED = 6  # an 8-bit table has next to nothing to win back

_SPLIT_LAYER = "a layer that vLLM fuses", "Skip all of these modules or none"
_SPLIT_EXPERTS = (
    "a layer of experts",
    "Skip all of a layer's experts or none, and give them one format for gate and up, and one for "
    "down",
)
_SPLIT_TABLE = (
    "a tied table",
    f"Patterns call a tied head {HEAD}. Name both, or set embedding_bits to 16 for a float table",
)


def plan(modules: Iterable[Module], recipe: Recipe, *, tied: bool, has_head: bool = True) -> Plan:
    """Give each module its format, and refuse patterns that split what runs as one.

    The parts of a fused linear layer may differ in format, if none of them is float.
    A host may ask for one layer at a time. `tied` is whether the model's config makes the embedding
    its head, which is known before any weight is read: a second, stored head changes no format.
    A pooling model may have a tied config and no head, which patterns then may name, but need not.
    """
    formats: Plan = {}
    groups: dict[tuple[str, Role], Plan] = defaultdict(dict)
    for module in modules:
        formats[module.name] = _format(module, recipe, tied)
        groups[module.group, module.role][module.name] = formats[module.name]
    embeddings = (name for (_, role), g in groups.items() if role is Role.EMBEDDING for name in g)
    if tied and (table := next(embeddings, None)):  # not a later one, as Gemma has for each layer
        has_head |= any(fnmatchcase(HEAD, each) for each in (*recipe.skip, *recipe.overrides))
        formats[HEAD] = _format(Module(HEAD if has_head else table, Role.EMBEDDING), recipe, tied)
        _require_one({name: formats[name] for name in (table, HEAD)}, *_SPLIT_TABLE)
    for (group, role), members in groups.items():
        if role is Role.LINEAR:
            _require_all_or_none(members, *_SPLIT_LAYER)
        else:
            _require_one(members, *_SPLIT_EXPERTS)
            downs = groups.get((group, Role.EXPERT_DOWN), {})
            _require_all_or_none(members | downs, *_SPLIT_EXPERTS)
    return formats


def check_patterns(recipe: Recipe, formats: Plan, others: Collection[str] = ()) -> None:
    """Refuse a pattern that has no effect. `others` are the modules that are no matrices."""
    for pattern in recipe.skip:
        _require_match("skip", pattern, {*formats, *others}, "module")
    quantized = [name for name, format in formats.items() if format]
    for pattern in recipe.overrides:
        _require_match("overrides", pattern, quantized, "quantized module")


def check_options(recipe: Recipe, changing: Collection[str]) -> None:
    """Refuse patterns that reach past the float tables and the FP8 beside another tool's codes."""
    for pattern in (*recipe.skip, *recipe.overrides):
        if not any(fnmatchcase(module, pattern) for module in changing):
            raise ValueError(
                f"The blockq pattern {pattern!r} matches no float embedding or head, nor a module "
                "that blockq would quantize, and the checkpoint's own codes stay as they are. "
                "Remove the pattern."
            )
    if not changing and recipe not in (Recipe(), Recipe(embedding_bits=FLOAT_BITS)):
        logger.warning("blockq: the options have no effect, as the tables are quantized already.")
    elif recipe.symmetric or recipe.model_fields_set & {"bits", "block_size"}:
        logger.warning(
            "blockq: the checkpoint's own codes stay as they are. The options apply only to the "
            "modules that blockq quantizes, such as a float table."
        )


def _format(module: Module, recipe: Recipe, tied: bool) -> Format | None:
    name, is_table = module.name, module.role in TABLES
    name = HEAD if tied and module.role is Role.HEAD else name
    matches = sorted(pattern for pattern in recipe.overrides if fnmatchcase(name, pattern))
    if len(matches) > 1:
        raise ValueError(
            f"The blockq overrides {matches[0]!r} and {matches[1]!r} both match {name}. "
            "Narrow them so that each module has at most one."
        )
    bits = recipe.table_bits if is_table else recipe.bits
    if bits == FLOAT_BITS or stays_float(name) or any(fnmatchcase(name, p) for p in recipe.skip):
        return None
    changes = recipe.overrides[matches[0]].model_dump(exclude_none=True) if matches else {}
    format = replace(Format(bits, recipe.block_size, recipe.symmetric), **changes)
    is_head = module.role is Role.HEAD or (is_table and tied)
    if is_head and recipe.embedding_rank and format.bits <= WIDEST_CORRECTED:
        return replace(format, symmetric=True, rank=recipe.embedding_rank)
    return format


def _require_one(formats: Mapping[str, Format | None], whole: str, advice: str) -> None:
    example = {format: name for name, format in reversed(list(formats.items()))}
    if len(example) > 1:
        split = "; ".join(f"{n} gets {f or 'float'}" for n, f in formats.items() if example[f] == n)
        raise ValueError(f"The blockq patterns split {whole}: {split}. {advice}.")


def _require_all_or_none(formats: Plan, whole: str, advice: str) -> None:
    if None in formats.values():
        _require_one(formats, whole, advice)


def _require_match(option: str, pattern: str, modules: Collection[str], kind: str) -> None:
    if not any(fnmatchcase(module, pattern) for module in modules):
        example = f", such as {max(modules)!r}" if modules else ""
        raise ValueError(
            f"The pattern {pattern!r} in the blockq option {option} matches no {kind}. "
            f"Write a glob over whole module names{example}, or remove it."
        )
