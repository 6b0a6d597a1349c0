"""gpt-oss's experts, as a plain layer of experts with biases.

Their gate and up rows alternate, and vLLM's model copies them in past the weight loaders, on which
quantizing and reloading depend. vLLM 0.32 does so with the attention's sinks too. So we take
those tensors before the model sees them, and offer them to the loaders.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import ref

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader

from vllm_blockq import audit
from vllm_blockq.modules import STACKS
from vllm_blockq.serve.layers.moe import BlockqExpertsMethod, StoredExpertsMethod

Tensors = Iterable[tuple[str, Tensor]]

_USUAL = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # which are all that vLLM's kernels know
_MATRICES = {"gate_up_proj": "w13", "down_proj": "w2"}
_OF_ONE_EXPERT = re.compile(r"(?P<number>\d+)\.(?P<projection>gate_up_proj|down_proj)\.weight")


def make_plain(layer: RoutedExperts, config: Any) -> None:
    """Call this before the layer gets our method."""
    layer.__class__ = RoutedExperts  # the subclass adds nothing but its loader
    layer.activation = layer.moe_config.activation = MoEActivation.SWIGLUOAI_UNINTERLEAVE
    layer.moe_config.swiglu_beta = 1.0
    for key, usual in _USUAL.items():
        setattr(layer.moe_config, key, getattr(config, key, usual))


def require_usual_activation(layer: RoutedExperts, config: Any) -> None:
    """Call this for a layer that stays in float."""
    for key, usual in _USUAL.items():
        if getattr(config, key, usual) != usual:
            raise ValueError(
                f"vLLM would run the float experts {layer.layer_name} with a {key} of {usual}, "
                "which is not that of config.json. Let blockq quantize them."
            )


def take_over_loading(model: nn.Module) -> None:
    """Do so for this load and for reloads."""
    for name, sinks in model.named_parameters():
        if name.endswith(".sinks"):
            vars(sinks).setdefault("weight_loader", sharded_weight_loader(0))
    load_weights, weak_model = vars(model)["load_weights"], ref(model)  # as `prepare_audit` set it

    def load_all(tensors: Tensors) -> set[str]:
        owner, loaded = weak_model(), set[str]()
        assert owner is not None
        return set(load_weights(_left_to(owner, tensors, loaded))) | loaded

    vars(model)["load_weights"] = load_all


def _left_to(model: nn.Module, tensors: Tensors, loaded: set[str]) -> Tensors:
    """Load our share of the tensors, note their parameters in `loaded`, and yield the others."""
    layers: dict[str, tuple[str, Any]] = {
        layer.layer_name: (path, layer)
        for path, layer in model.named_modules()
        if isinstance(layer, RoutedExperts)
    }
    # Stored experts come in one call, and nothing else would miss a bias in a reload.
    awaited = {
        f"{name}.{projection}_bias"
        for name, (_, layer) in layers.items()
        if isinstance(layer.quant_method, StoredExpertsMethod)
        for projection in _MATRICES
    }
    for name, tensor in tensors:
        block, _, leaf = name.partition(".experts.")
        if f"{block}.experts" in layers:
            path, layer = layers[f"{block}.experts"]
            loaded.update(f"{path}.{each}" for each in _load_experts(layer, leaf, tensor))
            awaited.discard(name)
        elif name.endswith(".sinks") and f"{name.rsplit('.', 2)[0]}.mlp.experts" in layers:
            sinks: Any = model.get_parameter(path := name.replace(".self_attn.", ".attn."))
            sinks.weight_loader(sinks, tensor)
            loaded.add(path)
        else:
            yield name, tensor
    if awaited:
        audit.refuse_missing(min(awaited))


def _load_experts(layer: Any, name: str, tensor: Tensor) -> Iterator[str]:
    projection, kind, experts = _by_expert(layer, name, tensor)
    parts, matrix = STACKS[projection], _MATRICES[projection]
    for number, rows in experts.items():
        if isinstance(layer.quant_method, BlockqExpertsMethod):
            yield from layer.load_weights(
                (f"{number}.{part}.{kind}", rows[first :: len(parts)])
                for first, part in enumerate(parts)
            )
        else:
            weight = getattr(layer, parameter := f"{matrix}_{kind}")
            weight.weight_loader(weight, rows.t(), parameter, f"gpt_oss_{matrix}", number)
            yield parameter


def _by_expert(layer: Any, name: str, tensor: Tensor) -> tuple[str, str, dict[int, Tensor]]:
    """Tell a tensor's projection and kind, and give each expert's rows or biases."""
    module, kind = _OF_ONE_EXPERT.fullmatch(name), "bias" if name.endswith("_bias") else "weight"
    projection = module["projection"] if module else name.removesuffix("_bias")
    if projection not in _MATRICES:
        audit.refuse_extra(f"{layer.layer_name}.{name}")
    hidden, width = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size
    rows, columns = (hidden, width) if projection == "down_proj" else (2 * width, hidden)
    stacked = [layer.global_num_experts, *([rows] if kind == "bias" else [columns, rows])]
    # vLLM would take a shard of another shape, or pad it.
    if list(tensor.shape) != (expected := [rows, columns] if module else stacked):
        raise ValueError(
            f"{layer.layer_name}.{name} has the shape {list(tensor.shape)}, and config.json "
            f"implies {expected}."
        )
    if module:
        return projection, kind, {int(module["number"]): tensor}
    return projection, kind, {number: each.t() for number, each in enumerate(tensor)}
