"""Two real ranks of the CPU engine give what one gives.

In float32, so that only the order of sums may differ, and one wrong block would show.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import torch

from engine.checks import ROOT
from engine.offline import TRACED
from support import foreign, fp4
from support.tiny_models import save_tiny, store

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs vLLM's CPU engine"),
]

ENGINE = {
    "quantization": "blockq",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.05,
}
PROMPT = [1, 95, 7, 63, 64, 30, 88, 12, 50, 41, 77, 3]
EAGER = {"enforce_eager": True}
TENSOR = {"tensor_parallel_size": 2} | EAGER
EXPERT = TENSOR | {"enable_expert_parallel": True}
# A later stage gets its input buffers in the warm-up, which an eager CPU engine skips.
PIPELINE = {"pipeline_parallel_size": 2, "compilation_config": TRACED}
TRACED_TENSOR = {"tensor_parallel_size": 2, "compilation_config": TRACED}
BACKEND = {"model_impl": "transformers"}
ONE_LAYER = {"hf_overrides": {"blockq": {"overrides": {"model.layers.1.*": {"bits": 4}}}}}
ODD_EXPERTS = {"num_experts": 5, "moe_intermediate_size": 74}

# Every model but gpt-oss has one KV head for both ranks.
# The tiny ones have a corrected head of 301 rows.
MODELS = {
    "float": lambda folder: save_tiny(folder, intermediate_size=192),
    "float experts": lambda folder: save_tiny(
        folder, "qwen3_moe", tied=False, num_experts=5, moe_intermediate_size=64
    ),
    # Rank 1 starts at block 3, in the middle of a byte of zero points.
    "stored": lambda folder: store(save_tiny(folder, "qwen2", intermediate_size=192)),
    # Rank 1 starts in the middle of a block: at column 64 of the attention, and 103 of the MLP.
    "stored, odd": lambda folder: store(
        save_tiny(folder, intermediate_size=206), {"block_size": 128}
    ),
    "stored experts, odd": lambda folder: store(
        save_tiny(folder, "qwen2_moe", tied=False, **ODD_EXPERTS)
    ),
    "gptq, reordered": lambda _: foreign.ROOT / "gptq_act_order",
    "gptq experts, reordered": lambda _: foreign.ROOT / "gptq_moe",
    "awq": lambda _: foreign.ROOT / "awq",
    "olive, tied": lambda _: foreign.ROOT / "olive_tied",
    "gpt-oss": fp4.save_gpt_oss,  # rank 1 starts in the middle of a block
    "float gpt-oss": lambda folder: save_tiny(
        folder, "gpt_oss", False, num_key_value_heads=2, num_local_experts=5, intermediate_size=64
    ),
    "nvfp4": lambda _: fp4.ROOT / "compressed_nvfp4_experts_fp8_attention",
}
CASES = {
    "pipeline-float": ("float", PIPELINE),
    "pipeline-float, with a pattern for one stage": ("float", PIPELINE | ONE_LAYER),
    "pipeline-stored": ("stored", PIPELINE),
    "pipeline-stored experts": ("stored experts, odd", PIPELINE),
    "pipeline-awq": ("awq", PIPELINE),
    "pipeline-olive": ("olive, tied", PIPELINE),
    "tensor-float": ("float", TENSOR),
    "tensor-float experts": ("float experts", TENSOR),
    "tensor-stored": ("stored", TENSOR),
    "tensor-stored, odd": ("stored, odd", TENSOR),
    "tensor-stored, odd, on the backend": ("stored, odd", TENSOR | BACKEND),
    "tensor-stored experts, odd": ("stored experts, odd", TENSOR),
    "tensor-gptq, reordered": ("gptq, reordered", TRACED_TENSOR),
    "tensor-gptq experts, reordered": ("gptq experts, reordered", TENSOR),
    "tensor-awq": ("awq", TENSOR),
    "expert-float": ("float experts", EXPERT),
    "expert-stored": ("stored experts, odd", EXPERT),
    "expert-gptq": ("gptq experts, reordered", EXPERT),
    "pipeline-gpt-oss": ("gpt-oss", PIPELINE),
    "tensor-gpt-oss": ("gpt-oss", TENSOR),
    "expert-gpt-oss": ("gpt-oss", EXPERT),
    "tensor-float gpt-oss": ("float gpt-oss", TENSOR),
    "expert-float gpt-oss": ("float gpt-oss", EXPERT),
    "tensor-nvfp4": ("nvfp4", TENSOR),
    "expert-nvfp4": ("nvfp4", EXPERT),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp("model")) for name, save in MODELS.items()}


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    def run(cases, launched_ranks=1):
        """Rank 0's results. If an engine fails, those of the cases before it."""
        folder = tmp_path_factory.mktemp("run")
        jobs = {name: job(models[model], settings) for name, (model, settings) in cases.items()}
        (folder / "jobs").write_text(json.dumps(jobs))
        with ExitStack() as running:
            ranks = [running.enter_context(start(folder, rank)) for rank in range(launched_ranks)]
            for process in ranks:
                running.callback(process.kill)
            wait_for_all_or_a_failure(ranks)
        for log in sorted(folder.glob("log-*")):
            print(log.read_text())
        return json.loads((folder / "result-0").read_text())

    return run


def job(folder, settings):
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    engine = ENGINE | {"model": str(folder), "max_logprobs": vocabulary} | settings
    prompt = engine.pop("prompt", PROMPT)
    return {"engine": engine, "prompt": [*prompt, vocabulary // 2, vocabulary - 1]}


def start(folder, rank):
    environment = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each rank wants a NUMA node of its own
    }
    script = ROOT / "tests/engine/rank.py"
    with (folder / f"log-{rank}").open("w") as log:
        return subprocess.Popen(
            [sys.executable, script, folder / "jobs", folder / f"result-{rank}"],
            env=os.environ | environment,
            stdout=log,
            stderr=subprocess.STDOUT,
        )


def wait_for_all_or_a_failure(ranks):
    """The others would wait for a failed rank for ever."""
    while None in (codes := [process.poll() for process in ranks]) and not any(codes):
        time.sleep(0.2)


@pytest.fixture(scope="module")
def one_rank(run):
    return run({name: (name, EAGER) for name in MODELS})


@pytest.fixture(scope="module")
def two_ranks(run):
    launched = {"distributed_executor_backend": "external_launcher"}
    return run({name: (model, launched | how) for name, (model, how) in CASES.items()}, 2)


def assert_same(logprobs, truth):
    logprobs, truth = torch.tensor(logprobs), torch.tensor(truth)
    print(f"worst difference in a log-probability: {(logprobs - truth).abs().max():.2g}")
    torch.testing.assert_close(logprobs, truth, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_one(one_rank, two_ranks, case):
    model, _ = CASES[case]
    assert_same(two_ranks[case], one_rank[model])


@pytest.mark.parametrize("model", ["stored, odd", "stored experts, odd"])
def test_two_ranks_lose_what_one_does_to_8_bit_activations(int8_losses, model):
    """Each rank scales a token's own columns, so the roundings differ, but not their size."""
    assert 0.5 < int8_losses[model, 2] / int8_losses[model, 1] < 1.5


@pytest.fixture(scope="module")
def int8_losses(run):
    """How far the distribution that follows a long prompt lies from that at 16 bits."""
    models, sizes = ("stored, odd", "stored experts, odd"), {"max_model_len": 256}
    sizes |= {"max_num_batched_tokens": 256, "prompt": PROMPT * 18}
    int8 = sizes | {"hf_overrides": {"blockq": {"activation_bits": 8}}}
    one = {f"{m} {b}": (m, EAGER | how) for m in models for b, how in ((8, int8), (16, sizes))}
    launched = TENSOR | int8 | {"distributed_executor_backend": "external_launcher"}
    results = run(one) | run({model: (model, launched) for model in models}, 2)
    first = {name: torch.tensor(rows[0]) for name, rows in results.items()}
    return {
        (model, ranks): float((first[name] - first[f"{model} 16"]).norm())
        for model in models
        for ranks, name in ((1, f"{model} 8"), (2, model))
    }


def test_two_stages_of_two_ranks_that_vllm_starts_itself(run, one_rank):
    model, settings = "stored experts, odd", PIPELINE | {"tensor_parallel_size": 2}
    assert_same(run({model: (model, settings)})[model], one_rank[model])
