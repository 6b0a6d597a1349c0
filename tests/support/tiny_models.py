"""Checkpoints to test with: tiny seeded ones, one real model, and one real model's shape."""

import json
import os

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_blockq.checkpoint.checksums import CHECKSUMS, checksum, encode
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.recipe import Recipe

REAL_MODEL = os.environ.get("BLOCKQ_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
VOCABULARY = 301  # not a whole number of strips, so vLLM pads it
EXPERTS = 6
# Options that give the parts of both fused layers different formats.
SPLIT = {
    "bits": 3,
    "overrides": {
        "*.v_proj": {"bits": 8},
        "*.mlp.up_proj": {"bits": 5, "block_size": 64, "symmetric": True},
    },
}
# And in the first layer alone, so that one engine has both kinds.
SPLIT_FIRST = {"overrides": {"*.0.*.v_proj": {"bits": 8}, "*.0.*.up_proj": {"bits": 5}}}

_TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GATED = {"intermediate_size": 208, "num_key_value_heads": 1, "head_dim": 64}
_ROUTED = _GATED | {"num_experts_per_tok": 2}
_BERT = {"intermediate_size": 208, "position_embedding_type": "absolute"}
_FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "bloom": {},
    "deepseek_v3": {"intermediate_size": 208, "moe_intermediate_size": 64, "n_routed_experts": 8}
    | {"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 2, "q_lora_rank": 96, "topk_method": "noaux_tc"},
    "falcon": {"multi_query": False},
    "gpt_bigcode": {},
    "gemma2": _GATED | {"attn_logit_softcapping": None, "query_pre_attn_scalar": 64},
    "gpt2": {"activation_function": "gelu"},
    "gpt_neox": {"intermediate_size": 208},
    "granitemoe": _ROUTED | {"num_local_experts": EXPERTS, "attention_multiplier": 0.125},
    "mixtral": _ROUTED | {"num_local_experts": EXPERTS},
    "modernbert": {"intermediate_size": 208, "cls_token_id": 1, "sep_token_id": 2},
    "opt": {"ffn_dim": 208, "word_embed_proj_dim": 128},
    "phi": {"intermediate_size": 208, "hidden_act": "gelu"},
    "qwen2_moe": _ROUTED
    | {"num_experts": EXPERTS, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
    "qwen3_moe": _ROUTED | {"num_experts": EXPERTS, "moe_intermediate_size": 96},
}


def save_tiny(folder, family="llama", tied=True, **settings):
    tiny_model(family, tied, **settings).save_pretrained(folder)
    return folder


def save_as(folder, auto, family, tied=True, **settings):
    """A model of another kind than a causal one, such as a classifier."""
    model = auto.from_config(tiny_config(family, tied, **settings), dtype=torch.bfloat16)
    randomize(model).save_pretrained(folder)
    return folder


def store(source, options=None, **arguments):
    """A blockq checkpoint of a float one, beside it."""
    out = source.with_name(f"{source.name}-stored")
    return quantize_checkpoint(source, out, Recipe.parse(options or {}), **arguments)


def edit_config(folder, change):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


def tiny_config(family, tied=True, **settings):
    return AutoConfig.for_model(
        family, **_TINY | _FAMILIES.get(family, _GATED) | settings, tie_word_embeddings=tied
    )


def tiny_model(family, tied=True, **settings):
    config = tiny_config(family, tied, **settings)
    return randomize(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data.normal_(mean=float(is_gain), std=0.08, generator=generator)
    return model


def is_router(name):
    return name.endswith((".gate.weight", ".router.weight"))


def save_llama_1b_config(folder):
    """The shape of Llama 3.2 1B, for dummy weights."""
    AutoConfig.for_model(
        "llama",
        architectures=["LlamaForCausalLM"],
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder


def save_qwen3_30b_config(folder):
    """The shape of Qwen3-30B-A3B, for dummy weights."""
    AutoConfig.for_model(
        "qwen3_moe",
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        tie_word_embeddings=False,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder


def read_tensors(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    """A stored checkpoint gets new checksums, as if it had been made with these tensors."""
    if CHECKSUMS in tensors:
        summed = {name: t for name, t in tensors.items() if t.numel() and name != CHECKSUMS}
        tensors = tensors | {CHECKSUMS: encode({name: checksum(t) for name, t in summed.items()})}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
