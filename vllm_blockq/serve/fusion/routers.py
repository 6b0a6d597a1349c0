"""For a few tokens, a mixture's router is one kernel: its GEMM, its scores and its top-k."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear

from blockq_kernels.ops.router import MOST_TOKENS, route, router_kernel
from blockq_kernels.router import Router
from vllm_blockq.serve.fusion.probe import shadowed

NAME = "routers"

_EXTRAS = ("_hash_indices_table", "bias_vl")  # which route by the token's id


def candidates(model: nn.Module, engine: VllmConfig) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, MoERunner)]


def obstacle(engine: VllmConfig) -> str | None:
    """These send the logits to other ranks, between the GEMM and the top-k."""
    parallel = engine.parallel_config
    is_shared = parallel.data_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
    return "under data or context parallelism" if is_shared else None


def fuse(runner: Any, model: nn.Module, engine: VllmConfig) -> bool:
    dtype = engine.model_config.dtype
    is_plain = type(runner) is MoERunner and not runner.moe_config.is_sequence_parallel
    router = is_plain and not runner._fse_fuse_gate and describe(runner.gate, runner.router, dtype)
    if not router:
        return False
    if runner.gate.weight.is_cuda:
        router_kernel(router, dtype, runner.gate.weight.get_device())
    runner._forward_impl = partial(_forward, runner, runner._forward_impl, router)
    return True


def describe(gate: Any, theirs: Any, dtype: torch.dtype) -> Router | None:
    """What one of vLLM's routers does with its gate, if our kernel does the same."""
    bias = getattr(theirs, "e_score_correction_bias", None)
    is_plain = (
        type(gate) in (GateLinear, ReplicatedLinear)
        and type(theirs) in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
        and (gate.weight.dtype, gate.bias) == (dtype, None)
        and (bias is None or bias.dtype == torch.float32)
        and theirs.scoring_func in ("softmax", "sigmoid")
        and not getattr(theirs, "num_fused_shared_experts", 0)
        and all(getattr(theirs, name, None) is None for name in _EXTRAS)
    )
    if not is_plain:
        return None
    router = Router(
        experts=gate.output_size,
        columns=gate.input_size,
        top_k=theirs.top_k,
        softmax=theirs.scoring_func == "softmax",
        renormalizes=theirs.renormalize,
        biased=bias is not None,
        scale=getattr(theirs, "routed_scaling_factor", 1.0),
        # Only from BF16 does the gate write FP32 logits at once.
        rounds_logits=(getattr(gate, "out_dtype", None), dtype) != (torch.float32, torch.bfloat16),
    )
    if isinstance(theirs, GroupedTopKRouter):
        # But for a biased sigmoid, vLLM ranks scores in the logits' type, where many more tie.
        has_wide_logits = getattr(gate, "out_dtype", None) == torch.float32
        if not (has_wide_logits or (router.biased and not router.softmax)):
            return None
        router = replace(router, groups=theirs.num_expert_group, top_groups=theirs.topk_group)
    return router if router.has_kernel else None


def _forward(
    runner: Any, forward: Callable[..., Any], router: Router, x: Tensor, *rest: Any
) -> Any:
    """Without a gate the runner skips its GEMM, and all else that it does stays as it is."""
    if len(x) > MOST_TOKENS:
        return forward(x, *rest)
    bias = runner.router.e_score_correction_bias if router.biased else None
    select = partial(_select, router, runner.gate.weight, bias)
    with shadowed({(runner, "gate"): None, (runner.router, "_compute_routing"): select}):
        return forward(x, *rest)


def _select(
    router: Router, weight: Tensor, bias: Tensor | None, x: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    is_padding = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    covers_all = is_padding is not None and len(is_padding) >= len(x)
    return route(router, x, weight, bias, is_padding if covers_all else None)
