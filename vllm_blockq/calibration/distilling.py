"""Tuning what is not a code, on the whole model's KL divergence from float.

That is each scale, each norm's gain and the left factor of the table's correction.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from blockq_kernels.slicing import take_rows
from vllm_blockq.calibration.layered import SHELL, LayeredModel, Tensors
from vllm_blockq.calibration.student import Student, Values
from vllm_blockq.evaluation.scores import divergence

# Adam's rates: as shares of a scale and of a gain, and of a mean scale for the left factor.
_RATES = {"scales": 7e-4, "gain": 3e-4, "left": 1e-3}
_WARM_UP = 0.05  # of the steps
_STATE_BYTES = 16  # for each tuned number: itself, its gradient and Adam's two moments


class Example(NamedTuple):
    ids: Tensor  # a batch of samples
    target: Tensor  # the float model's last hidden states, which stand for its far larger logits


class Distiller:
    def __init__(
        self, student: Student, values: Values, frozen: Collection[str], home: torch.device
    ) -> None:
        """`home` holds the values and the optimizer between their uses."""
        self._student, self._model = student, student.model
        self._floats = student.model.floats(SHELL)
        self._values = {
            name: value.to(home)
            for part in (SHELL, *range(len(student.model.layers)))
            for name, value in student.joined(part, values).items()
        }
        self._modules = {s.name: s.names for slots in student.slots.values() for s in slots}
        self._paces = {
            name: _paces(self._values[name], [module not in frozen for module in modules])
            for name, modules in self._modules.items()
        }
        self._changes: dict[tuple[str, str], Tensor] = {
            (name, kind): torch.zeros_like(tensor, dtype=torch.float32, requires_grad=True)
            for name, value in self._values.items()
            for kind, tensor in _tunable(value).items()
            if any(each not in frozen for each in self._modules.get(name, [name]))
        }
        groups = [
            {"params": [c for (_, k), c in self._changes.items() if k == kind], "rate": rate}
            for kind, rate in _RATES.items()
        ]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)

    @staticmethod
    def bytes_for(values: Values) -> int:
        tuned = sum(tensor.numel() for v in values.values() for tensor in _tunable(v).values())
        codes = sum(v.codes.nbytes for v in values.values() if isinstance(v, QuantizedMatrix))
        return codes + tuned * (_STATE_BYTES + 3)

    def step(self, example: Example, progress: float) -> None:
        model = self._model
        with torch.enable_grad():
            tuned = self._floats | self._student.assemble(SHELL, self._floats_of)
        # The shell is used once for each sample, so its gradients gather in a copy.
        shell = {name: t.detach().requires_grad_(t.requires_grad) for name, t in tuned.items()}

        def start(_: int, hidden: Tensor) -> None:
            for pair in _logits(model, self._floats, example.target, shell, hidden):
                expected, found = (each.detach().softmax(-1, torch.float32) for each in pair)
                pair[1].backward(found.sub_(expected).to(pair[1].dtype))  # the gradient of KL

        (gradient,) = model.backpropagate(self._tensors, shell, [example.ids], start)
        with torch.enable_grad():
            if (embedded := model.begin(shell, example.ids).hidden).requires_grad:
                embedded.backward(gradient)
        gradients = {tuned[name]: t.grad for name, t in shell.items() if t.grad is not None}
        torch.autograd.backward([*gradients], [*gradients.values()])

        for group in self._optimizer.param_groups:
            group["lr"] = group["rate"] * min(progress / _WARM_UP, 1 - progress)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"changes": [*self._changes.values()], "optimizer": self._optimizer.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        for change, saved in zip(self._changes.values(), state["changes"], strict=True):
            change.copy_(saved)
        self._optimizer.load_state_dict(state["optimizer"])

    def values(self) -> dict[str, Any]:
        """Give the tuned values, on the host."""
        results: dict[str, Any] = {}
        for name, value in self._values.items():
            tuned = {k: t.to(_tunable(value)[k].dtype) for k, t in self._tuned(name).items()}
            if isinstance(value, Tensor):
                results[name] = tuned.get("gain", value).cpu()
                continue
            if "left" in tuned:
                value = replace(value, correction=replace(value.correction, left=tuned.pop("left")))
            whole, names = replace(value, **tuned).to("cpu"), self._modules[name]
            rows = whole.rows // len(names)
            for number, module in enumerate(names):
                results[module] = take_rows(whole, slice(number * rows, (number + 1) * rows))
        return results

    def _tensors(self, part: int) -> Tensors:
        own = self._student.assemble(part, self._floats_of)
        return self._model.floats(part, but=own) | own

    def _floats_of(self, name: str) -> Tensor:
        tuned = {kind: each.to(self._model.device) for kind, each in self._tuned(name).items()}
        return self._student.floats_of(tuned.pop("gain", self._values[name]), **tuned)

    def _tuned(self, name: str) -> dict[str, Tensor]:
        """Apply the changes, in float32 but rounded as they will be stored."""
        tuned = {}
        for kind, stored in _tunable(value := self._values[name]).items():
            if (change := self._changes.get((name, kind))) is not None:
                unit = value.scales.float().abs().mean() if kind == "left" else stored
                if kind == "scales":
                    unit = unit * self._paces[name]
                exact = torch.addcmul(stored, change, unit)
                tuned[kind] = exact + (exact.to(stored.dtype).nan_to_num() - exact).detach()
        return tuned


def mean_divergence(student: Student, values: Values, examples: Sequence[Example]) -> float:
    """Measure the KL divergence from float."""
    model, shell = student.model, student.tensors(SHELL, values)
    outputs = model.last_hidden(partial(student.tensors, values=values), (e.ids for e in examples))
    floats = model.floats(SHELL)
    losses = [
        divergence(*(each.log_softmax(-1, torch.float32) for each in pair)).mean()
        for example, hidden in zip(examples, outputs, strict=True)
        for pair in _logits(model, floats, example.target, shell, hidden)
    ]
    return float(torch.stack(losses).mean())


def _logits(
    model: LayeredModel, floats: Tensors, target: Tensor, shell: Tensors, hidden: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Give the float and the quantized model's, for one sample at a time: they are large."""
    for sample in range(hidden.shape[-3]):
        own, original = (each.narrow(-3, sample, 1) for each in (hidden, target))
        yield model.logits(floats, original.to(model.device)), model.logits(shell, own)


def _paces(matrix: QuantizedMatrix, are_tuned: list[bool]) -> Tensor:
    """Give a factor for the changes to each row's scales. Wider codes lie more steps from zero."""
    paces = torch.tensor(are_tuned, dtype=torch.float32) / 2 ** (matrix.bits - 4)
    return paces.repeat_interleave(matrix.rows // len(paces))[:, None].to(matrix.device)


def _tunable(value: QuantizedMatrix | Tensor) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {"gain": value}
    return {"scales": value.scales} | ({"left": value.correction.left} if value.correction else {})
