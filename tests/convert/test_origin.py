"""The origin that a checkpoint records, and the calibrated tensors that it stores."""

import json
import shutil
from collections import Counter, UserDict
from importlib.metadata import version

import pytest
import torch
from huggingface_hub import constants as hub
from peft import LoraConfig, get_peft_model

from blockq_kernels import dequantize, quantize
from support import foreign
from support.calibrated import RECORD
from support.tiny_models import (
    edit_config,
    randomize,
    read_tensors,
    save_tiny,
    store,
    tiny_model,
    write_tensors,
)
from vllm_blockq.checkpoint.fingerprint import fingerprint_of
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.cli.main import main
from vllm_blockq.convert.calibrated import Calibrated
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.evaluation.origin import require_made_from

UP, GAIN = "model.layers.0.mlp.up_proj", "model.norm.weight"
COMMIT = "0123456789" * 4


@pytest.fixture
def source(tmp_path):
    return save_tiny(tmp_path / "float", num_hidden_layers=1)


def saved(model, folder, **arguments):
    model.save_pretrained(folder, **arguments)
    return folder


def calibrated(source):
    """A checkpoint whose gain is tuned, and whose codes are not the nearest."""
    floats = read_tensors(source)
    tensors = {UP: quantize(floats[f"{UP}.weight"] * 1.1), GAIN: floats[GAIN] * 1.1}
    return open_checkpoint(store(source, calibrated=Calibrated(tensors, RECORD)))


def test_a_hub_model_is_named_and_a_folder_is_not(source, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--tiny"
    snapshot = shutil.copytree(source, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    on_hub = "someone/tiny", COMMIT
    for model, place in {"someone/tiny": on_hub, snapshot: on_hub, "float": (None, None)}.items():
        text = (quantize_checkpoint(model, "out", overwrite=True) / "config.json").read_text()
        assert str(tmp_path) not in text
        assert json.loads(text)["quantization_config"]["origin"] == {
            "source": place[0],
            "revision": place[1],
            "blockq_version": version("vllm-blockq"),
            "fingerprint": fingerprint_of(Folder(source)),
            "calibration": None,
        }


def test_another_tools_checkpoint_has_no_fingerprint(tmp_path):
    out = quantize_checkpoint(foreign.ROOT / "gptq", tmp_path / "out")
    assert open_checkpoint(out).manifest.origin.fingerprint is None


def test_the_fingerprint_ignores_how_a_model_is_stored(source, tmp_path):
    expected = fingerprint_of(Folder(source))
    model = tiny_model("llama", num_hidden_layers=1)
    sharded = Folder(saved(model, tmp_path / "sharded", max_shard_size=60_000))
    assert len(sharded.weight_files) > 2
    assert fingerprint_of(sharded) == expected
    tensors = {name.removeprefix("model."): t for name, t in read_tensors(source).items()}
    tensors["lm_head.weight"] = tensors["embed_tokens.weight"].clone()
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    write_tensors(source, tensors | {"mtp.fc.weight": torch.ones(2, 2)})
    assert fingerprint_of(Folder(source)) == expected


def test_the_fingerprint_tells_a_change_to_any_one_tensor_or_expert(tmp_path):
    model = tiny_model("qwen3_moe", num_hidden_layers=1, num_experts=20)
    folder = saved(model, tmp_path, save_original_format=False)
    tensors, seen = read_tensors(folder), [fingerprint_of(Folder(folder))]
    stack = tensors["model.layers.0.mlp.experts.down_proj"]
    for part in (*tensors.values(), *stack):
        part *= 1.01
        write_tensors(folder, tensors)
        seen.append(fingerprint_of(Folder(folder)))
    assert len(set(seen)) == 1 + len(tensors) + 20


@pytest.mark.parametrize(
    ("made_of", "copy"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
    ],
)
def test_a_calibrated_checkpoint_accepts_its_source_in_any_type(tmp_path, made_of, copy):
    model = randomize(tiny_model("llama", num_hidden_layers=1).float())
    model.model.norm.weight.data[:8] *= 1e-7  # where float16 has fewer bits than bfloat16
    checkpoint = calibrated(saved(model.to(made_of), tmp_path / "float"))
    require_made_from(checkpoint, open_checkpoint(tmp_path / "float"))
    require_made_from(checkpoint, open_checkpoint(saved(model.to(copy), tmp_path / "copy")))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_calibrated_checkpoint_refuses_a_merged_adapter(source, tmp_path, dtype):
    checkpoint, model = calibrated(source), tiny_model("llama", num_hidden_layers=1).to(dtype)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"]))
    model.get_parameter(next(n for n, _ in model.named_parameters() if "_B" in n)).data += 1e-3
    with pytest.raises(ValueError, match="their fingerprint differs"):
        require_made_from(
            checkpoint, open_checkpoint(saved(model.merge_and_unload(), tmp_path / "merged"))
        )


def test_the_fingerprint_tells_what_the_codes_cannot(source):
    checkpoint, tensors = open_checkpoint(store(source)), read_tensors(source)
    tensors["model.embed_tokens.weight"][-1] *= 2
    write_tensors(source, tensors)
    with pytest.raises(ValueError, match="their fingerprint differs"):
        require_made_from(checkpoint, open_checkpoint(source))


def test_without_calibration_experts_may_be_stacked_anew(tmp_path):
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    checkpoint = open_checkpoint(store(saved(model, tmp_path / "float")))
    stacked = saved(model, tmp_path / "stacked", save_original_format=False)
    require_made_from(checkpoint, open_checkpoint(stacked))


def test_calibrated_tensors_are_read_once_and_stored(tmp_path):
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    source = saved(model, tmp_path / "float", save_original_format=False)
    plain = read_tensors(quantize_checkpoint(source, tmp_path / "plain"))
    expert, reads = "model.layers.0.mlp.experts.3.up_proj", Counter()

    class Lazy(UserDict):
        def __getitem__(self, name):
            reads[name] += 1
            return super().__getitem__(name)

    matrix, gain = quantize(torch.randn(96, 128).bfloat16()), torch.randn(128).bfloat16()
    out = store(source, calibrated=Calibrated(Lazy({expert: matrix, GAIN: gain}), RECORD))
    checkpoint = open_checkpoint(out)
    assert reads == {expert: 1, GAIN: 1}
    assert torch.equal(dequantize(checkpoint.matrix(expert)), dequantize(matrix))
    assert torch.equal(checkpoint.tensor(GAIN), gain)
    assert checkpoint.manifest.origin.calibration == RECORD
    changed = {n for n, t in read_tensors(out).items() if not torch.equal(t, plain[n])}
    stored = {f"{expert}.{suffix}" for suffix in ("qweight", "scales", "qzeros")}
    assert changed == {*stored, GAIN, "blockq_checksums"}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (UP, quantize(torch.ones(208, 128).bfloat16(), bits=8), "must be a matrix of shape"),
        (UP, quantize(torch.ones(128, 208).bfloat16()), "must be a matrix of shape"),
        (UP, quantize(torch.ones(208, 128)), "with scales of torch.bfloat16"),
        (GAIN, torch.ones(128), "must be torch.bfloat16 of shape"),
        (GAIN, torch.full((128,), torch.nan).bfloat16(), "holds NaN"),
        (f"{UP}.weight", torch.ones(208, 128).bfloat16(), "is neither a quantized module"),
    ],
)
def test_a_calibrated_tensor_that_does_not_fit_is_refused(source, name, value, message):
    with pytest.raises(ValueError, match=message):
        store(source, calibrated=Calibrated({name: value}, RECORD))
    assert list(source.parent.iterdir()) == [source]


def test_inspect_shows_the_origin(source, capsys):
    path = calibrated(source).folder.path
    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["origin"]["calibration"] == RECORD.model_dump()
    assert main(["inspect", str(path)]) == 0
    words = capsys.readouterr().out
    assert f"from a local model, whose fingerprint is {fingerprint_of(Folder(source))}." in words
    assert "0.0590 with calibration, and 0.1680 without.\n" in words
    edit_config(path, lambda c: c["quantization_config"]["origin"].update(fingerprint="0"))
    assert main(["inspect", str(path)]) == 1
    assert "is invalid: origin > fingerprint" in capsys.readouterr().err
