"""The checkpoints that real tools wrote, in safetensors/, and editing a copy of one."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.tiny_models import edit_config, read_tensors, write_tensors

ROOT = Path(__file__).parents[1] / "data/foreign"
NAMES = sorted(path.parent.name for path in ROOT.glob("*/expected"))
FLOAT_TABLE = {"embedding_bits": 16}


def prompt_of(name):
    return load_file(ROOT / name / "expected")["ids"]


def decoded_by_tool(name):
    """By module. Only AutoRound's fixtures keep these."""
    expected = load_file(ROOT / name / "expected")
    return {
        key.removesuffix(".weight"): t for key, t in expected.items() if key.endswith(".weight")
    }


def divergence(name, logprobs):
    """Mean KL from the tool's own distributions, which `logprobs` follow from the first on."""
    truth = load_file(ROOT / name / "expected")["logprobs"][: len(logprobs)]
    return (truth.exp() * (truth - logprobs)).sum(-1).mean().item()


def edited(name, out, tensors=None, config=None, **settings):
    """`tensors` and `config` change a dict in place. `settings` go into quantization_config."""
    shutil.copytree(ROOT / name, out)
    edit_config(out, lambda stored: stored["quantization_config"].update(settings))
    if config:
        edit_config(out, config)
    if tensors:
        stored = read_tensors(out)
        tensors(stored)
        write_tensors(out, {key: tensor.contiguous().clone() for key, tensor in stored.items()})
    return out


def as_first_saved(name, out):
    """As by early AutoGPTQ and AutoAWQ, whose config.json does not say that it is quantized."""
    edited(name, out, config=lambda config: config.pop("quantization_config"))
    if name == "awq":
        settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
        (out / "quant_config.json").write_text(json.dumps(settings))
    else:
        (out / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
        (out / "model.safetensors").rename(out / "gptq_model-4bit-32g.safetensors")
    return out


def sharded(name, out):
    """In two files, which both hold a part of every quantized module."""
    tensors, files = read_tensors(shutil.copytree(ROOT / name, out)), {}
    (out / "model.safetensors").unlink()
    for number in range(2):
        file, keys = f"model-0000{number + 1}-of-00002.safetensors", sorted(tensors)[number::2]
        save_file({key: tensors[key] for key in keys}, out / file)
        files |= dict.fromkeys(keys, file)
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return out


def as_later_olive(tensors):
    for key in list(tensors):
        module, _, suffix = key.rpartition(".")
        if suffix in ("qweight", "scales", "qzeros"):
            tensors[f"{module}.weight_{suffix}"] = tensors.pop(key)


def with_filler_biases(tensors):
    """As AutoGPTQ wrote them."""
    for key, scales in list(tensors.items()):
        if key.endswith(".scales"):
            tensors.setdefault(key.replace(".scales", ".bias"), scales.new_zeros(scales.shape[1]))


def with_random_zeros(tensors):
    generator = torch.Generator().manual_seed(0)
    for key, tensor in tensors.items():
        if key.endswith(".qzeros"):
            tensor.random_(generator=generator)
