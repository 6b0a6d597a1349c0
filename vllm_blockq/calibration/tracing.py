"""What goes into a decoder layer's matrices and what comes of them, as hooks see it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vllm_blockq.calibration.layered import Batch, LayeredModel, Stop, Tensors
from vllm_blockq.calibration.student import Slot, is_norm

_PARALLEL = 0.99  # a cosine


@contextmanager
def watching(modules: Iterable[nn.Module], see: Callable[..., None]) -> Iterator[None]:
    """Call `see(module, inputs)` as each of these begins."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        see(module, (*args, *kwargs.values()))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def inputs_of(
    module: nn.Module, run: Callable[[Any], object], batches: Iterable[Any]
) -> list[Tensor]:
    """Run each batch as far as a module, and give each of its inputs as [token, width]."""
    seen: list[list[Tensor]] = []

    def see(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        seen.append([each.flatten(0, -2) for each in inputs if isinstance(each, Tensor)])
        raise Stop

    with watching([module], see):
        for batch in batches:
            with suppress(Stop):
                run(batch)
    return [torch.cat(each) for each in zip(*seen, strict=True)]


@dataclass(frozen=True)
class Trace:
    """One layer with these tensors, and the batches that have reached it."""

    model: LayeredModel
    number: int
    tensors: Tensors
    batches: Sequence[Batch]

    def run(self, batch: Batch) -> Tensor:
        return self.model.advance(self.number, self.tensors, batch).hidden

    def groups(self, slots: Sequence[Slot]) -> list[list[Slot]]:
        """List the slots that share an input, in the order of their first use."""
        first_inputs: dict[nn.Module, Tensor] = {}

        def see(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            first_inputs.setdefault(layer, inputs[0])

        with watching({slot.layer for slot in slots}, see):
            self.run(self.batches[0])
        groups: dict[int, list[Slot]] = {}
        for layer, x in first_inputs.items():
            own = [slot for slot in slots if slot.layer is layer]
            groups.setdefault(id(layer if own[0].is_stack else x), []).extend(own)
        return list(groups.values())

    def inputs(self, layer: nn.Module) -> list[Tensor]:
        return inputs_of(layer, self.run, self.batches)

    def inputs_and_stream(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        x, _, stream = zip(*(self._follow(layer, batch) for batch in self.batches), strict=True)
        return torch.cat(x), torch.cat(stream)

    def share_of_stream(self, layer: nn.Module) -> float | None:
        """Give the factor with which a layer's output joins the residual stream, if it does."""
        _, y, stream = self._follow(layer, self.batches[0])
        if y.shape != stream.shape:
            return None
        chance = torch.Generator(y.device).manual_seed(0)
        noise = torch.randn(y.shape, generator=chance, device=y.device)
        nudge = noise.to(y) * stream.std()
        moved = (self._follow(layer, self.batches[0], nudge)[2] - stream).flatten().double()
        nudge = nudge.flatten().double()
        is_parallel = torch.cosine_similarity(moved, nudge, dim=0) > _PARALLEL
        return float(moved @ nudge / (nudge @ nudge)) if is_parallel else None

    def _follow(self, layer: nn.Module, batch: Batch, nudge: Tensor | None = None) -> list[Tensor]:
        """Give a layer's input and output, and the stream: what the next norm or layer gets."""
        seen: list[Tensor] = []

        def after_layer(_: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
            if seen:
                return y
            seen.extend((inputs[0], y))
            return y if nudge is None else y + nudge.view_as(y)

        def before_norm(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if seen:
                seen.append(inputs[0])
                raise Stop

        norms = filter(is_norm, self.model.layers[self.number].modules())
        with layer.register_forward_hook(after_layer), watching(norms, before_norm), suppress(Stop):
            seen.append(self.run(batch))
        return [each.flatten(0, -2) for each in seen]
