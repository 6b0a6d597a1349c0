"""A residual sum and its RMS norm run on `add_norm`, where no graph pass can give them to it."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from blockq_kernels.ops.add_norm import add_norm
from vllm_blockq.serve.fusion import graph_pass

NAME = "norms if after a sum"  # which only a call tells

_QWEN3_5 = "Qwen3_5RMSNorm"  # of vLLM 0.35 and later


def candidates(model: nn.Module, engine: VllmConfig) -> list[nn.Module]:
    """The RMS norms that are as wide as the residual stream."""
    norms: list[Any] = [
        module
        for module in model.modules()
        if isinstance(module, RMSNorm | GemmaRMSNorm) or type(module).__name__ == _QWEN3_5
    ]
    return [norm for norm in norms if len(norm.weight) == engine.model_config.get_hidden_size()]


def obstacle(engine: VllmConfig) -> str | None:
    """The Transformers backend adds in one layer, and normalizes in the next."""
    if not engine.model_config.using_transformers_backend():
        return None
    from vllm.model_executor.models.transformers.utils import can_enable_torch_compile

    has_pass = graph_pass.is_installed(engine.compilation_config)
    return None if has_pass and can_enable_torch_compile(engine) else "without vLLM's compiler"


def fuse(norm: Any, model: nn.Module, engine: VllmConfig) -> bool:
    has_pass = graph_pass.is_installed(engine.compilation_config)
    is_known = type(norm) in (RMSNorm, GemmaRMSNorm) or type(norm).__name__ == _QWEN3_5
    is_whole = getattr(norm, "has_weight", True) and not getattr(norm, "variance_size_override", 0)
    is_plain = norm.weight.dtype == engine.model_config.dtype and len(norm.weight) % 8 == 0
    if is_known and is_whole and is_plain:
        vars(norm).update(blockq_has_pass=has_pass, forward=MethodType(_forward, norm))
    # A graph computes Gemma's gain, and the pass takes only a stored one.
    is_reached = not isinstance(norm, GemmaRMSNorm) if has_pass else is_known
    return bool(is_reached and is_whole and is_plain)


def _forward(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    is_for_the_pass = norm.blockq_has_pass and torch.compiler.is_compiling()
    is_alike = residual is not None and (residual.shape, residual.dtype) == (x.shape, x.dtype)
    if is_for_the_pass or not is_alike or x.dtype != norm.weight.dtype:
        return type(norm).forward(norm, x, residual)
    zero_centered = not isinstance(norm, RMSNorm)
    return add_norm(x, residual, norm.weight, norm.variance_epsilon, zero_centered)
