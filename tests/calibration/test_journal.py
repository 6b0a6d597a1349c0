"""The same command gives the same bytes, however often it is stopped."""

from unittest.mock import Mock

import pytest
import torch
from filelock import FileLock

from support.matrices import DEVICES
from support.tiny_models import read_tensors, write_tensors
from vllm_blockq.calibration import steps
from vllm_blockq.calibration.distilling import Distiller
from vllm_blockq.calibration.fitting import LayerFit, float32_products
from vllm_blockq.calibration.writing import Author

WORK = {
    "writing": (Author, "write"),
    "fitting": (LayerFit, "run"),
    "distilling": (Distiller, "step"),
}


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


def count_calls(monkeypatch, owner, name, stop_at=None):
    calls, real = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


def stop(calibrate, model, stage, at, **flags):
    with pytest.MonkeyPatch.context() as patch:
        count_calls(patch, *WORK[stage], stop_at=at)
        with pytest.raises(KeyboardInterrupt):
            calibrate(model, **flags)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_the_seed_decides_the_bytes(source, calibrate, cache, family, device):
    model = source(family)
    first, again, other = (
        calibrate(model, str(n), seed=seed, device=device) for n, seed in enumerate((7, 7, 8))
    )
    assert weights_of(first) == weights_of(again) != weights_of(other)
    assert not list(cache.glob("calibration-*"))


@pytest.mark.parametrize(
    ("stage", "at", "left"),
    [("writing", 2, [1, 2, 14]), ("fitting", 2, [0, 1, 14]), ("distilling", 6, [0, 0, 9])],
)
def test_a_stopped_run_goes_on(source, calibrate, tmp_path, monkeypatch, stage, at, left):
    monkeypatch.setattr(steps, "_SAVE_SECONDS", 0)
    monkeypatch.setattr("vllm_blockq.calibration.writing._MOST_AT_ONCE", 16)
    whole = calibrate(model := source(), "whole")
    stop(calibrate, model, stage, at)
    assert not (tmp_path / "out").exists()
    calls = [count_calls(monkeypatch, *each) for each in WORK.values()]
    assert weights_of(calibrate(model)) == weights_of(whole)
    assert list(map(len, calls)) == left


@pytest.mark.parametrize("device", DEVICES)
def test_a_stopped_mixture_goes_on(source, calibrate, monkeypatch, device):
    monkeypatch.setattr(steps, "_SAVE_SECONDS", 0)
    whole = calibrate(model := source("qwen3_moe"), "whole", device=device)
    stop(calibrate, model, "fitting", 2, device=device)
    stop(calibrate, model, "distilling", 6, device=device)
    assert weights_of(calibrate(model, device=device)) == weights_of(whole)


def test_work_on_other_weights_is_not_taken_up(source, calibrate, monkeypatch):
    stop(calibrate, model := source(), "distilling", 1)
    tensors = read_tensors(model)
    tensors["model.embed_tokens.weight"][17, 5] += 1
    write_tensors(model, tensors)
    calls = count_calls(monkeypatch, *WORK["fitting"])
    calibrate(model)
    assert len(calls) == 2


def test_a_trainers_settings_neither_change_the_bytes_nor_are_changed(source, calibrate):
    expected = weights_of(calibrate(model := source(), "first"))
    with float32_products(exact=False), torch.inference_mode():
        assert weights_of(calibrate(model)) == expected
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_full_disk_is_named(source, calibrate, cache, monkeypatch):
    monkeypatch.setattr(torch, "save", Mock(side_effect=RuntimeError("unexpected pos 64 vs 0")))
    with pytest.raises(ValueError, match="whose disk may be full"):
        calibrate(source())
    assert not list(cache.glob("*/*.part"))


def test_a_journal_is_private_and_has_one_writer(source, calibrate, cache):
    stop(calibrate, model := source(), "writing", 1)
    (journal,) = cache.glob("calibration-*")
    assert journal.stat().st_mode & 0o077 == 0
    with FileLock(journal / "lock"), pytest.raises(ValueError, match="already running"):
        calibrate(model)
