"""The mixture of experts: two launches for a few tokens, and four to six for any number."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from blockq_kernels import reference
from blockq_kernels.epilogue import IDENTITY
from blockq_kernels.experts import ExpertsLayout, PackedExperts
from blockq_kernels.format import ceil_div, check_tensor
from blockq_kernels.heuristics import moe as heuristics
from blockq_kernels.heuristics.moe import Step
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.ops import launch
from blockq_kernels.ops.persistent import launch_persistent
from blockq_kernels.ops.quantize_tokens import (
    quantize_routes,
    quantize_tokens,
    quantize_tokens_variant,
)
from blockq_kernels.runtime import jit
from blockq_kernels.runtime.device import describe

_SCRATCH_BYTES = 320 << 20
_SORT_THREADS = 1024
_SORT_BYTES = 16  # for each expert
_MOST_SORT_CTAS = 32
_SUM_THREADS = 128
_SUM_BYTES = 16 * _SUM_THREADS  # of each part, for one CTA
_RELAY_CTAS = 1  # for `pdl_relay` of `cuda/ptx/sm80.cuh`


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: PackedExperts,
    expert_map: Tensor | None = None,
) -> Tensor:
    """For each row of `x`, the weighted sum of the experts that its row of `ids` names.

    `expert_map` gives each id's place in `experts`. An id that has none, such as -1, adds nothing.
    Experts that are packed for 8-bit activations multiply a large batch in INT8.
    """
    layout, device = experts.layout, experts.up.device
    check_tensor("x", x, (x.shape[0], layout.up.columns), (layout.up.scale_dtype,), device)
    routes = (x.shape[0], layout.top_k)
    check_tensor("ids", ids, routes, (torch.int32, torch.int64), device)
    check_tensor("weights", weights, routes, (torch.float32, x.dtype), device)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (expert_map.numel(),), (torch.int32,), device)
    return torch.ops.blockq.moe.default(
        *(x, ids, weights, expert_map),
        *(experts.up, experts.down, experts.up_bias, experts.down_bias, experts.input_orders),
        layout.key,
    )


def prepare_experts(experts: PackedExperts) -> None:
    """Load a layer's kernels, as `prepare` does for a matrix."""
    layout, up = experts.layout, experts.up
    if up.is_cuda:
        for bits in {16, layout.up.activation_bits}:
            plan_for(layout.key, len(up), layout.up.scale_dtype, up.get_device(), bits)
        torch.cuda.current_stream(up.device).synchronize()


@dataclass(frozen=True)
class Plan:
    """Every kernel that one layer of experts can need at one width of activations, loaded."""

    kernels: dict[Step, jit.Kernel]
    tilings: dict[Step, Tiling]
    group_sizes: tuple[int, ...]
    activation_bits: int


@cache
def plan_for(
    layout_key: str, experts: int, dtype: torch.dtype, index: int, activation_bits: int
) -> Plan:
    layout, gpu = ExpertsLayout.from_key(layout_key), describe(index)
    tilings = heuristics.choose_tilings(layout, gpu, activation_bits)
    variants = moe_variants(layout, experts, tilings, dtype)
    kernels = launch.load_kernels(list(variants.values()), dtype, index)
    sizes = heuristics.group_sizes(gpu, activation_bits)
    return Plan(dict(zip(variants, kernels, strict=True)), tilings, sizes, activation_bits)


def moe_variants(
    layout: ExpertsLayout, experts: int, tilings: dict[Step, Tiling], dtype: torch.dtype
) -> dict[Step, jit.Variant]:
    """Every kernel of the layer, for activations of `dtype`."""
    routes_per_row = 1 if layout.reordered else layout.top_k
    variants = {}
    for (name, size), tiling in tilings.items():
        is_up = name == "moe_up"
        matrix, epilogue = (layout.up, layout.epilogue) if is_up else (layout.down, IDENTITY)
        more = {
            "moe_up": {"kRoutesPerRow": routes_per_row, "kGathered": tiling.can_gather},
            "moe_down_sum": {"kTopK": layout.top_k},
        }.get(name, {})
        variants[name, size] = launch.gemm_variant(name, matrix, tiling, dtype, epilogue, **more)
        if tiling.activation_bits == 8:
            spread = routes_per_row if is_up else 0
            variants[f"{name} input", size] = quantize_tokens_variant(matrix, dtype, spread)
        elif is_up and not tiling.can_gather:
            threads = launch.token_threads(ceil_div(matrix.columns, 2))  # for two passes
            variants["moe_scatter", size] = launch.variant(
                "moe_scatter", threads, kColumns=matrix.columns, kRoutesPerRow=routes_per_row
            )
        if name == "moe_down":
            cta = (_SORT_THREADS, _SORT_BYTES * (experts + 1))
            variants["moe_sort", size] = launch.variant("moe_sort", *cta, kTokens=size)
    summing = {"kActivationType": launch.type_constant(dtype), "kTopK": layout.top_k}
    (bits,) = {tiling.activation_bits for tiling in tilings.values()}
    part_bytes = launch.PART_TYPES[bits].itemsize
    variants["moe_sum", 1] = launch.variant(
        "moe_sum", _SUM_THREADS, kPartBytes=part_bytes, **summing
    )
    if layout.reordered:
        variants["reorder", 1] = launch.reorder_variant(layout.up, layout.top_k)
    return variants


def _moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    input_orders: Tensor | None,
    layout: str,
) -> Tensor:
    tensors = (up, down, up_bias, down_bias)
    experts = PackedExperts(*tensors, ExpertsLayout.from_key(layout), input_orders)
    if len(x) == 0 or len(up) == 0 or (expert_map is not None and len(expert_map) == 0):
        return x.new_zeros(x.shape)
    id_count = len(up if expert_map is None else expert_map)
    allows_int8 = experts.layout.up.activation_bits == 8
    int8 = allows_int8 and heuristics.multiplies_in_int8(ids.numel(), id_count)
    return (_on_gpu if x.is_cuda else reference.moe)(x, ids, weights, experts, expert_map, int8)


def _on_gpu(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: PackedExperts,
    expert_map: Tensor | None,
    int8: bool = False,
) -> Tensor:
    layout = experts.layout
    plan = plan_for(layout.key, len(experts.up), x.dtype, x.get_device(), 8 if int8 else 16)
    y = x.new_empty(x.shape)
    if ids.dtype != torch.int32:
        ids = ids.clamp(-1, (1 << 31) - 1).int()  # a stray must not wrap into range
    batch = (y, launch.in_aligned_rows(x), ids.contiguous(), weights.float().contiguous())
    expert_map = None if expert_map is None else expert_map.contiguous()
    # For a column of a route: its hidden value and any code, its part and any code or copy of x.
    inner_bytes, outer_bytes = (3, 3) if int8 else (2, 4)
    outer_bytes += 2 if layout.reordered else 0
    token_bytes = layout.top_k * (
        layout.down.columns * inner_bytes + layout.down.rows * outer_bytes
    )
    step = ceil_div(len(x), ceil_div(len(x) * token_bytes, _SCRATCH_BYTES))
    if step == len(x):
        _launch(*batch, expert_map, experts, plan)
    else:
        # vLLM profiles only its largest batch, and a smaller one may have larger chunks.
        x.new_empty(_SCRATCH_BYTES, dtype=torch.uint8)
        for y_part, x_part, ids_part, weights_part in zip(
            *(t.split(step) for t in batch), strict=True
        ):
            _launch(y_part, x_part, ids_part, weights_part, expert_map, experts, plan)
    return y


def _launch(
    y: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    experts: PackedExperts,
    plan: Plan,
) -> None:
    layout, local, routes = experts.layout, len(experts.up), ids.numel()
    id_count = local if expert_map is None else len(expert_map)
    routing = (ids, expert_map, id_count, local)
    up = (experts.up, experts.up_bias, layout.up.rows)
    down = (experts.down, experts.down_bias, layout.down.rows)
    input_weights, output_weights = (weights, None) if layout.weigh_input else (None, weights)
    int8 = plan.activation_bits == 8
    direct = not int8 and heuristics.runs_direct(len(x), layout.top_k, id_count)
    size = 1 if direct else heuristics.group_size(routes, id_count, plan.group_sizes)

    def run(name: str, ctas: int, *arguments: Any) -> None:
        plan.kernels[name, size].launch(ctas, *arguments)

    def row_tiles(name: str, rows: int) -> int:
        return ceil_div(rows, plan.tilings[name, size].rows)

    if layout.reordered:
        x = launch.reorder(x, plan.kernels["reorder", 1], experts.input_orders, routes, routing)
    # The columns that pad a row to 16 bytes are multiplied too, so they must be finite.
    stride = ceil_div(layout.down.columns, 8) * 8
    hidden = (x.new_empty if stride == layout.down.columns else x.new_zeros)(routes, stride)
    if direct:
        ctas = routes * row_tiles("moe_up", layout.up.rows) + _RELAY_CTAS
        run("moe_up", ctas, *routing, None, None, routes, *up, x, input_weights, hidden, stride)
        ctas = len(y) * row_tiles("moe_down_sum", layout.down.rows)
        run("moe_down_sum", ctas, *routing, *down, hidden, output_weights, y)
        return

    count = heuristics.most_groups(routes, local, size)
    order, places, groups = ids.new_empty(routes), ids.new_empty(routes), ids.new_empty(count, 3)
    ctas = min(ceil_div(routes, _SORT_THREADS), _MOST_SORT_CTAS)
    run("moe_sort", ctas, *routing, routes, order, places, groups, count)

    width = layout.down.rows
    parts = x.new_empty(routes, x.shape[1], dtype=launch.PART_TYPES[plan.activation_bits])
    kernel, tiling = plan.kernels["moe_up", size], plan.tilings["moe_up", size]
    scales = input_weights
    if int8:
        x, scales = quantize_routes(x, plan.kernels["moe_up input", size], places, input_weights)
    elif not tiling.can_gather:
        in_order = parts.view(x.dtype).view(-1, x.shape[1])[:routes]  # in memory that is idle
        scales = None if input_weights is None else torch.empty_like(input_weights)
        run("moe_scatter", len(x), x, places, input_weights, in_order, scales)
        x = in_order
    if tiling.is_persistent:
        launch_persistent(kernel, tiling, up, (x, scales), hidden, groups)
    else:
        ctas = count * row_tiles("moe_up", layout.up.rows) + _RELAY_CTAS
        through_up = (*up, launch.as_input(x, tiling), scales, hidden, stride)
        kernel.launch(ctas, *routing, order, groups, count, *through_up)

    kernel, tiling = plan.kernels["moe_down", size], plan.tilings["moe_down", size]
    if int8:
        hidden, scales = quantize_tokens(hidden, plan.kernels["moe_down input", size], _RELAY_CTAS)
    if tiling.is_persistent:
        launch_persistent(kernel, tiling, down, (hidden, scales), parts, groups)
    else:
        ctas = count * row_tiles("moe_down", width) + _RELAY_CTAS
        kernel.launch(ctas, groups, count, *down, launch.as_input(hidden, tiling), parts, scales)

    ctas = len(y) * ceil_div(width * parts.element_size(), _SUM_BYTES)
    plan.kernels["moe_sum", 1].launch(ctas, places, parts, output_weights, y, width)


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


launch.define("moe", cuda=_moe, cpu=_moe, fake=_fake)
