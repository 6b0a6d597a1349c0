"""A transformers model that stays on the host, and runs on the device a decoder layer at a time.

A *part* is a decoder layer, by its number, or the SHELL: all that lies around those. Each call is
given the part's tensors, so one skeleton runs both the float and the quantized model.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from vllm_blockq.evaluation.deferred import DeferredTensor, values_of

SHELL = -1
_SMALL = 1 << 21  # bytes of a tensor that stays on the device, as each upload waits for that

Tensors = dict[str, Tensor]  # by their names within a part
Call = tuple[tuple[Any, ...], dict[str, Any]]  # a layer's arguments, but for its hidden states


class Stop(Exception):
    """Ends a forward pass that has given what was wanted."""


@dataclass(frozen=True)
class Batch:
    """Some samples on their way through the layers."""

    hidden: Tensor
    calls: list[Call]


class _StandIn(nn.Module):
    """Takes a layer's place in the shell, which may still ask for that layer's settings."""

    def __init__(self, layer: nn.Module, number: int, owner: "LayeredModel") -> None:
        super().__init__()
        vars(self).update(_layer=layer, _number=number, _owner=owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._owner.in_place_of_layer(self._number, hidden_states, (args, kwargs))


class LayeredModel:
    """It takes the model over: only the shell is left in that."""

    in_place_of_layer: Callable[[int, Tensor, Call], Any]

    def __init__(self, model: Any, device: torch.device) -> None:
        self.shell, self.device = model.eval().requires_grad_(False), device
        stack = _decoder_layers(model)
        self.layers = list(stack)
        for number, layer in enumerate(self.layers):
            stack[number] = _StandIn(layer, number, self)
        self._extras: dict[int, int | None] = {}  # what each layer returns after its hidden states
        self._small: dict[Tensor, Tensor] = {}

    def part(self, part: int) -> nn.Module:
        module: nn.Module = self.shell if part == SHELL else self.layers[part]
        return module

    def floats(self, part: int, but: Collection[str] = ()) -> Tensors:
        """The float model's tensors, on the device."""
        named = chain(self.part(part).named_parameters(), self.part(part).named_buffers())
        return {name: self._upload(tensor) for name, tensor in named if name not in but}

    def begin(self, shell: Tensors, ids: Tensor) -> Batch:
        """Embed some samples, and note the masks and positions that each layer will get."""
        inputs: list[tuple[Tensor, Call]] = []

        def note(number: int, hidden: Tensor, call: Call) -> Any:
            inputs.append((hidden, call))
            if number == len(self.layers) - 1:
                raise Stop
            return self._as_output(number, hidden)

        with suppress(Stop):
            self._run_shell(shell, ids, note)
        return Batch(inputs[0][0], [call for _, call in inputs])

    def advance(self, number: int, tensors: Tensors, batch: Batch) -> Batch:
        output = self._run_layer(number, tensors, batch.hidden, batch.calls[number])
        return replace(batch, hidden=output if isinstance(output, Tensor) else output[0])

    def logits(self, shell: Tensors, hidden: Tensor) -> Tensor:
        """From the last layer's output, through all that the model does around its head."""
        ids = hidden.new_zeros(hidden.shape[-3:-1], dtype=torch.long)
        return self._run_shell(shell, ids, lambda number, *_: self._as_output(number, hidden))

    def last_hidden(
        self, tensors_of: Callable[[int], Tensors], ids: Iterable[Tensor]
    ) -> list[Tensor]:
        """The last layer's output for each batch. Every part comes to the device once."""
        shell = tensors_of(SHELL)
        batches = [self.begin(shell, each) for each in ids]
        for number in range(len(self.layers)):
            tensors = tensors_of(number)
            batches = [self.advance(number, tensors, batch) for batch in batches]
        return [batch.hidden for batch in batches]

    def backpropagate(
        self,
        tensors_of: Callable[[int], Tensors],
        shell: Tensors,
        ids: Sequence[Tensor],
        start: Callable[[int, Tensor], None],
        after_layer: Callable[[int], None] = lambda _: None,
    ) -> list[Tensor | None]:
        """Carry the gradient that `start` gives each batch's last hidden states back to the first.

        Only the layers' inputs are kept, so each layer comes to the device and runs twice. Both
        callbacks get the batch's index. Tensors that need gradients serve only one batch.
        """
        inputs = [[self.begin(shell, each) for each in ids]]
        for number in range(len(self.layers)):
            tensors = tensors_of(number)
            inputs.append([self.advance(number, tensors, batch) for batch in inputs[-1]])
            del tensors  # before the next are made
        # On a GPU, the other kernels of attention add up their gradients in any order.
        attention = sdpa_kernel(SDPBackend.MATH) if self.device.type == "cuda" else nullcontext()
        with torch.enable_grad(), attention:
            gradients = []
            for index, batch in enumerate(inputs.pop()):
                start(index, batch.hidden.requires_grad_())
                gradients.append(batch.hidden.grad)
            for number in reversed(range(len(self.layers))):
                tensors = tensors_of(number)
                for index, batch in enumerate(inputs.pop()):
                    hidden = batch.hidden.detach().requires_grad_()
                    output = self.advance(number, tensors, Batch(hidden, batch.calls))
                    torch.autograd.backward(output.hidden, gradients[index])
                    gradients[index] = hidden.grad
                    after_layer(index)
                del tensors
        return gradients

    def require_faithful(self, ids: Tensor) -> None:
        """Refuse a model that does more between its layers than pass the hidden states on."""

        def run(number: int, hidden: Tensor, call: Call) -> Any:
            output = self._run_layer(number, self.floats(number), hidden, call)
            self._extras[number] = None if isinstance(output, Tensor) else len(output) - 1
            return output

        shell = self.floats(SHELL)
        expected = self._run_shell(shell, ids, run)
        if not expected.isfinite().all():
            raise ValueError("The float model predicts NaN: a weight is not finite.")
        refusal = ValueError(
            f"blockq cannot calibrate {type(self.shell).__name__}, which gives other answers when "
            "it runs a layer at a time. Quantize it without calibration."
        )
        try:
            found = self.logits(shell, *self.last_hidden(self.floats, [ids]))
        except (TypeError, AttributeError, IndexError) as error:  # from a layer's missing extras
            raise refusal from error
        if not torch.equal(found, expected):
            raise refusal

    def _upload(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > _SMALL or isinstance(tensor, DeferredTensor):
            return values_of(tensor).to(self.device)
        if tensor not in self._small:
            self._small[tensor] = tensor.to(self.device)
        return self._small[tensor]

    def _as_output(self, number: int, hidden: Tensor) -> Any:
        extras = self._extras[number]
        return hidden if extras is None else (hidden, *[None] * extras)

    def _run_layer(self, number: int, tensors: Tensors, hidden: Tensor, call: Call) -> Any:
        return functional_call(self.layers[number], tensors, (hidden, *call[0]), call[1])

    def _run_shell(self, shell: Tensors, ids: Tensor, layer: Callable[..., Any]) -> Tensor:
        self.in_place_of_layer = layer
        inputs = {"input_ids": ids.to(self.device), "use_cache": False}
        logits: Tensor = functional_call(self.shell, shell, (), inputs).logits
        return logits


def memory_of(device: torch.device) -> float:
    """Count all of a GPU's bytes, so that a result does not depend on what else runs there."""
    if device.type == "cpu":
        return float("inf")
    return float(torch.cuda.get_device_properties(device).total_memory)


def _decoder_layers(model: Any) -> nn.ModuleList:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise ValueError(
        f"blockq cannot find the decoder layers of {type(model).__name__}. Quantize it without "
        "calibration."
    )
