"""MXFP4 and NVFP4 as sources. Each tool's own decoding is the judge."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from blockq_kernels import dequantize
from support import foreign
from support.evaluating import byte_tokenizer
from support.fp4 import NAMES, ROOT, decoded_by_transformers, save_gpt_oss
from support.tiny_models import read_tensors, store, write_tensors
from vllm_blockq import evaluate, quantize_model
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.report import describe
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.recipe import Recipe

DOWN, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts"
EXACT = foreign.FLOAT_TABLE | {"skip": ["*.self_attn.*"]}


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_those_that_the_tool_decodes(name):
    checkpoint, expected = open_checkpoint(ROOT / name), load_file(ROOT / name / "expected")
    sampled = [module for module in checkpoint.in_fp4 if f"{module}.weight" in expected]
    assert sampled
    for module in sampled:
        theirs = expected[f"{module}.weight"]
        assert torch.equal(dequantize(checkpoint.matrix(module)).to(theirs.dtype), theirs)


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_converted_model_gives_the_tools_answers(name, tmp_path, caplog):
    options = EXACT if "fp8" in name else foreign.FLOAT_TABLE
    out = quantize_checkpoint(ROOT / name, tmp_path / "out", Recipe.parse(options))
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    logprobs = model(foreign.prompt_of(ROOT / name)[None]).logits[0].log_softmax(-1)
    assert foreign.divergence(ROOT / name, logprobs) < 1e-4
    assert "become 8-bit integers of the same values" in caplog.text


@pytest.mark.parametrize(("name", "bits"), [("compressed_mxfp4", 4.25), ("modelopt_nvfp4", 4.5039)])
def test_inspect_tells_what_the_files_hold(name, bits):
    (entry,) = (e for e in describe(open_checkpoint(ROOT / name))["modules"] if e["name"] == DOWN)
    assert (entry["bits"], entry["codes"], entry["bits_per_weight"]) == (4, "e2m1", bits)


@pytest.mark.parametrize("name", [*NAMES, "gpt-oss"])
def test_a_dry_run_foresees_the_bytes(name, tmp_path):
    source = ROOT / name if name in NAMES else save_gpt_oss(tmp_path / "in")
    forecast = quantize_model(source, tmp_path / "out", dry_run=True)
    real = describe(open_checkpoint(quantize_checkpoint(source, tmp_path / "out")))
    assert forecast["bytes"] == real["bytes"]


def test_gpt_oss_keeps_its_experts_and_the_recipe_takes_the_rest(tmp_path):
    source = save_gpt_oss(tmp_path / "in")
    checkpoint, theirs = open_checkpoint(store(source)), decoded_by_transformers(source)
    for stack in ("gate_up_proj", "down_proj"):
        for number, weight in enumerate(theirs.get_parameter(f"{EXPERTS}.{stack}")):
            matrix = checkpoint.matrix(f"{EXPERTS}.{number}.{stack}")
            assert torch.equal(dequantize(matrix), weight.T)
    for module in ("model.layers.1.self_attn.q_proj", "model.embed_tokens", "lm_head"):
        assert checkpoint.modules[module].format.bits == 4


def test_eval_measures_against_mxfp4(tmp_path):
    source = save_gpt_oss(tmp_path / "in")
    byte_tokenizer().save_pretrained(source)
    exact = quantize_checkpoint(source, tmp_path / "exact", Recipe.parse(EXACT))
    assert evaluate(exact, source, windows=1, device="cpu")["kl_divergence"] < 1e-8
    assert evaluate(store(source), source, windows=1, device="cpu")["kl_divergence"] > 1e-4


@pytest.mark.parametrize(
    "tensor", [f"{EXPERTS}.down_proj_blocks", "model.layers.1.self_attn.q_proj.weight"]
)
def test_eval_refuses_another_model_in_mxfp4(tmp_path, tensor):
    stored, other = store(save_gpt_oss(tmp_path / "in")), save_gpt_oss(tmp_path / "other")
    tensors = read_tensors(other)
    write_tensors(other, tensors | {tensor: tensors[tensor].flip(0)})
    with pytest.raises(ValueError, match="was not made from"):
        evaluate(stored, other, device="cpu")


def changing(suffix, change):
    def edit(tensors):
        if (new := change(tensors.pop(f"{DOWN}.{suffix}", None))) is not None:
            tensors[f"{DOWN}.{suffix}"] = new

    return {"tensors": edit}


def weights_as(**changes):
    def edit(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)

    return {"config": edit}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("compressed_nvfp4", changing("weight_global_scale", lambda _: None), "lacks .*global"),
        ("compressed_nvfp4", changing("weight_global_scale", torch.zeros_like), "scale is 0.0"),
        ("compressed_nvfp4", changing("weight_scale", lambda t: t[:, 1:]), r"shape \[64, 56\]"),
        ("compressed_nvfp4", changing("weight_zero_point", lambda _: torch.ones(1)), "has a weig"),
        ("compressed_nvfp4", weights_as(strategy="group", group_size=32), "in MXFP4, and has a"),
        ("compressed_nvfp4", weights_as(type="int", strategy="group"), "do not say so"),
        ("compressed_mxfp4", changing("weight_scale", lambda t: t | 255), "NaN"),
        ("compressed_mxfp4", changing("weight_scale", torch.Tensor.half), "must be torch.uint8"),
        ("compressed_mxfp4", weights_as(group_size=16), "neither NVFP4 nor MXFP4"),
        ("modelopt_nvfp4", changing("weight_scale_2", lambda _: None), "unknown tensor"),
        ("modelopt_nvfp4", changing("weight_scale_2", torch.neg), "weight_scale_2 is -"),
        ("modelopt_nvfp4", changing("weight", lambda _: None), "lacks the tensor weight"),
        ("modelopt_nvfp4", changing("pre_quant_scale", lambda _: torch.ones(9)), "pre_quant_scale"),
        ("modelopt_nvfp4", changing("up_weight_scale_2", lambda _: torch.ones(2)), "stacks in NV"),
        ("modelopt_nvfp4", {"quant_algo": "FP8"}, "NVFP4, and its settings do not say so"),
        (
            "compressed_nvfp4_experts_fp8_attention",
            {"config": lambda config: config.update(model_type="gpt_oss")},
            "experts one by one",
        ),
    ],
)
def test_refusals_name_their_cause(name, changes, cause, tmp_path):
    source = foreign.edited(ROOT / name, tmp_path / "in", **changes)
    with pytest.raises(ValueError, match=cause):
        quantize_checkpoint(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda blocks, scales: (blocks[1:], scales), "not stacks of the same experts"),
        (lambda blocks, scales: (blocks[1:], scales[1:]), r"lacks the tensor .*7\.down_proj"),
        (lambda blocks, scales: (blocks[..., 1:], scales), "its blocks is"),
    ],
)
def test_broken_stacks_are_refused(change, cause, tmp_path):
    tensors = read_tensors(save_gpt_oss(tmp_path / "in"))
    names = [f"{EXPERTS}.down_proj_{suffix}" for suffix in ("blocks", "scales")]
    changed = (each.contiguous() for each in change(*map(tensors.get, names)))
    write_tensors(tmp_path / "in", tensors | dict(zip(names, changed, strict=True)))
    with pytest.raises(ValueError, match=cause):
        store(tmp_path / "in")
