"""How much KL divergence each matrix would add in each format, once it is calibrated.

To second order, that is half the sum of each weight's squared error times its Fisher information.
One backward pass over some samples measures the latter, which is kept as a share for each row and
for each column. Error feedback then cancels the part of a column's error that other columns can
stand in for, which the second moments of the matrix's input tell.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from blockq_kernels import dequantize
from blockq_kernels.format import Format, row_chunks
from blockq_kernels.quantizers.matrix import quantize_to
from vllm_blockq.calibration.layered import SHELL, Tensors
from vllm_blockq.calibration.sensitivity import send_back_noise
from vllm_blockq.calibration.student import Slot, Student

_ROWS = 64  # that are quantized in each format
_DAMPING = 0.01  # of the mean diagonal, as in error feedback
_LEFT_BY_CORRECTION = 0.4  # of a table's harm once its correction is fitted, as on SmolLM2-135M


class _Fisher:
    """Of one matrix, summed over tokens."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight.detach().flatten(0, 1)
        self.rows, self.columns = (
            weight.new_zeros(n, dtype=torch.float32) for n in self.weight.shape
        )
        self.moments: Tensor | None = None

    def add_gradient(self, gradient: Tensor) -> None:
        for run in row_chunks(len(gradient), gradient.shape[1], gradient.device):
            squares = gradient[run].float().square()
            self.rows[run] += squares.sum(1)
            self.columns += squares.sum(0)

    def add_inputs(self, x: Tensor, output_gradient: Tensor) -> None:
        shares = torch.linalg.vector_norm(output_gradient, dim=-1, dtype=torch.float32).view(-1, 1)
        weighed = x.flatten(0, -2) * shares
        if self.moments is None:
            self.moments = weighed.new_zeros(len(self.columns), len(self.columns))
        self.moments.addmm_(weighed.T, weighed)

    def harms(self, formats: Collection[Format]) -> dict[Format, float]:
        """Round a sample of the rows, each drawn as often as it matters."""
        rising = self.rows.cpu().double().cumsum(0)
        if not (total := float(rising[-1])) > 0:
            return {}
        drawn = torch.searchsorted(rising, (torch.arange(_ROWS) + 0.5) * (total / _ROWS))
        sample, shares = self.weight[drawn].float(), self.columns / self.columns.sum()
        left = self._left_by_feedback()
        importance = shares * left.sqrt()  # as the fit weighs its search
        centred = sample - self.weight.mean(0, dtype=torch.float32)

        def harm(format: Format) -> float:
            rows = centred if format.rank else sample  # a correction holds the mean row
            plain = Format(format.bits, format.block_size, format.symmetric)
            error = dequantize(quantize_to(rows, plain, importance=importance)) - rows
            lost = total / 2 * float(error.square().mean(0) @ (shares * left))
            return lost * (_LEFT_BY_CORRECTION if format.rank else 1)

        return {format: harm(format) for format in formats}

    def _left_by_feedback(self) -> Tensor:
        """Give the share of each column's variance that those rounded after it cannot explain."""
        if self.moments is None:
            return torch.ones_like(self.columns)
        backward = self.moments.diagonal().argsort(stable=True)  # the largest inputs go first
        damped = self.moments[backward[:, None], backward].double()
        variances = damped.div_(damped.diagonal().mean()).diagonal().add_(_DAMPING)
        left = torch.linalg.cholesky(damped).diagonal().square() / variances
        return left.float()[backward.argsort()]


class HarmMeter:
    """Measures one part at a time, as the gradients reach it."""

    def __init__(self, student: Student, candidates: Mapping[str, Collection[Format]]) -> None:
        self._student, self._model, self._candidates = student, student.model, candidates
        self._open: dict[str, tuple[Slot, Tensor, _Fisher]] = {}
        self._harms: dict[str, Counter[Format]] = defaultdict(Counter)

    def measure(self, ids: Sequence[Tensor]) -> dict[str, dict[Format, float]]:
        """Give nats a token, under the name of each slot that the samples reach."""
        model, shell = self._model, self._begin(SHELL)
        of_shell, last = self._open, len(ids) - 1

        def after_batch(index: int) -> None:
            self._collect()
            if index == last:
                self._settle()

        def start(index: int, hidden: Tensor) -> None:
            self._open = of_shell
            send_back_noise(model, shell, hidden, seed=index)
            after_batch(index)

        with self._watching_inputs():
            gradients = model.backpropagate(self._begin, shell, ids, start, after_batch)
        shell = self._begin(SHELL)  # anew for the lookup, whose errors nothing cancels
        for index, (batch, gradient) in enumerate(zip(ids, gradients, strict=True)):
            with torch.enable_grad():
                if (hidden := model.begin(shell, batch).hidden).requires_grad:
                    torch.autograd.backward(hidden, gradient)
            after_batch(index)
        tokens = sum(batch.numel() for batch in ids)
        return {
            name: {format: harm / tokens for format, harm in own.items()}
            for name, own in self._harms.items()
            if own
        }

    def _begin(self, part: int) -> Tensors:
        tensors, self._open = self._model.floats(part), {}
        for slot in self._student.slots[part]:
            leaf = tensors[slot.parameter] = tensors[slot.parameter].detach().requires_grad_()
            self._open[slot.name] = slot, leaf, _Fisher(slot.upright(leaf))
        return tensors

    def _collect(self) -> None:
        for slot, leaf, fisher in self._open.values():
            if leaf.grad is not None:
                fisher.add_gradient(slot.upright(leaf.grad).flatten(0, 1))
                leaf.grad = None

    def _settle(self) -> None:
        with torch.no_grad():
            while self._open:
                name, (*_, fisher) = self._open.popitem()
                self._harms[name].update(fisher.harms(self._candidates[name]))  # type: ignore[arg-type]

    def _watching_inputs(self) -> ExitStack:
        """An expert's down projection has no input to see, and little for feedback to win."""

        def watch(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if output.requires_grad and inputs and inputs[0].is_floating_point():
                add = partial(self._open[name][2].add_inputs, inputs[0].detach())
                output.register_hook(add)  # type: ignore[no-untyped-call]

        hooks, head = ExitStack(), self._model.shell.get_output_embeddings()
        for slot in (slot for slots in self._student.slots.values() for slot in slots):
            if not (slot.is_stack and slot.parameter.endswith("down_proj")):
                layer = head if getattr(slot.layer, "weight", None) is head.weight else slot.layer
                hooks.enter_context(layer.register_forward_hook(partial(watch, slot.name)))
        return hooks
