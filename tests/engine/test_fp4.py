"""FP4 checkpoints through the engine, which must agree with the tools and with transformers."""

import json

import pytest
import torch

from engine.checks import ROOT, run_python
from engine.test_foreign import ENGINE
from support import foreign, fp4
from support.tiny_models import VOCABULARY

pytestmark = pytest.mark.slow

# A small build of FlashAttention has no heads as narrow as those of the tools' checkpoints.
ANY_HEADS = {"attention_config": {"backend": "TRITON_ATTN"}} if torch.cuda.is_available() else {}


def logprobs_in_engine(folders, prompt, options, scratch, **settings):
    engine = ENGINE | {"hf_overrides": {"blockq": foreign.FLOAT_TABLE | options}} | settings
    jobs = {f.name: {"engine": engine | {"model": str(f)}, "prompt": prompt} for f in folders}
    (scratch / "jobs").write_text(json.dumps(jobs))
    log = run_python(ROOT / "tests/engine/score.py", scratch / "jobs", scratch / "result")
    assert log.count("blockq: weights take") == len(jobs)
    assert "held in float" not in log
    return {
        n: torch.tensor(rows) for n, rows in json.loads((scratch / "result").read_text()).items()
    }


def test_engine_gives_the_tools_answers(tmp_path):
    folders = [fp4.ROOT / name for name in fp4.NAMES]
    prompt = foreign.prompt_of(folders[0]).tolist()
    mixed = [folder for folder in folders if "fp8" in folder.name]
    results = logprobs_in_engine(
        [f for f in folders if f not in mixed], prompt, {}, tmp_path, **ANY_HEADS
    )
    results |= logprobs_in_engine(
        mixed, prompt, {"bits": 8, "block_size": 16}, tmp_path, **ANY_HEADS
    )
    found = {name: foreign.divergence(fp4.ROOT / name, results[name]) for name in fp4.NAMES}
    print("KL divergence from the tool:", found)
    assert max(found.values()) < 0.003


@torch.no_grad()
def test_gpt_oss_in_mxfp4_agrees_with_transformers(tmp_path):
    folder, prompt = fp4.save_gpt_oss(tmp_path / "model"), list(range(3, 60))
    settings = {"max_logprobs": VOCABULARY, "dtype": "bfloat16"}
    (found,) = logprobs_in_engine([folder], prompt, {"bits": 8}, tmp_path, **settings).values()
    model = fp4.decoded_by_transformers(folder).float()
    truth = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    divergence = (truth.exp() * (truth - found)).sum(-1).mean()
    print(f"KL divergence from transformers: {divergence:.6f}")
    assert divergence < 0.003
