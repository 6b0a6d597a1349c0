"""Have a real tool write its fixtures and score them: make.py NAME...

Each tool needs an environment of its own:

    autoround*          auto-round==0.16.1
    autoround_0_4*      auto-round==0.4.7 transformers==4.51.3 numpy<2 pyarrow<21
    autoround_0_5*      auto-round==0.5.1 transformers==4.51.3 numpy<2 pyarrow<21
    gptq*               gptqmodel==7.6.0
    gptq_6_0*           gptqmodel==6.0.3 transformers==5.4.0 kernels==0.12.3 requests
    awq*                autoawq==0.2.9 transformers==4.51.3
    packed*             llmcompressor==0.15.0
    packed_act_order    llmcompressor==0.9.0, as later ones no longer write g_idx
    packed_odd_padded   llmcompressor==0.9.0, as later ones let a code span two words
    olive*              olive-ai==0.13.0 requests opentelemetry-sdk==1.39.1
"""

import os
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {"OLIVE_DISABLE_TELEMETRY": "1", "CI": "1", "GPTQMODEL_CPU_WORKERS": "2"}

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ROUTED = {"num_hidden_layers": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "mistral": {"num_key_value_heads": 2},  # AWQ clips 64 rows at a time
    "mixtral": ROUTED | {"num_local_experts": 4, "intermediate_size": 64},
    "qwen3_moe": ROUTED | {"num_experts": 4, "moe_intermediate_size": 64},
}
# These also run on a GPU, where a small build of FlashAttention has no narrower heads.
RESIZED = {
    "gptq_act_order": {"head_dim": 64},
    "awq": {"head_dim": 64, "hidden_size": 128},  # vLLM 0.32's Qwen2 does not read head_dim
}


def random_ids(count, length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (count, length), generator=generator)


CALIBRATION, PROMPT = random_ids(16, 64, seed=1), random_ids(1, 32, seed=2)


def save_float(folder, family, tied, dtype=torch.float16, **changes):
    sizes = SIZES | FAMILIES.get(family, {}) | changes
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **sizes, tie_word_embeddings=tied)
    )
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data.normal_(mean=float(is_gain), std=0.15, generator=generator)
    model.to(dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    tokenizer.save_pretrained(folder)
    return tokenizer


def gptqmodel(source, out, tokenizer, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**{"bits": 4, "group_size": 32, "offload_to_disk": False} | settings)
    model = GPTQModel.load(source, config, device="cpu", dtype=torch.float16)
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in CALIBRATION.tolist()]
    backend = BACKEND.TORCH_AWQ if "quant_method" in settings else BACKEND.TORCH
    model.quantize(samples, backend=backend)
    model.save(out)
    return GPTQModel.load(out, device="cpu", backend=backend, dtype=torch.float16).model


def autoawq(source, out, tokenizer):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    data = {"calib_data": CALIBRATION.tolist(), "max_calib_seq_len": 64}
    model.quantize(tokenizer, settings, apply_clip=False, **data)  # clipping needs 64 rows
    model.save_quantized(out)
    # Its loader needs IPEX on a CPU, so its own decoder fills a float model.
    tensors = load_file(f"{out}/model.safetensors")
    for name in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        parts = (tensors.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
        tensors[f"{name}.weight"] = dequantize_gemm(*parts, 4, 32).T
    floats = AutoModelForCausalLM.from_pretrained(source)
    missing, unknown = floats.load_state_dict(tensors, strict=False)
    assert not unknown
    assert len(missing) <= floats.config.tie_word_embeddings
    return floats


def llmcompressor(source, out, tokenizer, groups, ignore=("lm_head",), calibrated=False):
    from compressed_tensors import ModelCompressor
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    schemes = {
        f"group_{number}": {"targets": [target], "weights": {"type": "int"} | weights}
        for number, (target, weights) in enumerate(groups.items())
    }
    modifier = GPTQModifier if calibrated else QuantizationModifier
    order = {"actorder": "group"} if calibrated else {}
    ids = {"input_ids": CALIBRATION, "attention_mask": torch.ones_like(CALIBRATION)}
    data = {"dataset": Dataset.from_dict(ids), "num_calibration_samples": len(CALIBRATION)}
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    recipe = modifier(config_groups=schemes, ignore=list(ignore), **order)
    oneshot(model=model, processor=tokenizer, recipe=recipe, **data if calibrated else {})
    model.save_pretrained(out, save_compressed=True)
    # Saving packed the model. transformers cannot load a packed table, or experts' zero points.
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return model


def olive(source, out, tokenizer, **settings):
    from olive.model import HfModelHandler
    from olive.passes.olive_pass import create_pass_from_dict
    from olive.passes.pytorch.rtn import Rtn

    rtn = create_pass_from_dict(Rtn, {"bits": 4, "group_size": 32} | settings, disable_search=True)
    return rtn.run(HfModelHandler(source), out).load_model()


def tuning(tokenizer, settings):
    samples = {"dataset": list(CALIBRATION[:, None]), "nsamples": 16, "seqlen": 64, "iters": 4}
    return {"tokenizer": tokenizer, "bits": 4, "group_size": 32} | samples | settings


def autoround(source, out, tokenizer, format="auto_round", **settings):
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(source)
    whole = {"device_map": "cpu", "low_cpu_mem_usage": False}
    rounder = AutoRound(model, **whole, **tuning(tokenizer, settings))
    # Its loader has no CPU kernel for some packings, so this is the model as it was packed.
    model, _ = rounder.quantize_and_save("saved", format=format)
    next(Path("saved").rglob("config.json")).parent.rename(out)
    model.decoded = {}
    for name, layer in model.half().named_modules():
        if hasattr(layer, "qweight"):
            if hasattr(layer, "g_idx"):  # which its loader drops too
                del layer.g_idx
            columns = getattr(layer, "infeatures", None) or layer.in_features
            model.decoded[name] = layer(torch.eye(columns).half()).T
    return model


def early_autoround(source, out, tokenizer, format, **settings):
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(source)
    # Its own schedule needs an older torch.
    steady = torch.optim.lr_scheduler.ConstantLR(torch.optim.SGD([torch.zeros(1)]))
    options = {"device": "cpu", "amp": False, "lr_scheduler": steady}
    rounder = AutoRound(model, **options, **tuning(tokenizer, settings))
    # Its kernels need a GPU or IPEX, so this is the model that it rounded and then packed.
    model, layers = rounder.quantize()
    rounder.save_quantized(out, format=format, inplace=False)
    if "act_bits" in settings:  # packing rounds its scales, so only its answers are kept
        for name, layer in list(model.named_modules()):
            if hasattr(layer, "orig_layer"):
                model.set_submodule(name, layer.orig_layer)
        return model
    rounded = (name for name, layer in layers.items() if layer["bits"] < 16)
    model.decoded = {name: model.get_submodule(name).weight.data.half() for name in rounded}
    return model


def grouped(bits, size, **others):
    return {"num_bits": bits, "strategy": "group", "group_size": size, **others}


ACT_ORDER = {"desc_act": True, "act_group_aware": False, "sym": False}
DYNAMIC = {
    r"+:.*\.0\.self_attn\.o_proj": {"bits": 8, "group_size": 16},
    r"+:.*\.0\.mlp\.down_proj": {"bits": 2, "group_size": 64, "sym": True},
    r"-:.*\.1\.mlp\.down_proj": {},
}
WIDER_UP = {r"+:.*\.0\.mlp\.up_proj": {"bits": 8, "sym": True}}
MIXED_SCHEMES = {
    "re:.*[qk]_proj": grouped(4, 32, symmetric=False),
    "re:.*v_proj": {"num_bits": 8, "strategy": "channel"},
    "re:.*o_proj": {"num_bits": 8, "strategy": "tensor", "symmetric": False},
    "re:.*(gate|up)_proj": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "re:.*0.mlp.down_proj": grouped(2, 16, symmetric=False),
    "re:.*1.mlp.down_proj": {"num_bits": 4, "strategy": "block", "block_structure": [16, 32]},
    "re:.*(lm_head|embed_tokens)": grouped(8, 32),
}
OVERRIDES = {
    "model.layers.0.self_attn.o_proj": {"bits": 8, "group_size": -1},
    "model.layers.1.mlp.down_proj": {"bits": 2, "group_size": 16, "symmetric": True},
}
LAYER_CONFIG = {
    "model.layers.0.self_attn.o_proj": {"bits": 8, "group_size": -1},
    "model.layers.0.mlp.down_proj": {"bits": 2, "group_size": 16},
    "[kv]_proj": {"bits": 8},
    "q_proj": {"sym": False},
    "(gate|up)_proj": {"bits": 16},
}
W4A8 = {"data_type": "fp8_to_int_sym", "act_bits": 8, "act_data_type": "fp8", "act_dynamic": False}
WIDER_DOWN = {"model.layers.0.mlp.down_proj": {"bits": 8}}
ODD_WIDTHS = {"q_proj": 5, "o_proj": 6, "up_proj": 7, "down_proj": 3}
ODD_LAYERS = {leaf: {"bits": bits} for leaf, bits in ODD_WIDTHS.items()}
ODD_SCHEMES = {
    f"re:.*{leaf}": grouped(bits, 32, symmetric=bits == 6) for leaf, bits in ODD_WIDTHS.items()
} | {"re:.*(k|v|gate)_proj": grouped(3, 16)}


def with_widths(**widths):
    return {rf"+:.*\.{leaf}": {"bits": bits} for leaf, bits in widths.items()}


UNORDERED = {"sym": False, "desc_act": False}
# A name, to the family, whether its table is tied, and the tool.
FIXTURES = {
    "autoround": ("llama", True, autoround),
    "autoround_mixed": (
        "llama",
        False,
        partial(autoround, layer_config=LAYER_CONFIG, quant_lm_head=True),
    ),
    "autoround_awq": ("llama", True, partial(autoround, sym=False)),
    "autoround_plain": (
        "llama",
        True,
        partial(autoround, sym=False, bits=2, layer_config=WIDER_DOWN),
    ),
    "autoround_gptqmodel": (
        "llama",
        True,
        partial(autoround, sym=False, format="auto_round:gptqmodel"),
    ),
    "autoround_moe": (
        "qwen3_moe",
        False,
        partial(autoround, iters=0, layer_config={"self_attn": {"bits": 8}}),
    ),
    "autoround_mixtral": (
        "mixtral",
        False,
        partial(autoround, layer_config={"experts": {"bits": 8}}),
    ),
    "autoround_odd": ("llama", True, partial(autoround, bits=3, layer_config=ODD_LAYERS)),
    "autoround_odd_plain": ("llama", True, partial(autoround, sym=False, layer_config=ODD_LAYERS)),
    "autoround_odd_awq": (
        "llama",
        True,
        partial(autoround, bits=5, sym=False, format="auto_round:auto_awq"),
    ),
    "autoround_0_4": (
        "llama",
        True,
        partial(early_autoround, format="auto_round:exllamav2", sym=False, layer_config=WIDER_DOWN),
    ),
    "autoround_0_4_w4a8": ("llama", True, partial(early_autoround, format="auto_round", **W4A8)),
    "autoround_0_5": (
        "llama",
        True,
        partial(early_autoround, format="auto_round:gptqmodel", sym=False),
    ),
    "gptq": ("llama", True, partial(gptqmodel, sym=True, desc_act=False)),
    "gptq_act_order": (
        "llama",
        False,
        partial(gptqmodel, **ACT_ORDER, dynamic=DYNAMIC, lm_head=True),
    ),
    "gptq_v2": (
        "qwen2",
        False,
        partial(gptqmodel, sym=False, format="gptq_v2", group_size=-1, act_group_aware=False),
    ),
    "gptq_2_bits": ("llama", True, partial(gptqmodel, bits=2, group_size=16, sym=False)),
    "gptq_odd_moe": ("qwen3_moe", False, partial(gptqmodel, **ACT_ORDER, bits=3)),
    "gptq_odd_planes": (
        "llama",
        True,
        partial(gptqmodel, **UNORDERED, dynamic=with_widths(**ODD_WIDTHS)),
    ),
    "gptq_6_0": (
        "llama",
        True,
        partial(gptqmodel, **UNORDERED, dynamic=with_widths(o_proj=8, down_proj=2)),
    ),
    "gptq_6_0_odd": (
        "llama",
        True,
        partial(gptqmodel, **UNORDERED, bits=3, dynamic=with_widths(o_proj=4)),
    ),
    "gptq_moe": ("qwen3_moe", False, partial(gptqmodel, **ACT_ORDER)),
    "gptq_phi3": ("phi3", False, partial(gptqmodel, **ACT_ORDER, dynamic=WIDER_UP)),
    "gptq_mixtral": ("mixtral", False, partial(gptqmodel, **ACT_ORDER)),
    "gptqmodel_awq": ("mistral", True, partial(gptqmodel, quant_method="awq", format="gemm")),
    "awq": ("qwen2", True, autoawq),
    "awq_moe": ("mixtral", False, autoawq),
    "packed": ("llama", True, partial(llmcompressor, groups={"Linear": grouped(4, 32)})),
    "packed_mixed": ("llama", False, partial(llmcompressor, groups=MIXED_SCHEMES, ignore=())),
    "packed_odd": ("llama", True, partial(llmcompressor, groups=ODD_SCHEMES)),
    "packed_odd_padded": ("llama", True, partial(llmcompressor, groups=ODD_SCHEMES)),
    "packed_moe": (
        "qwen3_moe",
        False,
        partial(
            llmcompressor,
            groups={"Linear": grouped(4, 32, symmetric=False)},
            ignore=("lm_head", "re:.*gate$"),
        ),
    ),
    "packed_act_order": (
        "llama",
        False,
        partial(llmcompressor, groups={"Linear": grouped(4, 32)}, calibrated=True),
    ),
    "olive_tied": ("llama", True, partial(olive, sym=True, embeds=True, lm_head=True)),
    "olive_overrides": (
        "qwen2",
        False,
        partial(olive, sym=False, lm_head=True, overrides=OVERRIDES),
    ),
}


def make(name):
    family, tied, tool = FIXTURES[name]
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)  # the tools leave logs, and record the paths that they are given
        is_shallow = name.startswith(("autoround", "gptq_6_0")) or "_odd" in name
        depth = {"num_hidden_layers": 1} if is_shallow else {}
        tokenizer = save_float("float", family, tied, **depth, **RESIZED.get(name, {}))
        model = tool("float", "quantized", tokenizer)
        with torch.no_grad():
            logprobs = model.eval()(PROMPT).logits[0].float().log_softmax(-1)
        (HERE / name).mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(Path("quantized", file), HERE / name / file)
        os.chdir(HERE)
    decoded = getattr(model, "decoded", {})  # the tool's own weights, by module
    weights = {f"{module}.weight": weight.contiguous() for module, weight in decoded.items()}
    # Not named .safetensors, which vLLM's own loader would take for weights.
    save_file({"ids": PROMPT[0], "logprobs": logprobs} | weights, HERE / name / "expected")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name)
