"""Handing vLLM a checkpoint's scales for an FP8 KV cache, if the engine has such a cache."""

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.models.utils import WeightsMapper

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
    if not (has_scales and is_scaled):
        return None
    config.has_latent_cache |= isinstance(layer, MLAAttention)
    return BaseKVCacheMethod(config)


def mapper_for_latent_cache() -> WeightsMapper:
    """vLLM's own mapper sends the scales to a layer that MLA does not have."""
    stored, held = re.compile(r"\.self_attn\.([qkv]_scale)$"), r".self_attn.mla_attn.mla_attn.\1"
    return WeightsMapper(orig_to_new_regex={stored: held})


def cache_scales_for(model: nn.Module, manifest: Manifest) -> dict[str, Tensor]:
    """Give the tensors to load, of which a model without such a cache has no place for any."""
    if not _scaled_layers(model):
        return {}
    return {
        name: torch.tensor(scale, dtype=torch.float32, device="cpu")
        for name, scale in manifest.cache_scales.items()
    }


def require_cache_scales_loaded(model: nn.Module) -> None:
    """A model passes over scales whose names it does not know, and they then stay negative."""
    if (layers := _scaled_layers(model)) and all(layer.k_scale < 0 for layer in layers):
        raise ValueError(
            f"vLLM's {type(model).__name__} did not take the checkpoint's scales for an FP8 KV "
            "cache. Pass --kv-cache-dtype bfloat16, or fp8_e5m2, which needs none."
        )


def _scaled_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(method_of(layer), BaseKVCacheMethod)]
