"""Options as they reach a model through vLLM."""

import json
import pickle
import subprocess
import sys

import pytest
import torch

from support.inspection import float_matrices, held_weight, packed_layers, rounded
from support.tiny_models import read_tensors, save_tiny, write_tensors
from vllm_blockq.serve import config as plugin_config


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


def test_formats_reach_their_layers(load, llama):
    options = {
        "symmetric": True,
        "block_size": 64,
        "skip": ["model.layers.1.self_attn.[qkv]_proj"],
        "overrides": {"*.down_proj": {"block_size": 16, "symmetric": False}},
    }
    model, stored = load(llama, options), read_tensors(llama)
    layers = packed_layers(model)
    assert "model.layers.1.self_attn.qkv_proj" not in layers
    assert len(layers) == 9
    for name, format in [
        ("model.layers.0.self_attn.o_proj", {"block_size": 64, "symmetric": True}),
        ("model.layers.1.mlp.down_proj", {"block_size": 16, "symmetric": False}),
    ]:
        assert torch.equal(held_weight(layers[name]), rounded(stored[f"{name}.weight"], **format))


@pytest.mark.parametrize(
    ("options", "attention", "down", "table"),
    [
        ({"bits": 8}, 8, 8, 8),
        ({"bits": 2}, 2, 2, 4),
        ({"embedding_bits": 8}, 4, 4, 8),
        ({"bits": 2, "embedding_bits": 2, "overrides": {"*.down_proj": {"bits": 8}}}, 2, 8, 2),
    ],
)
def test_widths_reach_their_layers(load, llama, options, attention, down, table):
    model, stored = load(llama, options), read_tensors(llama)
    assert float_matrices(model) == []
    for name, bits in {
        "model.layers.0.self_attn.o_proj": attention,
        "model.layers.1.mlp.down_proj": down,
        "model.embed_tokens": table,
    }.items():
        expected = rounded(stored[f"{name}.weight"], bits=bits, is_head="embed" in name)
        assert torch.equal(held_weight(model.get_submodule(name))[: len(expected)], expected)


@pytest.mark.parametrize(
    "options", [{"embedding_bits": 16}, {"skip": ["lm_head", "model.embed_tokens"]}]
)
def test_tied_table_left_in_float_is_still_one(load, llama, options):
    model = load(llama, options)
    assert float_matrices(model) == ["model.embed_tokens.weight"]
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_patterns_use_the_checkpoints_names_where_vllms_differ(load, tmp_path):
    save_tiny(tmp_path, "gpt2")
    stored = read_tensors(tmp_path)
    write_tensors(tmp_path, {name.removeprefix("transformer."): t for name, t in stored.items()})
    layers = packed_layers(load(tmp_path, {"skip": ["h.0.*"]}))
    assert {name.split(".")[2] for name in layers if ".h." in name} == {"1"}


def test_pattern_finds_a_table_that_has_no_prefix(load, tmp_path):
    model = load(save_tiny(tmp_path, "opt", tied=False), {"skip": ["model.decoder.embed_tokens"]})
    assert "model.decoder.embed_tokens.weight" in float_matrices(model)
    assert "lm_head" in packed_layers(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bitz": 4}, "unknown option 'bitz'"),
        ({"block_size": 7}, "the choices are 16"),
        ({"skip": ["model.layers.0"]}, "matches no module"),
        ({"overrides": {"*.mlp.*": {}, "*.1.*": {}}}, "both match model.layers.1.mlp"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_built(configure, llama, options, message):
    with pytest.raises(ValueError, match=message):
        configure(llama, options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["*.k_proj"]}, "split a layer that vLLM fuses.*k_proj gets float"),
        ({"skip": ["lm_head"]}, "split a tied table.*lm_head gets float"),
        ({"skip": ["*embed_tokens"]}, "split a tied table"),
        ({"overrides": {"lm_head": {"block_size": 64}}}, "split a tied table"),
    ],
)
def test_splitting_patterns_are_refused_with_no_weights_to_read(load, tmp_path, options, message):
    (save_tiny(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load(tmp_path, options)


def test_pattern_that_matches_nothing_is_refused_without_a_list_of_tensors(load, tmp_path):
    (save_tiny(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="matches no module"):
        load(tmp_path, {"skip": ["*.qkv_proj"]}, load_format="dummy")


def test_a_worker_that_unpickles_the_config_is_set_up_and_others_are_untouched(configure, llama):
    worker = """
import pickle, sys
from vllm.plugins import load_general_plugins
from vllm.model_executor.custom_op import op_registry_oot
load_general_plugins()
assert not op_registry_oot
assert pickle.load(sys.stdin.buffer).recipe.block_size == 64
assert set(op_registry_oot) == {"VocabParallelEmbedding", "ParallelLMHead"}
"""
    config = pickle.dumps(configure(llama, {"block_size": 64}).quant_config)
    assert subprocess.run([sys.executable, "-c", worker], input=config).returncode == 0


def test_quantized_checkpoint_is_refused_only_when_blockq_is_asked_for(configure, tmp_path):
    path = save_tiny(tmp_path) / "config.json"
    other = {"quant_method": "hqq"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": other}))
    with pytest.raises(ValueError, match=r"already quantized with hqq.*leave out --quantization"):
        configure(tmp_path)
    assert plugin_config.BlockqConfig.override_quantization_method(other, None) is None
