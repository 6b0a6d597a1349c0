"""Seeded layers of experts, and routes through them."""

import torch

from blockq_kernels.epilogue import GATED_SILU
from blockq_kernels.experts import ExpertsLayout, PackedExperts
from blockq_kernels.folding import experts_with_gains
from blockq_kernels.layout import Layout, to_strips
from blockq_kernels.ops.moe import prepare_experts
from blockq_kernels.quantizers.matrix import quantize_to
from blockq_kernels.slicing import take_rows
from support.matrices import format_of, randn


def random_experts(
    count,
    top_k,
    hidden,
    width,
    device,
    *,
    epilogue=GATED_SILU,
    bias=False,
    weigh_input=False,
    dtype=torch.bfloat16,
    activation_bits=16,
    bits=4,
    block_size=32,
    symmetric=False,
):
    def projection(rows, columns):
        weight = randn(count * rows, columns, seed=rows) / columns**0.5
        matrix = quantize_to(weight.to(device, dtype), format_of(bits, block_size, symmetric))
        each = [take_rows(matrix, slice(i * rows, (i + 1) * rows)) for i in range(count)]
        shifts = randn(count, rows, dtype=dtype).to(device) if bias else None
        return torch.stack([to_strips(expert) for expert in each]), shifts, Layout.of(each[0])

    up, up_bias, up_layout = projection(width * epilogue.branches, hidden)
    down, down_bias, down_layout = projection(hidden, width)
    layout = ExpertsLayout(up_layout, down_layout, epilogue, top_k, weigh_input)
    experts = PackedExperts(up, down, up_bias, down_bias, layout)
    if activation_bits == 8:
        experts = experts_with_gains(experts)
    prepare_experts(experts)
    return experts


def random_routes(tokens, experts, seed=0):
    layout, device = experts.layout, experts.up.device
    x = randn(tokens, layout.up.columns, dtype=layout.up.scale_dtype, device=device, seed=seed)
    scores = randn(tokens, len(experts.up), device=device, seed=seed + 1).softmax(-1)
    weights, ids = scores.topk(layout.top_k)
    return x, ids.int(), weights


def exact_router_inputs(router, tokens, dtype, device):
    """Tokens, weights and a bias whose logits are exact in any order of summing, and often tie."""
    generator = torch.Generator().manual_seed(0)

    def integers(*shape, most):
        return torch.randint(-most, most + 1, shape, generator=generator).to(device)

    step = 2.0 ** -(router.columns.bit_length() // 2)
    x, weight = (
        integers(tokens, router.columns, most=1),
        integers(router.experts, router.columns, most=1),
    )
    x[0], weight[-1], weight[3] = 0, weight[0], weight[2]
    bias = integers(router.experts, most=2) / 32 if router.biased else None
    return x.to(dtype), (weight * step).to(dtype), bias
