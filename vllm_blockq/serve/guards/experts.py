"""Which of vLLM's layers of experts the kernels can run, and with what activation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS, ACT2FN
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from blockq_kernels.epilogue import Epilogue

# vLLM's name, to what it computes by default and the `swiglu_*` settings that change that.
_ACTIVATIONS: dict[str, tuple[Epilogue, tuple[str, ...]]] = {
    "silu": (Epilogue("silu"), ("limit",)),
    "swigluoai_uninterleave": (Epilogue("silu"), ("limit", "alpha", "beta")),
    "swiglustep": (Epilogue("limited_silu", limit=7.0), ("limit",)),
    "gelu": (Epilogue("gelu"), ()),
    "gelu_tanh": (Epilogue("gelu_tanh"), ()),
    "silu_no_mul": (Epilogue("silu", gated=False), ()),
    "gelu_no_mul": (Epilogue("gelu", gated=False), ()),
    "gelu_tanh_no_mul": (Epilogue("gelu_tanh", gated=False), ()),
    "relu2_no_mul": (Epilogue("squared_relu", gated=False), ()),
}
# Other subclasses load or run their weights in ways of their own.
_LAYER_TYPES = ("RoutedExperts", "TransformersRoutedExperts")
_CONFIG_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
# transformers' names for each of vLLM's.
_NAMES = {
    MoEActivation.SILU: ("silu", "swish"),
    MoEActivation.GELU: ("gelu", "gelu_python"),
    MoEActivation.GELU_TANH: (
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
        "gelu_new",
        "gelu_fast",
        "gelu_accurate",
    ),
}
_ALWAYS_SILU = ("aria_text", "lfm2_moe")  # in transformers too


def activation_of(layer: RoutedExperts) -> Epilogue:
    name = layer.moe_config.activation.value
    if name not in _ACTIVATIONS:
        _refuse(layer, f"the activation {name}")
    activation, adjustable = _ACTIVATIONS[name]
    for setting in ("limit", "alpha", "beta"):
        value = getattr(layer.moe_config, f"swiglu_{setting}")
        if value is None or value == getattr(activation, setting):
            continue
        if setting not in adjustable:
            _refuse(layer, f"the activation {name} with swiglu_{setting} = {value}")
        activation = replace(activation, **{setting: float(value)})  # type: ignore[arg-type]
    return activation


def require_supported(layer: RoutedExperts) -> None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if type(layer).__name__ not in _LAYER_TYPES:
        _refuse(layer, f"the layout of {type(layer).__name__}")
    if _is_padded(config):
        _refuse(layer, "experts that the model pads")
    if layer.expert_map_manager.num_fused_shared_experts:
        _refuse(layer, "shared experts that are fused with the routed ones")
    if config.is_lora_enabled and _may_adapters_target_experts():
        advice = "Name only linear layers in --lora-target-modules, such as q_proj and o_proj"
        _refuse(layer, "experts under LoRA", advice)
    if parallel.enable_eplb:
        _refuse(layer, "experts under EPLB", "Leave out --enable-eplb")
    if parallel.ep_size > layer.global_num_experts:
        advice = "Leave out --enable-expert-parallel"
        _refuse(layer, "expert parallelism over more ranks than experts", advice)
    if parallel.use_all2all_kernels and parallel.pcp_size > 1:
        advice = "Leave out --enable-expert-parallel"
        _refuse(layer, "expert parallelism with prefill context parallelism", advice)
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        advice = "Pass --all2all-backend allgather_reducescatter"
        _refuse(layer, f"the all-to-all backend {parallel.all2all_backend}", advice)


def _may_adapters_target_experts() -> bool:
    targets = get_current_vllm_config().lora_config.target_modules
    return targets is None or any("experts" in target.split(".") for target in targets)


def _is_padded(config: FusedMoEConfig) -> bool:
    widths = (None, config.intermediate_size_per_partition)
    return config.intermediate_size_per_partition_unpadded not in widths


def _refuse(
    layer: RoutedExperts, feature: str, advice: str = "Use another quantization method"
) -> NoReturn:
    raise ValueError(
        f"blockq cannot run {feature}, in {layer.layer_name}. {advice}, or leave the experts in "
        "float with the blockq option skip."
    )


def follow_config(layer: RoutedExperts, config: Any) -> None:
    """Give a layer its config's activation, which many of vLLM's models leave at SiLU.

    Call this before the layer gets its method, which may be vLLM's own for floats.
    """
    if layer.activation != MoEActivation.SILU or config.model_type in _ALWAYS_SILU:
        return
    key = next((key for key in _CONFIG_KEYS if getattr(config, key, None)), None)
    name = getattr(config, key) if key else None
    if not isinstance(name, str) or name not in ACT2CLS:  # a model's own name, such as swiglu
        return
    activation = next((each for each, names in _NAMES.items() if name in names), None)
    if activation is None:
        _refuse_activation(layer, f"config.json gives {key} as {name}")
    layer.activation = layer.moe_config.activation = activation


def require_same_gate(layer: RoutedExperts, gate: Callable[[Tensor], Tensor], owner: str) -> None:
    """Compare with `gate`, transformers' function of the gate and up outputs, side by side."""
    if layer.activation not in _NAMES:
        return
    values = torch.linspace(-100, 100, 2000, dtype=torch.float32, device="cpu")
    ours = ACT2FN[_NAMES[layer.activation][0]](values) * values.flip(0)
    theirs = gate(torch.cat([values, values.flip(0)])[None])[0]
    if theirs.shape != ours.shape or not torch.allclose(theirs, ours, rtol=1e-4, atol=1e-4):
        _refuse_activation(layer, f"{owner} has an activation of its own")


def _refuse_activation(layer: RoutedExperts, cause: str) -> NoReturn:
    raise ValueError(
        f"blockq cannot run the experts {layer.layer_name}: {cause}, and vLLM would compute "
        f"{layer.activation.value} in its place, in float too. Run this model in transformers."
    )


def refuse_hidden_experts(model: nn.Module) -> None:
    """Refuse experts that vLLM never offered us, as most of the model would stay in float."""
    for name, weight in model.named_parameters():
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        if weight.ndim == 3 and ("experts" in name.split(".") or owner.endswith("MoE")):
            raise ValueError(
                f"blockq cannot quantize {name}, as the model builds its experts outside vLLM's "
                "quantization interface. Use another quantization method."
            )
