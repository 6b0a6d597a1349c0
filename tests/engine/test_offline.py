"""Engines made by `LLM`. Each test starts one."""

import json
import math

import pytest
import torch

from engine.checks import (
    ROOT,
    assert_compiled_and_captured_on_a_gpu,
    assert_matches_transformers,
    run_python,
)
from plugin.checkpoints import REAL_MODEL, VOCABULARY, save_llama_1b_config, save_tiny

# A CPU engine is traced like a GPU's, but spared the minutes that generating code would take.
TRACED = {"mode": 2, "backend": "eager"}
CAPTURED = {"cudagraph_capture_sizes": [1, 4, 32]}


def generate(folder, prompts, tokens, **arguments):
    engine = {
        "model": str(folder),
        "quantization": "blockq",
        "skip_tokenizer_init": True,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 1 << 28,
        "gpu_memory_utilization": 0.05,
        "compilation_config": CAPTURED if torch.cuda.is_available() else TRACED,
    }
    job, result = folder / "job", folder / "result"
    job.write_text(json.dumps({"engine": engine | arguments, "prompts": prompts, "tokens": tokens}))
    log = run_python(ROOT / "tests/engine/generate.py", job, result)
    assert_compiled_and_captured_on_a_gpu(log)
    return json.loads(result.read_text())


def test_example():
    output = run_python(ROOT / "examples/offline.py", REAL_MODEL)
    assert "Paris" in output.partition("Answer:")[2]
    assert "30 at 4 bits in blocks of 16" in output
    assert_compiled_and_captured_on_a_gpu(output)


@pytest.mark.parametrize(
    ("family", "tied", "dtype", "format"),
    [
        pytest.param("phi", False, "float16", {}, id="untied with biases in float16"),
        pytest.param(
            *("qwen3", True, "bfloat16", {"symmetric": True, "block_size": 64}),
            id="tied and symmetric in bfloat16",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_tiny_model_matches_transformers(tmp_path, family, tied, dtype, format):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in (3, 20, 150)]
    save_tiny(tmp_path, family, tied)
    result = generate(tmp_path, prompts, 16, dtype=dtype, hf_overrides={"blockq": format})
    assert_matches_transformers(
        tmp_path, getattr(torch, dtype), result["sequences"], result["logprobs"], **format
    )


@pytest.mark.slow
def test_llama_1b_shape_runs_on_dummy_weights_within_its_bytes(tmp_path):
    result = generate(
        save_llama_1b_config(tmp_path),
        [[1, 2, 3]],
        2,
        load_format="dummy",
        enforce_eager=not torch.cuda.is_available(),
    )
    print(f"weights: {result['weight_bytes'] / 2**30:.4f} GiB")
    assert result["weight_bytes"] <= 0.70 * 2**30
    assert [math.isfinite(score) for score in result["logprobs"][0]] == [True] * 4
