"""The operator that runs our RoPE kernel and then vLLM's attention, and the blocks that call it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationConfig
from vllm.model_executor.layers.attention.attention import (
    Attention,
    get_attention_context,
    unified_attention_with_output,
)
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import direct_register_custom_op

from blockq_kernels.ops.rope import rope
from blockq_kernels.rope import Angles, PagedCache, Rope
from vllm_blockq.serve.layers.packed import output_of

# Their pages are as `PagedCache` has them, and their attention reads keys from nowhere else.
BACKENDS = ("FlashAttentionImpl", "TritonAttentionImpl")
_FP8 = ("fp8", "fp8_e4m3")


@dataclass(frozen=True)
class RopeLayers:
    """What the operator finds on an `Attention`. It holds modules, as reloads replace tensors."""

    heads: Rope
    table: RotaryEmbedding | None  # of vLLM's own models; those of transformers pass their angles
    norms: tuple[RMSNorm, ...]

    def angles(self, positions: Any, cosines: Any, sines: Any) -> Angles:
        rotated = self.heads.rotated
        if self.table:
            cosines, sines = self.table.cos_sin_cache.chunk(2, -1)
            return Angles(cosines, sines, positions.contiguous())
        used = rotated if self.heads.angle_per_column else rotated // 2
        return Angles(*(each.contiguous().view(-1, rotated)[:, :used] for each in (cosines, sines)))

    @property
    def norm_weights(self) -> Any:
        return tuple(norm.weight for norm in self.norms) or None


def can_write_cache_of(layer: Any, dtype: torch.dtype) -> bool:
    return (
        type(layer) is Attention
        and type(layer.impl).__name__ in BACKENDS
        and (layer.attn_type, layer.kv_sharing_target_layer_name) == ("decoder", None)
        and layer.head_size == layer.head_size_v
        and (layer.kv_cache_dtype in _FP8 or layer.kv_cache_torch_dtype == dtype)
    )


def split_graphs_at_it(config: CompilationConfig) -> None:
    """The operator holds the attention, which must stay out of piecewise CUDA graphs."""
    splits, ours = config.splitting_ops or [], "blockq::rope_attention"
    if "vllm::unified_attention_with_output" in splits and ours not in splits:
        splits.append(ours)


def forward_in_vllm(block: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    return _attend(block, hidden_states, positions, None, None)


def forward_in_transformers(
    block: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, ...], *_: Any, **__: Any
) -> tuple[Tensor, None]:
    return _attend(block, hidden_states, None, *position_embeddings), None


def _attend(block: Any, x: Tensor, *angles: Tensor | None) -> Tensor:
    qkv, layer = output_of(block.qkv_proj, x), block.attn
    # A piecewise graph's inputs must not move, so the output is made in the piece before.
    mixed = qkv.new_empty(*qkv.shape[:-1], layer.num_heads * layer.head_size)
    torch.ops.blockq.rope_attention(qkv, *angles, mixed, layer.layer_name)
    return output_of(block.o_proj, mixed)


def _rope_attention(
    qkv: Tensor,
    positions: Tensor | None,
    cosines: Tensor | None,
    sines: Tensor | None,
    output: Tensor,
    layer_name: str,
) -> None:
    _, layer, pages, slots = get_attention_context(layer_name)
    own: RopeLayers = layer.blockq_rope
    scales = (layer._k_scale, layer._v_scale) if layer.kv_cache_dtype in _FP8 else ()
    queries = rope(
        own.heads,
        qkv,
        own.angles(positions, cosines, sines),
        PagedCache(pages, slots, *scales),
        own.norm_weights,
        layer._q_scale if layer.query_quant else None,
    )
    unified_attention_with_output(queries, None, None, output.view(queries.shape), layer_name)


_library = torch.library.Library("blockq", "FRAGMENT")
direct_register_custom_op(
    "rope_attention", _rope_attention, ["output"], lambda *_: None, target_lib=_library
)
