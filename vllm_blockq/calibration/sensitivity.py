"""How much the predictions hang on each matrix's output at each token.

That is the trace of the output's Fisher information, which one backward pass estimates. Without it,
a few huge inputs that matter little would decide a matrix's rounding.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from vllm_blockq.calibration.layered import SHELL, LayeredModel, Tensors
from vllm_blockq.calibration.student import Student

_LOGIT_TOKENS = 512  # whose logits are held at once


def send_back_noise(model: LayeredModel, shell: Tensors, hidden: Tensor, seed: int) -> None:
    """Backpropagate a random vector whose covariance is the Fisher information of the logits."""
    chance = torch.Generator(model.device).manual_seed(seed)
    for sample in hidden.split(max(_LOGIT_TOKENS // hidden.shape[-2], 1), dim=-3):
        logits = model.logits(shell, sample)
        chances = logits.detach().softmax(-1, torch.float32)
        signs = torch.empty_like(chances).bernoulli_(generator=chance).mul_(2).sub_(1)
        noise = signs.mul_(chances.sqrt())
        logits.backward((noise - chances * noise.sum(-1, keepdim=True)).to(logits.dtype))


def sensitivities(
    student: Student, ids: Sequence[Tensor], seeds: Sequence[int]
) -> list[dict[str, Tensor]]:
    """Give a number for each token of each batch, by the name of each slot in a decoder layer."""
    model, shell = student.model, student.model.floats(SHELL)
    found, latest = [dict[str, Tensor]() for _ in ids], dict[str, Tensor]()

    def start(index: int, hidden: Tensor) -> None:
        send_back_noise(model, shell, hidden, seeds[index])

    def note(name: str, gradient: Tensor) -> None:
        latest[name] = gradient.float().square().sum(-1).flatten()

    def collect(index: int) -> None:
        found[index] |= latest
        latest.clear()

    def watch(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(note, name))  # type: ignore[no-untyped-call]

    with ExitStack() as hooks:
        for number in range(len(model.layers)):
            for slot in student.slots[number]:
                hooks.enter_context(slot.layer.register_forward_hook(partial(watch, slot.name)))
        model.backpropagate(model.floats, shell, ids, start, collect)
    return found
