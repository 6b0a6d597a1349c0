"""Registration of the `torch.ops.blockq` operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Not `torch.library.custom_op`, whose autograd wrapper runs in Python on every call.
_library = torch.library.Library("blockq", "DEF")


def _plainly(operator: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The CPU forms are PyTorch code, which must not follow the caller's autocast or autograd."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return operator(*arguments)


def define(
    name: str,
    *,
    cuda: Callable[..., Tensor],
    cpu: Callable[..., Tensor],
    fake: Callable[..., Tensor],
) -> None:
    _library.define(name + torch.library.infer_schema(cuda, mutates_args=()))
    _library.impl(name, cuda, "CUDA")
    _library.impl(name, partial(_plainly, cpu), "CPU")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # there is no gradient
    torch.library.register_fake(f"blockq::{name}", fake, lib=_library)
