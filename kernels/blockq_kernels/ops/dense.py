"""The linear layer. The kernel is chosen inside the op, where a compiler cannot freeze it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels import reference
from blockq_kernels.format import ceil_div, check_tensor
from blockq_kernels.layout import STRIP_ROWS, Layout, PackedMatrix
from blockq_kernels.ops.lookup import gather_into
from blockq_kernels.ops.plan import Plan, plan_for
from blockq_kernels.ops.registry import define

_SCRATCH_WEIGHTS = 1 << 26  # 128 MiB


def linear(x: Tensor, weight: PackedMatrix, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape [..., K], summed in float32 in a fixed order."""
    w, device = weight.layout, weight.data.device
    if x.dim() == 0 or x.shape[-1] != w.columns:
        raise ValueError(f"x must have shape [..., {w.columns}], got {list(x.shape)}")
    check_tensor("x", x, None, (w.dtype,), device)
    if bias is not None:
        check_tensor("bias", bias, (w.rows,), (w.dtype,), device)
    return torch.ops.blockq.linear.default(
        x, weight.data, bias, w.rows, w.bits, w.block_size, w.symmetric
    )


def _on_gpu(
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    rows: int,
    bits: int,
    block_size: int,
    symmetric: bool,
) -> Tensor:
    *batch, columns = x.shape
    plan = plan_for(Layout(rows, columns, bits, block_size, symmetric, x.dtype), x.get_device())
    y = x.new_empty(*batch, rows)
    tokens = x.numel() // columns
    if tokens == 0:
        return y
    bias = None if bias is None else bias.contiguous()
    for most_tokens, tiling, kernel in plan.matmuls:
        if tokens <= most_tokens:
            x, bias_at = _in_aligned_rows(x), 0 if bias is None else bias.data_ptr()
            addresses = (data.data_ptr(), x.data_ptr(), bias_at, y.data_ptr())
            kernel.launch(tiling.blocks(rows, tokens), *addresses, tokens, rows)
            return y
    _through_scratch(y.view(tokens, rows), plan, x.reshape(tokens, columns), data, bias)
    return y


def _in_aligned_rows(x: Tensor) -> Tensor:
    """The kernel copies activations 16 bytes at a time."""
    if x.shape[-1] % 8:
        x = F.pad(x, (0, -x.shape[-1] % 8))
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _through_scratch(y: Tensor, plan: Plan, x: Tensor, data: Tensor, bias: Tensor | None) -> None:
    """With many tokens, decode each weight once and leave the product to cuBLAS."""
    rows, columns = y.shape[1], x.shape[1]
    parts = ceil_div(rows * columns, _SCRATCH_WEIGHTS)
    step = ceil_div(rows, parts * 256) * 256  # whole strips, and whole tiles for cuBLAS
    scratch = x.new_empty(min(step, rows), columns)
    with _float32_sums():
        for start in range(0, rows, step):
            part, weights = slice(start, start + step), scratch[: rows - start]
            gather_into(weights, plan, data[start // STRIP_ROWS :], len(weights), ids=None)
            if bias is None:
                torch.mm(x, weights.T, out=y[:, part])
            else:
                torch.addmm(bias[part], x, weights.T, out=y[:, part])


@contextmanager
def _float32_sums() -> Iterator[None]:
    """By default PyTorch lets cuBLAS add up the parts of a split K in 16 bits."""
    settings = torch.backends.cuda.matmul
    shortcuts = (
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    )
    allowed = [name for name in shortcuts if getattr(settings, name)]
    for name in allowed:
        setattr(settings, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(settings, name, True)


def _on_cpu(x: Tensor, data: Tensor, bias: Tensor | None, rows: int, *format: Any) -> Tensor:
    bits, block_size, symmetric = format
    layout = Layout(rows, x.shape[-1], bits, block_size, symmetric, x.dtype)
    return reference.linear(x, PackedMatrix(data, layout), bias)


def _fake(x: Tensor, data: Tensor, bias: Tensor | None, rows: int, *format: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows)


define("linear", cuda=_on_gpu, cpu=_on_cpu, fake=_fake)
