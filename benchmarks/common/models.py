"""The `config.json` of some public models, cut down to what a run with random weights needs."""

from typing import Any

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
MODELS: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
    | {"tie_word_embeddings": True},
    "llama-3.1-8b": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128},
    "qwen3-30b-a3b": _LLAMA
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "head_dim": 128}
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": True},
}
_ROTARY = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3.5-9b": _LLAMA
    | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "vocab_size": 248320}
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "head_dim": 256}
    | {"num_attention_heads": 16, "num_key_value_heads": 4}
    | {"rope_parameters": _ROTARY | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}},
}

# vLLM's 4-bit weights with FP8 activations, which its CUTLASS kernel takes only in blocks of 128.
_CODES = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
_INPUTS = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
W4A8: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "all": {"targets": ["Linear"], "weights": _CODES, "input_activations": _INPUTS}
    },
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
