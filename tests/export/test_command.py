"""`blockq export` as a user meets it: its words, its refusals and its output folder."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard

from cli.conftest import blockq, refusal  # noqa: F401
from engine.offline import save_with_tokenizer
from support.folders import VERSION_1, contents, write_files
from support.tiny_models import edit_config, save_tiny, store, tiny_model
from vllm_blockq.cli.main import main
from vllm_blockq.export import driver

# ruff: noqa: F811
ONNX, PACKED = ("--format", "onnx"), ("--format", "compressed-tensors")
BOTH = pytest.mark.parametrize("format", [ONNX, PACKED], ids=lambda flag: flag[1])
SOURCE_CARD = "---\nlicense: mit\ntags:\n- chat\n---\n\nThe source's words.\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    source = tmp_path_factory.mktemp("models") / "float"
    save_with_tokenizer(source, tiny_model("llama", num_hidden_layers=1, intermediate_size=64))
    (source / "README.md").write_text(SOURCE_CARD)
    write_files(source, ["LICENSE", "extras/notes.json"])
    return store(source)


@pytest.fixture
def stored(original, tmp_path):
    return shutil.copytree(original, tmp_path / "stored")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@BOTH
def test_it_says_what_grew_and_brings_the_companions(blockq, stored, out, format):
    printed = blockq("export", stored, out, *format)
    assert printed.startswith(f"Wrote {out}. Its tensors take ")
    assert "- model.embed_tokens" in printed
    for name in ("LICENSE", "extras/notes.json", "generation_config.json", "SOURCE_README.md"):
        assert (out / name).read_bytes() == (stored / name).read_bytes()
    tokenizers = (json.loads((each / "tokenizer.json").read_text()) for each in (out, stored))
    assert next(tokenizers)["model"] == next(tokenizers)["model"]
    assert "blockq" not in (out / "config.json").read_text()
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.tags) == ("mit", ["chat", format[1]])
    assert "[SOURCE_README.md](SOURCE_README.md)" in card.text
    assert not any("plugin" in file.read_text() for file in out.glob("*.md"))


def test_the_sources_card_in_version_1_is_kept(blockq, tmp_path, out):
    old = shutil.copytree(VERSION_1 / "dense", tmp_path / "old")
    (old / "README.md").write_text(SOURCE_CARD)
    blockq("export", old, out, *PACKED)
    assert (out / "SOURCE_README.md").read_text() == SOURCE_CARD


def test_overwriting_replaces_an_exports_files_and_no_others(blockq, refusal, stored, out):
    blockq("export", stored, out, *ONNX)
    assert "pass --overwrite" in refusal("export", stored, out, *PACKED)
    write_files(out, ["mine.txt", "extras/mine.json"])
    blockq("export", stored, out, *PACKED, "--overwrite")
    fresh = out.with_name("fresh")
    blockq("export", stored, fresh, *PACKED)
    write_files(fresh, ["mine.txt", "extras/mine.json"])
    assert contents(out) == contents(fresh)
    write_files(out, ["model.onnx"])
    assert "model.onnx is in the way" in refusal("export", stored, out, *ONNX, "--overwrite")


def test_overwriting_spares_whatever_is_not_an_export(blockq, refusal, stored, out):
    def overwriting(folder):
        return refusal("export", stored, folder, *PACKED, "--overwrite")

    assert "lies inside the source" in overwriting(stored)
    assert "config.json that is not an export's" in overwriting(shutil.copytree(stored, out))
    write_files(other := out.with_name("other"), ["model.onnx"])
    assert "model.onnx that is not an export's" in overwriting(other)
    blockq("export", stored, reused := out.with_name("reused"), *PACKED)
    assert "not a blockq checkpoint's" in refusal("quantize", stored, reused, "--overwrite")
    record = (reused / "blockq_export.json").read_text()
    (reused / "blockq_export.json").write_text(record.replace('"LICENSE"', '"../out/LICENSE"'))
    assert "no list of files in its folder" in overwriting(reused)
    (reused / "blockq_export.json").write_text(record)
    assert "has changed since the export" in overwriting(save_tiny(reused, num_hidden_layers=1))


@BOTH
def test_a_damaged_checkpoint_leaves_the_old_export(blockq, stored, out, format, capsys):
    blockq("export", stored, out, *format)
    before, weights = contents(out), bytearray((stored / "model.safetensors").read_bytes())
    weights[-100] ^= 1
    (stored / "model.safetensors").write_bytes(weights)
    assert main(["export", str(stored), str(out), *format, "--overwrite"]) == 1
    assert "does not match its checksum" in capsys.readouterr().err
    assert contents(out) == before


def test_an_export_converts_back(blockq, stored, out):
    blockq("export", stored, out, *PACKED)
    blockq("quantize", out, back := out.with_name("back"))
    assert not (back / "blockq_export.json").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "its rope_type 'linear'"),
        ({"clip_qkv": 8.0}, "its clip_qkv"),
        ({"num_hidden_layers": 2}, "is missing model.layers.1."),
        ({"num_hidden_layers": 0}, "has no place for it"),
        ({"intermediate_size": 96}, "config.json implies"),
        ({"quantization_config": None}, "not a blockq checkpoint"),
    ],
)
def test_a_config_that_cannot_be_exported(refusal, stored, out, change, cause):
    edit_config(stored, lambda config: config.update(change))
    assert cause in refusal("export", stored, out, *ONNX)


def test_other_refusals(refusal, stored, out, monkeypatch):
    line = refusal("export", VERSION_1 / "moe", out, *ONNX)
    assert "GraniteMoeForCausalLM. Export it with --format compressed-tensors." in line
    fewer = shutil.copytree(VERSION_1 / "moe", stored.with_name("fewer"))
    edit_config(fewer, lambda config: config.update(num_local_experts=5))
    assert "config.json" in refusal("export", fewer, out, *PACKED)
    assert "PATH is an empty string" in refusal("export", "", out, *ONNX)
    assert "--format" in refusal("export", stored, out, "--format", "gguf", status=2)
    monkeypatch.setattr(driver, "find_spec", lambda name: None)
    assert "pip install 'vllm-blockq[onnx]'" in refusal("export", stored, out, *ONNX)
