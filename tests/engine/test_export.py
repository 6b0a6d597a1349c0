"""Exports in compressed-tensors through the engine, with no plugin loaded."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer

from blockq_kernels.format import Format
from engine.checks import ROOT, run_python
from engine.offline import save_with_clear_routes
from support.exporting import (
    TEXT,
    TOKENS,
    by_ending,
    divergence,
    export,
    logprobs_in_transformers,
    store_as,
)
from support.fp4 import with_random_codes
from support.inspection import DEVICE
from support.tiny_models import REAL_MODEL, VOCABULARY, save_tiny, store
from vllm_blockq.convert.driver import quantize_checkpoint

pytestmark = pytest.mark.slow

ENGINE = {
    "dtype": "float16",  # bfloat16's own rounding comes to about 0.001, with or without blockq
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.05,
}
EIGHT_BIT_EXPERTS = {"overrides": {"*.experts.*": {"bits": 8, "symmetric": True}}}
MIXED = {
    "0.self_attn.q_proj": Format(2, 64, False),
    "0.self_attn.k_proj": Format(4, 256, True),
    "0.self_attn.o_proj": Format(8, 32, True),
    "0.mlp.up_proj": None,
    "0.mlp.down_proj": Format(4, 128, True),
    "1.self_attn.q_proj": Format(8, 32, True),
    "1.self_attn.o_proj": Format(4, 32, False, reordered=True),
    "1.mlp.down_proj": Format(2, 64, True),
    "lm_head": Format(4, 32, True, rank=8),
}


HAS_AVX512 = DEVICE == "cpu" and torch.cpu._is_avx512_supported()


@pytest.fixture(
    params=[
        pytest.param("score.py", id="on a GPU", marks=pytest.mark.gpu),
        pytest.param(
            "score.py",
            id="on a CPU",
            marks=pytest.mark.skipif(not HAS_AVX512, reason="needs vLLM's kernels for AVX-512"),
        ),
        pytest.param(
            "score_without_avx512.py",
            id="with a GEMM in PyTorch",
            marks=pytest.mark.skipif(DEVICE != "cpu" or HAS_AVX512, reason="vLLM has its own"),
        ),
    ]
)
def script(request, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "")
    monkeypatch.setenv("VLLM_CPU_INT4_W4A8", "0")  # with AMX it would round the activations
    return ROOT / "tests/engine" / request.param


def divergences(script, checkpoints, tokens, vocabulary, scratch):
    """Of each export in the engine, from its checkpoint in transformers and float32."""
    engine = ENGINE | {"max_logprobs": vocabulary}
    folders = [export(c, "compressed-tensors", cpu=DEVICE == "cpu").folder for c in checkpoints]
    jobs = {f.name: {"engine": engine | {"model": str(f)}, "prompt": tokens} for f in folders}
    (scratch / "jobs").write_text(json.dumps(jobs))
    log = run_python(script, scratch / "jobs", scratch / "result")
    assert re.search(r"for CompressedTensorsWNA16|(Humming|Machete|Marlin)LinearKernel", log)
    assert "blockq:" not in log
    results = json.loads((scratch / "result").read_text())
    return [
        divergence(logprobs_in_transformers(stored, tokens)[:-1], torch.tensor(results[out.name]))
        for stored, out in zip(checkpoints, folders, strict=True)
    ]


def test_a_real_model(script, tmp_path):
    stored = quantize_checkpoint(REAL_MODEL, tmp_path / "stored", device=DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(stored)
    vocabulary = json.loads((stored / "config.json").read_text())["vocab_size"]
    (kl,) = divergences(script, [stored], tokenizer.encode(TEXT), vocabulary, tmp_path)
    assert kl < 0.001


def test_odd_widths_and_fp4(script, tmp_path):
    """On a GPU NVFP4 stays as it is, and MXFP4 takes 8 bits. On a CPU both are floats."""
    odd = {"o_proj": Format(3, 32, False), "down_proj": Format(5, 64, True)}
    dense = save_tiny(tmp_path / "odd", intermediate_size=256)
    checkpoints = [store_as(dense, by_ending(odd, Format(6, 32, False)), "model.embed_tokens")]
    for kind in ("mxfp4", "nvfp4"):
        source = save_tiny(tmp_path / kind, "qwen3_moe", num_experts=2, moe_intermediate_size=128)
        checkpoints.append(store(with_random_codes(source, kind, shares=True)))
    assert max(divergences(script, checkpoints, TOKENS, VOCABULARY, tmp_path)) < 0.001


def test_mixed_formats_and_experts(script, tmp_path):
    """On a GPU the experts and the 8-bit layers keep their codes, and on a CPU they are floats."""
    dense = save_tiny(tmp_path / "dense", "qwen2", tied=False, intermediate_size=192)
    checkpoints = [
        store_as(dense, by_ending(MIXED)),
        store(save_tiny(tmp_path / "gpt2", "gpt2"), {"overrides": {"*.c_fc": {"block_size": 16}}}),
        store(save_with_clear_routes(tmp_path / "qwen", "qwen3_moe", False)),
        store(save_with_clear_routes(tmp_path / "bytes", "qwen3_moe", True), EIGHT_BIT_EXPERTS),
    ]
    assert max(divergences(script, checkpoints, TOKENS, VOCABULARY, tmp_path)) < 0.001
