"""FP8 checkpoints in vLLM's layers. The judge is the float model that they decode to."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention, mla_attention
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.models.utils import WeightsMapper

from blockq_kernels import dequantize
from support import foreign
from support.fp8 import ONLY_FP8, ROOT, WITH_CACHE_SCALES, in_fp8, stored_cache_scales
from support.inspection import DEVICE, held_weight, packed_layers, rounded
from support.tiny_models import read_tensors, save_tiny, write_tensors
from support.training import save_two
from support.vllm_twins import assert_same_bytes, save_twin
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.serve.config import BlockqConfig
from vllm_blockq.serve.guards.settings import require_supported_settings

slow = pytest.mark.slow
QUICK = ("compressed_block", "fp8_block_moe", "modelopt_row")


def cache_scales_in(model):
    layers = [layer for layer in model.modules() if isinstance(layer, Attention)]
    return {
        (number, kind): getattr(layer, f"_{kind}").item()
        for number, layer in enumerate(layers)
        for kind in ("k_scale", "v_scale")
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else slow) for name in ONLY_FP8]
)
def test_fp8_is_quantized_like_its_float_model(load, name, tmp_path):
    twin, options = save_twin(ROOT / name, tmp_path, torch.bfloat16), {"skip": ["*.o_proj"]}
    model = load(ROOT / name, options)
    assert any(name.endswith("qkv_proj") for name in packed_layers(model))
    assert_same_bytes(model, load(twin, options))


def test_early_modelopt(load, tmp_path):
    name = ROOT / "modelopt_row"
    early = foreign.edited(name, tmp_path / "in", config=lambda c: c.pop("quantization_config"))
    assert_same_bytes(load(early), load(name))


def test_a_pattern_that_matches_nothing_is_refused(load):
    with pytest.raises(ValueError, match="matches no quantized module"):
        load(ROOT / "compressed_block", {"overrides": {"*norm": {"bits": 8}}})


def test_codes_stay_and_fp8_beside_them_follows_the_options(load):
    checkpoint, prefix = open_checkpoint(ROOT / "compressed_mixed"), "model.layers.0"
    layer = load(checkpoint.folder.path, {"bits": 8}).get_submodule(prefix)
    codes = checkpoint.matrix(f"{prefix}.mlp.down_proj").to(DEVICE)
    assert torch.equal(held_weight(layer.mlp.down_proj), dequantize(codes))
    decoded = checkpoint.tensor(f"{prefix}.self_attn.o_proj.weight")
    assert torch.equal(held_weight(layer.self_attn.o_proj), rounded(decoded, bits=8))


@pytest.mark.parametrize("is_converted", [False, True], ids=["as it is", "converted"])
@pytest.mark.parametrize("name", WITH_CACHE_SCALES)
def test_cache_scales_reach_an_fp8_cache(load, name, is_converted, tmp_path, log):
    folder = quantize_checkpoint(ROOT / name, tmp_path / "out") if is_converted else ROOT / name
    # vLLM loads them into parameters of the model's type.
    expected = {
        key: torch.tensor(s).bfloat16().item() for key, s in stored_cache_scales(name).items()
    }
    assert cache_scales_in(load(folder, kv_cache_dtype="fp8")) == expected
    assert is_converted or "14 scales of activations" in log.text


@pytest.mark.parametrize("cache", ["auto", "fp8_e5m2"])
def test_other_caches_load_without_the_scales(load, cache, log):
    model = load(ROOT / "compressed_tensor_kv", kv_cache_dtype=cache)
    assert not any(hasattr(m, "quant_method") for m in model.modules() if isinstance(m, Attention))
    assert "is not loaded" not in log.text


def test_cache_scales_reach_mla(load, tmp_path, monkeypatch):
    if DEVICE == "cpu":  # which has no backend for such a cache
        find = mla_attention.get_attn_backend
        monkeypatch.setattr(
            mla_attention, "get_attn_backend", lambda h, d, _, *a, **k: find(h, d, "auto", *a, **k)
        )
    tensors = read_tensors(folder := in_fp8(save_tiny(tmp_path / "float", "deepseek_v3", False)))
    names = (f"model.layers.{n}.self_attn.{kind}_scale" for n in range(2) for kind in "kv")
    write_tensors(folder, tensors | {name: torch.tensor(0.25) for name in names})
    layers = load(folder, kv_cache_dtype="fp8").modules()
    assert [m._k_scale.item() for m in layers if isinstance(m, MLAAttention)] == [0.25, 0.25]


def test_cache_scales_that_the_model_passes_over_are_refused(load, monkeypatch):
    dropping = WeightsMapper(orig_to_new_suffix={"_scale": None})
    monkeypatch.setattr(BlockqConfig, "get_cache_scale_mapper", lambda _: dropping)
    with pytest.raises(ValueError, match="did not take the checkpoint's scales"):
        load(ROOT / "quark_tensor_kv", kv_cache_dtype="fp8")


def test_a_model_built_from_mistrals_params_is_refused(configure):
    config = configure(ROOT / "compressed_block")
    config.model_config.model_arch_config.architectures = ["PixtralForConditionalGeneration"]
    with pytest.raises(ValueError, match="--config-format hf"):
        require_supported_settings(config, is_stored=True)


def test_reload_gives_the_bytes_of_a_fresh_load(as_worker, load, tmp_path):
    old, new = map(in_fp8, save_two(tmp_path, "qwen3_moe", True))
    expected = load(new)
    with as_worker(old) as config:
        model = get_model(vllm_config=config)
        reload_weights(config, model, None, str(new), True)
    assert_same_bytes(model, expected)


def test_reload_brings_its_own_cache_scales(as_worker, tmp_path):
    name, key = ROOT / "quark_tensor_kv", "model.layers.1.self_attn.v_scale"
    new = foreign.edited(name, tmp_path / "new", lambda tensors: tensors[key].fill_(4))
    with as_worker(name, kv_cache_dtype="fp8") as config:
        model = get_model(vllm_config=config)
        reload_weights(config, model, None, str(new), True)
    assert cache_scales_in(model) == stored_cache_scales(name) | {(1, "v_scale"): 4.0}


@pytest.mark.parametrize("is_early", [False, True])
def test_fp8_is_not_reloaded_as_floats(as_worker, tmp_path, is_early):
    name = ROOT / "modelopt_row"
    early = foreign.edited(name, tmp_path / "in", config=lambda c: c.pop("quantization_config"))
    with as_worker(save_twin(name, tmp_path / "twin", torch.bfloat16)) as config:
        model = get_model(vllm_config=config)
        with pytest.raises(ValueError, match="Start a new engine"):
            reload_weights(config, model, None, str(early if is_early else name), True)


@pytest.mark.parametrize("is_named", [False, True])
def test_an_mtp_draft_is_decoded_and_stays_in_float(configure, tmp_path, is_named):
    source = save_tiny(tmp_path / "float", "deepseek_v3", False, num_nextn_predict_layers=1)
    tensors, draft = read_tensors(source), "model.layers.2"
    tensors |= {
        n.replace(".1.", ".2.", 1): t.clone() for n, t in tensors.items() if "layers.1." in n
    }
    norms = (f"{draft}.{norm}.weight" for norm in ("enorm", "hnorm", "shared_head.norm"))
    tensors |= {name: tensors["model.norm.weight"].clone() for name in norms}
    tensors[f"{draft}.eh_proj.weight"] = torch.randn(128, 256).bfloat16()
    write_tensors(source, tensors)
    coded, speculation = in_fp8(source), {"method": "mtp", "num_speculative_tokens": 1}
    speculation |= {"model": str(coded)} if is_named else {}
    config = configure(coded, speculative_config=speculation)
    with set_current_vllm_config(config):
        get_model(vllm_config=config)
        model = get_model(
            vllm_config=config, model_config=config.speculative_config.draft_model_config
        )
    decoded = open_checkpoint(coded).tensor(f"{draft}.eh_proj.weight")
    assert torch.equal(model.get_parameter(f"{draft}.eh_proj.weight").cpu(), decoded)
