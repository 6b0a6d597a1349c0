"""FP8, W8A8 and W4A8 checkpoints through the engine, which must agree with transformers."""

import json

import pytest
import torch

from engine.checks import ROOT, run_python
from engine.test_foreign import ENGINE
from support import foreign, fp8

pytestmark = pytest.mark.slow


def test_engine_gives_the_tools_answers(tmp_path):
    """At 8 bits in blocks of 16, rounding FP8 again costs less than the limit for exact codes."""
    options = foreign.FLOAT_TABLE | {"bits": 8, "block_size": 16}
    engine = ENGINE | {"hf_overrides": {"blockq": options}, "kv_cache_dtype": "float16"}
    jobs = {
        name: {
            "engine": engine | {"model": str(fp8.ROOT / name)},
            "prompt": fp8.expected_of(name)["ids"].tolist(),
        }
        for name in fp8.NAMES
    }
    (tmp_path / "jobs").write_text(json.dumps(jobs))
    log = run_python(ROOT / "tests/engine/score.py", tmp_path / "jobs", tmp_path / "result")
    assert log.count("blockq: weights take") == len(jobs)
    assert "held in float" not in log
    results = json.loads((tmp_path / "result").read_text())
    found = {n: foreign.divergence(fp8.ROOT / n, torch.tensor(results[n])) for n in fp8.NAMES}
    print("KL divergence from the tool:", found)
    assert max(found.values()) < 0.003
