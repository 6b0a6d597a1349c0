"""What each operator means, in plain PyTorch. This is also the CPU path."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels import folding
from blockq_kernels.epilogue import IDENTITY, Epilogue
from blockq_kernels.experts import PackedExperts
from blockq_kernels.format import Correction, Fields, QuantizedMatrix, check_type, row_chunks
from blockq_kernels.layout import (
    STRIP_ROWS,
    Layout,
    PackedMatrix,
    column_order_of,
    correction_of,
    read_rows,
)
from blockq_kernels.rope import Angles, Rope
from blockq_kernels.router import Router


def dequantize(matrix: QuantizedMatrix) -> Tensor:
    """The [N, K] weights, each an exact product rounded once to the type of the scales.

    A correction is then added in float32, and the sum is rounded again.
    """
    check_type("matrix", matrix, QuantizedMatrix)
    weight = matrix.scales.new_empty(matrix.rows, matrix.columns)
    for rows in row_chunks(matrix.rows, matrix.columns, matrix.device):
        weights = _weights(matrix.fields(rows), Layout.of(matrix))
        weight[rows] = _finished(weights, rows, matrix.correction, matrix.column_order)
    return weight


def linear(
    x: Tensor,
    weight: PackedMatrix,
    bias: Tensor | None,
    epilogue: Epilogue = IDENTITY,
    int8: bool = False,
) -> Tensor:
    """`epilogue(x @ weight.T + bias)`, in float32 and rounded once. Gate rows precede up rows."""
    if epilogue != IDENTITY:
        branches = linear(x.float(), weight, bias, int8=int8).chunk(epilogue.branches, -1)
        return apply_epilogue(epilogue, *branches).to(x.dtype)
    layout, wide_x, correction = weight.layout, x.float(), correction_of(weight)
    if layout.format.reordered:
        wide_x = wide_x[..., column_order_of(weight.data, layout)]
    if correction:
        along, shift = wide_x @ correction.right.float().T, wide_x @ correction.mean.float()
    if int8:
        codes, token_scales = folding.quantize_tokens(wide_x, layout.format)
    y = x.new_empty(*x.shape[:-1], layout.rows)
    for rows in row_chunks(layout.rows, layout.columns, x.device, STRIP_ROWS):
        if int8:
            folded, row_scales = folding.fold_rows(weight, rows)
            acc = (codes @ folded.T).mul_(row_scales).mul_(token_scales)
        else:
            fields = read_rows(weight, rows)
            acc = wide_x @ _weights(replace(fields, global_scales=None), layout).float().T
            if fields.global_scales is not None:  # which wait for the sums, so no weight is rounded
                acc *= fields.global_scales
        if correction:
            acc += along @ correction.left[rows].float().T + shift[..., None]
        y[..., rows] = acc if bias is None else acc + bias[rows]
    return y


def embedding(ids: Tensor, table: PackedMatrix) -> Tensor:
    """The rows at `ids`. As in ONNX Runtime, -N to -1 wrap and other strays give zeros."""
    layout, ids = table.layout, ids.long()
    found = (ids >= -layout.rows) & (ids < layout.rows)
    rows = ids % layout.rows
    strips, strip_of_id = (rows // STRIP_ROWS).unique(return_inverse=True)
    if len(strips) == 0:
        return table.data.new_empty(*ids.shape, layout.columns, dtype=layout.scale_dtype)
    height = len(strips) * STRIP_ROWS
    data = torch.cat([table.data[strips], table.data[layout.strips :]])
    touched = PackedMatrix(data, replace(layout, rows=height))
    weights = _weights(read_rows(touched, slice(0, height)), layout)
    order = column_order_of(data, touched.layout) if layout.format.reordered else None
    picks = strip_of_id * STRIP_ROWS + rows % STRIP_ROWS
    weights = _finished(weights[picks], picks, correction_of(touched), order)
    return torch.where(found[..., None], weights, 0)


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: PackedExperts,
    expert_map: Tensor | None,
    int8: bool = False,
) -> Tensor:
    """Each token's weighted sum of experts, in float32, rounded after the epilogue and last."""
    layout, y = experts.layout, torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    places = range(len(experts.up)) if expert_map is None else expert_map.tolist()
    for id in ids.unique().tolist():
        if not (0 <= id < len(places) and 0 <= places[id] < len(experts.up)):
            continue
        expert = places[id]
        up_bias, down_bias = (
            None if bias is None else bias[expert] for bias in (experts.up_bias, experts.down_bias)
        )
        tokens, slots = (ids == id).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None].float()
        inputs = x[tokens].float()
        if experts.input_orders is not None:
            inputs = inputs[:, experts.input_orders[expert]]
        acc = linear(inputs, PackedMatrix(experts.up[expert], layout.up), None, int8=int8)
        acc = acc * (weight if layout.weigh_input else 1) + (0 if up_bias is None else up_bias)
        branches = acc.unflatten(-1, (-1, layout.epilogue.branches)).unbind(-1)
        hidden = apply_epilogue(layout.epilogue, *branches).to(x.dtype).float()
        down = PackedMatrix(experts.down[expert], layout.down)
        outputs = linear(hidden, down, down_bias, int8=int8)
        if int8:  # whose own error is ten times that of this
            outputs = outputs.bfloat16().float()
        y.index_add_(0, tokens, outputs * (1 if layout.weigh_input else weight))
    return y.to(x.dtype)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual`, and that sum. Each is rounded once."""
    total, gains = (x.float() + residual).contiguous(), weight.float() + zero_centered
    return F.rms_norm(total, weight.shape, gains, epsilon).to(x.dtype), total.to(x.dtype)


def rope(
    heads: Rope, qkv: Tensor, angles: Angles, norm_weights: tuple[Tensor, Tensor] | None = None
) -> list[Tensor]:
    """The queries, keys and values as [token, head, column], each rounded once."""
    *turned, values = qkv.view(-1, sum(heads.heads), heads.head_size).split(heads.heads, 1)
    rows = slice(None) if angles.positions is None else angles.positions
    cosines, sines = (table[rows].float()[:, None] for table in angles[:2])
    pairs, axis = ((-1, 2), -1) if heads.interleaved else ((2, -1), -2)
    if not heads.angle_per_column:
        cosines, sines = (torch.stack([each, each], axis).flatten(-2) for each in (cosines, sines))
    for index, each in enumerate(turned):
        x = each.float()
        if norm_weights:
            x = F.rms_norm(x, x.shape[-1:], norm_weights[index].float(), heads.epsilon)
        first, second = x[..., : heads.rotated].unflatten(-1, pairs).unbind(axis)
        partners = torch.stack([-second, first], axis).flatten(-2)
        rotated = x[..., : heads.rotated] * cosines + partners * sines
        turned[index] = torch.cat([rotated, x[..., heads.rotated :]], -1).to(qkv.dtype)
    return [*turned, values]


def route(
    router: Router, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts, best first."""

    def best(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[:, :count]

    logits = x.float() @ weight.float().T
    logits = logits.to(x.dtype).float() if router.rounds_logits else logits
    scores = logits.softmax(-1) if router.softmax else logits.sigmoid()
    groups = (scores if bias is None else scores + bias).unflatten(-1, (router.groups, -1))
    merits = groups.topk(1 if bias is None else 2).values.sum(-1)
    outside = torch.full_like(merits, -torch.inf).scatter(1, best(merits, router.top_groups), 0)
    ids = best((groups + outside[..., None]).flatten(1), router.top_k)
    weights = scores.gather(1, ids)
    if router.renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * router.scale, ids.int()


def apply_epilogue(epilogue: Epilogue, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """The outputs, from the float32 accumulators of each branch."""
    limit = torch.inf if epilogue.limit is None else epilogue.limit
    if epilogue.function != "limited_silu":
        gate = gate.clamp(max=limit)
    match epilogue.function:
        case "silu":
            gate = gate * (epilogue.alpha * gate).sigmoid()
        case "limited_silu":
            gate = (gate * (epilogue.alpha * gate).sigmoid()).clamp(max=limit)
        case "gelu":
            gate = F.gelu(gate)
        case "gelu_tanh":
            gate = F.gelu(gate, approximate="tanh")
        case "squared_relu":
            gate = gate.relu().square()
    return gate if up is None else gate * (up.clamp(-limit, limit) + epilogue.beta)


def _weights(fields: Fields, layout: Layout) -> Tensor:
    weights = fields.steps(layout.format).mul_(fields.whole_scales()[..., None])
    return weights.to(layout.scale_dtype).flatten(1)[:, : layout.columns]


def _finished(
    weights: Tensor, rows: slice | Tensor, correction: Correction | None, order: Tensor | None
) -> Tensor:
    """From the weights that some rows' codes stand for, to those rows of the matrix."""
    if correction:
        # Products of 16-bit floats are exact in float32, so this order fixes every bit.
        total, left = weights.float() + correction.mean.float(), correction.left[rows].float()
        for index, direction in enumerate(correction.right.float()):
            total += left[..., index, None] * direction
        weights = total.to(weights.dtype)
    return weights if order is None else weights[..., order.argsort()]
