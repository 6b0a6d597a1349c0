"""Other tools' checkpoints in vLLM's layers. The readers are held to the tools elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import constants as hub
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model

from blockq_kernels import dequantize
from blockq_kernels.ops.moe import moe
from support.foreign import (
    FLOAT_TABLE,
    NAMES,
    ROOT,
    as_first_saved,
    as_later_olive,
    edited,
    sharded,
    with_filler_biases,
    with_random_zeros,
)
from support.inspection import DEVICE, float_matrices, held_weight, packed_layers
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.serve.config import BlockqConfig

EXPERTS = "model.layers.0.mlp.experts"
QUICK = ("gptq_act_order", "awq", "packed_mixed", "olive_tied")
slow = pytest.mark.slow


def weights_of(folder):
    checkpoint = open_checkpoint(folder)
    return {
        name: dequantize(checkpoint.matrix(name).to(dtype=torch.float16)).float().to(DEVICE)
        for name in checkpoint.manifest.modules
    }


def random_inputs(tokens, columns):
    x = torch.randn(tokens, columns, generator=torch.Generator().manual_seed(tokens))
    return x.to(DEVICE, torch.float16)


def assert_near(y, truth):
    """Within float16's rounding of the result and, in an expert, of its activations."""
    assert (y - truth).abs().max() < 2e-3 * truth.abs().max()


def assert_layers_compute(model, weights, token_counts=(5,)):
    for layer in packed_layers(model).values():
        modules = [m if m in weights else "model.embed_tokens" for m in layer.blockq_modules]
        weight = torch.cat([weights[module] for module in modules])
        assert torch.equal(held_weight(layer)[: len(weight)].float(), weight)
        for x in (random_inputs(tokens, weight.shape[1]) for tokens in token_counts):
            assert_near(layer.quant_method.apply(layer, x)[:, : len(weight)], x.float() @ weight.T)


def routed(model, x):
    """Each token goes to two neighbouring experts of the four."""
    layer = next(m for m in model.modules() if hasattr(m, "w13_weight"))
    ids = (torch.arange(len(x))[:, None] + torch.arange(2)).remainder(4).to(DEVICE, torch.int32)
    shares = torch.ones(len(x), 2, device=DEVICE)
    return moe(x, ids, shares, layer.quant_method.experts(layer), layer.expert_map).float()


def routed_in_floats(weights, x):
    def expert(number, row):
        gate, up, down = (
            weights[f"{EXPERTS}.{number % 4}.{p}_proj"] for p in ("gate", "up", "down")
        )
        return down @ (F.silu(gate @ row) * (up @ row))

    return torch.stack([expert(n, row) + expert(n + 1, row) for n, row in enumerate(x.float())])


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else slow) for n in NAMES])
def test_layers_hold_the_checkpoints_weights(load, name):
    model, weights = load(ROOT / name, FLOAT_TABLE, dtype="float16"), weights_of(ROOT / name)
    held = {m for layer in packed_layers(model).values() for m in layer.blockq_modules}
    assert held >= {module for module in weights if ".experts." not in module}
    assert_layers_compute(model, weights)


@pytest.mark.parametrize("name", ["gptq", pytest.param("awq", marks=slow)])
@pytest.mark.parametrize("saved", [as_first_saved, pytest.param(sharded, marks=slow)])
def test_other_arrangements_of_files(load, name, saved, tmp_path):
    model = load(saved(name, tmp_path / "in"), FLOAT_TABLE, dtype="float16")
    assert len(packed_layers(model)) == 8
    assert_layers_compute(model, weights_of(ROOT / name))


@slow
def test_name_on_the_hub(as_worker, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    as_first_saved("gptq", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    with as_worker("someone/tiny", FLOAT_TABLE, dtype="float16") as config:
        config.model_config.model = "someone/tiny"  # offline, vLLM has put the folder here
        model = get_model(vllm_config=config)
    assert len(packed_layers(model)) == 8
    converted = quantize_checkpoint("someone/tiny", tmp_path / "converted")
    assert open_checkpoint(converted).manifest.modules.keys() > weights_of(ROOT / "gptq").keys()


def test_experts_with_activation_order(load, tmp_path):
    stored = quantize_checkpoint(ROOT / "gptq_moe", tmp_path / "stored")
    biased = edited("gptq_moe", tmp_path / "biased", with_filler_biases)
    x = random_inputs(8, 64)
    for folder in (stored, biased):
        y = routed(load(folder, dtype="float16"), x)
        assert_near(y, routed_in_floats(weights_of(biased), x))


@slow
def test_expert_that_has_no_order_among_those_that_do(load, tmp_path):
    def sort_groups(tensors):
        for part in ("gate", "up", "down"):
            index = tensors[f"{EXPERTS}.2.{part}_proj.g_idx"]
            index.copy_(index.sort().values)

    folder, x = edited("gptq_moe", tmp_path / "in", sort_groups), random_inputs(8, 64)
    assert_near(routed(load(folder, dtype="float16"), x), routed_in_floats(weights_of(folder), x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gptq_act_order", "awq", "gptq_moe"])
def test_kernels_match_the_reference(load, name):
    model, weights = load(ROOT / name, FLOAT_TABLE, dtype="float16"), weights_of(ROOT / name)
    token_counts = (1, 9, 70, 500)
    assert_layers_compute(model, weights, token_counts)
    for x in (random_inputs(tokens, 64) for tokens in token_counts if name == "gptq_moe"):
        assert_near(routed(model, x), routed_in_floats(weights, x))


@pytest.mark.parametrize(
    "name", ["gptq", pytest.param("packed", marks=slow), pytest.param("awq", marks=slow)]
)
def test_float_table_takes_our_options_and_is_held_once(load, name):
    model = load(ROOT / name, {"embedding_rank": 3})
    assert float_matrices(model) == []
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.quant_method.layout.format.rank == 3


def test_olives_table_is_tied_and_left_as_it_came(load, tmp_path):
    model = load(edited("olive_tied", tmp_path / "in", as_later_olive), dtype="float16")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_layers_compute(model, weights_of(ROOT / "olive_tied"))


def test_quantized_head_outranks_a_tie_in_the_config(load, tmp_path):
    folder = edited(
        "gptq_act_order", tmp_path / "in", config=lambda c: c.update(tie_word_embeddings=True)
    )
    model = load(folder, dtype="float16")
    assert torch.equal(held_weight(model.lm_head)[:96].float(), weights_of(folder)["lm_head"])
    assert model.model.embed_tokens.quant_method.layout.format.bits == 4


@slow
def test_real_biases_stay_among_fillers(load, tmp_path):
    def change(tensors):
        with_filler_biases(tensors)
        tensors["model.layers.0.self_attn.k_proj.bias"].zero_()

    model = load(edited("gptq_v2", tmp_path / "in", change))
    query, key, value = model.model.layers[0].self_attn.qkv_proj.bias.split([64, 32, 32])
    assert (query.all(), key.any(), value.all()) == (True, False, True)


@slow
def test_refusals(load, configure, tmp_path):
    with pytest.raises(ValueError, match=r"codes of 1 bits.*leave out --quantization blockq"):
        configure(edited("gptq", tmp_path / "narrow", bits=1))
    with pytest.raises(ValueError, match="matches no float embedding or head"):
        load(ROOT / "gptq", {"skip": ["*.o_proj"]})
    table = "model.embed_tokens.weight"
    headed = edited("gptq", tmp_path / "head", lambda t: t.update({"lm_head.weight": t.pop(table)}))
    with pytest.raises(ValueError, match="embed_tokens"):
        load(headed)
    index = "model.layers.0.self_attn.k_proj.g_idx"
    apart = edited("gptq_act_order", tmp_path / "apart", lambda t: t[index].copy_(t[index].flip(0)))
    with pytest.raises(ValueError, match=r"vLLM fuses .* different column orders"):
        load(apart)


@pytest.mark.parametrize(
    ("name", "method"), [("gptq", "gptq"), ("awq", "awq"), ("packed", "compressed")]
)
def test_without_the_flag_vllm_keeps_its_own_method(configure, name, method):
    config = configure(ROOT / name, quantization=None)
    assert get_quantization_config("blockq") is BlockqConfig
    assert method in config.quant_config.get_name()
    assert type(config.quant_config).__module__.startswith("vllm.")


@pytest.mark.skipif(
    DEVICE == "cpu" and not torch.cpu._is_avx512_supported(),
    reason="vLLM's own GPTQ kernel needs AVX-512",
)
def test_symmetric_gptq_gives_the_answer_of_vllms_own_method(load, tmp_path):
    folder, x = edited("gptq", tmp_path / "in", with_random_zeros), random_inputs(5, 128)
    ours, theirs = (
        load(folder, dtype="float16", **flags).model.layers[0].mlp.down_proj
        for flags in ({}, {"quantization": None})  # the first puts our loader in place
    )
    assert "GPTQ" in type(theirs.quant_method).__name__
    assert_near(*(layer.quant_method.apply(layer, x).float() for layer in (ours, theirs)))
