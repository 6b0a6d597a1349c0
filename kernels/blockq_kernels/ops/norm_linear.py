"""`add_norm` and the linear layer that reads it, so that the norm can write INT8 for that."""

import torch
from torch import Tensor

from blockq_kernels.folding import rotated_run
from blockq_kernels.heuristics.linear import multiplies_in_int8
from blockq_kernels.layout import Layout
from blockq_kernels.ops import launch
from blockq_kernels.ops.add_norm import add_norm, add_norm_kernel
from blockq_kernels.ops.linear import plan_for
from blockq_kernels.ops.quantize_tokens import empty_codes


def can_take_codes(layout: Layout) -> bool:
    """Whether the GEMM needs nothing of x but its codes, as it would for a prelude."""
    return layout.activation_bits == 8 and not (layout.format.rank or layout.format.reordered)


def _in_two_steps(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    epsilon: float,
    data: Tensor,
    bias: Tensor | None,
    layout: str,
    epilogue: str,
) -> tuple[Tensor, Tensor]:
    normed, total = add_norm(x, residual, weight, epsilon)
    return torch.ops.blockq.linear.default(normed, data, bias, layout, epilogue, 8), total


def _on_gpu(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    epsilon: float,
    data: Tensor,
    bias: Tensor | None,
    layout: str,
    epilogue: str,
) -> tuple[Tensor, Tensor]:
    """The layer's output and the sum, bit for bit as in two steps."""
    *batch, columns = x.shape
    plan = plan_for(layout, epilogue, x.dtype, x.get_device(), 8)
    # The first call loads both norms, so that none is left to compile in a request.
    norm = columns, x.dtype, epsilon, x.get_device()
    _, kernel = (add_norm_kernel(*norm, run, False) for run in (0, rotated_run(plan.layout.format)))
    if not multiplies_in_int8(tokens := x.numel() // columns):
        return _in_two_steps(x, residual, weight, epsilon, data, bias, layout, epilogue)
    y, total = x.new_empty(*batch, plan.outputs), x.new_empty(x.shape)
    codes, scales = empty_codes(x, tokens)
    inputs = map(launch.in_aligned_rows, (x, residual, weight))
    kernel.launch(tokens, *inputs, None, total, codes, scales)
    plan.multiply(y, codes, data, bias, token_scales=scales)
    return y, total


launch.define("norm_linear", cuda=_on_gpu, cpu=_in_two_steps, fake=_in_two_steps)
norm_linear = torch.ops.blockq.norm_linear.default
