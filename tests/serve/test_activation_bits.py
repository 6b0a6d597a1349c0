"""The option `activation_bits` in a loaded model."""

import pytest
import torch
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from blockq_kernels.heuristics.linear import MOST_16_BIT_TOKENS
from support import foreign
from support.inspection import DEVICE, weight_bytes
from support.matrices import randn
from support.tiny_models import read_tensors, save_tiny, store, write_tensors
from support.training import save_two
from support.vllm_twins import weights_of
from vllm_blockq.recipe import Recipe
from vllm_blockq.serve.layers.packed import method_of

INT8 = {"activation_bits": 8}
DOWN = "model.layers.1.mlp.down_proj"


def widths(model):
    """Of each packed layer's bytes, by its name."""
    layouts = ((n, getattr(method_of(m), "layout", None)) for n, m in model.named_modules())
    return {name: getattr(w, "up", w).activation_bits for name, w in layouts if w}


def left_at_16(model):
    return {name for name, bits in widths(model).items() if bits == 16}


def with_outliers(folder, *modules):
    tensors = read_tensors(folder)
    for module in modules:
        tensors[f"{module}.weight"][:, 3] = 20
    write_tensors(folder, tensors)
    return folder


SOURCES = {
    "float": lambda folder: save_tiny(folder, "qwen2_moe"),
    "stored": lambda folder: store(save_tiny(folder, "qwen2_moe")),
    "reordered GPTQ": lambda _: foreign.ROOT / "gptq_act_order",
    "GPTQ experts": lambda _: foreign.ROOT / "gptq_moe",
    "AutoRound experts": lambda _: foreign.ROOT / "autoround_moe",
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_checkpoint_keeps_its_weights_once_and_its_tables_at_16_bits(
    load, tmp_path, log, source
):
    folder = SOURCES[source](tmp_path / "model")
    plain = load(folder, max_model_len=32)
    assert "8-bit activations" not in log.text
    assert left_at_16(plain) == widths(plain).keys()

    model = load(folder, INT8, max_model_len=32)
    assert left_at_16(model) == {"model.embed_tokens", "lm_head"}
    count = len(widths(model)) - 2
    assert f"8-bit activations in {count} of {count} layers." in log.text
    assert "have no effect" not in log.text
    held, expected = weights_of(model), weights_of(plain)
    assert held.keys() == expected.keys()
    assert all(torch.equal(held[name], expected[name]) for name in held)
    grown = (w for name, w in model.named_parameters() if ".layers." in name and w.itemsize == 1)
    assert weight_bytes(model) - weight_bytes(plain) == sum(w[..., :64].numel() for w in grown)


def test_only_a_large_batch_changes(load, tmp_path):
    plain, narrow = (load(save_tiny(tmp_path), each).get_submodule(DOWN) for each in (None, INT8))
    x = randn(MOST_16_BIT_TOKENS + 1, 208, dtype=torch.bfloat16, device=DEVICE)
    assert torch.equal(narrow(x[1:])[0], plain(x[1:])[0])
    assert 0.003 < (narrow(x)[0] - plain(x)[0]).norm() / plain(x)[0].norm() < 0.02


@pytest.mark.parametrize(
    ("family", "module", "layer"),
    [
        ("llama", DOWN, DOWN),
        ("llama", "model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.qkv_proj"),
        ("qwen3_moe", "model.layers.1.mlp.experts.2.up_proj", "model.layers.1.mlp.experts"),
    ],
)
def test_a_layer_with_outlying_weights_stays_at_16_bits(load, tmp_path, log, family, module, layer):
    model = load(with_outliers(save_tiny(tmp_path, family), module), INT8)
    (kept,) = left_at_16(model) - {"model.embed_tokens", "lm_head"}
    assert kept.startswith(layer)
    assert f"3% of error to their weights: {layer} (" in log.text


@pytest.mark.usefixtures("floats_stay_as_loaded")
def test_the_matrix_that_mla_absorbs_stays_at_16_bits(load, tmp_path):
    model = load(save_tiny(tmp_path, "deepseek_v3", tied=False), INT8)
    kept = {name.rpartition(".")[2] for name in left_at_16(model)}
    assert kept == {"embed_tokens", "lm_head", "kv_b_proj"}


@pytest.mark.parametrize("is_stored", [False, True], ids=["float", "stored"])
def test_a_reload_gives_the_bytes_of_a_fresh_load(as_worker, load, tmp_path, is_stored):
    old, new = (store(f) if is_stored else f for f in save_two(tmp_path, "qwen3_moe"))
    fresh = dict(load(new, INT8).named_parameters())
    with as_worker(old, INT8) as config:
        model = get_model(vllm_config=config)
        reload_weights(config, model, None, str(new), True)
    assert all(torch.equal(weight, fresh[name]) for name, weight in model.named_parameters())


def test_a_reload_keeps_each_width_and_names_a_layer_that_is_now_past_the_limit(
    as_worker, tmp_path, caplog
):
    old, new = save_two(tmp_path)
    with as_worker(with_outliers(old, DOWN.replace("1", "0")), INT8) as config:
        model = get_model(vllm_config=config)
        before = widths(model)
        reload_weights(config, model, None, str(with_outliers(new, DOWN)), True)
    assert widths(model) == before
    assert f"to the new weights of {DOWN}. An engine" in caplog.text


def test_the_widths_key_the_compile_cache(as_worker, tmp_path):
    keys = set()
    for options in (None, INT8):
        with as_worker(save_tiny(tmp_path), options) as config:
            get_model(vllm_config=config)
            keys.add(config.model_config.hf_config.blockq_cache_key)
    assert len(keys) == 2


@pytest.mark.parametrize("bits", [4, "8", 8.0, None])
def test_another_width_is_refused(configure, tmp_path, bits):
    with pytest.raises(ValueError, match=r"activation_bits = .*the choices are 8, 16"):
        configure(save_tiny(tmp_path), {"activation_bits": bits})


def test_no_checkpoint_can_store_it():
    with pytest.raises(ValueError, match="unknown option 'activation_bits'"):
        Recipe.parse(INT8)
