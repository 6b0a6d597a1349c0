"""Stored checkpoints. The judge is vLLM's own loading of the same weights in float."""

import gc
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants as hub
from transformers import AutoConfig, AutoModelForImageTextToText
from vllm.model_executor.model_loader import get_model

from blockq_kernels import dequantize, quantize
from blockq_kernels.quantizers.matrix import quantize_to
from support.inspection import float_matrices, packed_layers, weight_bytes
from support.matrices import format_of
from support.tiny_models import read_tensors, save_tiny, store, tiny_model, write_tensors
from support.vllm_twins import assert_same_weights, save_twin, weights_of
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.writer import Writer

ATTENTION = "model.layers.0.self_attn"
BACKEND = {"model_impl": "transformers"}
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("floats_stay_as_loaded")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return store(save_tiny(tmp_path_factory.mktemp("llama")))


@pytest.fixture
def load_as_its_twin(load, tmp_path):
    def load_as_its_twin(folder, dtype="bfloat16", **arguments):
        arguments |= {"quantization": None, "dtype": dtype}
        twin = save_twin(folder, tmp_path / "twin", getattr(torch, dtype))
        model = load(folder, **arguments)
        assert_same_weights(model, load(twin, **arguments))
        return model

    return load_as_its_twin


def rewrite(folder, out, change):
    """A checkpoint that `blockq quantize` would not make: `change` edits the matrices."""
    checkpoint = open_checkpoint(folder)
    matrices = {name: checkpoint.matrix(name) for name in checkpoint.manifest.modules}
    change(matrices)
    out.mkdir()
    writer = Writer(out)
    for name in checkpoint.floats:
        writer.add_float(name, checkpoint.folder.read(name))
    for name, matrix in matrices.items():
        if torch.is_tensor(matrix):
            writer.add_float(f"{name}.weight", matrix)
        else:
            writer.add_matrix(name, matrix)
    writer.finish(checkpoint.folder.config, checkpoint.manifest.tied_table, {})
    return out


@pytest.mark.parametrize(
    ("family", "tied", "arguments", "floats"),
    [
        pytest.param("llama", True, {}, 0, id="tied"),
        pytest.param("llama", False, BACKEND, 0, id="llama on the backend", marks=slow),
        pytest.param("phi", False, {"dtype": "float16"}, 0, id="biases, in float16", marks=slow),
        pytest.param("gpt2", True, {}, 1, id="transposed"),
        pytest.param("gpt_neox", False, {}, 0, id="rows reordered"),
        pytest.param("gemma2", True, {}, 0, id="no head", marks=slow),
        pytest.param("qwen3_moe", False, {}, 2, id="experts"),
        pytest.param("granitemoe", True, {}, 2, id="stacked experts", marks=slow),
        pytest.param("phi3", False, {}, 0, id="stored fused", marks=slow),
        pytest.param("opt", True, {}, 1, id="no prefix", marks=slow),
        pytest.param("mistral", True, {}, 0, id="mistral", marks=slow),
        pytest.param("qwen3", True, {}, 0, id="qwen3", marks=slow),
        pytest.param("gemma3_text", True, {}, 0, id="gemma3", marks=slow),
        pytest.param("bloom", True, {}, 0, id="bloom", marks=slow),
        pytest.param("falcon", True, {}, 0, id="falcon", marks=slow),
        pytest.param("gpt_bigcode", True, {}, 1, id="gpt_bigcode", marks=slow),
        pytest.param("qwen3", True, {"runner": "pooling"}, 0, id="pooling", marks=slow),
        pytest.param("granitemoe", True, BACKEND, 2, id="granite on the backend", marks=slow),
        pytest.param("mixtral", False, {}, 2, id="w1, w2 and w3", marks=slow),
        pytest.param("qwen2_moe", True, {}, 4, id="shared experts", marks=slow),
        pytest.param("mixtral", True, BACKEND, 2, id="mixtral on the backend", marks=slow),
    ],
)
def test_families(load_as_its_twin, tmp_path, family, tied, arguments, floats):
    folder = store(save_tiny(tmp_path / "float", family, tied), shard_bytes=100_000)
    model = load_as_its_twin(folder, **arguments)
    assert len(float_matrices(model)) == floats
    tables = [m for m in packed_layers(model).values() if hasattr(m, "shard_indices")]
    assert len({table.weight.data_ptr() for table in tables}) == 2 - tied


@slow
def test_experts_of_an_odd_width_that_were_fused(load_as_its_twin, tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=37)
    model.save_pretrained(tmp_path / "float", save_original_format=False)
    assert len(float_matrices(load_as_its_twin(store(tmp_path / "float")))) == 2


@slow
def test_latent_attention_and_shared_experts(load_as_its_twin, tmp_path):
    model = load_as_its_twin(store(save_tiny(tmp_path / "float", "deepseek_v3", tied=False)))
    floats = [name for name in float_matrices(model) if ".W_U" not in name]  # vLLM derives those
    assert floats == ["model.layers.1.mlp.gate.weight"]


@slow
def test_language_model_inside_a_multimodal_one(load_as_its_twin, tmp_path):
    text = tiny_model("gemma3_text").config
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "float")
    model = load_as_its_twin(store(tmp_path / "float"), language_model_only=True)
    assert float_matrices(model) == []


@slow
def test_checkpoint_saved_from_the_base_model(load_as_its_twin, tmp_path):
    stored = read_tensors(source := save_tiny(tmp_path / "float", "gpt2"))
    write_tensors(source, {name.removeprefix("transformer."): t for name, t in stored.items()})
    assert float_matrices(load_as_its_twin(store(source))) == ["transformer.wpe.weight"]


@slow
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_version_1(load_as_its_twin, name):
    folder = Path(__file__).parents[1] / "data/version_1" / name
    model = load_as_its_twin(folder, max_model_len=16)
    assert all(name.endswith("gate.weight") for name in float_matrices(model))


@pytest.mark.gpu
@slow
def test_loading_needs_little_more_than_the_packed_model(load, tmp_path):
    wide = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    folder = store(save_tiny(tmp_path / "float", num_hidden_layers=8, **wide), device="cuda")
    gc.collect()  # earlier tests' models, if freed while loading, would count as spare
    torch.cuda.reset_peak_memory_stats()
    model = load(folder)
    spare = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    print(f"weights {weight_bytes(model) / 1e6:.0f} MB, and {spare / 1e6:.0f} MB more at the peak")
    float_layer = 2 * 3 * 2048 * 8192
    assert spare < 2 * float_layer


@slow
def test_options_left_parts_in_float(load_as_its_twin, tmp_path):
    options = {"embedding_bits": 16, "skip": ["*.1.mlp.*"], "overrides": {"*.o_proj": {"bits": 8}}}
    model = load_as_its_twin(store(save_tiny(tmp_path / "float", "qwen3_moe"), options))
    assert len(float_matrices(model)) == 1 + 2 + 2


def test_fused_layer_of_mixed_formats_and_a_column_order(load_as_its_twin, llama, tmp_path):
    def change(matrices):
        key, out = f"{ATTENTION}.k_proj", f"{ATTENTION}.o_proj"
        matrices[key] = quantize(dequantize(matrices[key]), 8, 16, symmetric=True)
        matrices[out] = replace(matrices[out], column_order=torch.arange(128).flip(0).int())

    assert float_matrices(load_as_its_twin(rewrite(llama, tmp_path / "mixed", change))) == []


def test_experts_that_differ_are_widened_with_a_warning(load_as_its_twin, tmp_path, log):
    def change(matrices):
        for name in [name for name in matrices if name.endswith("up_proj")]:
            matrices[name] = quantize(dequantize(matrices[name]), 5, 64)

    stored = store(save_tiny(tmp_path / "float", "qwen3_moe"), {"bits": 3})
    load_as_its_twin(rewrite(stored, tmp_path / "mixed", change))
    assert log.text.count("All are widened to 5 bits in blocks of 32, with zero points") == 1


def in_fp4(kind, *endings):
    def change(matrices):
        for name in [name for name in matrices if name.endswith(endings)]:
            matrix = quantize_to(dequantize(matrices[name]), format_of(kind))
            if (each := matrix.global_scales) is not None:  # a checkpoint stores just one
                matrix = replace(matrix, global_scales=each.mean().expand_as(each))
            matrices[name] = matrix

    return change


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_fp4_in_tables_and_experts_and_beside_integers(load, load_as_its_twin, tmp_path, log, kind):
    stored = store(save_tiny(tmp_path / "float", "qwen3_moe", moe_intermediate_size=37))
    change = in_fp4(kind, "embed_tokens", "k_proj", "gate_proj", "up_proj", "down_proj")
    folder = rewrite(stored, tmp_path / "mixed", change)
    model, dummy = load_as_its_twin(folder), load(folder, load_format="dummy")
    assert weight_bytes(dummy) == weight_bytes(model)
    assert all(weight.isfinite().all() for weight in weights_of(dummy).values())
    assert log.text.count(f"; 27 at {format_of(kind)}; 6 at 4 bits in blocks of 32") == 2


def test_fp4_beside_integers_in_experts_is_refused(load, tmp_path):
    stored = store(save_tiny(tmp_path / "float", "qwen3_moe"))
    with pytest.raises(ValueError, match=r"runs as one with other experts.*int and mxfp4"):
        load(rewrite(stored, tmp_path / "mixed", in_fp4("mxfp4", "up_proj")))


def test_fused_layer_with_a_float_part_is_float(load_as_its_twin, llama, tmp_path, log):
    def change(matrices):
        matrices[f"{ATTENTION}.v_proj"] = dequantize(matrices[f"{ATTENTION}.v_proj"])

    model = load_as_its_twin(rewrite(llama, tmp_path / "mixed", change))
    assert float_matrices(model) == [f"{ATTENTION}.qkv_proj.weight"]
    assert f"2 quantized modules, such as {ATTENTION}.k_proj, are held in float" in log.text


def test_flag_and_options_that_agree_change_nothing(load, llama):
    model = load(llama, {"bits": 4, "embedding_bits": 4, "skip": []}, quantization="blockq")
    assert len(packed_layers(model)) == 10
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_dummy_weights_take_the_stored_formats(load, tmp_path, log):
    folder = store(save_tiny(tmp_path / "float"), {"bits": 2, "embedding_rank": 5})
    (folder / "model.safetensors").unlink()
    load(folder, quantization=None, load_format="dummy")
    assert "8 at 2 bits in blocks of 32, with zero points; 1 at 4 bits" in log.text
    assert "rank 5" in log.text


@slow
def test_name_on_the_hub(as_worker, llama, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    with as_worker("someone/tiny", quantization=None) as config:
        config.model_config.model = "someone/tiny"  # offline, vLLM has put the folder here
        assert len(packed_layers(get_model(vllm_config=config))) == 10
