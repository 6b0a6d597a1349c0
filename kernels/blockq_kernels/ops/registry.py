"""Registration of the `torch.ops.blockq` operators."""

from collections.abc import Callable

import torch
from torch import Tensor

# Not `torch.library.custom_op`, whose autograd wrapper runs in Python on every call.
_library = torch.library.Library("blockq", "DEF")


def define(
    name: str,
    *,
    cuda: Callable[..., Tensor],
    cpu: Callable[..., Tensor],
    fake: Callable[..., Tensor],
) -> None:
    _library.define(name + torch.library.infer_schema(cuda, mutates_args=()))
    _library.impl(name, cuda, "CUDA")
    _library.impl(name, cpu, "CPU")
    torch.library.register_fake(f"blockq::{name}", fake, lib=_library)
