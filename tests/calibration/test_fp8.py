"""Calibrating and evaluating against a model in FP8. The judge is the float model of its values."""

import weakref

import pytest
import torch

from support.evaluating import byte_tokenizer
from support.fp8 import in_fp8
from support.tiny_models import read_tensors, store
from support.vllm_twins import save_twin
from vllm_blockq import evaluate
from vllm_blockq.checkpoint.formats import fp8, open_checkpoint
from vllm_blockq.evaluation.deferred import DeferredTensor
from vllm_blockq.evaluation.windows import SAMPLE


def twin_of(folder):
    twin = save_twin(folder, folder.with_name("twin"), torch.bfloat16)
    byte_tokenizer().save_pretrained(twin)
    return twin


@pytest.mark.parametrize("family", ["mixtral", pytest.param("llama", marks=pytest.mark.slow)])
def test_calibration_gives_the_float_models_bytes(source, calibrate, family):
    coded = in_fp8(source(family, num_hidden_layers=1))
    found, expected = (
        read_tensors(
            calibrate(model, f"{model.name}-out", calibration_data=SAMPLE, calibration_samples=16)
        )
        for model in (coded, twin_of(coded))
    )
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.slow
def test_calibration_never_holds_the_decoded_model(source, calibrate, monkeypatch):
    coded, decode = in_fp8(source(num_hidden_layers=4)), fp8._Fp8Weight.decode
    alive, counts = weakref.WeakSet(), []

    def decode_and_count(weight, codes):
        floats = decode(weight, codes).float()  # as on a GPU, where no cast would copy it
        alive.add(floats.untyped_storage())
        counts.append(len(alive))
        return floats

    monkeypatch.setattr(fp8._Fp8Weight, "decode", decode_and_count)
    monkeypatch.setattr(fp8, "_model_dtype", lambda _: torch.float32)
    monkeypatch.setattr("vllm_blockq.calibration.driver._dtype_for", lambda *_: torch.float32)
    out = calibrate(coded, calibration_samples=16)
    assert open_checkpoint(out).manifest.origin.calibration.kept
    assert 7 <= max(counts) <= 3 * 7 < len(open_checkpoint(coded).folder.decoders)


def test_eval_never_holds_the_decoded_model(source, monkeypatch):
    coded, decode = in_fp8(source(num_hidden_layers=2)), fp8._Fp8Weight.decode
    stored, alive, counts = store(coded), weakref.WeakSet(), []

    def decode_and_count(weight, codes):
        floats = decode(weight, codes)
        alive.add(floats.untyped_storage())
        counts.append(len(alive))
        return floats

    monkeypatch.setattr(fp8._Fp8Weight, "decode", decode_and_count)
    monkeypatch.setattr(fp8, "_model_dtype", lambda _: torch.float32)  # so that no cast copies it
    report = evaluate(stored, coded, windows=1, device="cpu", breakdown=True)
    assert report["kl_divergence_by_layer"]
    assert max(counts) <= 2  # the check of the origin holds one while it reads the next


def test_a_weight_that_no_hook_has_read_comes_to_the_device_of_its_input():
    def read(device):
        devices.append(device.type)
        return torch.ones(3, 4, device=device)

    weight, devices = DeferredTensor(torch.empty(3, 4, device="meta"), read), []
    for device in ("cpu", "meta"):
        assert (torch.ones(2, 4, device=device) @ weight.T).device.type == device
    assert devices == ["cpu", "meta"]


def test_eval_measures_against_the_decoded_model(source):
    coded = in_fp8(source("qwen3_moe"))
    twin = twin_of(coded)
    found, expected = (evaluate(store(model), model, windows=2) for model in (coded, twin))
    assert found["kl_divergence"] == expected["kl_divergence"] > 0
