"""The residual sum and RMS norm between two GEMMs, on `cuda/add_norm.cu`, which keeps up PDL."""

from functools import cache

import torch
from torch import Tensor

from blockq_kernels import reference
from blockq_kernels.ops import launch
from blockq_kernels.runtime import jit


def add_norm_variant(
    columns: int,
    dtype: torch.dtype,
    epsilon: float,
    rotated_run: int = 0,
    zero_centered: bool = False,
) -> jit.Variant:
    """With a `rotated_run`, it writes the norm as INT8."""
    return launch.variant(
        "add_norm",
        launch.token_threads(columns),
        kActivationType=launch.type_constant(dtype),
        kColumns=columns,
        kEpsilonBits=jit.float_bits(epsilon),
        kRotatedRun=rotated_run,
        kZeroCentered=zero_centered,
    )


@cache
def add_norm_kernel(
    columns: int,
    dtype: torch.dtype,
    epsilon: float,
    index: int,
    rotated_run: int,
    zero_centered: bool,
) -> jit.Kernel:
    variant = add_norm_variant(columns, dtype, epsilon, rotated_run, zero_centered)
    return launch.load_kernels([variant], dtype, index)[0]


def _on_gpu(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """The norm and the sum. All inputs have one 16-bit type and one width, a multiple of 8."""
    columns = x.shape[-1]
    kernel = add_norm_kernel(columns, x.dtype, epsilon, x.get_device(), 0, zero_centered)
    y, total = x.new_empty(x.shape), x.new_empty(x.shape)
    if tokens := x.numel() // columns:
        inputs = map(launch.in_aligned_rows, (x, residual, weight))
        kernel.launch(tokens, *inputs, y, total, None, None)
    return y, total


def _fake(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


launch.define("add_norm", cuda=_on_gpu, cpu=reference.add_norm, fake=_fake)
add_norm = torch.ops.blockq.add_norm.default
