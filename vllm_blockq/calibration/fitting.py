"""Choosing codes a layer at a time, on the inputs that the layers before it really give.

Each matrix is first moved part of the way to the one that would give the float model's outputs from
the quantized model's inputs. Then it is rounded with error feedback.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from blockq_kernels.quantizers.feedback import Feedback
from blockq_kernels.quantizers.low_rank import quantize_corrected
from blockq_kernels.slicing import stack, take_rows
from vllm_blockq.calibration.layered import SHELL, Batch, memory_of
from vllm_blockq.calibration.student import Slot, Student, Values
from vllm_blockq.calibration.tracing import Trace, inputs_of

_REFIT = 0.5  # all the way would fit the samples' noise
_LEAST_SENSITIVITY = 0.1  # of the mean, as one pass gives a rough estimate
_HUGE = 10  # times the median token's squared length, in the residual stream
_FIRST_TOKEN = 30  # times the least sensitivity
_RUN_TOKENS = 4096  # that are widened to float32 at once
_RARE = 0.25  # an expert with fewer routes than this for each column is left as it is
_HELD_OUT = 8  # one in so many of an expert's tokens judges its result
# Experts are rounded together while their scratch fits in this share of a GPU, or a CPU's bytes.
_GPU_SHARE, _CPU_BYTES = 0.125, 1 << 27
_SCRATCH_BYTES = 32  # for each weight and each second moment

Matrices = dict[str, QuantizedMatrix]


@dataclass(frozen=True)
class Inputs:
    """A matrix's input in both models, as [token, K]."""

    quantized: Tensor
    original: Tensor
    missed: Tensor | None = None  # [token, N]: what its output should add, if not its own drift

    def __getitem__(self, tokens: Tensor) -> "Inputs":
        return self._map(lambda each: each[tokens])

    def weighed(self, weights: Tensor) -> "Inputs":
        return self._map(lambda each: each * weights[:, None].to(each.dtype))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        missed = None if self.missed is None else change(self.missed)
        return Inputs(change(self.quantized), change(self.original), missed)


@dataclass(frozen=True)
class Routes:
    """Some of an expert's tokens, and their weights."""

    tokens: Tensor
    weights: Tensor

    def __getitem__(self, places: Tensor | slice) -> "Routes":
        return Routes(self.tokens[places], self.weights[places])

    def split(self) -> tuple["Routes", "Routes"]:
        """Give those to fit to, and those that judge. A mask would wait for the device."""
        held_out = self[::_HELD_OUT]
        rest = torch.arange(len(self.tokens) - len(held_out.tokens), device=self.tokens.device)
        return self[rest + rest // (_HELD_OUT - 1) + 1], held_out


def fit_head(student: Student, values: Values, last_hidden: Sequence[Tensor]) -> Matrices:
    """Fit the head, or the tied table, to the float model's last hidden states."""
    model = student.model
    shell, head = model.floats(SHELL), model.shell.get_output_embeddings()
    slot = next((slot for slot in student.slots[SHELL] if slot.layer.weight is head.weight), None)
    if slot is None:
        return {}
    (x,) = inputs_of(head, lambda hidden: model.logits(shell, hidden.to(model.device)), last_hidden)
    weight, hessian, plain = shell[slot.parameter], _moments(x, x), values[slot.name]
    format, dtype = plain.format, plain.scales.dtype
    if format.rank:
        return {slot.name: quantize_corrected(weight, format, model.device, dtype, hessian)}
    return {slot.name: Feedback.of_table(hessian).quantize(weight, format, dtype)}


class LayerFit:
    """One decoder layer, and the batches that have reached it in each model."""

    def __init__(
        self, student: Student, number: int, quantized: Sequence[Batch], original: Sequence[Batch]
    ) -> None:
        self._student, self._slots = student, student.slots[number]
        self._floats = floats = student.model.floats(number)
        self._quantized = Trace(student.model, number, dict(floats), quantized)
        self._original = Trace(student.model, number, floats, original)
        self._floors = _floors_of(original)
        self.rare: list[str] = []  # the modules of experts that got few tokens

    def run(self, plain: Values, sensitivities: Sequence[Mapping[str, Tensor]]) -> Matrices:
        """Fit each matrix that the layer's forward pass calls. `plain` has the formats."""
        fitted: Matrices = {}
        for group in self._original.groups(self._slots):
            if group[0].is_stack:
                fitted |= self._fit_experts(group, plain, sensitivities)
            else:
                inputs = self._inputs_of(group)
                inputs = inputs.weighed(
                    _token_weights(group, sensitivities, inputs.quantized, self._floors)
                )
                weights = {s.name: s.upright(self._floats[s.parameter]) for s in group}
                fitted |= _fit(weights, [inputs], plain)
                del inputs  # before the next are gathered
            for slot in group:
                rounded = self._student.floats_of(slot.joined(fitted))
                self._quantized.tensors[slot.parameter] = slot.assemble(rounded)
        return fitted

    def _inputs_of(self, group: list[Slot]) -> Inputs:
        """A matrix that writes to the residual stream can make up for all of that one's error."""
        layer, traces = group[0].layer, (self._quantized, self._original)
        if len(group) > 1 or not (share := self._original.share_of_stream(layer)):
            return Inputs(*(trace.inputs(layer)[0] for trace in traces))
        (x, found), (original, expected) = (trace.inputs_and_stream(layer) for trace in traces)
        return Inputs(x, original, (expected - found) / share)

    def _fit_experts(
        self, slots: list[Slot], plain: Values, sensitivities: Sequence[Mapping[str, Tensor]]
    ) -> Matrices:
        """Fit each expert to its own tokens, and keep its plain matrices where those do better."""
        layer, fitted = slots[0].layer, Matrices()
        up, down = sorted(slots, key=lambda slot: slot.parameter.endswith("down_proj"))
        activate = layer._apply_gate if layer.has_gate else layer.act_fn
        hidden, ids, shares = self._quantized.inputs(layer)[:3]
        inputs = Inputs(hidden, self._original.inputs(layer)[0])
        importance = _token_weights(slots, sensitivities, hidden, self._floors)
        shares = shares.float() / shares.float().square().mean().sqrt()
        routes = _routes_of(len(up.modules), ids, shares, importance, hidden.shape[1])
        for expert in range(len(up.modules)):
            if expert not in routes:
                self.rare += (names := up.modules[expert] + down.modules[expert])
                fitted |= {name: plain[name] for name in names}
        ups, downs = (slot.upright(self._floats[slot.parameter]) for slot in (up, down))

        def into_up(_: int, own: Routes) -> Inputs:
            return inputs[own.tokens].weighed(own.weights)

        def into_down(experts: list[int], rounded: Tensor, number: int, own: Routes) -> Inputs:
            x, expert = inputs[own.tokens], experts[number]
            bias = self._floats[f"{up.parameter}_bias"][expert] if layer.has_bias else 0
            sums = x.quantized @ rounded[number].T + bias, x.original @ ups[expert].T + bias
            return Inputs(*map(activate, sums)).weighed(own.weights)

        size = min(_experts_at_once(ups), _experts_at_once(downs))
        for start in range(0, len(routes), size):
            experts = list(routes)[start : start + size]
            own = [routes[expert].split() for expert in experts]
            modules = [up.modules[expert] for expert in experts]
            chosen, rounded = self._better(modules, ups[experts], own, into_up, plain)
            modules = [down.modules[expert] for expert in experts]
            into = partial(into_down, experts, rounded)
            fitted |= chosen | self._better(modules, downs[experts], own, into, plain)[0]
        return fitted

    def _better(
        self,
        modules: list[list[str]],
        weights: Tensor,
        routes: list[tuple[Routes, Routes]],
        inputs_of: Callable[[int, Routes], Inputs],
        plain: Values,
    ) -> tuple[Matrices, Tensor]:
        """Fit some experts' [expert, N, K]. Give each one's better matrices, and their floats."""
        taught = (inputs_of(number, own) for number, (own, _) in enumerate(routes))
        names = [name for expert in modules for name in expert]
        (whole,) = _fit({names[0]: weights}, taught, plain).values()
        old, new = (
            self._student.floats_of(each).unflatten(0, (len(modules), -1))
            for each in (stack([plain[name] for name in names]), whole)
        )
        verdicts = []
        for number, (_, held_out) in enumerate(routes):
            x = inputs_of(number, held_out)
            expected = x.original @ weights[number].T
            before, after = (
                (x.quantized @ each[number].T - expected).float().norm() for each in (old, new)
            )
            verdicts.append(after < before)
        wins = torch.stack(verdicts)

        chosen, whole = Matrices(), whole.to("cpu")
        places = torch.arange(whole.rows).view(len(modules), len(modules[0]), -1)
        for expert, own_places, has_won in zip(modules, places, wins.tolist(), strict=True):
            for name, rows in zip(expert, own_places, strict=True):
                chosen[name] = take_rows(whole, rows) if has_won else plain[name]
        return chosen, new.where(wins[:, None, None], old)


def _experts_at_once(weights: Tensor) -> int:
    _, rows, columns = weights.shape
    room = _CPU_BYTES if weights.is_cpu else _GPU_SHARE * memory_of(weights.device)
    return max(int(room / (_SCRATCH_BYTES * (rows + columns) * columns)), 1)


def _token_weights(
    slots: list[Slot], sensitivities: Sequence[Mapping[str, Tensor]], x: Tensor, floors: Tensor
) -> Tensor:
    """Give factors for the inputs. A matrix that no gradient reaches has only their floors."""
    total = x.new_zeros(len(x), dtype=torch.float32)
    for slot in slots:
        if slot.name in sensitivities[0]:
            total += torch.cat([batch[slot.name] for batch in sensitivities]).to(x.device)
    # The greatest are levelled, or a few tokens would have to tell of all the columns.
    total.clamp_(max=total.topk(min(x.shape[1], len(x)) // 8 + 1).values[-1])
    least = floors if len(floors) == len(x) else 1  # a layer may hold several rows for a token
    return (total / total.mean()).nan_to_num_(0, 0).add_(_LEAST_SENSITIVITY * least).sqrt_()


def _floors_of(batches: Sequence[Batch]) -> Tensor:
    """Scale each token's least weight.

    A first token counts for more while it becomes an attention sink: no gradient tells how near
    that is to failing. Afterwards its errors are as huge as it is, and harmless.
    """
    sizes = [batch.hidden.float().square().sum(-1) for batch in batches]
    huge = _HUGE * torch.cat([each.flatten() for each in sizes]).median()
    floors = [(huge / each).nan_to_num_(1).clamp_(max=1) for each in sizes]
    for each in floors:
        each[..., 0] *= _FIRST_TOKEN
    return torch.cat([each.flatten() for each in floors])


def _routes_of(
    experts: int, ids: Tensor, shares: Tensor, importance: Tensor, columns: int
) -> dict[int, Routes]:
    """For each expert that is not rare: its routes, and a light sample of all tokens.

    The sample steadies an expert that has few routes.
    """
    shuffled = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    sample = shuffled[: 2 * columns].to(ids.device)
    light = 0.25 * importance[sample]
    rising, order = ids.flatten().long().sort(stable=True)
    tokens = order // ids.shape[1]
    weights = shares.flatten()[order] * importance[tokens]
    starts = torch.searchsorted(rising, torch.arange(experts + 1, device=ids.device)).tolist()
    return {
        expert: Routes(torch.cat([tokens[own], sample]), torch.cat([weights[own], light]))
        for expert, own in enumerate(map(slice, starts, starts[1:]))
        if own.stop - own.start >= _RARE * columns
    }


def _fit(weights: dict[str, Tensor], inputs: Iterable[Inputs], plain: Values) -> Matrices:
    """Quantize matrices of one input. Those of one format go as one, in a single pass.

    Weights are [expert, N, K], with inputs for each expert. Several experts must come under one
    name, and give one tall matrix.
    """
    whole = torch.cat([*weights.values()], dim=1)
    experts, _, columns = whole.shape
    hessians = whole.new_empty(experts, columns, columns, dtype=torch.float32)
    missed = whole.new_empty(whole.shape, dtype=torch.float32)
    for number, own in enumerate(inputs):
        hessians[number] = _moments(x := own.quantized, x)
        if own.missed is not None:
            missed[number] = _moments(own.missed, x)
        else:
            missed[number] = whole[number].float() @ _moments(own.original - x, x)
    feedback = Feedback(hessians)
    aims = feedback.solve(missed.flatten(0, 1)).mul_(_REFIT).add_(whole.flatten(0, 1))
    del hessians, missed
    heights, fitted = {name: experts * each.shape[1] for name, each in weights.items()}, {}
    for kind, run in groupby(weights, lambda n: (plain[n].format, plain[n].scales.dtype)):
        names = list(run)
        height = sum(heights[name] for name in names)
        matrix, aims, start = feedback.quantize(aims[:height], *kind), aims[height:], 0
        for name in names:
            fitted[name] = take_rows(matrix, slice(start, start := start + heights[name]))
    return fitted


def _moments(left: Tensor, right: Tensor) -> Tensor:
    """The mean over tokens of their outer product, in float32."""
    total = left.new_zeros(left.shape[1], right.shape[1], dtype=torch.float32)
    with float32_products(exact=left.dtype != torch.bfloat16):  # for which the fast ones are exact
        for one, other in zip(left.split(_RUN_TOKENS), right.split(_RUN_TOKENS), strict=True):
            total += one.float().T @ other.float()
    return total / len(left)


@contextmanager
def float32_products(exact: bool) -> Iterator[None]:
    """Choose whether matmuls may round their inputs, whatever a trainer has chosen before."""
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = gpu.fp32_precision, cpu.fp32_precision
    gpu.fp32_precision, cpu.fp32_precision = ("ieee", "ieee") if exact else ("tf32", "bf16")
    try:
        yield
    finally:
        gpu.fp32_precision, cpu.fp32_precision = before
