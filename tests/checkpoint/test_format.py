"""The manifest, a module's tensors, and what is refused when a checkpoint is opened."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from vllm_blockq.checkpoint import ranges
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.formats.blockq import BlockqCheckpoint
from vllm_blockq.checkpoint.manifest import Entry, Manifest

VERSION_1 = Path(__file__).parents[1] / "data/version_1"
TABLE = "model.embed_tokens"
DOWN = "model.layers.0.mlp.down_proj"
PLAIN = {"rows": 8, "columns": 64, "bits": 4, "block_size": 32, "symmetric": False}

names = st.lists(
    st.sampled_from(["a", "b1", "0", "1", "2", "4", "10", "01"]), min_size=1, max_size=4
)


@given(st.dictionaries(names.map(".".join), st.booleans(), max_size=60))
def test_folded_names_unfold_to_themselves(values):
    folded = ranges.fold(values)
    assert {n: value for key, value in folded.items() for n in ranges.unfold(key)} == values
    assert sum(map(ranges.count, folded)) == len(values)


def test_the_config_of_18432_experts_is_small():
    modules = {
        f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj": Entry(
            **PLAIN | {"bits": 8 if layer in (0, 1, 47) else 4}
        ).header()
        for layer in range(48)
        for expert in range(128)
        for projection in ("gate", "up", "down")
    }
    manifest = Manifest(modules, None, {}, ("model.safetensors",))
    text = json.dumps(manifest.to_config())
    assert len(text) < 1000
    assert "model.layers.{0..1,47}.mlp.experts.{0..127}.up_proj" in text
    assert Manifest.parse(json.loads(text)) == manifest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3, "news": 1}, "format_version 3, and this blockq reads up to 2"),
        ({"format_version": "1"}, "format_version is '1'"),
        ({"format_version": None}, "format_version is None"),
        ({"quant_method": "gptq"}, "quantized with 'gptq'"),
        ({"rotation": True}, "rotation: Extra inputs"),
        ({"modules": {"a": PLAIN | {"bits": 7}}}, "a > bits: the choices are 2, 3, 4, 5, 6, 8"),
        ({"modules": {"a": PLAIN | {"kind": "fp6"}}}, "a > kind"),
        ({"modules": {"a": PLAIN | {"kind": "nvfp4"}}}, "a: nvfp4 has 4 bits .* no zero points"),
        ({"modules": {"a": PLAIN | {"rows": 0}}}, "a > rows"),
        ({"modules": {"a.1": PLAIN, "a.{0..2}": PLAIN}}, "lists a.1 twice"),
        ({"modules": {"a.{3..1}": PLAIN}}, "not a set of numbers"),
        ({"modules": {"a." * 100_000: PLAIN}}, "more than 64 parts"),
        ({"modules": {"a" * 10_000 + ".{0..900000}": PLAIN}}, "more than 300 characters"),
        ({"modules": {"a": PLAIN | {"rows": 2**70}}}, "a > rows"),
        ({"files": ["../other"]}, "not in its folder"),
        ({"files": ["/other"]}, "not in its folder"),
        ({"modules": {"a.{x}": PLAIN}}, "not a set of numbers"),
        ({"modules": {"a.{0..99999}.{0..99999}": PLAIN}}, "more than 1,000,000 modules"),
    ],
)
def test_a_bad_manifest_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Manifest.parse(Manifest({}, None, {}).to_config() | change)


@pytest.mark.parametrize(
    "change", [{"bits": 3}, {"bits": 5}, {"bits": 6}, {"kind": "int"}, {"kind": "mxfp4"}]
)
def test_version_1_has_no_later_codes(change):
    config = {"quant_method": "blockq", "format_version": 1, "tied_table": None}
    with pytest.raises(ValueError, match="a: format_version 1 has only 2, 4 and 8 bits"):
        Manifest.parse(config | {"modules": {"a": PLAIN | {"symmetric": True} | change}})


@pytest.fixture
def dense(tmp_path):
    return shutil.copytree(VERSION_1 / "dense", tmp_path / "dense")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(VERSION_1 / "moe", tmp_path / "moe")


def rewrite(folder, changes):
    file = folder / "model.safetensors"
    tensors = load_file(file) | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, file)


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        (f"{DOWN}.qzeros", None, "lacks the tensor {}"),
        (f"{DOWN}.scales", None, "lacks the tensor {}"),
        (f"{TABLE}.correction_mean", None, "lacks the tensor {}"),
        (f"{DOWN}.g_idx", torch.zeros(40), "unknown tensor {}"),
        (f"{DOWN}.weight", torch.zeros(64, 40), "unknown tensor {}"),
        (f"{DOWN}.column_order", torch.arange(40).int(), "unknown tensor {}"),
        (f"{TABLE}.qzeros", torch.zeros(67, 1).byte(), "unknown tensor {}"),
        ("lm_head.qweight", torch.zeros(67, 32).byte(), "unknown tensor {}"),
        (f"{DOWN}.qweight", torch.zeros(64, 20).byte(), r"{} is .* \[64, 20\], .* \[64, 32\]"),
        (f"{DOWN}.qweight", torch.zeros(64, 32).int(), "{} is torch.int32"),
        (f"{DOWN}.scales", torch.zeros(64, 2).double(), "{} is torch.float64"),
        (f"{TABLE}.correction_mean", torch.zeros(64), "{} is torch.float32"),
    ],
)
def test_tensors_must_be_those_of_the_manifest(dense, tensor, value, message):
    rewrite(dense, {tensor: value})
    with pytest.raises(ValueError, match=message.format(tensor)):
        open_checkpoint(dense)


def test_a_scale_that_is_not_finite_is_refused(dense):
    rewrite(dense, {f"{DOWN}.scales": torch.full((64, 2), torch.inf).bfloat16()})
    with pytest.raises(ValueError, match=f"{DOWN}.scales holds NaN or infinite"):
        open_checkpoint(dense).matrix(DOWN)


def test_a_column_order_must_be_a_permutation(tmp_path):
    folder = shutil.copytree(VERSION_1 / "reordered", tmp_path / "copy")
    rewrite(folder, {"layer.column_order": torch.zeros(20).int()})
    with pytest.raises(ValueError, match="layer is invalid: column_order"):
        open_checkpoint(folder).matrix("layer")


def test_the_tied_table_must_be_stored(dense):
    config = dense / "config.json"
    config.write_text(config.read_text().replace(f'"tied_table": "{TABLE}"', '"tied_table": "wte"'))
    with pytest.raises(ValueError, match="lacks wte"):
        open_checkpoint(dense)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(sharded, kept):
    shard = max(sharded.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        open_checkpoint(sharded)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_a_dangling_link_is_named(sharded, name):
    (sharded / name).unlink()
    (sharded / name).symlink_to("gone")
    with pytest.raises(ValueError, match=f"{name} is a link to gone"):
        open_checkpoint(sharded)


def test_a_missing_shard_is_named(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        open_checkpoint(sharded)


@pytest.mark.parametrize(
    ("file", "message"),
    [("../other.safetensors", "not in its folder"), (None, "lacks the tensor extra.weight")],
)
def test_the_index_must_be_true(sharded, file, message):
    path = sharded / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["extra.weight"] = file or min(index["weight_map"].values())
    path.write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        open_checkpoint(sharded)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ("[]", "not hold a JSON object"), ("{}", "not a blockq checkpoint")],
)
def test_a_bad_config_is_refused(dense, text, message):
    (dense / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        BlockqCheckpoint(Folder(dense))
