"""vLLM's own loader on each family's export, held to what its Marlin kernels accept on a GPU."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized import unpack_from_int32
from transformers import AutoModelForSequenceClassification
from vllm.model_executor.kernels.linear.mixed_precision import marlin
from vllm.model_executor.kernels.linear.nvfp4 import marlin as fp4_marlin
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as fp4_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4 as fp4_linear,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_wNa16 as linear,
)
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.platforms.interface import DeviceCapability

from blockq_kernels.format import Format
from serve.conftest import (  # noqa: F401
    _no_gradients,
    _quick_collections,
    as_worker,
    configure,
    floats_stay_as_loaded,
    load,
    no_cpu_kernels,
)
from support.exporting import by_ending, export, store_as
from support.families import FAMILIES, Family
from support.folders import VERSION_1
from support.fp4 import with_random_codes
from support.tiny_models import read_tensors, save_as, save_tiny, store, write_tensors
from support.vllm_twins import save_twin

# ruff: noqa: F811
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("floats_stay_as_loaded", "no_cpu_kernels", "_marlin_that_only_loads"),
]

WHOLE = {"intermediate_size": 192}
STACKED = {"num_local_experts": 4, "num_experts_per_tok": 2}
MORE = {
    name: Family(name, tied=False)
    for name in ("falcon", "granitemoe", "mixtral", "phi", "qwen3_moe")
} | {
    "bloom": Family("bloom"),
    "jamba": Family("jamba", False, {"num_experts": 1, "attn_layer_offset": 1}),
    "granite_hybrid_in_whole_rows": replace(
        FAMILIES["granite_hybrid"],
        settings=FAMILIES["granite_hybrid"].settings | {"mamba_n_heads": 32, "mamba_d_head": 8},
    ),
    "opt": Family("opt", settings={"ffn_dim": 192}),
    "llama4_moe": Family("llama4_text", False, STACKED | {"intermediate_size_mlp": 192}),
    "qwen3_5_moe": replace(
        FAMILIES["qwen3_5"],
        model_type="qwen3_5_moe_text",
        settings=FAMILIES["qwen3_5"].settings
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
}
SETTINGS = {
    "8 bits": {"bits": 8, "symmetric": True, "block_size": 256},
    "2 bits": {"bits": 2, "block_size": 64},
    "3 bits": {"bits": 3},
    "6 bits, and a layer of 5": {"bits": 6, "overrides": {"*.layers.0.*": {"bits": 5}}},
    "a layer of floats": {"overrides": {"*.layers.0.*": {"block_size": 16}}},
    "a layer of 8 bits": {"overrides": {"*.layers.1.*": {"bits": 8, "symmetric": True}}},
    "skipped": {"skip": ["*.layers.0.*"]},
}


@pytest.fixture
def _marlin_that_only_loads(monkeypatch):
    def select(config, weight_key, **_):
        assert MarlinExperts._supports_quant_scheme(weight_key, None)
        return WNA16MoEBackend.MARLIN, MarlinExperts  # whose method then checks the shapes

    ampere = SimpleNamespace(
        is_cuda=lambda: True,
        get_device_capability=lambda: DeviceCapability(8, 0),
        **dict.fromkeys(("is_cpu", "is_rocm", "is_xpu"), lambda: False),
    )
    for module in (marlin, marlin_utils):
        monkeypatch.setattr(module, "current_platform", ampere)
    kernel = marlin.MarlinLinearKernel  # whose constructor checks the format
    monkeypatch.setattr(linear, "choose_mp_linear_kernel", lambda _: kernel)
    monkeypatch.setattr(experts, "select_wna16_moe_backend", select)
    for owner in (kernel, experts.CompressedTensorsWNA16MoEMethod):
        monkeypatch.setattr(owner, "process_weights_after_loading", lambda *_: None)
    # DeepSeek's attention gets one layer's weights by multiplying.
    monkeypatch.setattr(
        kernel,
        "apply_weights",
        lambda _, layer, x, bias: x @ decoded(layer._parameters, "weight", x.shape[1]).T,
    )


@pytest.fixture
def _fp4_marlin_that_only_loads(monkeypatch):
    def select(config, weight_key, activation_key):
        assert activation_key is None
        assert MarlinExperts._supports_quant_scheme(weight_key, None)
        return NvFp4MoeBackend.MARLIN, MarlinExperts

    monkeypatch.setattr(fp4_marlin, "is_fp4_marlin_supported", lambda: True)
    monkeypatch.setattr(fp4_experts, "select_nvfp4_moe_backend", select)
    for owner in (
        fp4_linear.CompressedTensorsW4A4Fp4,
        fp4_experts.CompressedTensorsW4A4Nvfp4MoEMethod,
    ):
        monkeypatch.setattr(owner, "process_weights_after_loading", lambda *_: None)


def decoded_nvfp4(parameters, name, columns):
    """As in vLLM, one divisor serves all the parts of a layer, or of an expert."""
    packed, scales, divisors = (
        parameters[f"{name}_{part}"].data for part in ("packed", "scale", "global_scale")
    )
    rows = packed.flatten(0, -2)
    values = unpack_fp4_from_uint8(rows, len(rows), columns).float().view(*packed.shape[:-1], -1)
    factors = 1 / divisors.view(*packed.shape[:-2], 1, -1).amax(-1, keepdim=True)
    return (values * (scales.float() * factors).repeat_interleave(16, -1)).bfloat16()


def decoded(parameters, name, columns):
    if f"{name}_global_scale" in parameters:
        return decoded_nvfp4(parameters, name, columns)
    packed, scales = parameters[f"{name}_packed"].data, parameters[f"{name}_scale"].data
    packed, shape, scales = packed.flatten(0, -2), packed.shape[:-1], scales.flatten(0, -2)
    bits = 32 * packed.shape[1] // columns
    steps = unpack_from_int32(packed, bits, (len(packed), columns)).float()
    steps = steps.unflatten(1, (scales.shape[1], -1))
    if (zeros := parameters.get(f"{name}_zero_point")) is not None:
        steps -= unpack_from_int32(zeros.data.flatten(0, -2), bits, scales.shape, 0)[..., None]
    return (steps * scales[..., None]).to(scales.dtype).view(*shape, columns)


def in_whole_blocks(name):
    family = (FAMILIES | MORE)[name]
    sizes = {key: 192 for key, value in family.settings.items() if value == 208}
    return replace(family, settings=WHOLE | family.settings | sizes)


def packed_layers(load, stored, **arguments):
    """Compare with the same weights in float, and name the layers that hold codes."""
    folders = export(stored, "compressed-tensors").folder, stored.with_name("twin")
    save_twin(stored, shutil.copytree(stored, folders[1]), torch.bfloat16)
    (folders[1] / "model.safetensors.index.json").unlink(missing_ok=True)
    for shard in folders[1].glob("model-*"):
        shard.unlink()
    model, twin = (
        load(folder, quantization=None, max_model_len=64, **arguments) for folder in folders
    )
    held = dict(model.named_parameters())
    for name, weight in twin.named_parameters():
        ours = held[name] if name in held else decoded(held, name, weight.shape[-1])
        assert torch.equal(ours, weight), name
    return [name for name in held if name.endswith("_packed")]


@pytest.mark.parametrize("name", [name for name in FAMILIES | MORE if name != "gpt_oss"])
def test_each_family(load, tmp_path, name):
    family = in_whole_blocks(name)
    stored = store(family.save(tmp_path / "float"))
    packed = packed_layers(load, stored, model_impl=family.implementation)
    assert len(packed) >= 6
    has_experts = any(part in name for part in ("moe", "mixtral", "deepseek"))
    assert any("w13" in layer for layer in packed) == has_experts


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "name", ["phi3", "qwen2_moe", "mixtral", "granitemoe", "gpt_neox", "qwen3_5_moe"]
)
def test_other_formats(load, tmp_path, name, settings):
    family = in_whole_blocks(name)
    packed = packed_layers(load, store(family.save(tmp_path / "float"), SETTINGS[settings]))
    assert len([layer for layer in packed if ".layers.1." in layer]) >= 4


@pytest.mark.usefixtures("_fp4_marlin_that_only_loads")
@pytest.mark.parametrize(
    ("kind", "shares", "count"), [("mxfp4", False, 8), ("nvfp4", True, 8), ("nvfp4", False, 2)]
)
def test_fp4(load, tmp_path, kind, shares, count):
    source = with_random_codes(save_tiny(tmp_path / "in", "qwen3_moe"), kind, shares=shares)
    assert len(packed_layers(load, store(source))) == count


@pytest.mark.usefixtures("_fp4_marlin_that_only_loads")
def test_nvfp4_beside_integers(load, tmp_path):
    source = save_tiny(tmp_path / "in", "qwen3_moe")
    with_random_codes(source, "nvfp4", lambda module: ".experts." in module, shares=True)
    stored = store_as(
        source, by_ending({"_proj": Format(3, 32, False)}, None), "model.embed_tokens"
    )
    assert len(packed_layers(load, stored)) == 8


@pytest.mark.parametrize("model", ["version_1/dense", "version_1/moe", "version_2/moe"])
def test_each_format_version(load, tmp_path, model):
    assert packed_layers(load, shutil.copytree(VERSION_1.parent / model, tmp_path / "old"))


def test_a_checkpoint_without_the_base_models_prefix(load, tmp_path):
    source = FAMILIES["gpt2"].save(tmp_path / "float")
    write_tensors(
        source, {n.removeprefix("transformer."): t for n, t in read_tensors(source).items()}
    )
    assert len(packed_layers(load, store(source, {"skip": ["*.c_fc"]}))) == 6


def test_gpt_oss_needs_its_experts_left_in_float(load, tmp_path):
    source = Family("gpt_oss", False, WHOLE | STACKED).save(tmp_path / "float")
    with pytest.raises(ValueError, match="cannot export gpt-oss's quantized experts"):
        packed_layers(load, store(shutil.copytree(source, tmp_path / "whole")))
    assert len(packed_layers(load, store(source, {"skip": ["*.experts.*"]}))) == 4


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_classifiers(load, tmp_path, family):
    source = save_as(tmp_path / "float", AutoModelForSequenceClassification, family, **WHOLE)
    assert len(packed_layers(load, store(source))) == 8
