"""A tiny model of each family that the support page lists, and what blockq should make of it."""

from dataclasses import dataclass, field, replace

import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
)

from support.tiny_models import VOCABULARY, randomize, tiny_config

_VISION_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
VISION_IDS = START, IMAGE, END, VIDEO = range(VOCABULARY - len(_VISION_TOKENS), VOCABULARY)


@dataclass(frozen=True)
class Family:
    model_type: str
    tied: bool = True
    settings: dict = field(default_factory=dict)
    implementation: str = "auto"
    floats: tuple = ()  # a part of the name of each kind of matrix that stays in float
    vision: dict | None = None
    factors: dict = field(default_factory=dict)  # for the random weights, by a part of their name

    @property
    def model_class(self):
        return AutoModelForImageTextToText if self.vision else AutoModelForCausalLM

    def stays_float(self, name):
        return any(part in name for part in self.floats)

    def save(self, folder):
        config = tiny_config(self.model_type, self.tied, **self.settings)
        if self.vision:
            config = _with_vision(config, self.vision)
            _processor().save_pretrained(folder)
        model = randomize(self.model_class.from_config(config, dtype=torch.bfloat16))
        for name, weight in model.named_parameters():
            weight.data *= next((f for part, f in self.factors.items() if part in name), 1)
        model.save_pretrained(folder)
        return folder


# Every token takes every expert, as a near-tie in the router would let rounding pick another.
_EXPERTS = 8
_WINDOW = {"sliding_window": 32}  # shorter than the longest prompt
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_YARN |= {"original_max_position_embeddings": 64}
_LOCAL_THEN_GLOBAL = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_UNEVEN_SCALE = {"hidden_size": 224}  # Gemma scales by its root, which is far above an integer
_ROTARY_3D = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}

FAMILIES = {
    "llama": Family("llama"),
    "mistral": Family("mistral", tied=False, settings=_WINDOW),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "phi3": Family("phi3", tied=False),
    "gemma": Family("gemma", settings=_UNEVEN_SCALE),
    "gemma2": Family("gemma2", settings=_WINDOW | {"attn_logit_softcapping": 50.0}),
    "gemma3": Family(
        "gemma3_text", settings=_LOCAL_THEN_GLOBAL | _UNEVEN_SCALE | {"query_pre_attn_scalar": 64}
    ),
    "gemma4": Family(
        "gemma4_text",
        settings=_LOCAL_THEN_GLOBAL
        | {"global_head_dim": 64, "hidden_size_per_layer_input": 32}
        | {"vocab_size_per_layer_input": VOCABULARY},
        factors={"q_norm": 0.125},  # its attention has no scale of its own
    ),
    "granite": Family(
        "granite",
        settings={"attention_multiplier": 0.125, "embedding_multiplier": 3.0}
        | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "gpt2": Family("gpt2", floats=("wpe",)),
    "gpt_neox": Family("gpt_neox", tied=False),
    "qwen2_moe": Family(
        "qwen2_moe",
        tied=False,
        settings={"num_experts": _EXPERTS, "num_experts_per_tok": _EXPERTS},
        floats=(".gate.", "shared_expert_gate"),
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        tied=False,
        settings={"n_routed_experts": _EXPERTS, "num_experts_per_tok": _EXPERTS, "topk_group": 2}
        | {"scoring_func": "sigmoid", "rope_parameters": _YARN},
        floats=(".gate.", ".W_U"),  # vLLM dequantizes kv_b_proj into W_UK_T and W_UV to decode
    ),
    "gpt_oss": Family(
        "gpt_oss",
        tied=False,
        settings={"num_local_experts": _EXPERTS, "num_experts_per_tok": _EXPERTS}
        | {"intermediate_size": 96, "swiglu_limit": 1.5}  # which many values pass
        | {"num_key_value_heads": 2}  # as its ranks cannot share one
        | _WINDOW,
        floats=(".router", "_bias"),
    ),
    "qwen3_5": Family(
        "qwen3_5_text",
        settings={"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"rope_parameters": _ROTARY_3D | {"mrope_section": [2, 3, 3], "mrope_interleaved": True}},
        floats=("conv1d",),
    ),
    "granite_hybrid": Family(
        "granitemoehybrid",
        settings={"layer_types": ["mamba", "attention"], "attention_multiplier": 0.125}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 208}
        | {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 64, "mamba_chunk_size": 64}
        | {"position_embedding_type": "nope"},
        floats=("conv1d",),
    ),
    "qwen2_5_vl": Family(
        "qwen2_5_vl_text",
        settings={"rope_parameters": _ROTARY_3D},
        floats=("visual",),
        vision={"depth": 2, "hidden_size": 128, "num_heads": 2, "intermediate_size": 96}
        | {"out_hidden_size": 128, "fullatt_block_indexes": [1]},
    ),
}
# vLLM 0.35 runs all of these but Gemma 3 so by default, and 0.32 only on request.
FAMILIES |= {
    f"{name}-transformers": replace(FAMILIES[name], implementation="transformers")
    for name in ("llama", "qwen2", "phi3", "gemma", "gemma3", "qwen2_moe")
}


def picture():
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (84, 112, 3), generator=generator, dtype=torch.uint8)
    return Image.fromarray(pixels.numpy())


def _with_vision(text, vision):
    return AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.tie_word_embeddings,
        vision_start_token_id=START,
        image_token_id=IMAGE,
        vision_end_token_id=END,
        video_token_id=VIDEO,
    )


def _processor():
    words = [f"w{i}" for i in range(START)] + _VISION_TOKENS
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", eos_token="w2", extra_special_tokens=_VISION_TOKENS
    )
    size = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    return Qwen2_5_VLProcessor(
        Qwen2VLImageProcessor(size=size), tokenizer, Qwen2VLVideoProcessor(size=size)
    )
