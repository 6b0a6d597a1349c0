"""A second reader, written from docs/checkpoints.md alone, and transformers as the model."""

import re

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM


def decode(checkpoint, name):
    """One module's matrix, in float32."""
    module = checkpoint.manifest.modules[name]

    def read(suffix):
        return checkpoint.folder.read(f"{name}.{suffix}")

    def unpacked(suffix):
        bits = np.unpackbits(read(suffix).numpy(), axis=1, bitorder="little")
        width = module.format.bits
        whole = torch.from_numpy(bits)[:, : bits.shape[1] // width * width].float()
        return whole.unflatten(1, (-1, width)) @ 2.0 ** torch.arange(width)

    block = torch.arange(module.columns) // module.format.block_size
    codes = unpacked("residual_qweight" if module.format.rank else "qweight")[:, : module.columns]
    if module.format.kind == "mxfp4":
        return _minifloat(codes, 2, 1) * 2.0 ** (read("scales").float() - 127)[:, block]
    if module.format.kind == "nvfp4":
        scales = _minifloat(read("scales").float(), 4, 3)
        return _minifloat(codes, 2, 1) * (scales[:, block] * read("global_scale"))
    zeros = (
        2 ** (module.format.bits - 1) if module.format.symmetric else unpacked("qzeros")[:, block]
    )
    matrix = (codes - zeros) * read("scales").float()[:, block]
    if module.format.rank:
        matrix += read("correction_left").float() @ read("correction_right").float()
        matrix += read("correction_mean").float()
    return matrix[:, read("column_order").argsort()] if module.format.reordered else matrix


def _minifloat(codes, exponent_bits, mantissa_bits):
    steps, binades = 2**mantissa_bits, 2**exponent_bits
    sign, exponent = codes // (steps * binades), codes // steps % binades
    mantissa = (exponent > 0) + codes % steps / steps
    return (1 - 2 * sign) * mantissa * 2.0 ** (exponent.clamp(min=1) - (binades // 2 - 1))


def logits_of(checkpoint, matrices, tokens):
    """Of the float32 model that has these matrices and the checkpoint's other tensors."""
    config = dict(checkpoint.folder.config)
    del config["quantization_config"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    state = model.state_dict()
    for name in checkpoint.floats:
        state[name.replace("router.layer", "router")].copy_(checkpoint.folder.read(name))
    for name, matrix in matrices.items():
        matrix_in(model, name).copy_(matrix)
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0]


def matrix_in(model, name):
    """A view of the matrix that a stored module stands for, with a row for each output."""
    if expert := re.fullmatch(r"(.+\.\d+)\.\w+\.experts\.(\d+)\.(\w+)", name):
        layer = model.get_submodule(expert[1])
        experts = next(m for n, m in layer.named_modules() if n.endswith(".experts"))
        is_down = expert[3] in ("down_proj", "w2")
        matrix = (experts.down_proj if is_down else experts.gate_up_proj).data[int(expert[2])]
        matrix = matrix.T if model.config.model_type in ("llama4_text", "gpt_oss") else matrix
        is_whole = is_down or expert[3] == "gate_up_proj"
        return matrix if is_whole else matrix.chunk(2)[expert[3] in ("up_proj", "w3")]
    layer = model.get_submodule(name)
    return layer.weight.data.T if type(layer).__name__ == "Conv1D" else layer.weight.data
