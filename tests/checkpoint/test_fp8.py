"""FP8 as a source, and integer weights whose activations were quantized. Each tool is the judge."""

import json
import shutil
from functools import partial

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from blockq_kernels import dequantize
from support import foreign
from support.fp8 import (
    NAMES,
    ONLY_FP8,
    ROOT,
    WITH_CACHE_SCALES,
    expected_of,
    in_fp8,
    stored_cache_scales,
)
from support.tiny_models import edit_config, read_tensors, save_tiny, store, write_tensors
from support.vllm_twins import save_twin
from vllm_blockq.checkpoint.formats import fp8, open_checkpoint
from vllm_blockq.checkpoint.report import describe
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.modules import STACKS
from vllm_blockq.recipe import Recipe

KEY, ATTENTION = "model.layers.0.self_attn.k_proj", "model.layers.0.self_attn"


def edited(name, tmp_path, tensors=None, config=None, **settings):
    return foreign.edited(ROOT / name, tmp_path / "in", tensors, config, **settings)


def convert(folder, tmp_path, **options):
    return quantize_checkpoint(folder, tmp_path / "converted", Recipe(**options))


def assert_converts_like_its_twin(folder, tmp_path):
    twin = save_twin(folder, tmp_path / "twin", torch.bfloat16)
    found, expected = read_tensors(convert(folder, tmp_path)), read_tensors(store(twin))
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_those_that_the_tool_decodes(name):
    checkpoint, expected = open_checkpoint(ROOT / name), expected_of(name)
    weights = [key for key in expected if key.endswith(".weight")]
    assert len(weights) == 2
    for key in weights:
        if key in checkpoint.floats:
            found = checkpoint.tensor(key)
        else:
            found = dequantize(checkpoint.matrix(key.removesuffix(".weight")))
        assert found.dtype == getattr(torch, checkpoint.config["dtype"])
        assert torch.equal(found, expected[key].to(found.dtype))


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_decoded_model_gives_the_tools_answers(name, tmp_path, monkeypatch):
    tools_type = expected_of(name)[f"{KEY}.weight"].dtype  # some do not round to the model's
    monkeypatch.setattr(fp8, "_model_dtype", lambda _: tools_type)
    twin = save_twin(ROOT / name, tmp_path / "twin", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    logprobs = model(expected_of(name)["ids"][None]).logits[0].log_softmax(-1)
    assert foreign.divergence(ROOT / name, logprobs) < 1e-4


@pytest.mark.parametrize("name", ONLY_FP8)
def test_fp8_is_quantized_like_its_float_model(name, tmp_path):
    assert_converts_like_its_twin(ROOT / name, tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3"])
def test_experts_in_each_arrangement(family, tmp_path):
    source = save_tiny(tmp_path / "float", family)
    checkpoint = open_checkpoint(coded := in_fp8(source))
    for name, weight in read_tensors(source).items():
        assert torch.allclose(checkpoint.tensor(name), weight, rtol=0.07, atol=1e-5)
    assert any("expert" in name or "input_linear" in name for name in checkpoint.folder.decoders)
    assert_converts_like_its_twin(coded, tmp_path)


def test_experts_that_a_tool_took_apart_convert_like_their_stacks(tmp_path):
    settings = {"num_local_experts": 4, "intermediate_size": 96, "intermediate_size_mlp": 96}
    stacked = in_fp8(save_tiny(tmp_path / "float", "llama4_text", False, **settings))
    apart, tensors = shutil.copytree(stacked, tmp_path / "apart"), read_tensors(stacked)
    for name in [name for name in tensors if ".experts." in name]:
        layer, _, leaf = name.rpartition(".")
        stack = leaf.removesuffix("_scale_inv")
        for number, expert in enumerate(tensors.pop(name).mT):
            for projection, rows in zip(
                STACKS[stack], expert.chunk(len(STACKS[stack])), strict=True
            ):
                key = f"{layer}.{number}.{projection}.weight{leaf.removeprefix(stack)}"
                tensors[key] = rows.contiguous().clone()
    write_tensors(apart, tensors)
    found, expected = (open_checkpoint(store(folder)) for folder in (apart, stacked))
    assert found.folder.headers == expected.folder.headers
    for name in expected.modules:
        assert torch.equal(dequantize(found.matrix(name)), dequantize(expected.matrix(name)))


def test_a_stack_with_a_scale_for_each_gate_and_up_and_for_its_activations(tmp_path):
    """As transformers holds experts without blocks."""
    stack, scales = "model.layers.0.mlp.experts.gate_up_proj", torch.arange(1.0, 7).view(3, 2, 1)
    tensors = {stack: torch.ones(3, 8, 4).to(torch.float8_e4m3fn), f"{stack}_scale_inv": scales}
    write_tensors(tmp_path, tensors | {f"{stack}_activation_scale": torch.ones(3)})
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    checkpoint = open_checkpoint(tmp_path)
    assert list(checkpoint.floats) == [stack]
    assert checkpoint.tensor(stack).float().equal(scales.repeat_interleave(4, 1).expand(3, 8, 4))


def test_mimos_presharded_attention_is_refused(tmp_path):
    coded = in_fp8(save_tiny(tmp_path / "float", "phi3"))
    open_checkpoint(coded)
    edit_config(coded, lambda config: config.update(architectures=["MiMoV2ForCausalLM"]))
    with pytest.raises(ValueError, match=r"qkv_proj.* order of MiMo-V2's"):
        open_checkpoint(coded)


@pytest.mark.parametrize("dtype", fp8.FP8_TYPES)
def test_every_code_widens_as_pytorch_casts_it(dtype):
    for code in torch.arange(256, dtype=torch.uint8).view(dtype).split(1):
        assert torch.equal(fp8._widened(code).view(torch.int32), code.float().view(torch.int32))


def test_mxfp8_is_what_compressed_tensors_decodes(tmp_path):
    source = save_tiny(tmp_path / "in", num_hidden_layers=1)
    tensors, scheme = read_tensors(source), preset_name_to_scheme("MXFP8", ["Linear"])
    weight, compressor = (
        tensors[f"{KEY}.weight"],
        BaseCompressor.get_value_from_registry("mxfp8-quantized"),
    )
    scales, _ = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=2), scheme.weights)
    stored = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    assert stored["weight_scale"].dtype == torch.uint8
    write_tensors(source, tensors | {f"{KEY}.{suffix}": each for suffix, each in stored.items()})
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "mxfp8-quantized",
        "config_groups": groups,
    }
    edit_config(source, lambda config: config.update(quantization_config=settings))
    expected = compressor.decompress(stored, scheme)["weight"]
    assert torch.equal(open_checkpoint(source).tensor(f"{KEY}.weight"), expected)


def test_beside_codes_only_fp8_follows_the_options(tmp_path):
    source = open_checkpoint(ROOT / "compressed_mixed")
    out = open_checkpoint(convert(source.folder.path, tmp_path, bits=8, skip=["*.o_proj"]))
    bits = {name.rpartition(".")[2]: each.format.bits for name, each in out.modules.items()}
    assert bits == dict.fromkeys(("q_proj", "k_proj", "v_proj", "embed_tokens"), 8) | dict.fromkeys(
        ("gate_proj", "up_proj", "down_proj"), 4
    )
    for name in source.modules:
        assert torch.equal(dequantize(out.matrix(name)), dequantize(source.matrix(name)))
    with pytest.raises(ValueError, match="nor a module that blockq would quantize"):
        convert(source.folder.path, tmp_path / "other", skip=["*.down_proj"])


def test_beside_codes_a_fused_layer_with_a_float_part_stays_in_float(tmp_path):
    def in_float(tensors):
        tensors[f"{KEY}.weight"] = tensors[f"{KEY}.weight"].bfloat16()
        del tensors[f"{KEY}.weight_scale"]

    out = open_checkpoint(convert(edited("compressed_mixed", tmp_path, in_float), tmp_path))
    assert [name for name in out.modules if "self_attn" in name] == [f"{ATTENTION}.o_proj"]


@pytest.mark.parametrize("name", WITH_CACHE_SCALES)
def test_cache_scales_carry_over_and_other_scales_are_named(name, tmp_path, caplog):
    out = convert(ROOT / name, tmp_path)
    assert open_checkpoint(out).manifest.cache_scales == {
        f"model.layers.{layer}.self_attn.{kind}": scale
        for (layer, kind), scale in stored_cache_scales(name).items()
    }
    assert (
        "14 scales of activations, such as model.layers.0.mlp.down_proj.input_scale" in caplog.text
    )
    assert not (out / "hf_quant_config.json").exists()
    AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0}, (0.5, 2.0)),
        ({"k_scale": [0.25, 0.5], "v_scale": [2.0, 1.0]}, (0.5, 2.0)),
    ],
)
def test_other_spellings_of_cache_scales(scales, expected, tmp_path):
    added = {f"{ATTENTION}.{key}": torch.tensor(value) for key, value in scales.items()}
    folder = edited("fp8_block_ue8m0", tmp_path, lambda tensors: tensors.update(added))
    found = open_checkpoint(folder).manifest.cache_scales
    assert found == {f"{ATTENTION}.k_scale": expected[0], f"{ATTENTION}.v_scale": expected[1]}


def test_scales_of_an_integer_cache_are_dropped(tmp_path):
    scheme = {"num_bits": 8, "type": "int"}
    checkpoint = open_checkpoint(edited("compressed_tensor_kv", tmp_path, kv_cache_scheme=scheme))
    assert not checkpoint.manifest.cache_scales
    assert f"{ATTENTION}.k_scale" in checkpoint.dropped


@pytest.mark.parametrize(
    ("scales", "cause"),
    [({"a.k_scale": 1.0}, "lacks a.v_scale"), ({"a.k_scale": 0.0}, "greater than 0")],
)
def test_stored_cache_scales_are_checked(scales, cause, tmp_path):
    out = convert(ROOT / "compressed_block", tmp_path)
    edit_config(out, lambda config: config["quantization_config"].update(cache_scales=scales))
    with pytest.raises(ValueError, match=cause):
        open_checkpoint(out)


def test_early_modelopt_has_its_settings_beside_the_config(tmp_path):
    folder = edited("modelopt_row", tmp_path, config=lambda c: c.pop("quantization_config"))
    assert open_checkpoint(folder).method == "modelopt"
    assert_converts_like_its_twin(folder, tmp_path)


def test_inspect_counts_the_stored_bytes():
    report = describe(open_checkpoint(ROOT / "compressed_block"))
    assert report["bytes"] == sum(
        t.nbytes for t in read_tensors(ROOT / "compressed_block").values()
    )
    assert {e["dtype"] for e in report["floats"] if "proj" in e["name"]} == {"float8_e4m3fn"}


def changing(suffix, change, module=KEY):
    def edit(tensors):
        if (value := change(tensors.pop(f"{module}.{suffix}", None))) is not None:
            tensors[f"{module}.{suffix}"] = value

    return {"tensors": edit}


def weights_as(**changes):
    return {
        "config": lambda c: c["quantization_config"]["config_groups"]["group_0"]["weights"].update(
            changes
        )
    }


of_attention = partial(changing, module=ATTENTION)
NAN_CODE = torch.tensor(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("fp8_block_moe", {"weight_block_size": [32, 16]}, "each 32 x 16 block, and none"),
        ("fp8_block_moe", {"weight_block_size": None}, "each tensor or row, and none"),
        ("fp8_block_moe", {"weight_block_size": [0, 32]}, "weight_block_size is 0"),
        ("fp8_block_moe", {"weight_block_size": 128}, "not a height and a width"),
        ("fp8_block_moe", changing("weight_scale_inv", lambda _: None), "has no tensors of scales"),
        ("fp8_block_moe", changing("weight_scale", lambda _: torch.ones(1)), "has 2 tensors"),
        ("fp8_block_moe", changing("weight_scale_inv", torch.Tensor.int), "scales are torch.int32"),
        ("fp8_block_moe", changing("weight_scale_inv", lambda t: t / 0), "k_proj.* NaN"),
        ("fp8_block_moe", changing("weight", lambda t: NAN_CODE.expand_as(t)), "k_proj.* NaN"),
        ("fp8_block_moe", changing("weight", torch.Tensor.float), "unknown .*weight_scale_inv"),
        ("fp8_block_moe", changing("weight", lambda t: t.view(torch.int8)), "unknown tensor"),
        ("compressed_block", weights_as(block_structure=[32, 32]), "32 x 32 block, and none"),
        ("compressed_block", weights_as(type="int"), "its settings do not say so"),
        ("compressed_block", weights_as(num_bits=4), "neither NVFP4 nor MXFP4"),
        ("compressed_block", weights_as(symmetric=False), "nor symmetric FP8"),
        ("compressed_w4a8", changing("weight", lambda t: t * 4), "do not fit in 4 bits"),
        ("compressed_w4a8", changing("weight", torch.Tensor.half), "must be torch.int8"),
        ("modelopt_row", {"quant_algo": "FP8"}, "each tensor, and none"),
        ("modelopt_row", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("modelopt_row", {"kv_cache_quant_algo": "NVFP4"}, "its KV cache is 'NVFP4'"),
        ("modelopt_row", changing("pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale"),
        ("quark_tensor_kv", of_attention("v_scale", lambda _: None), "lacks .*0.self_attn.v_scale"),
        ("quark_tensor_kv", of_attention("k_scale", torch.zeros_like), "must be positive"),
        ("quark_tensor_kv", {"quant_method": "mxfp4"}, "in FP8, and its settings do not say so"),
        ("quark_tensor_kv", {"quant_method": "bitsandbytes"}, r"bitsandbytes.*dequantize\(\)"),
    ],
)
def test_refusals_name_their_cause(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        convert(edited(name, tmp_path, **changes), tmp_path)
    assert not (tmp_path / "converted").exists()


@pytest.mark.parametrize("named", ["file", "folder", "folder with a config", "variant on the hub"])
def test_gguf_is_named_for_what_it_is(named, tmp_path):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    if "config" in named:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    model = {"file": file, "variant on the hub": "a/b-GGUF:Q4_K_M"}.get(named, tmp_path)
    with pytest.raises(ValueError, match=r"GGUF format.* safetensors model that it was made from"):
        open_checkpoint(model)
