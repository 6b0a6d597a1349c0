"""A router's GEMM and top-k in one launch of `cuda/router.cu`, on SM90."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from blockq_kernels.format import ceil_div
from blockq_kernels.ops import launch
from blockq_kernels.router import Router
from blockq_kernels.runtime import jit

MOST_TOKENS = 64  # each cluster reads all the weights, so a tiled GEMM wins in the end

_CLUSTER, _WARPS = 8, 16
_MOST_SLICES = 32  # one lane adds them up


def router_variant(router: Router, dtype: torch.dtype) -> jit.Variant:
    slices = _CLUSTER * _WARPS // ceil_div(router.experts, 16)
    variant = launch.variant(
        "router",
        _WARPS * 32,
        kActivationType=launch.type_constant(dtype),
        kExperts=router.experts,
        kColumns=router.columns,
        kSlices=min(slices, _MOST_SLICES, router.columns // 32),
        kTopK=router.top_k,
        kSoftmax=router.softmax,
        kRenormalizes=router.renormalizes,
        kBiased=router.biased,
        kGroups=router.groups,
        kTopGroups=router.top_groups,
        kScaleBits=jit.float_bits(router.scale),
        kRoundsLogits=router.rounds_logits,
    )
    return replace(variant, cluster=_CLUSTER)


@cache
def router_kernel(router: Router, dtype: torch.dtype, index: int) -> jit.Kernel:
    return launch.load_kernels([router_variant(router, dtype)], dtype, index)[0]


def route(
    router: Router,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's float32 weights and int32 experts, best first. Padding gets 0 and -1.

    `weight` is [expert, column] in the type of `x`, and `bias` float32. Both are read ahead of the
    PDL wait.
    """
    kernel = router_kernel(router, x.dtype, x.get_device())
    weights = x.new_empty(len(x), router.top_k, dtype=torch.float32)
    ids = x.new_empty(len(x), router.top_k, dtype=torch.int32)
    if tokens := len(x):
        inputs = launch.in_aligned_rows(x), tokens, weight, bias, is_padding
        kernel.launch(ceil_div(tokens, _CLUSTER), *inputs, weights, ids)
    return weights, ids
