"""The FP4 checkpoints that real tools wrote, and a gpt-oss in MXFP4."""

import json
import re
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

from blockq_kernels import dequantize, e2m1
from support.families import FAMILIES
from support.tiny_models import edit_config, read_tensors, write_tensors

ROOT = Path(__file__).parents[1] / "data/fp4"
NAMES = sorted(path.parent.name for path in ROOT.glob("*/expected"))


def save_gpt_oss(folder, **settings):
    """Its own tool needs a GPU. Any bytes are codes, and transformers says what they mean."""
    family = FAMILIES["gpt_oss"]
    tensors = read_tensors(replace(family, settings=family.settings | settings).save(folder))
    seeded = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = experts, rows, columns // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), **seeded)
        tensors[f"{name}_scales"] = torch.randint(120, 123, blocks, **seeded)
    write_tensors(folder, tensors)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    method = {"quant_method": "mxfp4", "modules_to_not_convert": [*floats, "lm_head"]}
    edit_config(folder, lambda config: config.update(quantization_config=method))
    return folder


def is_projection(module):
    return module.endswith("_proj")


def is_matrix(module):
    return module.endswith(("_proj", "embed_tokens", "lm_head"))


def with_random_codes(folder, kind, is_coded=is_projection, shares=False):
    """Make a float model one in compressed-tensors.

    Each module has a global scale of its own, unless it `shares` one with those that vLLM fuses.
    """
    divisors = {}
    tensors, generator = read_tensors(folder), torch.Generator().manual_seed(0)
    seeded = {"dtype": torch.uint8, "generator": generator}
    for module in filter(is_coded, [name.removesuffix(".weight") for name in sorted(tensors)]):
        rows, columns = tensors.pop(f"{module}.weight").shape
        parts = {"packed": torch.randint(256, (rows, columns // 2), **seeded)}
        if kind == "mxfp4":
            parts["scale"] = torch.randint(120, 123, (rows, columns // 32), **seeded)
        else:
            scales = torch.randint(100, 127, (rows, columns // 16), **seeded)
            parts["scale"] = scales.view(e2m1.SCALE_TYPES[kind])
            owner = re.sub(r"\b([qkv]|gate|up)_proj", "", module) if shares else module
            divisors.setdefault(owner, 5000 * (1 + torch.rand(1, generator=generator)))
            parts["global_scale"] = divisors[owner].clone()
        tensors |= {f"{module}.weight_{part}": tensor for part, tensor in parts.items()}
    write_tensors(folder, tensors)
    settings = json.loads((ROOT / f"compressed_{kind}/config.json").read_text())
    settings = settings["quantization_config"] | {"ignore": []}
    settings["config_groups"]["group_0"]["targets"] = ["Linear", "Embedding"]
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return folder


def in_float32(checkpoint, module):
    return dequantize(checkpoint.matrix(module).to(dtype=torch.float32))


def decoded_by_transformers(folder):
    decoding = Mxfp4Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=decoding)
