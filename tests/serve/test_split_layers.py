"""Fused layers whose parts differ in format. The judge is the stored matrices, one at a time."""

import pytest
import torch
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from blockq_kernels import dequantize, linear, pack
from blockq_kernels.heuristics.linear import MOST_16_BIT_TOKENS
from support import foreign
from support.families import FAMILIES
from support.inspection import DEVICE, held_weight, rounded, weight_bytes
from support.matrices import randn
from support.tiny_models import SPLIT, read_tensors, save_tiny, store
from support.training import save_two
from support.vllm_twins import assert_same_bytes
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.serve.layers import linear as linear_layers
from vllm_blockq.serve.layers.packed import output_of
from vllm_blockq.serve.layers.split import is_split

slow = pytest.mark.slow
QKV = "model.layers.0.self_attn.qkv_proj"


def split_layers(model):
    return [layer for layer in model.modules() if is_split(layer)]


def formats_of(layer):
    return [matrix.layout.format for matrix in layer.quant_method.matrices(layer)]


def assert_each_part_is_as_if_alone(model, folder, dtype=torch.bfloat16, activation_bits=16):
    checkpoint, width = open_checkpoint(folder), {"activation_bits": activation_bits}
    assert split_layers(model)
    for layer in split_layers(model):
        parts = [checkpoint.matrix(name).to(DEVICE, dtype) for name in layer.blockq_modules]
        assert torch.equal(held_weight(layer), torch.cat([dequantize(part) for part in parts]))
        packed = [pack(part, **width) for part in parts]
        held = (weight for name, weight in layer.named_parameters() if name != "bias")
        assert sum(weight.nbytes for weight in held) == sum(each.data.nbytes for each in packed)
        heights = [part.rows for part in parts]
        biases = [None] * len(parts) if layer.bias is None else layer.bias.split(heights)
        for tokens in (0, 3, MOST_16_BIT_TOKENS + 1):
            x = randn(tokens, layer.input_size, dtype=dtype, device=DEVICE)
            alone = [linear(x, *each, **width) for each in zip(packed, biases, strict=True)]
            torch.testing.assert_close(output_of(layer, x), torch.cat(alone, -1))


@pytest.mark.parametrize(
    ("activation_bits", "implementation"),
    [(16, "auto"), (8, "auto"), pytest.param(16, "transformers", marks=slow)],
)
def test_stored_parts_take_their_own_bytes(load, tmp_path, activation_bits, implementation):
    folder = store(save_tiny(tmp_path / "float", attention_bias=True), SPLIT)
    model = load(folder, {"activation_bits": activation_bits}, model_impl=implementation)
    assert len(split_layers(model)) == 4
    assert_each_part_is_as_if_alone(model, folder, activation_bits=activation_bits)


@pytest.mark.parametrize(
    "name",
    ["packed_mixed", *(pytest.param(n, marks=slow) for n in ("autoround_mixed", "packed_odd"))],
)
def test_other_tools_parts_take_their_own_bytes(load, name):
    model = load(foreign.ROOT / name, dtype="float16")
    assert_each_part_is_as_if_alone(model, foreign.ROOT / name, torch.float16)


def test_like_neighbours_share_a_matrix_and_the_log_counts_each(load, tmp_path, log):
    model = load(save_tiny(tmp_path), SPLIT)
    layer, floats = model.get_submodule(QKV), read_tensors(tmp_path)
    assert [format.bits for format in formats_of(layer)] == [3, 8]
    parts = zip(layer.blockq_modules, (3, 3, 8), strict=True)
    expected = [rounded(floats[f"{name}.weight"], bits=bits) for name, bits in parts]
    assert torch.equal(held_weight(layer), torch.cat(expected))
    before = sum(weight.nbytes for weight in floats.values()) + 2 * 128 * (320 - 301)
    assert (
        f"weights take {weight_bytes(model) / 1e6:.1f} MB, down from {before / 1e6:.1f} MB. "
        "Quantized linear layers: 8 (4 split by format), tables: 1 (embedding and head tied); "
        "8 at 3 bits in blocks of 32, with zero points; 2 at 8 bits in blocks of 32, with zero "
        "points; 2 at 5 bits in blocks of 64, symmetric; 1 at 4 bits"
    ) in log.text
    assert "Matrices left in float: 0." in log.text


@pytest.mark.usefixtures("no_cpu_kernels", "floats_stay_as_loaded")
@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("qwen3_5", ["in_proj_z", "in_proj_a", "k_proj"]),
        pytest.param("deepseek_v3", ["q_a_proj"], marks=slow),
    ],
)
def test_loading_storing_and_dummy_weights_split_alike(load, tmp_path, family, parts):
    def layouts(model):
        layers = split_layers(model)
        return [[each.layout for each in layer.quant_method.matrices(layer)] for layer in layers]

    source = FAMILIES[family].save(tmp_path / "float")
    options = {"overrides": {f"*.{part}": {"bits": 6} for part in parts}}
    stored, expected = store(source, options), layouts(load(source, options))
    assert len(expected) >= len(parts)
    assert layouts(load(stored)) == layouts(load(stored, load_format="dummy")) == expected


def test_parts_that_vllm_does_not_tell_apart_are_refused(load, tmp_path, monkeypatch):
    monkeypatch.setattr(linear_layers, "projections_in", lambda _: 2)
    with pytest.raises(ValueError, match=r"cannot tell where .*gate_proj and .*up_proj meet"):
        load(save_tiny(tmp_path), SPLIT)


@pytest.mark.parametrize("is_stored", [False, True], ids=["float", "stored"])
def test_a_reload_fills_every_part_in_place(as_worker, load, tmp_path, is_stored):
    old, new = (store(f, SPLIT) if is_stored else f for f in save_two(tmp_path))
    options = {"activation_bits": 8} | ({} if is_stored else SPLIT)
    with as_worker(old, options) as config:
        model = get_model(vllm_config=config)
        before = [weight.data_ptr() for weight in model.parameters()]
        reload_weights(config, model, None, str(new), True)
    assert [weight.data_ptr() for weight in model.parameters()] == before
    assert_same_bytes(model, load(new, options))


def test_a_later_parts_format_keys_the_compile_cache(as_worker, tmp_path):
    """With 16 columns, both block sizes pack to one shape."""
    folder, keys = tmp_path / "float-stored", set()
    source = save_tiny(tmp_path / "float", hidden_size=16)
    for size in (64, 128):
        store(source, {"overrides": {"*.v_proj": {"block_size": size}}}, overwrite=True)
        with as_worker(folder) as config:
            get_model(vllm_config=config)
            keys.add(config.model_config.hf_config.blockq_cache_key)
    assert len(keys) == 2
