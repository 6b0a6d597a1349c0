"""Handing vLLM a checkpoint's scales for an FP8 KV cache, if the engine has such a cache."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from vllm_blockq.checkpoint.manifest import Manifest
from vllm_blockq.serve.layers.packed import method_of

if TYPE_CHECKING:
    from vllm_blockq.serve.config import BlockqConfig

_SCALED_CACHES = ("fp8", "fp8_e4m3")  # E5M2 has the range without, and others scale each token


def method_for_attention(layer: nn.Module, config: "BlockqConfig") -> BaseKVCacheMethod | None:
    if not isinstance(layer, Attention | MLAAttention):
        return None
    if config.load is None or config.load.finished:
        # vLLM asks again after loading, and resets the scales of a layer that then gets no method.
        return method if isinstance(method := method_of(layer), BaseKVCacheMethod) else None
    has_scales = config.manifest and config.manifest.cache_scales
    is_scaled = get_current_vllm_config().cache_config.cache_dtype in _SCALED_CACHES
    return BaseKVCacheMethod(config) if has_scales and is_scaled else None


def cache_scales_for(model: nn.Module, manifest: Manifest) -> dict[str, Tensor]:
    """Give the tensors to load, of which a model without such a cache has no place for any."""
    if not any(isinstance(method_of(layer), BaseKVCacheMethod) for layer in model.modules()):
        return {}
    return {
        name: torch.tensor(scale, dtype=torch.float32, device="cpu")
        for name, scale in manifest.cache_scales.items()
    }
