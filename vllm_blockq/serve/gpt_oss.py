"""gpt-oss's experts, as a plain layer of experts with biases.

Its gate and up rows alternate, and vLLM's model copies them in past the layer's weight loaders. So
we take their tensors before the model sees them, and offer each expert's projections to the layer.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import ref

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_blockq import audit
from vllm_blockq.modules import STACKS
from vllm_blockq.serve.layers.moe import BlockqExpertsMethod

Tensors = Iterable[tuple[str, Tensor]]

_ALPHA, _LIMIT = 1.702, 7.0  # unless the config has others
_OF_ONE_EXPERT = re.compile(r"(?P<number>\d+)\.(?P<projection>gate_up_proj|down_proj)\.weight")


def make_plain(layer: RoutedExperts, config: Any) -> None:
    """Call this before the layer gets its method."""
    layer.__class__ = RoutedExperts  # the subclass adds nothing but its loader
    settings = layer.moe_config
    layer.activation = settings.activation = MoEActivation.SWIGLUOAI_UNINTERLEAVE
    settings.swiglu_alpha = getattr(config, "swiglu_alpha", _ALPHA)
    settings.swiglu_limit = getattr(config, "swiglu_limit", _LIMIT)
    settings.swiglu_beta = 1.0


def take_over_loading(model: nn.Module) -> None:
    """Do so for this load and for reloads. Experts that stay in float are left to the model."""
    load_weights, weak_model = vars(model).get("load_weights"), ref(model)
    if load_weights is None:  # `prepare_audit` sets it on a model that has experts
        return

    def load_all(tensors: Tensors) -> set[str]:
        owner, loaded = weak_model(), set[str]()
        assert owner is not None
        return load_weights(_without_experts(tensors, owner, loaded)) | loaded  # type: ignore[no-any-return]

    vars(model)["load_weights"] = load_all


def _without_experts(tensors: Tensors, model: nn.Module, loaded: set[str]) -> Tensors:
    layers: dict[str, tuple[str, Any]] = {
        layer.layer_name: (path, layer)
        for path, layer in model.named_modules()
        if isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, BlockqExpertsMethod)
    }
    for name, tensor in tensors:
        block, _, leaf = name.partition(".experts.")
        if f"{block}.experts" not in layers:
            yield name, tensor
            continue
        path, layer = layers[f"{block}.experts"]
        parameters = layer.load_weights(_projections(layer, leaf, tensor))
        loaded.update(f"{path}.{parameter}" for parameter in parameters)


def _projections(layer: RoutedExperts, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split a float stack, a stack of biases, or one expert's quantized module."""
    kind = "bias" if name.endswith("_bias") else "weight"
    if module := _OF_ONE_EXPERT.fullmatch(name):
        projection, experts = module["projection"], [(int(module["number"]), tensor)]
    elif (projection := name.removesuffix("_bias")) in ("gate_up_proj", "down_proj"):
        experts = list(enumerate(tensor if kind == "bias" else tensor.mT))
    else:
        audit.refuse_extra(f"{layer.layer_name}.{name}")

    hidden, width = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size
    sides = (hidden, width) if projection == "down_proj" else (2 * width, hidden)
    expected, parts = sides[: 1 if kind == "bias" else 2], STACKS[projection]
    for number, rows in experts:
        if rows.shape != expected:  # vLLM would take a shard of it, or pad it
            raise ValueError(
                f"{layer.layer_name}.{name} gives an expert the shape {list(rows.shape)}, and "
                f"config.json implies {list(expected)}."
            )
        for first, part in enumerate(parts):
            yield f"{number}.{part}.{kind}", rows[first :: len(parts)]
