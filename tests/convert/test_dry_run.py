"""A dry run tells what the real one writes, from headers alone."""

import pytest
import torch
from huggingface_hub import utils
from safetensors import safe_open

from support import foreign, fp8
from support.folders import contents
from support.tiny_models import read_tensors, save_tiny, store, write_tensors
from vllm_blockq import quantize_model
from vllm_blockq.checkpoint import folder as folders
from vllm_blockq.checkpoint import unfetched
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.report import describe
from vllm_blockq.checkpoint.shards import ShardReader
from vllm_blockq.cli.main import main
from vllm_blockq.convert.checkpoint_source import CheckpointSource
from vllm_blockq.convert.driver import plan_conversion
from vllm_blockq.convert.forecast import Forecast
from vllm_blockq.recipe import Recipe

MIXED = {"skip": ["model.layers.0.*"], "overrides": {"*.o_proj": {"bits": 2, "block_size": 256}}}


def comparable(report):
    return report | {"origin": None, "modules": sorted(report["modules"], key=lambda m: m["name"])}


def assert_foretold(source, out, **flags):
    foretold = quantize_model(source, out, dry_run=True, **flags)
    assert not out.exists()
    written = describe(open_checkpoint(quantize_model(source, out, **flags)))
    assert comparable(foretold) == comparable(written)


@pytest.mark.parametrize(
    ("family", "tied", "flags"),
    [
        ("llama", True, MIXED),
        ("gpt2", True, {"bits": 8}),
        ("granitemoe", False, {"symmetric": True}),
    ],
)
def test_float_models(family, tied, flags, tmp_path):
    assert_foretold(save_tiny(tmp_path / "float", family, tied), tmp_path / "out", **flags)


@pytest.mark.parametrize(
    "source",
    [foreign.ROOT / "gptq_phi3", foreign.ROOT / "awq_moe", fp8.ROOT / "compressed_tensor_kv"],
    ids=lambda path: path.name,
)
def test_other_tools_checkpoints(source, tmp_path):
    assert_foretold(source, tmp_path / "out")


def test_the_total_is_that_of_the_files_tensors(tmp_path):
    folder = save_tiny(tmp_path / "float", "mixtral")
    source = CheckpointSource(open_checkpoint(folder), trust_remote_code=False)
    total = Forecast(source).total_bytes(plan_conversion(source, Recipe(**MIXED)))
    assert total == sum(tensor.nbytes for tensor in read_tensors(store(folder, MIXED)).values())


def test_the_command_prints_the_plan_and_reads_no_weight(tmp_path, monkeypatch, capsys):
    before = contents(source := save_tiny(tmp_path / "float"))
    monkeypatch.delattr(ShardReader, "read")
    assert main(["quantize", str(source), str(source), "--dry-run", "--block-size", "64"]) == 0
    printed = capsys.readouterr().out
    assert "model.layers.{0..1}.mlp.down_proj" in printed
    assert "4 bits, block 64" in printed
    assert "weights take 0.2 MB" in printed
    assert contents(source) == before


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """A hub whose one model is the folder `float`, and the patterns that it is asked for."""
    patterns, folder = [], tmp_path / "float"

    def download(name, revision, allow_patterns):
        patterns.extend(allow_patterns)
        return folder

    def metadata(name, revision):
        with safe_open(folder / "model.safetensors", "pt") as file:
            tensors, start = {}, 0
            for key in file.offset_keys():
                part, end = file.get_slice(key), start + file.get_tensor(key).nbytes
                tensors[key] = utils.TensorInfo(part.get_dtype(), part.get_shape(), (start, end))
                start = end
        files = {"model.safetensors": utils.SafetensorsFileMetadata({}, tensors)}
        return utils.SafetensorsRepoMetadata(None, False, {}, files)

    monkeypatch.setattr(folders, "snapshot_download", download)
    monkeypatch.setattr(unfetched, "get_safetensors_metadata", metadata)
    monkeypatch.setattr(unfetched, "is_offline_mode", lambda: False)
    return patterns


def test_no_weight_is_downloaded(fetched, tmp_path):
    source = save_tiny(tmp_path / "float")
    found, expected = (quantize_model(m, "unused", dry_run=True) for m in ("some/model", source))
    assert found == expected
    assert fetched == ["config.json"]


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_head_that_is_stored_again_is_fetched_and_compared(fetched, tmp_path, is_equal):
    tensors = read_tensors(source := save_tiny(tmp_path / "float"))
    table = tensors["model.embed_tokens.weight"]
    write_tensors(source, tensors | {"lm_head.weight": table.clone() if is_equal else -table})
    assert quantize_model("some/model", "unused", dry_run=True)["tied"] == is_equal
    assert torch.equal(
        unfetched.open_lazily("some/model", None).read("model.embed_tokens.weight"), table
    )
