"""The FP8, W8A8 and W4A8 checkpoints that real tools wrote, and FP8 copies of other models."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.tiny_models import edit_config, is_router, read_tensors, write_tensors

ROOT = Path(__file__).parents[1] / "data/fp8"
NAMES = sorted(path.parent.name for path in ROOT.glob("*/expected"))
WITH_CODES = ["compressed_mixed", "compressed_w4a8", "compressed_w8a8"]
ONLY_FP8 = [name for name in NAMES if name not in WITH_CODES]
WITH_CACHE_SCALES = [name for name in NAMES if name.endswith("_kv")]
BLOCK = 16


def expected_of(name):
    return load_file(ROOT / name / "expected")


def stored_cache_scales(name):
    """By layer and kind, wherever the tool has hung them."""
    return {
        (int(key.split(".")[2]), key.rpartition(".")[2]): value.item()
        for key, value in read_tensors(ROOT / name).items()
        if key.endswith(("k_scale", "v_scale"))
    }


def in_fp8(folder):
    """A copy beside a float model, with its layers' matrices and stacks in blocks of FP8."""
    out = shutil.copytree(folder, folder.with_name(f"{folder.name}-fp8"))
    tensors = read_tensors(out)
    for name, weight in list(tensors.items()):
        is_whole = weight.ndim > 1 and not any(side % BLOCK for side in weight.shape[-2:])
        if is_whole and ".layers." in name and not is_router(name):
            blocks = weight.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
            scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
            tensors[name] = (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales.squeeze((-3, -1))
    write_tensors(out, tensors)
    settings = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    edit_config(out, lambda config: config.update(quantization_config=settings))
    return out
