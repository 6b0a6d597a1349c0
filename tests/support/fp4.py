"""The FP4 checkpoints that real tools wrote, and a gpt-oss in MXFP4."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

from support.families import FAMILIES
from support.tiny_models import edit_config, read_tensors, write_tensors

ROOT = Path(__file__).parents[1] / "data/fp4"
NAMES = sorted(path.parent.name for path in ROOT.glob("*/expected"))


def save_gpt_oss(folder):
    """Its own tool needs a GPU. Any bytes are codes, and transformers says what they mean."""
    tensors = read_tensors(FAMILIES["gpt_oss"].save(folder))
    seeded = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = experts, rows, columns // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), **seeded)
        tensors[f"{name}_scales"] = torch.randint(120, 123, blocks, **seeded)
    write_tensors(folder, tensors)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": [*floats, "lm_head"]}
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return folder


def decoded_by_transformers(folder):
    decoding = Mxfp4Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=decoding)
