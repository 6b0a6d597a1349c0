"""MXFP4 and NVFP4 as sources. Each tool's own decoding is the judge."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import lifecycle, preset_name_to_scheme
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from blockq_kernels import QuantizedMatrix, dequantize
from blockq_kernels.bitstream import join_bytes
from blockq_kernels.format import Format
from support import foreign
from support.decoding import decode
from support.evaluating import byte_tokenizer
from support.fp4 import (
    NAMES,
    ROOT,
    decoded_by_transformers,
    in_float32,
    save_gpt_oss,
    with_random_codes,
)
from support.matrices import DEVICES, HALF_TYPES
from support.tiny_models import read_tensors, save_tiny, store, write_tensors
from vllm_blockq import audit, evaluate, quantize_model
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.report import describe
from vllm_blockq.checkpoint.shards import ShardReader
from vllm_blockq.checkpoint.writer import Writer
from vllm_blockq.cli.inspect import inspect
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.recipe import Recipe

DOWN, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts"
EXACT = foreign.FLOAT_TABLE | {"skip": ["*.self_attn.*"]}


MXFP4, NVFP4 = Format(4, 32, True, kind="mxfp4"), Format(4, 16, True, kind="nvfp4")
EPSILON = torch.finfo(torch.float32).eps


@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_those_that_the_tool_decodes(name):
    checkpoint, expected = open_checkpoint(ROOT / name), load_file(ROOT / name / "expected")
    sampled = [module for module in checkpoint.modules if f"{module}.weight" in expected]
    assert sampled
    for module in sampled:
        theirs = expected[f"{module}.weight"]
        assert torch.equal(dequantize(checkpoint.matrix(module).to(dtype=theirs.dtype)), theirs)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_no_divisor_of_a_16_bit_model_moves_a_weight(dtype):
    """llm-compressor finds it in the model's type. This tries each, on all codes and scales."""
    step = torch.finfo(dtype).eps
    divisors = 4096 * torch.arange(1, 2, step)
    scales = torch.arange(127).byte().view(torch.float8_e4m3fn).bfloat16().expand(len(divisors), -1)
    codes = join_bytes(torch.arange(16).byte(), 4).repeat(*scales.shape, 1)
    sizes = {"columns": 127 * 16, "block_size": 16}
    ours = QuantizedMatrix(codes, scales, **sizes, kind="nvfp4", global_scales=1 / divisors)
    theirs = lifecycle.dequantize(
        unpack_fp4_from_uint8(codes.flatten(1), ours.rows, ours.columns),
        scales,
        args=preset_name_to_scheme("NVFP4A16", ["Linear"]).weights,
        global_scale=divisors[:, None, None],
        dtype=torch.bfloat16,  # in which it decodes any model
    )
    assert torch.equal(dequantize(ours), theirs)


def test_a_reciprocal_is_within_two_epsilons_of_the_tools_division(tmp_path):
    """Each rounds twice, by half an epsilon at most."""
    source = with_random_codes(save_tiny(tmp_path, intermediate_size=256), "nvfp4")
    checkpoint, files = open_checkpoint(source), read_tensors(source)
    for name, module in checkpoint.modules.items():
        theirs = lifecycle.dequantize(
            unpack_fp4_from_uint8(
                files[f"{name}.weight_packed"], module.rows, module.columns
            ).float(),
            files[f"{name}.weight_scale"].float(),
            args=preset_name_to_scheme("NVFP4A16", ["Linear"]).weights,
            global_scale=files[f"{name}.weight_global_scale"],
        )
        torch.testing.assert_close(in_float32(checkpoint, name), theirs, rtol=2 * EPSILON, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_converting_keeps_each_modules_bytes(name, tmp_path):
    source, files = open_checkpoint(ROOT / name), read_tensors(ROOT / name)
    stored = open_checkpoint(quantize_checkpoint(ROOT / name, tmp_path / "out"))
    for module in source.modules:
        assert stored.modules[module].format == (MXFP4 if "mxfp4" in name else NVFP4)
        codes = files[f"{module}.weight" + ("" if "modelopt" in name else "_packed")]
        assert torch.equal(stored.tensor(f"{module}.qweight"), codes)
        scales = files[f"{module}.weight_scale"].view(torch.uint8)
        assert torch.equal(stored.tensor(f"{module}.scales"), scales)
        assert torch.equal(decode(stored, module), in_float32(source, module))
        assert torch.equal(in_float32(stored, module), in_float32(source, module))
        sizes = [sum(each.nbytes for each in own.headers(module)) for own in (stored, source)]
        assert sizes[0] == sizes[1]


@pytest.mark.parametrize(("name", "count"), [("compressed_mxfp4", 255), ("compressed_nvfp4", 127)])
def test_every_scale_is_stored_as_it_came(name, count, tmp_path):
    def every_byte(scales):
        return (
            torch.arange(scales.numel()).remainder(count).byte().view_as(scales).view(scales.dtype)
        )

    source = foreign.edited(ROOT / name, tmp_path / "in", **changing("weight_scale", every_byte))
    scales = read_tensors(store(source))[f"{DOWN}.scales"]
    assert torch.equal(scales, every_byte(scales))


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_tied_table_in_transformers(kind, dtype, tmp_path):
    table = "model.embed_tokens"
    source = with_random_codes(save_tiny(tmp_path / "in"), kind, table.__eq__)
    model = AutoModelForCausalLM.from_pretrained(stored := store(source), dtype=dtype)
    expected = decode(open_checkpoint(stored), table)
    assert model.lm_head.matrix is model.model.embed_tokens.matrix
    assert model.lm_head.matrix.layout.format.kind == kind
    ids = torch.arange(len(expected))
    assert torch.equal(model.model.embed_tokens(ids), expected.to(dtype))
    assert torch.equal(model.model.embed_tokens.float()(ids), expected)


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_converted_model_gives_the_tools_answers(name, tmp_path):
    options = EXACT if "fp8" in name else foreign.FLOAT_TABLE
    out = quantize_checkpoint(ROOT / name, tmp_path / "out", Recipe.parse(options))
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    logprobs = model(foreign.prompt_of(ROOT / name)[None]).logits[0].log_softmax(-1)
    assert foreign.divergence(ROOT / name, logprobs) < 1e-4


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "bits"),
    [
        ("compressed_mxfp4", "mxfp4", "float8_e8m0fnu", 4.25),
        ("modelopt_nvfp4", "nvfp4", "float8_e4m3fn", 4.5039),
    ],
)
def test_inspect_and_the_card_tell_what_the_files_hold(name, kind, dtype, bits, tmp_path, capsys):
    stored = quantize_checkpoint(ROOT / name, tmp_path / "out")
    for folder in (ROOT / name, stored):
        (entry,) = (e for e in describe(open_checkpoint(folder))["modules"] if e["name"] == DOWN)
        assert entry.items() >= {"bits": 4, "kind": kind, "dtype": dtype}.items()
        assert entry["bits_per_weight"] == bits
        inspect(str(folder))
        assert f"{kind.upper()}, block {entry['block_size']} " in capsys.readouterr().out
    assert f"| 4 ({kind.upper()}) |" in (stored / "README.md").read_text()


@pytest.mark.parametrize("name", [*NAMES, "gpt-oss"])
def test_a_dry_run_foresees_the_bytes(name, tmp_path):
    source = ROOT / name if name in NAMES else save_gpt_oss(tmp_path / "in")
    forecast = quantize_model(source, tmp_path / "out", dry_run=True)
    real = describe(open_checkpoint(quantize_checkpoint(source, tmp_path / "out")))
    assert forecast["bytes"] == real["bytes"]
    assert {e["name"]: e for e in forecast["modules"]} == {e["name"]: e for e in real["modules"]}


def test_gpt_oss_keeps_its_experts_and_the_recipe_takes_the_rest(tmp_path):
    source = save_gpt_oss(tmp_path / "in")
    checkpoint, theirs = open_checkpoint(store(source)), decoded_by_transformers(source)
    for stack in ("gate_up_proj", "down_proj"):
        for number, weight in enumerate(theirs.get_parameter(f"{EXPERTS}.{stack}")):
            matrix = checkpoint.matrix(f"{EXPERTS}.{number}.{stack}")
            assert matrix.format == MXFP4
            assert torch.equal(dequantize(matrix), weight.T)
    for module in ("model.layers.1.self_attn.q_proj", "model.embed_tokens", "lm_head"):
        assert checkpoint.modules[module].format.bits == 4


def save_nvfp4_mixture(folder):
    return with_random_codes(save_tiny(folder, "qwen3_moe"), "nvfp4")


@pytest.mark.parametrize(
    ("save", "options"), [(save_gpt_oss, EXACT), (save_nvfp4_mixture, foreign.FLOAT_TABLE)]
)
def test_eval_measures_against_fp4(tmp_path, save, options):
    source = save(tmp_path / "in")
    byte_tokenizer().save_pretrained(source)
    exact = quantize_checkpoint(source, tmp_path / "exact", Recipe.parse(options))
    assert evaluate(exact, source, windows=1, device="cpu")["kl_divergence"] < 1e-8
    assert evaluate(store(source), source, windows=1, device="cpu")["kl_divergence"] > 1e-4
    narrow = evaluate(exact, source, windows=1, device="cpu", activation_bits=8)
    assert 1e-8 < narrow["kl_divergence"] < 0.01
    with pytest.raises(ValueError, match="is quantized"):
        evaluate(exact, exact)


@pytest.mark.parametrize("device", DEVICES)
def test_eval_reads_each_sides_codes_once(tmp_path, monkeypatch, device):
    source = save_gpt_oss(tmp_path / "in")
    byte_tokenizer().save_pretrained(source)
    stored, reads, read = store(source), Counter(), ShardReader.read

    def count_and_read(reader, extents, hashes):
        reads.update(each for each in extents if each.header.dtype == torch.uint8)
        return read(reader, extents, hashes)

    monkeypatch.setattr(ShardReader, "read", count_and_read)
    assert evaluate(stored, source, windows=2, device=device)["kl_divergence"] > 0
    assert {count for extent, count in reads.items() if len(extent.header.shape) > 1} == {1}


@pytest.mark.parametrize(
    "tensor", [f"{EXPERTS}.down_proj_blocks", "model.layers.1.self_attn.q_proj.weight"]
)
def test_eval_refuses_another_model_in_mxfp4(tmp_path, tensor):
    stored, other = store(save_gpt_oss(tmp_path / "in")), save_gpt_oss(tmp_path / "other")
    tensors = read_tensors(other)
    write_tensors(other, tensors | {tensor: tensors[tensor].flip(0)})
    with pytest.raises(ValueError, match="was not made from"):
        evaluate(stored, other, device="cpu")


def test_eval_refuses_another_global_scale(tmp_path):
    stored = quantize_checkpoint(ROOT / "modelopt_nvfp4", tmp_path / "out")
    doubled = changing("weight_scale_2", lambda scale: 2 * scale)
    other = foreign.edited(ROOT / "modelopt_nvfp4", tmp_path / "other", **doubled)
    with pytest.raises(ValueError, match="was not made from"):
        evaluate(stored, other, device="cpu")


@pytest.mark.parametrize(
    ("name", "part", "factor", "dtype", "cause"),
    [
        ("modelopt_nvfp4", "global_scales", 1e4, torch.float16, None),
        ("modelopt_nvfp4", "global_scales", 1e6, torch.float16, "infinite weights.*bfloat16"),
        ("modelopt_nvfp4", "global_scales", 1e6, torch.bfloat16, None),
        ("modelopt_nvfp4", "global_scales", torch.nan, torch.bfloat16, "in a.global_scale"),
        ("compressed_mxfp4", "scales", 2**16, torch.float16, None),
        ("compressed_mxfp4", "scales", 2**18, torch.float16, "infinite weights"),
        ("compressed_mxfp4", "scales", 2**30, torch.float16, "infinity in a.scales"),
    ],
)
def test_weights_must_fit_the_served_type(name, part, factor, dtype, cause):
    matrix = open_checkpoint(ROOT / name).matrix(DOWN)
    matrix = replace(matrix, **{part: getattr(matrix, part) * factor}).to(dtype=dtype)
    with pytest.raises(ValueError, match=cause) if cause else nullcontext():
        audit.require_in_range("a", matrix)


@pytest.mark.parametrize(
    ("part", "factor", "cause"),
    [
        ("scales", -1, "a is invalid: its scales hold NaN or negative"),
        ("scales", torch.nan, "a is invalid: its scales hold NaN or negative"),
        ("global_scales", -1, "a is invalid: its global_scale is -"),
        ("global_scales", torch.inf, "a.global_scale holds NaN or infinite"),
        ("global_scales", torch.arange(64), "one global scale for all the rows"),
    ],
)
def test_a_blockq_checkpoint_holds_only_valid_scales(part, factor, cause, tmp_path):
    matrix = open_checkpoint(ROOT / "modelopt_nvfp4").matrix(DOWN)

    def write_and_read():
        writer = Writer(tmp_path)
        writer.add_matrix("a", replace(matrix, **{part: getattr(matrix, part) * factor}))
        writer.finish({}, None, {})
        open_checkpoint(tmp_path).verify()

    with pytest.raises(ValueError, match=cause):
        write_and_read()


def with_bits(mask):
    return lambda scales: (scales.view(torch.uint8) | mask).view(scales.dtype)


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
        ("compressed_nvfp4", changing("weight_scale", with_bits(0x7F)), "NaN or negative"),
        ("compressed_nvfp4", changing("weight_scale", with_bits(0x80)), "NaN or negative"),
        ("compressed_nvfp4", changing("weight_scale", lambda t: t[:, 1:]), r"shape \[64, 56\]"),
        ("compressed_nvfp4", changing("weight_zero_point", lambda _: torch.ones(1)), "has a weig"),
        ("compressed_nvfp4", weights_as(strategy="group", group_size=32), "in MXFP4, and has a"),
        ("compressed_nvfp4", weights_as(type="int", strategy="group"), "do not say so"),
        ("compressed_mxfp4", changing("weight_scale", with_bits(0xFF)), "NaN"),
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
