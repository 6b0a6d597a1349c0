"""Every kernel that one layer of experts can need, compiled and loaded at once."""

import math
import struct
from dataclasses import dataclass
from functools import cache

import torch

from blockq_kernels import expert_tiles, jit
from blockq_kernels.device import describe
from blockq_kernels.experts import FUNCTIONS, ExpertsLayout
from blockq_kernels.ops.plan import load_kernels, product_variant
from blockq_kernels.tiles import Tiling

SUM_THREADS = 128
SUM_COLUMNS = 512
_SORT_THREADS = 1024

Step = tuple[str, int]  # a kernel's name, and the routes in its groups: 1 where there is no sort


@dataclass(frozen=True)
class ExpertsPlan:
    kernels: dict[Step, jit.Kernel]
    tilings: dict[Step, Tiling]


@cache
def experts_plan_for(layout: ExpertsLayout, experts: int, index: int) -> ExpertsPlan:
    gpu = describe(index)
    variants = expert_variants(layout, experts)
    if variants["moe_sort", 8].shared_bytes > gpu.shared_bytes:
        raise ValueError(f"this GPU can sort {gpu.shared_bytes // 12 - 1} experts, not {experts}")
    kernels = load_kernels(list(variants.values()), layout.up.dtype, index)
    return ExpertsPlan(dict(zip(variants, kernels, strict=True)), _tilings(layout))


def expert_variants(layout: ExpertsLayout, experts: int) -> dict[Step, jit.Variant]:
    activation = layout.activation
    top_k, dtype = ("kTopK", layout.top_k), ("kBfloat16", layout.up.dtype == torch.bfloat16)
    up_constants = (
        top_k,
        ("kFunction", FUNCTIONS.index(activation.function)),
        ("kGated", activation.gated),
        ("kLimitBits", _bits(math.inf if activation.limit is None else activation.limit)),
        ("kAlphaBits", _bits(activation.alpha)),
        ("kBetaBits", _bits(activation.beta)),
    )
    matrices = {
        "moe_up": (layout.up, up_constants),
        "moe_down": (layout.down, ()),
        "moe_down_sum": (layout.down, (top_k,)),
    }
    variants = {
        (name, size): product_variant(name, matrices[name][0], tiling, matrices[name][1])
        for (name, size), tiling in _tilings(layout).items()
    }
    summing = (
        dtype,
        top_k,
        ("kThreads", SUM_THREADS),
        ("kThreadColumns", SUM_COLUMNS // SUM_THREADS),
    )
    for size in expert_tiles.GROUP_SIZES:
        sorting = (dtype, ("kTokens", size), ("kThreads", _SORT_THREADS))
        variants["moe_sort", size] = jit.Variant(
            "moe_sort", sorting, _SORT_THREADS, 12 * experts + 4
        )
        variants["moe_sum", size] = jit.Variant("moe_sum", summing, SUM_THREADS)
    return variants


def _tilings(layout: ExpertsLayout) -> dict[Step, Tiling]:
    tilings = {}
    if expert_tiles.runs_direct(1, layout.top_k, 1):
        tilings["moe_up", 1] = expert_tiles.direct_up_tiling(layout.up)
        tilings["moe_down_sum", 1] = expert_tiles.direct_down_tiling(layout.down, layout.top_k)
    for size in expert_tiles.GROUP_SIZES:
        tilings["moe_up", size] = expert_tiles.grouped_tiling(layout.up, size)
        tilings["moe_down", size] = expert_tiles.grouped_tiling(layout.down, size)
    return tilings


def _bits(value: float) -> int:
    """A float as the integer that a kernel's constants can carry."""
    return struct.unpack("i", struct.pack("f", value))[0]
