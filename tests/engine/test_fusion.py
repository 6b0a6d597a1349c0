"""The same requests through engines with fusion and without, on Hopper."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.offline import Run, random_prompts, save_with_clear_routes
from support.families import FAMILIES
from support.inspection import round_matrices
from support.tiny_models import REAL_MODEL, is_router, save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


@pytest.fixture(autouse=True)
def _on_hopper():
    if torch.cuda.get_device_capability(0) != (9, 0):
        pytest.skip("needs an SM90 GPU")


@torch.no_grad()
def assert_fusion_is_only_rounding(folder, model, fused, prompts, stays_float=is_router, **engine):
    """The truth is float32 on dequantized weights, and the unfused engine's error is rounding."""
    run = Run(folder, "fusions", model=str(model), requests=prompts, settings=engine)
    truth = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    round_matrices(truth, stays_float)
    truth.float()

    def errors(reply):
        ids = torch.tensor(reply["ids"])
        scores = truth(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        exact = scores.gather(1, ids[1:, None])[-len(reply["logprobs"]) :, 0]
        return torch.tensor(reply["logprobs"]) - exact

    for kind in ("first", "again"):
        with_it, without = (
            torch.cat([errors(reply) for reply in run[f"{kind} {fusion}"]]).square().mean().sqrt()
            for fusion in (True, False)
        )
        print(f"{kind}: RMS error {with_it:.5f} with fusion, and {without:.5f} without")
        assert with_it < 1.5 * without
    assert re.search(f"blockq: fused: {fused}", run.log)
    assert "blockq: nothing is fused" in run.log
    return run


def test_a_real_model_over_a_long_prompt_a_cached_prefix_and_a_mixed_batch(tmp_path):
    """The short requests decode while the long one is read in chunks, and then all three do."""
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    table = " ".join(f"{n} times {n % 7} is {n * (n % 7)}." for n in range(200))
    texts = "The capital of France is", "Once upon a time, a kernel", table
    prompts = [tokenizer.encode(text)[:1500] for text in texts]
    fused = (
        r"norms if after a sum \(61\), gated activations \(30\), RoPE and cache writes \(30\)\.\n"
    )
    run = assert_fusion_is_only_rounding(tmp_path, REAL_MODEL, fused, prompts, max_model_len=2048)
    assert run["again True"][-1]["cached"] > 1400


def test_a_mixture_under_speculation(tmp_path):
    model = save_with_clear_routes(tmp_path / "model", "qwen3_moe", False)
    fused = r".*RoPE and cache writes \(2\), routers \(2\)\.\n"
    assert_fusion_is_only_rounding(
        tmp_path, model, fused, random_prompts(), speculative_config=NGRAM
    )


def test_an_fp8_cache(tmp_path):
    cache = {"kv_cache_dtype": "fp8", "attention_config": {"backend": "TRITON_ATTN"}}
    model, fused = save_tiny(tmp_path / "model", "qwen3"), r".*RoPE and cache writes \(2\)\.\n"
    assert_fusion_is_only_rounding(tmp_path, model, fused, random_prompts(), **cache)


def test_a_hybrid(tmp_path):
    family, fused = FAMILIES["qwen3_5"], r"norms if after a sum \(5\), gated activations \(2\)"
    assert_fusion_is_only_rounding(
        *(tmp_path, family.save(tmp_path / "model"), fused, random_prompts(), family.stays_float),
        gdn_prefill_backend="triton",
        enable_prefix_caching=False,
    )
