"""`blockq quantize`: its flags, and the sources that it refuses."""

import os

import pytest
import torch

from support.folders import LAYER
from support.tiny_models import edit_config, read_tensors, save_tiny, write_tensors
from vllm_blockq.audit import require_finite
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.shard_writer import SHARD_BYTES
from vllm_blockq.cli.main import main
from vllm_blockq.recipe import Recipe

UP = f"{LAYER}.mlp.up_proj.weight"
GAIN = f"{LAYER}.post_attention_layernorm.weight"


def test_help_gives_the_true_defaults(blockq):
    text, recipe = " ".join(blockq("quantize", "--help").split()), Recipe()
    assert f"2, 3, 4, 5, 6 or 8. [default: {recipe.bits}]" in text
    assert f"256. [default: {recipe.block_size}]" in text
    assert f"0 is none. [default: {recipe.embedding_rank}]" in text
    assert f"file. [default: {SHARD_BYTES // 1_000_000};" in text


def test_every_option_is_a_flag(blockq, source, out):
    options = {"bits": 8, "block_size": 64, "embedding_bits": 4, "embedding_rank": 2}
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--symmetric", "--skip=*.o_proj", "--skip=*.down_proj"]
    flags += ["--overrides", '{"*.[qkv]_proj": {"bits": 2}}']
    assert f"Wrote {out}." in blockq("quantize", source, out, *flags)
    options |= {"symmetric": True, "skip": ["*.o_proj", "*.down_proj"]}
    options |= {"overrides": {"*.[qkv]_proj": {"bits": 2}}}
    assert options.keys() == Recipe.model_fields.keys()
    manifest = open_checkpoint(out).manifest
    assert Recipe.parse(manifest.options) == Recipe.parse(options)
    assert sorted(module.format.bits for module in manifest.modules.values()) == [2, 2, 2, 4, 8, 8]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--bits", "7"], 1, "the choices are 2, 3, 4, 5, 6, 8"),
        (["--bits", "four"], 2, "Invalid value for '--bits'"),
        (["--bitz", "4"], 2, "No such option: --bitz"),
        (["--skip", "[bold]x"], 1, "'[bold]x' in the blockq option skip matches no module"),
        (["--overrides", "{a"], 1, "is not valid JSON"),
        (["--overrides", "[]"], 1, "is not a JSON object"),
        (["--overrides", '{"*": {}}'] * 2, 1, "'*' twice"),
        (["--overrides", '{"*.o_proj": {"bits": 8}, "*.o_proj": {}}'], 1, "'*.o_proj' twice"),
        (["--overrides", '{"*.o_proj": {"bits": 8, "bits": 2}}'], 1, "'bits' twice"),
        (["--overrides", '{"*": {"bit": 8}}'], 1, "unknown option 'bit'"),
        (["--device", "cuda:99"], 1, "no device 'cuda:99'"),
    ],
)
def test_a_bad_flag_is_refused(refusal, source, out, flags, status, message):
    assert message in refusal("quantize", source, out, *flags, status=status)


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        (UP, None, "lacks the tensor {}"),
        ("model.norm.weight", None, "lacks the tensor {}"),
        ("model.embed_tokens.weight", None, "lacks the tensor {}"),
        (f"{LAYER}.mlp.extra.weight", torch.ones(4, 4), "unknown tensor {}"),
        (UP, torch.ones(128, 208), "{} has the shape [128, 208], and config.json implies [208, 1"),
        (UP, torch.full((208, 128), torch.inf), "{} cannot be quantized: weight holds NaN"),
        (UP, torch.ones(208, 128).to(torch.float8_e4m3fn), "{} cannot be quantized"),
        (GAIN, torch.full((128,), torch.nan).bfloat16(), "{} holds NaN or infinite"),
        (GAIN, torch.full((128,), -torch.inf).bfloat16(), "{} holds NaN or infinite"),
    ],
)
def test_a_bad_tensor_is_named(refusal, source, out, tensor, value, message):
    tensors = read_tensors(source) | {tensor: value}
    write_tensors(source, {name: value for name, value in tensors.items() if value is not None})
    assert message.format(tensor) in refusal("quantize", source, out)


@pytest.mark.parametrize(
    ("dropped", "changes", "message"),
    [
        (".4.w3.", {}, "lacks the tensor model.layers.0.block_sparse_moe.experts.4.w3.weight"),
        (".w3.", {}, "for one half of model.layers.0.mlp.experts.gate_up_proj"),
        ("none", {"num_local_experts": 5}, "its config.json gives 5 experts"),
        ("none", {"intermediate_size": 64}, "config.json implies [64, 128]"),
    ],
)
def test_experts_must_fit_the_config(refusal, tmp_path, out, dropped, changes, message):
    source = save_tiny(tmp_path / "float", "mixtral", num_hidden_layers=1)
    tensors = {name: t for name, t in read_tensors(source).items() if dropped not in name}
    write_tensors(source, tensors)
    edit_config(source, lambda config: config.update(changes))
    assert message in refusal("quantize", source, out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 300}, "embed_tokens.weight has the shape [301, 128]"),
        ({"num_hidden_layers": 2}, "lacks the tensor model.layers.1."),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"hidden_size": "wide"}, "transformers cannot build the model"),
        ({"model_type": "unheard_of"}, "does not know the model_type 'unheard_of'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "holds no FP8 tensor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "already quantized with hqq"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(refusal, source, out, changes, message):
    edit_config(source, lambda config: config.update(changes))
    assert message in refusal("quantize", source, out)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_buffer_must_be_finite_too(refusal, tmp_path, out, value):
    source = save_tiny(tmp_path / "float", "deepseek_v3")
    tensors, name = read_tensors(source), "model.layers.1.mlp.gate.e_score_correction_bias"
    tensors[name][3] = value
    write_tensors(source, tensors)
    assert f"{name} holds NaN or infinite" in refusal("quantize", source, out)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float16, torch.float64])
@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("attn.causal_mask", -torch.inf),
        ("q_proj.input_min", -torch.inf),
        ("q_proj.output_max", torch.inf),
        ("embeddings.mask_token", 0),
        ("mixer.A_log", 0),
    ],
)
def test_only_a_mask_or_a_bound_may_be_infinite(name, allowed, dtype):
    require_finite(name, torch.tensor([1.0, allowed]).to(dtype))
    for value in {torch.nan, torch.inf, -torch.inf} - {allowed}:
        with pytest.raises(ValueError, match="holds NaN or infinite"):
            require_finite(name, torch.tensor([allowed, value, 1.0]).to(dtype))


def test_a_truncated_source_is_named(refusal, source, out):
    os.truncate(source / "model.safetensors", 100_000)
    assert "model.safetensors is truncated" in refusal("quantize", source, out)


def test_what_is_no_model_is_refused(refusal, source, out):
    assert "There is no folder" in refusal("quantize", source / "typo", out)
    assert "is a file" in refusal("quantize", source / "model.safetensors", out)
    assert "has no config.json" in refusal("quantize", source.parent, out)
    assert "not a blockq checkpoint" in refusal("inspect", source)


def test_in_a_log_the_summary_has_a_line_of_its_own(capsys, source, out):
    assert main(["quantize", str(source), str(out)]) == 0
    assert capsys.readouterr().err.endswith("\n")


def test_no_pickle_is_loaded(refusal, source, out):
    torch.save(read_tensors(source), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert "loads no pickle" in refusal("quantize", source, out)


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({mark!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_code_runs_only_on_request(blockq, refusal, source, out, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.syspath_prepend(tmp_path / "py")
    (source / "own.py").write_text(OWN_CODE.format(mark=str(mark := tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(source, lambda config: config.update(auto_map=classes))
    blockq("quantize", source, tmp_path / "built_in")
    edit_config(source, lambda config: config.update(model_type="own", architectures=["OwnModel"]))
    assert "--trust-remote-code" in refusal("quantize", source, out)
    assert not mark.exists()
    blockq("quantize", source, out, "--trust-remote-code")
    assert mark.exists()
    assert (out / "own.py").exists()
    assert open_checkpoint(out).manifest == open_checkpoint(tmp_path / "built_in").manifest
