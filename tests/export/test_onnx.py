"""Exports through the real onnxruntime-genai, against blockq's own answer in float32."""

import shutil
import socket

import onnx_ir as ir
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from blockq_kernels import dequantize
from blockq_kernels.format import Format
from support.exporting import (
    TEXT,
    TOKENS,
    by_ending,
    divergence,
    export,
    logprobs_in_genai,
    logprobs_in_transformers,
    store_as,
)
from support.folders import VERSION_1
from support.fp4 import is_matrix, with_random_codes
from support.tiny_models import REAL_MODEL, randomize, save_tiny, store, tiny_config
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.convert.driver import quantize_checkpoint

TABLE = "model.embed_tokens"
# With 208 columns, a down projection's last block is never whole past 16.
MIXED = {
    "0.self_attn.q_proj": Format(2, 16, False),
    "0.self_attn.k_proj": Format(8, 64, True),
    "0.self_attn.v_proj": None,
    "0.self_attn.o_proj": Format(4, 32, False, reordered=True),
    "0.mlp.up_proj": Format(2, 128, True),
    "0.mlp.down_proj": Format(8, 256, False),
    "1.self_attn.q_proj": Format(4, 256, True),
    "1.mlp.down_proj": Format(4, 32, False),
}


def assert_same_answer(stored, auto=AutoModelForCausalLM):
    result = export(stored, "onnx")
    truth = logprobs_in_transformers(stored, TOKENS, auto)
    assert (logprobs_in_genai(result.folder, TOKENS) - truth).abs().max() < 1e-3
    return result


def test_every_format_of_a_linear_layer_with_biases(tmp_path):
    source = save_tiny(tmp_path / "float", "llama", tied=False, attention_bias=True, mlp_bias=True)
    tables = {TABLE: Format(8, 32, False, reordered=True), "lm_head": Format(4, 64, False, rank=3)}
    assert_same_answer(store_as(source, by_ending(MIXED | tables)))


@pytest.mark.parametrize(
    "table",
    [None, Format(2, 32, False), Format(4, 32, False), Format(4, 64, True, rank=8)],
    ids=str,
)
def test_a_tied_table_whose_rows_end_in_mid_block(tmp_path, table):
    source = save_tiny(tmp_path / "float", num_hidden_layers=1, hidden_size=80)
    assert_same_answer(store_as(source, by_ending({TABLE: table}), tied_table=TABLE))


def test_odd_widths_are_widened(tmp_path):
    odd = {
        "q_proj": Format(3, 16, False),
        "k_proj": Format(3, 64, True),
        "o_proj": Format(5, 32, False, reordered=True),
        "up_proj": Format(5, 128, True),
        "down_proj": Format(6, 32, False),
        TABLE: Format(6, 32, True, rank=8),
    }
    source = save_tiny(tmp_path / "float", num_hidden_layers=1)
    growth = assert_same_answer(store_as(source, by_ending(odd), tied_table=TABLE)).growth
    for end, format in odd.items():
        (line,) = (line for line in growth if end in line)
        assert f"Widened to {4 if format.bits == 3 else 8} bits" in line


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_fp4_is_widened_and_no_scale_is_rounded(tmp_path, kind, family):
    source = save_tiny(tmp_path / "in", family, num_hidden_layers=1, intermediate_size=192)
    stored = store(with_random_codes(source, kind, is_matrix))
    result, matrix = assert_same_answer(stored), open_checkpoint(stored).matrix(TABLE)
    assert "Widened to 8 bits" in next(line for line in result.growth if TABLE in line)
    graph = ir.load(result.folder / "model.onnx").graph
    held = {n: torch.tensor(v.const_value.numpy()) for n, v in graph.initializers.items()}
    weight = (held[f"{TABLE}.codes"] - 128.0) * held[f"{TABLE}.scales"][..., None]
    assert torch.equal(weight.flatten(1), dequantize(matrix.to(dtype=torch.float32)))


def test_the_graph_holds_our_codes_and_one_table(tmp_path, monkeypatch):
    stored = store(save_tiny(tmp_path / "float", num_hidden_layers=1))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))
    result, checkpoint = export(stored, "onnx"), open_checkpoint(stored)
    graph = ir.load(result.folder / "model.onnx").graph
    for name in checkpoint.modules:
        codes = graph.initializers[f"{name}.codes"].const_value
        assert codes.tobytes() == checkpoint.matrix(name).codes.numpy().tobytes()
    tall = [name for name, value in graph.initializers.items() if value.shape[0] == 301]
    assert tall == [f"{TABLE}.{part}" for part in ("codes", "scales", "correction.left")]
    users = {node.op_type for node in graph.initializers[f"{TABLE}.scales"].consumers()}
    assert users == {"GatherBlockQuantized", "MatMulNBits"}
    rope, floats = sorted(result.growth)
    assert rope.startswith("cos_cache, sin_cache: from 0 bytes to 65,536 bytes.")
    assert floats.startswith(TABLE)
    assert "float32" in floats


@pytest.mark.parametrize("model", ["version_1/dense", "version_2/widths", "version_2/nvfp4"])
def test_each_format_version(tmp_path, model):
    assert_same_answer(shutil.copytree(VERSION_1.parent / model, tmp_path / "old"))


WINDOW = {"sliding_window": 16}  # shorter than the text
HALF_WINDOWED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 16}
LLAMA3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 1.5] * 8, "long_factor": [4.0] * 16}
GEMMA3 = HALF_WINDOWED | {"query_pre_attn_scalar": 48}
GEMMA3 |= {
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
    }
}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
THREE_POSITIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10]}}
SQUARE = {"hidden_size": 256}  # the builder rounds Gemma's scale, its root, to two decimals
FAMILIES = [
    ("ernie4_5", {"rope_parameters": LINEAR}),
    ("gemma", SQUARE | {"rope_parameters": LINEAR}),
    ("gemma2", SQUARE | WINDOW | {"attn_logit_softcapping": 5.0, "rope_parameters": LINEAR}),
    ("gemma3_text", SQUARE | GEMMA3),
    (
        "granite",
        {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "rope_parameters": LINEAR}
        | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    (
        "hunyuan_v1_dense",
        {"rope_parameters": {"rope_type": "dynamic", "alpha": 9.0, "factor": 1.0}},
    ),
    ("lfm2", {"layer_types": ["conv", "full_attention"], "rope_parameters": LINEAR}),
    ("llama", {"rope_parameters": LLAMA3, "intermediate_size": 301}),
    ("mistral", WINDOW | {"rope_parameters": LINEAR}),
    ("nemotron", {}),
    ("olmo", {"rope_parameters": LINEAR}),
    ("phi", {"rope_parameters": LINEAR | {"partial_rotary_factor": 0.5}}),
    ("phi3", WINDOW),
    ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 64}),
    ("qwen2", HALF_WINDOWED | {"use_sliding_window": True, "rope_parameters": LINEAR}),
    ("qwen3", {"rope_parameters": LINEAR}),
    ("qwen3_5_text", QWEN3_5),
    ("smollm3", {"no_rope_layers": [1, 0], "rope_parameters": LLAMA3}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), FAMILIES, ids=[each[0] for each in FAMILIES])
def test_each_family(tmp_path, family, settings):
    tied = family not in ("mistral", "nemotron", "phi", "phi3")
    assert_same_answer(store(save_tiny(tmp_path / "float", family, tied, **settings)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "text", "settings", "tower"),
    [
        ("gemma3", "gemma3_text", SQUARE | GEMMA3, {"num_hidden_layers": 1}),
        ("lfm2_vl", "lfm2", {"layer_types": ["conv", "full_attention"]}, {"num_hidden_layers": 1}),
        ("mistral3", "mistral", {}, {"num_hidden_layers": 1}),
        ("qwen2_5_vl", "qwen2_5_vl_text", THREE_POSITIONS, {"depth": 1, "num_heads": 1}),
        ("qwen3_vl", "qwen3_vl_text", THREE_POSITIONS, {"depth": 1, "num_heads": 1}),
        ("qwen3_5", "qwen3_5_text", QWEN3_5, {"depth": 1, "num_heads": 1}),
    ],
)
def test_the_language_model_of_one_that_also_sees(tmp_path, family, text, settings, tower):
    config = AutoConfig.for_model(
        family,
        text_config=tiny_config(text, **settings).to_dict(),
        vision_config={"hidden_size": 48, "intermediate_size": 48} | tower,
        tie_word_embeddings=True,
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    randomize(model).save_pretrained(tmp_path / "float")
    result = assert_same_answer(store(tmp_path / "float"), AutoModelForImageTextToText)
    assert "takes only text" in (result.folder / "README.md").read_text()


@pytest.mark.slow
def test_a_real_model(tmp_path):
    import onnxruntime_genai

    stored = quantize_checkpoint(REAL_MODEL, tmp_path / "stored")
    folder = export(stored, "onnx").folder
    tokens = onnxruntime_genai.Tokenizer(onnxruntime_genai.Model(str(folder))).encode(TEXT).tolist()
    assert tokens == AutoTokenizer.from_pretrained(stored).encode(TEXT)
    truth = logprobs_in_transformers(stored, tokens)
    assert divergence(truth, logprobs_in_genai(folder, tokens)) < 0.001
