"""Checkpoints of each format version, which every later one must read. Never write them anew.

`dense` is tied and corrected, and mixes widths. `moe` is sharded and untied. expected.json has the
log-probabilities that follow `tokens` in float32, and the one matrix of `reordered`. Version 2
holds the same `moe`, with checksums and placeholders, and what version 1 lacks: `widths` has 3, 5
and 6 bits, `mxfp4` is a gpt-oss, and `nvfp4` has a global scale for each module and a tied table.
The origin and the cache scales of `widths` are made up.
"""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from blockq_kernels import dequantize
from support.decoding import decode, logits_of
from support.tiny_models import read_tensors
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.writer import Writer

FOLDER = Path(__file__).parents[1] / "data/version_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
VERSION_2 = FOLDER.with_name("version_2")
EXPECTED |= json.loads((VERSION_2 / "expected.json").read_text())
MODELS = [(1, "dense"), (1, "moe"), (2, "moe"), (2, "widths"), (2, "mxfp4"), (2, "nvfp4")]


def our_reader(checkpoint, name):
    return dequantize(checkpoint.matrix(name).to(dtype=torch.float32))


@pytest.mark.parametrize("read", [our_reader, decode])
@pytest.mark.parametrize(("version", "model"), MODELS)
def test_a_model_gives_the_recorded_log_probabilities(version, model, read):
    checkpoint = open_checkpoint(FOLDER.with_name(f"version_{version}") / model)
    assert checkpoint.manifest.version == version
    matrices = {name: read(checkpoint, name) for name in checkpoint.manifest.modules}
    logits = logits_of(checkpoint, matrices, EXPECTED["tokens"])[-1]
    assert logits.log_softmax(-1).tolist() == pytest.approx(EXPECTED[model], abs=1e-4)


@pytest.mark.parametrize(("version", "model"), MODELS)
@torch.no_grad()
def test_transformers_gives_them_too(version, model):
    folder = FOLDER.with_name(f"version_{version}") / model
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = loaded(torch.tensor([EXPECTED["tokens"]])).logits[0, -1]
    assert logits.log_softmax(-1).tolist() == pytest.approx(EXPECTED[model], abs=1e-4)


@pytest.mark.parametrize("model", ["widths", "mxfp4", "nvfp4"])
def test_version_2_is_still_written_so(model, tmp_path):
    frozen, writer = open_checkpoint(VERSION_2 / model), Writer(tmp_path)
    for name in frozen.modules:
        writer.add_matrix(name, frozen.matrix(name))
    for name in frozen.floats:
        writer.add_float(name, frozen.tensor(name))
    manifest = frozen.manifest
    writer.finish(frozen.config, manifest.tied_table, {}, manifest.origin, manifest.cache_scales)
    assert json.loads((tmp_path / "config.json").read_text()) == frozen.folder.config
    checksums = (read_tensors(each)["blockq_checksums"] for each in (tmp_path, VERSION_2 / model))
    assert torch.equal(*checksums)


@pytest.mark.parametrize("read", [our_reader, decode])
def test_a_column_order_gives_the_recorded_matrix(read):
    assert read(open_checkpoint(FOLDER / "reordered"), "layer").tolist() == EXPECTED["reordered"]


def test_the_manifests_say_what_they_said():
    dense, moe = (open_checkpoint(FOLDER / model).manifest for model in ("dense", "moe"))
    assert (dense.tied_table, moe.tied_table) == ("model.embed_tokens", None)
    assert (
        dense.modules["model.embed_tokens"].format.rank == moe.modules["lm_head"].format.rank == 8
    )
    assert {module.format.bits for module in dense.modules.values()} == {2, 4, 8}
    assert not moe.modules["model.embed_tokens"].format.symmetric
    assert moe.modules["model.layers.0.block_sparse_moe.experts.3.up_proj"].rows == 32


def test_the_manifests_of_version_2_say_what_they_said():
    widths, mxfp4, nvfp4 = (open_checkpoint(VERSION_2 / m) for m in ("widths", "mxfp4", "nvfp4"))
    formats = {(each.format.bits, each.format.symmetric) for each in widths.modules.values()}
    assert formats > {(bits, symmetric) for bits in (3, 5, 6) for symmetric in (False, True)}
    assert widths.modules[widths.manifest.tied_table].format.rank == 4
    origin = widths.manifest.origin
    assert (origin.source, origin.calibration.kl) == ("someone/tiny", 0.25)
    assert widths.manifest.cache_scales["model.layers.0.self_attn.k_scale"] == 0.5
    assert mxfp4.modules["model.layers.0.mlp.experts.1.gate_up_proj"].format.kind == "mxfp4"
    assert mxfp4.floats["model.layers.0.mlp.experts.down_proj_bias"].shape == (2, 64)
    assert {module.format.kind for module in nvfp4.modules.values()} == {"nvfp4"}
    assert len({float(nvfp4.global_scale(name)) for name in nvfp4.modules}) == 8
