"""How much each column of a matrix matters, as far as the checkpoint alone can tell.

The error in a column counts as much as its input is large, so these are guesses at the inputs:

- After a norm, an input grows with the norm's weight, and training leaves small weights on large
  inputs. The powers of the two are the ones that measured best; docs/quality.md has the figures.
- The inputs of the output and down projections grow with the rows that compute them.
"""

import copy
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from blockq_kernels.format import row_chunks

if TYPE_CHECKING:
    from vllm_blockq.convert.checkpoint_source import CheckpointSource

_ATTENTION = re.compile(
    r"(?P<layer>.+\.\d+)\.(self_)?att\w+\."
    r"([qkv]_proj|qkv_proj|q_a_proj|kv_a_proj_with_mqa|query_key_value|c_attn)"
)
_FEED_FORWARD = re.compile(
    r"(?P<layer>.+\.\d+)\.(mlp|block_sparse_moe|feed_forward)(\.experts\.\d+|\.shared_experts?)?\."
    r"(gate_proj|up_proj|gate_up_proj|w1|w3|dense_h_to_4h|c_fc)"
)
_WRITERS = {"o_proj": ("v_proj",), "down_proj": ("gate_proj", "up_proj")}

# A nearly empty column would otherwise claim its whole block.
_WEAKEST_COLUMN = 1 / 16


def importance_of(module: str, weight: Tensor, source: "CheckpointSource") -> Tensor | None:
    """Estimate a module's importances, by its stored name. None weighs all columns alike."""
    norm_weight = _norm_weight_before(module, weight.shape[1], source)
    if norm_weight is None:
        importance = _input_variance(module, weight.shape[1], source)
    else:
        power = torch.stack([run.square().sum(0) for run in _runs(weight)]).sum(0)
        importance = norm_weight.abs() / power.clamp(min=power.median() * _WEAKEST_COLUMN)
    # Zeros tell nothing, and a tensor that is not finite is refused when its own turn comes.
    return importance if importance is not None and importance.isfinite().all() else None


def _input_variance(module: str, columns: int, source: "CheckpointSource") -> Tensor | None:
    """Estimate the variance of what the siblings write, given white noise before their norm."""
    parent, _, leaf = module.rpartition(".")
    writers = [f"{parent}.{writer}" for writer in _WRITERS.get(leaf, ())]
    tensors = [f"{writer}.weight" for writer in writers]
    if not writers or not all(
        t in source.places and t in source.checkpoint.floats for t in tensors
    ):
        return None
    if ".experts." in module:  # a source may stack them, and must give the same checkpoint
        return None
    variance = torch.stack([_output_variance(writer, source) for writer in writers]).prod(0)
    if len(variance) == columns:
        return variance
    # Each head of values serves several heads of queries.
    attention = source.places[f"{module}.weight"].parameter.rsplit(".", 2)[0]
    size = getattr(source.model.get_submodule(attention), "head_dim", None)
    if not size or len(variance) % size or columns % len(variance):
        return None
    return variance.view(-1, size).repeat_interleave(columns // len(variance), dim=0).flatten()


def _output_variance(module: str, source: "CheckpointSource") -> Tensor:
    weight = source.checkpoint.tensor(f"{module}.weight")
    norm_weight = _norm_weight_before(module, weight.shape[1], source)
    scaled = (run if norm_weight is None else run * norm_weight for run in _runs(weight))
    return torch.cat([run.square().sum(1) for run in scaled])


def _runs(weight: Tensor) -> Iterator[Tensor]:
    chunks = row_chunks(len(weight), weight.shape[1], weight.device)
    return (weight[rows].float() for rows in chunks)


def _norm_weight_before(module: str, columns: int, source: "CheckpointSource") -> Tensor | None:
    norm = _norm_before(module, source)
    if norm is None or source.checkpoint.floats[norm].shape != (columns,):
        return None
    return source.checkpoint.tensor(norm).float() + _offset_of(source.places[norm].layer)


def _norm_before(module: str, source: "CheckpointSource") -> str | None:
    def stored(layer: str, *norms: str) -> str | None:
        tensors = (f"{layer}.{norm}.weight" for norm in norms)
        return next((tensor for tensor in tensors if tensor in source.places), None)

    if match := _ATTENTION.fullmatch(module):
        return stored(match["layer"], "input_layernorm", "ln_1")
    if match := _FEED_FORWARD.fullmatch(module):
        layer = match["layer"]
        # In a model with a norm after the MLP, the one after attention does not feed the MLP.
        if stored(layer, "post_feedforward_layernorm", "post_mlp_layernorm"):
            return stored(layer, "pre_feedforward_layernorm")
        return stored(layer, "post_attention_layernorm", "ln_2")
    return None


def _offset_of(norm: nn.Module) -> float:
    """Run a norm whose weight is zero: some families, such as Gemma, store the weight less one."""
    norm = copy.deepcopy(norm).to_empty(device="cpu").float().requires_grad_(False)
    for parameter in norm.parameters():
        parameter.zero_()
    signs = torch.ones(1, 1, len(norm.get_parameter("weight")))
    signs[..., 1::2] = -1
    return round(norm(signs).flatten()[0].item())
