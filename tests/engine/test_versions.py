"""The frozen checkpoints of format version 2 give their recorded answers through the engine."""

import json

import pytest
import torch

from checkpoint.test_versions import EXPECTED, VERSION_2
from engine.checks import ROOT, run_python
from engine.test_foreign import ENGINE

pytestmark = pytest.mark.slow


def test_engine_gives_the_recorded_log_probabilities(tmp_path):
    engine = {key: ENGINE[key] for key in ENGINE.keys() - {"quantization", "hf_overrides"}}
    engine |= {"dtype": "bfloat16", "max_logprobs": len(EXPECTED["widths"])}
    prompt = [*EXPECTED["tokens"], 0]  # a prompt's last token gets no distribution
    jobs = {
        name: {"engine": engine | {"model": str(VERSION_2 / name)}, "prompt": prompt}
        for name in ("widths", "mxfp4", "nvfp4")
    }
    (tmp_path / "jobs").write_text(json.dumps(jobs))
    log = run_python(ROOT / "tests/engine/score.py", tmp_path / "jobs", tmp_path / "result")
    assert "held in float" not in log
    for name, rows in json.loads((tmp_path / "result").read_text()).items():
        truth = torch.tensor(EXPECTED[name])
        divergence = (truth.exp() * (truth - torch.tensor(rows[-1]))).sum()
        print(f"KL divergence of {name} from the record: {divergence:.6f}")
        assert divergence < 0.003
