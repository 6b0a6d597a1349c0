import os
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def _engine_environment(monkeypatch, tmp_path):
    # Last, so that an activated environment wins; `.venv/bin/pytest` alone finds `vllm` too.
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    if torch.cuda.is_available():  # so that each engine compiles for itself
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm-cache"))
