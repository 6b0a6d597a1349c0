"""The real `vllm serve` with a real model, through the `openai` client."""

import re

import pytest
import torch
from openai import OpenAI

from engine.checks import (
    ROOT,
    assert_example_ran_in_its_mode,
    assert_matches_transformers,
    run_python,
)
from support.tiny_models import REAL_MODEL

pytestmark = pytest.mark.slow

PROMPTS = [
    "The three primary colours are",
    "A lighthouse keeper climbs the stairs each evening, trims the wick, polishes the lens and "
    "writes down the weather. When ships pass in the night, their crews never see him, but they",
]


def test_server_answers_and_matches_transformers(tmp_path):
    from demo import serve

    log = tmp_path / "server.log"
    try:
        with serve(log, REAL_MODEL, "--return-tokens-as-token-ids") as url:
            answer = run_python(ROOT / "examples/chat.py", url)
            completion = OpenAI(base_url=f"{url}/v1", api_key="unused").completions.create(
                model=REAL_MODEL,
                prompt=PROMPTS,
                temperature=0,
                max_tokens=12,
                echo=True,
                logprobs=0,
            )
    finally:
        print(log.read_text())

    assert "Paris" in answer
    assert_example_ran_in_its_mode(log.read_text())
    (megabytes,) = re.findall(r"blockq: weights take ([\d.]+) MB.*tied.*float: 0", log.read_text())
    assert float(megabytes) <= 85
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        fused = "norms if after a sum (61), gated activations (30), RoPE and cache writes (30)"
        assert f"blockq: fused: {fused}.\n" in log.read_text()

    scored = [choice.logprobs for choice in completion.choices]
    sequences = [[int(token.removeprefix("token_id:")) for token in s.tokens] for s in scored]
    logprobs = [s.token_logprobs[1:] for s in scored]
    assert_matches_transformers(REAL_MODEL, torch.bfloat16, sequences, logprobs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_server_answers_at_8_bits(tmp_path, dtype):
    from demo import serve

    log = tmp_path / "server.log"
    with serve(log, REAL_MODEL, f"--dtype={dtype}", '--hf-overrides={"blockq":{"bits":8}}') as url:
        assert "Paris" in run_python(ROOT / "examples/chat.py", url)
    assert_example_ran_in_its_mode(log.read_text())
    assert re.search(r"; 121 at 8 bits.*left in float: 0", log.read_text())
