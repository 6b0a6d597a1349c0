"""Finding the attention blocks whose QK-norm, RoPE and cache write `rope_attention` can do."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from blockq_kernels import reference
from blockq_kernels.rope import Rope
from vllm_blockq.serve.fusion import probe
from vllm_blockq.serve.fusion.rope_attention import (
    RopeLayers,
    can_write_cache_of,
    forward_in_transformers,
    forward_in_vllm,
)

NAME = "RoPE and cache writes"

_UNUSED = {"attention_mask", "past_key_values", "cache_position", "position_ids", "kwargs"}
_TOLERANCE = 2**-6  # a few roundings to BF16


def candidates(model: nn.Module, engine: VllmConfig) -> list[nn.Module]:
    return [m for m in model.modules() if any(isinstance(c, Attention) for c in m.children())]


def obstacle(engine: VllmConfig) -> str | None:
    parallel = engine.parallel_config
    if parallel.tensor_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "under tensor or context parallelism"
    return "with M-RoPE" if engine.model_config.uses_mrope else None


def fuse(block: Any, model: nn.Module, engine: VllmConfig) -> bool:
    dtype = engine.model_config.dtype
    has_layers = all(hasattr(block, name) for name in ("qkv_proj", "attn", "o_proj"))
    if not (has_layers and can_write_cache_of(block.attn, dtype)):
        return False
    forward: Callable[..., Any]
    match list(inspect.signature(block.forward).parameters):
        case ["positions", "hidden_states"]:
            forms, forward = _forms_in_vllm(block, dtype), forward_in_vllm
        case ["hidden_states", "position_embeddings", *rest] if _UNUSED.issuperset(rest):
            forms, forward = _forms_in_transformers(block, model, dtype), forward_in_transformers
        case _:
            return False
    if found := next((form for form in forms if _does(block, form, engine)), None):
        vars(block.attn)["blockq_rope"] = found
        block.forward = MethodType(forward, block)
    return bool(found)


def _form(block: Any, table: Any, rotated: int, interleaved: bool, per_column: bool) -> RopeLayers:
    layer, like = block.attn, ((block.attn.head_size,), block.o_proj.params_dtype)
    named = (getattr(block, name, None) for name in ("q_norm", "k_norm"))
    norms = [
        n for n in named if isinstance(n, RMSNorm) and (n.weight.shape, n.weight.dtype) == like
    ]
    is_normed = len(norms) == 2 and norms[0].variance_epsilon == norms[1].variance_epsilon
    sizes = layer.num_heads, layer.num_kv_heads, layer.head_size, rotated
    heads = Rope(*sizes, interleaved, per_column, norms[0].variance_epsilon if is_normed else None)
    return RopeLayers(heads, table, tuple(norms) if is_normed else ())


def _forms_in_vllm(block: Any, dtype: torch.dtype) -> Iterator[RopeLayers]:
    table = getattr(block, "rotary_emb", None)
    is_lookup = getattr(type(table), "forward_native", None) is RotaryEmbedding.forward_native
    if table and is_lookup and table.cos_sin_cache.dtype == dtype:
        yield _form(block, table, table.rotary_dim, not table.is_neox_style, False)


def _forms_in_transformers(
    block: Any, model: nn.Module, dtype: torch.dtype
) -> Iterator[RopeLayers]:
    """The model works out the angles once for all layers, and only a block knows how they pair."""
    makers = [
        module
        for name, module in model.named_modules()
        if name.endswith("rotary_emb")
        and list(inspect.signature(module.forward).parameters) == ["x", "position_ids"]
    ]
    if len(makers) == 1:
        x = torch.zeros(1, 1, dtype=dtype, device=block.qkv_proj.weight.device)
        match makers[0](x, x.long()):
            case Tensor() as cosines, Tensor() if cosines.dtype == dtype and cosines.dim() == 3:
                for interleaved, per_column in product((False, True), (True, False)):
                    yield _form(block, None, cosines.shape[-1], interleaved, per_column)


def _does(block: Any, form: RopeLayers, engine: VllmConfig) -> bool:
    """Whether the block is its two projections, `form` and the attention, and nothing else."""
    heads, layers = form.heads, (block.qkv_proj, block.attn, block.o_proj)
    own = (*layers, *form.norms, *filter(None, [form.table]))
    if not (heads.has_kernel and probe.has_no_state_beside(block, *own)):
        return False
    like, hidden_size = (engine.model_config.dtype, layers[0].weight.device), layers[0].input_size
    widths = [hidden_size, *(n * heads.head_size for n in (sum(heads.heads), heads.query_heads))]
    widths += [layers[2].output_size, heads.rotated, heads.rotated, heads.head_size]
    x, qkv, mixed, y, *noise = (probe.random_tokens(n, *like, i) for i, n in enumerate(widths))
    cosines, sines, gains = (each.float().sin().to(x.dtype) for each in noise)
    # Some models scale their queries from a certain position on.
    last = engine.model_config.max_model_len - 1
    positions = torch.tensor([last, 1, last // 2, last], device=x.device)
    if form.table:
        positions = positions.clamp(max=len(form.table.cos_sin_cache) - 1)
        call = partial(block.forward, positions, x.clone())
    else:
        unused = {"attention_mask": None, "position_ids": positions[None]}
        call = partial(block.forward, x[None].clone(), (cosines[None], sines[None]), **unused)
        qkv, y = qkv[None], y[None]
    # Even gains would hide whether the norm comes before the rotation.
    with probe.shadowed({(n, "weight"): gain for n, gain in zip(form.norms, gains, strict=False)}):
        seen = probe.run_stubbed(call, dict(zip(layers, (qkv, mixed, y), strict=True)))
        angles = form.angles(positions, cosines, sines)
        expected = reference.rope(heads, qkv, angles, form.norm_weights)
    match seen:
        case result, [(given,), (_, _, _) as turned, (projected,)]:
            if not form.table:
                result = result[0] if isinstance(result, tuple) and len(result) == 2 else None
            is_passed_on = all(map(probe.agree, (given, projected, result), (x, mixed, y)))
            return is_passed_on and all(map(probe.agree, turned, expected, [_TOLERANCE] * 2 + [0]))
    return False
