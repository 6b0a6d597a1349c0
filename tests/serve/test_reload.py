"""New weights for a loaded model, as after a sleep of level 2 or from a trainer."""

import os

import pytest
import torch
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from support.foreign import ROOT
from support.inspection import DEVICE
from support.tiny_models import read_tensors, save_tiny, store
from support.training import save_two
from support.vllm_twins import assert_same_bytes


def addresses(model):
    return {name: w.data_ptr() for name, w in model.named_parameters(remove_duplicate=False)}


def discard_weights(model):
    """As a sleep of level 2 does."""
    for weight in model.parameters():
        weight.view(torch.uint8).fill_(255)


@pytest.mark.parametrize("is_stored", [False, True], ids=["float", "stored"])
@pytest.mark.parametrize(
    ("family", "tied", "implementation"),
    [
        ("qwen3_moe", True, "auto"),
        pytest.param("llama", True, "transformers", marks=pytest.mark.slow),
        pytest.param("phi", False, "auto", marks=pytest.mark.slow),
        pytest.param("gemma2", True, "auto", marks=pytest.mark.slow),
    ],
)
def test_reload_gives_the_bytes_of_a_fresh_load_in_place(
    as_worker, load, tmp_path, monkeypatch, family, tied, implementation, is_stored
):
    old, new = (store(f) if is_stored else f for f in save_two(tmp_path, family, tied))
    expected = {folder: load(folder, model_impl=implementation) for folder in (new, old)}
    monkeypatch.delenv("VLLM_RELOAD_MODE")  # as in a process that has loaded nothing yet
    with as_worker(old, model_impl=implementation) as config:
        model = get_model(vllm_config=config)
        before = addresses(model)
        for folder, fresh in expected.items():
            discard_weights(model)
            reload_weights(config, model, None, str(folder), True)
            assert addresses(model) == before  # which CUDA graphs have recorded
            assert_same_bytes(model, fresh)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq_act_order", "gptq_moe", "olive_tied"])
def test_reload_of_another_tools_checkpoint(as_worker, load, name):
    with as_worker(ROOT / name, max_model_len=32) as config:
        model = get_model(vllm_config=config)
        discard_weights(model)
        reload_weights(config, model, None, None, True)
    assert_same_bytes(model, load(ROOT / name, max_model_len=32))


def test_trainer_sends_weights_one_at_a_time_to_a_model_of_dummy_ones(
    as_worker, load, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "auto")
    old, new = save_two(tmp_path)
    with as_worker(old, load_format="dummy", weight_transfer_config={"backend": "ipc"}) as config:
        model = get_model(vllm_config=config)
        assert os.environ["VLLM_RELOAD_MODE"] == "layerwise"
        initialize_layerwise_reload(model)
        for name, tensor in read_tensors(new).items():
            model.load_weights([(name, tensor.to(DEVICE))])
        finalize_layerwise_reload(model, config.model_config)
    assert_same_bytes(model, load(new))


def test_half_of_a_fused_layer_is_refused(as_worker, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    tensors = read_tensors(save_tiny(tmp_path))
    del tensors[name]
    with as_worker(tmp_path, load_format="dummy") as config:
        model = get_model(vllm_config=config)
        with pytest.raises(ValueError, match=f"is missing {name}"):
            reload_weights(config, model, tensors.items(), None, True)


@pytest.mark.slow
def test_stored_checkpoint_of_other_formats_is_refused_and_changes_nothing(
    as_worker, load, tmp_path
):
    old, new = save_two(tmp_path)
    stored = store(old)
    with as_worker(stored) as config:
        model = get_model(vllm_config=config)
        for folder, message in {
            store(new, {"bits": 8}): "formats differ",
            new: "not a blockq",
        }.items():
            with pytest.raises(ValueError, match=message):
                reload_weights(config, model, None, str(folder), True)
    assert_same_bytes(model, load(stored))


@pytest.mark.slow
def test_stored_checkpoint_over_dummy_weights_is_refused(as_worker, tmp_path):
    with as_worker(store(save_tiny(tmp_path / "model")), load_format="dummy") as config:
        model = get_model(vllm_config=config)
        config.load_config.load_format = "auto"
        with pytest.raises(ValueError, match="over dummy weights"):
            reload_weights(config, model, None, None, True)


def test_stored_checkpoint_over_a_float_one_is_refused_and_changes_nothing(
    as_worker, load, tmp_path
):
    old, new = save_two(tmp_path)
    with as_worker(old) as config:
        model = get_model(vllm_config=config)
        with pytest.raises(ValueError, match="formats differ"):
            reload_weights(config, model, None, str(store(new)), True)
    assert_same_bytes(model, load(old))
