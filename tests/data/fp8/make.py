"""Have a real tool write its fixtures, and score the weights that it decodes: make.py NAME...

Each tool needs an environment of its own:

    compressed*     llmcompressor==0.15.0
    fp8*            transformers==5.19.0 accelerate
    modelopt*       nvidia-modelopt[hf]==0.49.0
    quark*          amd-quark==0.13

Each tool's function writes a checkpoint, and returns its own decoding of every quantized weight.
"""

import math
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from foreign.make import CALIBRATION, PROMPT, save_float  # noqa: E402

FILES = ("config.json", "model.safetensors", "hf_quant_config.json")
# The modules whose decoded weights are kept, where a model has them.
SAMPLED = ("0.self_attn.k_proj", "0.mlp.down_proj", "0.mlp.experts.1.up_proj")


def llmcompressor(source, out, tokenizer, groups, ignore=("lm_head",), **settings):
    from compressed_tensors import ModelCompressor
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {
        f"group_{number}": {"targets": [target], "weights": weights, "input_activations": inputs}
        for number, (target, (weights, inputs)) in enumerate(groups.items())
    }
    ids = {"input_ids": CALIBRATION, "attention_mask": torch.ones_like(CALIBRATION)}
    data = {"dataset": Dataset.from_dict(ids), "num_calibration_samples": len(CALIBRATION)}
    model = AutoModelForCausalLM.from_pretrained(source)
    recipe = QuantizationModifier(config_groups=schemes, ignore=list(ignore), **settings)
    oneshot(model=model, processor=tokenizer, recipe=recipe, **data)
    model.save_pretrained(out, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return {
        f"{name}.weight": module.weight.data
        for name, module in model.named_modules()
        if hasattr(module, "weight_scale")
    }


def fine_grained(source, out, tokenizer, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # from_pretrained quantizes only on a GPU, so its two operations are called directly.
    config = AutoConfig.from_pretrained(source)
    config.quantization_config = FineGrainedFP8Config(**settings)
    config.save_pretrained(out)
    quantizer = FineGrainedFP8HfQuantizer(config.quantization_config)
    tensors, decoded = load_file(f"{source}/model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors |= Fp8Quantize(quantizer).convert({key: tensors[key]})
        stored = {"weight$": tensors[key], "weight_scale_inv": tensors[f"{key}_scale_inv"]}
        decoded |= Fp8Dequantize(quantizer).convert(stored, full_layer_name=key)
    save_file(tensors, f"{out}/model.safetensors", {"format": "pt"})
    return decoded


def modelopt(source, out, tokenizer, presets, block=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor

    rules = [rule for name in presets for rule in getattr(mtq, name)["quant_cfg"]]
    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(CALIBRATION))
    export_hf_checkpoint(model, export_dir=out)
    tensors, decoded = load_file(f"{out}/model.safetensors"), {}
    for key in [key for key in tensors if f"{key}_scale" in tensors]:
        codes, scales = tensors[key], tensors[f"{key}_scale"]
        scales = scales.reshape(-1, math.ceil(codes.shape[1] / block) if block else 1)
        decoded[key] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(
            scale=scales, block_sizes=block and {-1: block, -2: block}
        )
    return decoded


def quark(source, out, tokenizer):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    settings = LLMTemplate.get("llama").get_config("fp8", kv_cache_scheme="fp8")
    quantizer = ModelQuantizer(settings)
    model = AutoModelForCausalLM.from_pretrained(source)
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(CALIBRATION))
    # Freezing replaces each weight by what its codes decode to.
    model = quantizer.freeze(model)
    decoded = {
        key: weight.clone()
        for key, weight in model.state_dict().items()
        if key.endswith("_proj.weight")
    }
    export_safetensors(model, out, custom_mode="fp8")
    return decoded


def numbers(kind, strategy, bits=8, **others):
    return {"type": kind, "num_bits": bits, "strategy": strategy, **others}


FP8_TENSOR, FP8_ROW = numbers("float", "tensor"), numbers("float", "channel")
FP8_BLOCK = numbers("float", "block", block_structure=[48, 48])
FP8_TOKEN = numbers("float", "token", dynamic=True)
INT8_TOKEN = numbers("int", "token", dynamic=True)
INT4 = numbers("int", "group", bits=4, group_size=32)
ONE_LAYER = {"num_hidden_layers": 1}
# A name, to the family, what differs from its usual model, and the tool.
FIXTURES = {
    "compressed_tensor_kv": (
        "llama",
        {},
        partial(
            llmcompressor, groups={"Linear": (FP8_TENSOR, FP8_TENSOR)}, kv_cache_scheme=FP8_TENSOR
        ),
    ),
    "compressed_row_moe": (
        "qwen3_moe",
        {"tied": False},
        partial(
            llmcompressor, groups={"Linear": (FP8_ROW, FP8_TOKEN)}, ignore=("lm_head", "re:.*gate$")
        ),
    ),
    "compressed_block": (
        "llama",
        ONE_LAYER | {"intermediate_size": 96},
        partial(llmcompressor, groups={"Linear": (FP8_BLOCK, FP8_TOKEN)}),
    ),
    "compressed_weights_only": (
        "llama",
        ONE_LAYER | {"intermediate_size": 64},
        partial(llmcompressor, groups={"Linear": (FP8_ROW, None)}),
    ),
    "compressed_mixed": (
        "llama",
        ONE_LAYER,
        partial(
            llmcompressor,
            groups={"re:.*self_attn.*_proj": (FP8_ROW, FP8_TOKEN), "re:.*mlp.*_proj": (INT4, None)},
        ),
    ),
    "compressed_w8a8": (
        "qwen2",
        ONE_LAYER | {"dtype": torch.float16},
        partial(
            llmcompressor,
            groups={
                "Linear": (numbers("int", "channel"), numbers("int", "tensor", symmetric=False))
            },
        ),
    ),
    "compressed_w4a8": (
        "llama",
        ONE_LAYER,
        partial(llmcompressor, groups={"Linear": (INT4, INT8_TOKEN)}),
    ),
    "fp8_block_moe": (
        "qwen3_moe",
        {"tied": False},
        partial(fine_grained, weight_block_size=(16, 32)),
    ),
    "fp8_block_ue8m0": (
        "llama",
        ONE_LAYER,
        partial(fine_grained, weight_block_size=(32, 32), scale_fmt="ue8m0"),
    ),
    "quark_tensor_kv": ("llama", {}, quark),
    "modelopt_tensor_kv": (
        "llama",
        {},
        partial(modelopt, presets=("FP8_DEFAULT_CFG", "FP8_KV_CFG")),
    ),
    "modelopt_row": (
        "llama",
        ONE_LAYER,
        partial(modelopt, presets=("FP8_PER_CHANNEL_PER_TOKEN_CFG",)),
    ),
    "modelopt_block": (
        "llama",
        ONE_LAYER | {"intermediate_size": 192, "hidden_size": 160},
        partial(modelopt, presets=("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",), block=128),
    ),
}


def logprobs_with(source, decoded):
    """Of the plain model in float32, so that neither activations nor the cache are quantized."""
    tensors = load_file(f"{source}/model.safetensors")
    assert decoded
    for key, weight in decoded.items():
        assert (weight - tensors[key]).norm() < 0.2 * tensors[key].norm(), key
    tensors = {key: tensor.float().contiguous() for key, tensor in (tensors | decoded).items()}
    shutil.copytree(source, "decoded")
    save_file(tensors, "decoded/model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained("decoded", dtype=torch.float32)
    with torch.no_grad():
        return model(PROMPT).logits[0].log_softmax(-1)


def make(out, family, changes, tool):
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)  # the tools leave logs, and record the paths that they are given
        tokenizer = save_float("float", family, **{"tied": True, "dtype": torch.bfloat16} | changes)
        decoded = tool("float", "quantized", tokenizer)
        expected = {"ids": PROMPT[0], "logprobs": logprobs_with("float", decoded)}
        out.mkdir(exist_ok=True)
        for file in Path("quantized").iterdir():
            if file.name in FILES:
                shutil.copyfile(file, out / file.name)
        os.chdir(HERE)
    for key in {f"model.layers.{module}.weight" for module in SAMPLED} & decoded.keys():
        expected[key] = decoded[key].contiguous()
    save_file(expected, out / "expected")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(HERE / name, *FIXTURES[name])
