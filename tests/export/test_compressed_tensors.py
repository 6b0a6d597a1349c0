"""What each module becomes, read back by the compressed-tensors library itself."""

import json
import shutil
from itertools import product

import pytest
import torch
from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoModelForSequenceClassification

from blockq_kernels import dequantize
from blockq_kernels.format import BLOCK_SIZES, WIDTHS, Format
from blockq_kernels.quantizers.matrix import quantize_to
from support import foreign, fp4
from support.exporting import by_ending, export, store_as
from support.folders import VERSION_1
from support.tiny_models import read_tensors, save_as, save_tiny, store
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.export.compressed import target
from vllm_blockq.export.widening import holds, widened

FORMATS = [Format(*each) for each in product(WIDTHS, BLOCK_SIZES, (True, False))]


def formats_after_export(stored, **flags):
    """Require every weight to be the same, and give each module's new format and the result."""
    result, checkpoint = export(stored, "compressed-tensors", **flags), open_checkpoint(stored)
    folder, formats = Folder(result.folder), {}
    config = QuantizationConfig.model_validate(folder.config["quantization_config"])
    schemes = {target: each for each in config.config_groups.values() for target in each.targets}
    for name in checkpoint.floats:
        assert torch.equal(folder.read(name), checkpoint.tensor(name))
    for name in checkpoint.modules:
        own = (tensor for tensor in folder.headers if tensor.startswith(f"{name}.weight"))
        tensors = {tensor.removeprefix(f"{name}."): folder.read(tensor) for tensor in own}
        formats[name] = None
        if name not in config.ignore:
            scheme = schemes.get(name, schemes["Linear"])
            tensors, codes = (
                PackedQuantizationCompressor.decompress(tensors, scheme),
                scheme.weights,
            )
            formats[name] = Format(codes.num_bits, codes.group_size, codes.symmetric)
        assert torch.equal(tensors["weight"], dequantize(checkpoint.matrix(name))), name
    assert result.bytes_after == sum(header.nbytes for header in folder.headers.values())
    return formats, result


@pytest.mark.parametrize("old", FORMATS, ids=str)
def test_widening_changes_no_weight(old):
    matrix = quantize_to(torch.randn(3, 300, generator=torch.Generator().manual_seed(0)), old)
    wider = [new for new in FORMATS if holds(new, old)]
    assert Format(8, 16, False) in wider
    for new in wider:
        assert widened(matrix, new).format == new
        assert torch.equal(dequantize(widened(matrix, new)), dequantize(matrix))


def test_each_module_gets_the_nearest_format_that_vllm_serves(tmp_path):
    changes = {
        "0.self_attn.q_proj": (Format(2, 64, False), Format(4, 64, True)),
        "0.self_attn.k_proj": (Format(4, 256, True), Format(4, 64, True)),
        "0.self_attn.v_proj": (Format(2, 128, True), Format(4, 64, True)),
        "0.self_attn.o_proj": (Format(8, 32, False), None),
        "0.mlp.gate_proj": (Format(4, 32, False), None),  # as its sibling is skipped
        "0.mlp.down_proj": (Format(4, 128, False), Format(4, 64, False)),  # 192 columns
        "1.self_attn.q_proj": (Format(8, 32, True), Format(8, 32, True)),
        "1.self_attn.k_proj": (Format(4, 32, False), Format(8, 32, True)),
        "1.self_attn.o_proj": (Format(4, 32, False, reordered=True), None),
        "1.mlp.up_proj": (Format(4, 32, False), Format(4, 32, False)),
        "1.mlp.down_proj": (Format(4, 16, False), None),
        "embed_tokens": (Format(4, 32, True), None),
        "lm_head": (Format(4, 32, True, rank=8), None),
    }
    source = save_tiny(tmp_path / "float", "qwen2", tied=False, intermediate_size=192)
    before = {end: old for end, (old, _) in changes.items()} | {"0.mlp.up_proj": None}
    formats, result = formats_after_export(store_as(source, by_ending(before)))
    for end, (old, new) in changes.items():
        [name] = [name for name in formats if name.endswith(end)]
        assert formats[name] == new, name
        assert any(name in line for line in result.growth) == (new != old), name
    [line] = [line for line in result.growth if "--symmetric" in line]
    assert "from 17,920 bytes to 32,768 bytes" in line
    assert "needs a GPU for these experts, FP4 or 8-bit codes" in result.limits[0]


def test_odd_widths_become_symmetric_codes_of_4_or_8_bits(tmp_path):
    before = {"o_proj": Format(3, 32, False), "up_proj": Format(5, 64, True)}
    source = save_tiny(tmp_path / "float", num_hidden_layers=1, intermediate_size=192)
    formats, result = formats_after_export(
        store_as(source, by_ending(before, Format(6, 32, False)))
    )
    for name in filter(fp4.is_projection, formats):
        assert formats[name] == Format(4 if name.endswith("o_proj") else 8, 32, True)
    assert sum("Widened to" in line for line in result.growth) == 2


def test_mxfp4_becomes_8_bit_integers(tmp_path):
    source = fp4.with_random_codes(save_tiny(tmp_path / "in", "qwen3_moe"), "mxfp4", fp4.is_matrix)
    formats, result = formats_after_export(store(source))
    assert formats.pop("model.embed_tokens") is None
    assert set(formats.values()) == {Format(8, 32, True)}
    assert "Widened to 8 bits" in result.growth[0]


@pytest.mark.parametrize("name", ["compressed_nvfp4", "mixture"])
def test_nvfp4_goes_back_as_it_came(tmp_path, name):
    source = tmp_path / "in"
    if name in fp4.NAMES:
        shutil.copytree(fp4.ROOT / name, source)
    else:
        fp4.with_random_codes(save_tiny(source, "qwen3_moe"), "nvfp4", shares=True)
    result = export(store(source, foreign.FLOAT_TABLE), "compressed-tensors")
    before, after = open_checkpoint(source), open_checkpoint(result.folder)
    assert (result.growth, after.modules) == ([], before.modules)
    assert "needs a GPU for these experts, FP4" in result.limits[0]
    assert "global scale" not in " ".join(result.limits)
    for module in before.modules:
        assert torch.equal(fp4.in_float32(after, module), fp4.in_float32(before, module))


def without_reciprocal(folder):
    scales = torch.linspace(2e-4, 3e-4, 100)
    scale = scales[1 / (1 / scales) != scales][0]

    def change(tensors):
        tensors.update({name: scale for name in tensors if name.endswith("weight_scale_2")})

    return foreign.edited(fp4.ROOT / "modelopt_nvfp4", folder, change)


def test_a_global_scale_without_a_reciprocal_moves_by_one_step(tmp_path):
    source = without_reciprocal(tmp_path / "in")
    result = export(store(source, foreign.FLOAT_TABLE), "compressed-tensors")
    before, after = open_checkpoint(source), open_checkpoint(result.folder)
    assert (result.growth, after.modules) == ([], before.modules)
    assert "moves by one float32 step in 7 of the NVFP4 modules" in result.limits[-1]
    for module in before.modules:
        old, new = before.matrix(module), after.matrix(module)
        assert torch.equal(new.codes, old.codes)
        assert torch.equal(new.scales, old.scales)
        steps = new.global_scales.view(torch.int32) - old.global_scales.view(torch.int32)
        assert (steps.abs() == 1).all()


def with_scales_of_their_own(folder):
    return fp4.with_random_codes(save_tiny(folder, intermediate_size=192), "nvfp4")


def with_one_part_in_float(folder):
    return fp4.with_random_codes(save_tiny(folder), "nvfp4", lambda name: name.endswith("q_proj"))


@pytest.mark.parametrize(
    ("save", "cpu", "cause"),
    [
        (with_scales_of_their_own, False, "one global scale for the parts of a fused layer"),
        (with_one_part_in_float, False, "with a module that is in float"),
        (without_reciprocal, True, "CPU build takes only integers"),
    ],
)
def test_nvfp4_that_vllm_would_change_becomes_float32(tmp_path, save, cpu, cause):
    stored, query = store(save(tmp_path / "in")), "model.layers.0.self_attn.q_proj"
    result = export(stored, "compressed-tensors", cpu=cpu)
    assert any(cause in line for line in result.growth)
    weight = read_tensors(result.folder)[f"{query}.weight"]
    assert torch.equal(weight, fp4.in_float32(open_checkpoint(stored), query))


@pytest.mark.parametrize("cpu", [False, True])
def test_experts_keep_their_codes_except_for_a_cpu(tmp_path, cpu):
    source = save_tiny(tmp_path / "float", "qwen3_moe", num_hidden_layers=1)
    formats, result = formats_after_export(store(source), cpu=cpu)
    of_experts = {format for name, format in formats.items() if ".experts." in name}
    assert of_experts == {None if cpu else Format(4, 32, False)}
    assert formats["model.layers.0.self_attn.o_proj"] == Format(4, 32, False)
    assert ("--cpu" in result.limits[0]) != cpu
    assert "for vLLM alone" in result.limits[1]


@pytest.mark.parametrize("model", ["version_1/dense", "version_1/moe", "version_2/moe"])
def test_each_format_version_in_several_shards(tmp_path, monkeypatch, model):
    monkeypatch.setattr(target, "SHARD_BYTES", 20_000)
    _, result = formats_after_export(shutil.copytree(VERSION_1.parent / model, tmp_path / "old"))
    modes = [file.stat().st_mode for file in result.folder.glob("model*")]
    assert len(modes) > 2
    assert len(set(modes)) == 1


def test_a_checkpoint_of_which_no_codes_remain_says_so(tmp_path):
    stored = store(save_tiny(tmp_path / "float", num_hidden_layers=1), {"block_size": 16})
    result = export(stored, "compressed-tensors")
    config = json.loads((result.folder / "config.json").read_text())
    assert config == json.loads((tmp_path / "float/config.json").read_text())
    assert "plain float checkpoint" in result.limits[0]


def test_a_bert_of_several_formats_is_refused(tmp_path):
    source = save_as(tmp_path / "float", AutoModelForSequenceClassification, "bert")
    with pytest.raises(ValueError, match=r"one format in all the layers of a BERT.*floats"):
        export(store(source), "compressed-tensors")  # 208 columns are no whole blocks
