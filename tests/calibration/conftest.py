import pytest

from support.evaluating import byte_tokenizer
from support.tiny_models import save_tiny
from vllm_blockq import quantize_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKQ_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    """A tiny model whose tokens are bytes, and whose samples are 64 long."""

    def source(family="llama", tied=True, **settings):
        folder = save_tiny(tmp_path / "float", family, tied, max_position_embeddings=64, **settings)
        byte_tokenizer().save_pretrained(folder)
        return folder

    return source


@pytest.fixture
def calibrate(tmp_path):
    def calibrate(model, name="out", **flags):
        flags = {"calibrate": True, "calibration_samples": 32, "device": "cpu"} | flags
        return quantize_model(model, tmp_path / name, **flags)

    return calibrate
