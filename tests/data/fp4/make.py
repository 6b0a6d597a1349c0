"""Have a real tool write its fixtures, as ../fp8/make.py does and in its environments."""

import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from foreign.make import CALIBRATION  # noqa: E402
from fp8.make import FP8_ROW, FP8_TOKEN, ONE_LAYER, llmcompressor, make  # noqa: E402


def presets(source, out, tokenizer, groups, **settings):
    from compressed_tensors.quantization import preset_name_to_scheme

    def numbers(group):
        if not isinstance(group, str):
            return group
        scheme = preset_name_to_scheme(group, ["Linear"])
        return scheme.weights, scheme.input_activations

    groups = {target: numbers(group) for target, group in groups.items()}
    return llmcompressor(source, out, tokenizer, groups, **settings)


def modelopt(source, out, tokenizer):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(CALIBRATION))
    export_hf_checkpoint(model, export_dir=out)
    tensors, decoded = load_file(f"{out}/model.safetensors"), {}
    for key in [key for key in tensors if f"{key}_scale_2" in tensors]:
        rows, row_bytes = tensors[key].shape
        codes = NVFP4QTensor(torch.Size((rows, 2 * row_bytes)), torch.float32, tensors[key])
        decoded[key] = codes.dequantize(
            scale=tensors[f"{key}_scale"],
            double_scale=tensors[f"{key}_scale_2"],
            block_sizes={-1: 16},
        )
    return decoded


FIXTURES = {
    "compressed_nvfp4": ("llama", ONE_LAYER, partial(presets, groups={"Linear": "NVFP4"})),
    "compressed_mxfp4": ("llama", ONE_LAYER, partial(presets, groups={"Linear": "MXFP4A16"})),
    "compressed_nvfp4_experts_fp8_attention": (
        "qwen3_moe",
        {"tied": False},
        partial(
            presets,
            groups={
                "re:.*self_attn.*_proj": (FP8_ROW, FP8_TOKEN),
                "re:.*experts.*_proj": "NVFP4A16",
            },
        ),
    ),
    "modelopt_nvfp4": ("llama", ONE_LAYER, modelopt),
}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(HERE / name, *FIXTURES[name])
