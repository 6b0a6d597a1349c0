"""3, 5 and 6 bits in one model, with `v_proj` at 8 bits beside 3-bit queries and keys."""

import pytest
import torch

from engine.checks import assert_matches_stored_in_transformers
from engine.offline import generate, random_prompts, save_with_clear_routes
from support.tiny_models import SPLIT, save_tiny, store

pytestmark = pytest.mark.slow

EXPERTS = {"*.v_proj": {"bits": 8}, "*.o_proj": {"bits": 6}, "*.down_proj": {"bits": 5}}


@pytest.mark.parametrize("has_experts", [False, True], ids=["dense", "experts"])
def test_engine_matches_transformers(tmp_path, has_experts):
    if has_experts:
        source = save_with_clear_routes(tmp_path / "float", "qwen3_moe", False)
        stored = store(source, {"bits": 3, "embedding_bits": 5, "overrides": EXPERTS})
    else:
        source = save_tiny(tmp_path / "float", attention_bias=True)
        stored = store(source, SPLIT | {"embedding_bits": 6})
    result = generate(stored, random_prompts(), 16, quantization=None, dtype="float16")
    assert f"({2 if has_experts else 4} split by format)" in result["log"]
    assert "2 at 8 bits" in result["log"]
    assert_matches_stored_in_transformers(
        source, stored, torch.float16, result["sequences"], result["logprobs"]
    )
