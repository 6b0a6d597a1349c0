"""The dense families that onnxruntime-genai's builder makes a faithful graph of.

The builder passes over some settings that it does not know, so each family lists its kinds of RoPE.
"""

import copy
from dataclasses import dataclass
from typing import Any

from onnxruntime_genai.models import builders
from onnxruntime_genai.models.builders.qwen import Qwen35TextModel

_PLAIN, _LINEAR, _LLAMA = ("default",), ("default", "linear"), ("default", "llama3")
_IGNORED_SETTINGS = ("clip_qkv", "qk_layernorm", "use_bidirectional_attention")


@dataclass(frozen=True)
class Family:
    builder: type
    ropes: tuple[str, ...]
    model_type: str | None = None  # for genai_config.json, where the class's name does not give it


class _Gemma3(builders.Gemma3Model):
    """Reads the RoPE of each kind of layer, where the builder would scale both kinds alike."""

    def make_config_init(self, config: Any) -> None:
        ropes = config.rope_parameters
        config.rope_local_base_freq = ropes["sliding_attention"]["rope_theta"]
        config.rope_parameters = ropes["full_attention"]
        super().make_config_init(config)

    def make_rotary_embedding_caches_from_scratch(self) -> Any:
        caches = super().make_rotary_embedding_caches_from_scratch()
        self.rope_attrs["rescale_factors"] = 1  # the global layers' come first
        return caches


class _Olmo(builders.OLMoModel):
    """Centres each norm's input, where the builder would take the norm for an RMS norm."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.layernorm_attrs |= {"simple": False, "epsilon": 1e-5}


class _SmolLM3(builders.SmolLM3Model):
    """Leaves RoPE out of some layers, where the builder would only move it out of the attention."""

    def make_attention(self, layer_id: int, *arguments: Any, **options: Any) -> None:
        self.attention_attrs["rope"] = bool(self.no_rope_layers[layer_id])
        super().make_attention(layer_id, *arguments, **options)


FAMILIES = {
    "Ernie4_5ForCausalLM": Family(builders.ErnieModel, _LINEAR),
    "Gemma2ForCausalLM": Family(builders.Gemma2Model, _LINEAR),
    "Gemma3ForCausalLM": Family(_Gemma3, _LINEAR, "gemma3_text"),
    "Gemma3ForConditionalGeneration": Family(_Gemma3, _LINEAR, "gemma3_text"),
    "GemmaForCausalLM": Family(builders.GemmaModel, _LINEAR),
    "GraniteForCausalLM": Family(builders.GraniteModel, _LINEAR),
    "HunYuanDenseV1ForCausalLM": Family(builders.HunyuanDenseV1Model, ("default", "dynamic")),
    "Lfm2ForCausalLM": Family(builders.LFM2Model, _LINEAR),
    "Lfm2VlForConditionalGeneration": Family(builders.LFM2Model, _LINEAR, "lfm2"),
    "LlamaForCausalLM": Family(builders.LlamaModel, _LLAMA),
    "Mistral3ForConditionalGeneration": Family(builders.MistralModel, _LINEAR, "mistral"),
    "MistralForCausalLM": Family(builders.MistralModel, _LINEAR),
    "NemotronForCausalLM": Family(builders.NemotronModel, _LLAMA),
    "OlmoForCausalLM": Family(_Olmo, _LINEAR),
    "Phi3ForCausalLM": Family(builders.Phi3MiniModel, ("default", "longrope")),
    "PhiForCausalLM": Family(builders.PhiModel, _LINEAR),
    "Qwen2_5_VLForConditionalGeneration": Family(
        builders.Qwen25VLTextModel, _PLAIN, "qwen2_5_vl_text"
    ),
    "Qwen3VLForConditionalGeneration": Family(builders.Qwen3VLTextModel, _PLAIN, "qwen3_vl_text"),
    "Qwen2ForCausalLM": Family(builders.QwenModel, _LINEAR),
    "Qwen3_5ForCausalLM": Family(Qwen35TextModel, _PLAIN, "qwen3_5_text"),
    "Qwen3_5ForConditionalGeneration": Family(Qwen35TextModel, _PLAIN, "qwen3_5_text"),
    "Qwen3ForCausalLM": Family(builders.Qwen3Model, _LINEAR),
    "SmolLM3ForCausalLM": Family(_SmolLM3, _LLAMA),
}


def family_of(model: Any) -> Family:
    """Find the builder of a transformers model, or refuse it."""
    name, advice = type(model).__name__, "Export it with --format compressed-tensors."
    if name not in FAMILIES:
        known = ", ".join(dict.fromkeys(each.partition("For")[0] for each in FAMILIES))
        raise ValueError(
            f"--format onnx takes dense models that generate text, of the families {known}, and "
            f"this is a {name}. {advice}"
        )
    family, config = FAMILIES[name], model.config.get_text_config()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)["rope_type"]
    ignored = [setting for setting in _IGNORED_SETTINGS if getattr(config, setting, None)]
    if rope not in family.ropes:
        ignored.append(f"rope_type {rope!r}")
    if ignored:
        raise ValueError(
            f"onnxruntime-genai's builder would not give a {name} its {ignored[0]}. {advice}"
        )
    return Family(builders.Phi3MiniLongRoPEModel, family.ropes) if rope == "longrope" else family


def builder_config(model: Any) -> Any:
    """Give the language model's config, with what the builder needs spelled out."""
    config = copy.deepcopy(model.config.get_text_config())
    config.architectures = [type(model).__name__]
    for token in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if (number := getattr(model.config, token, None)) is not None:
            setattr(config, token, number)
    for epsilon in ("layer_norm_eps", "norm_eps"):
        if hasattr(config, epsilon):
            config.rms_norm_eps = getattr(config, epsilon)
    if getattr(config, "sliding_window", None) and not getattr(config, "layer_types", None):
        config.layer_types = ["sliding_attention"] * config.num_hidden_layers
    if config.rope_parameters.get("rope_type") == "longrope":
        config.rope_parameters["type"] = "longrope"
    return config
