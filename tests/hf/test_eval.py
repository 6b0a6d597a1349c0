"""`blockq eval`, against PyTorch's divergence and transformers' own loss."""

import codecs
import os
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import constants as hub
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from support import foreign
from support.evaluating import TEXT, byte_tokenizer, run_fixture  # noqa: F401
from support.tiny_models import (
    edit_config,
    randomize,
    read_tensors,
    save_tiny,
    store,
    tiny_model,
    write_tensors,
)
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.evaluation.origin import require_made_from
from vllm_blockq.evaluation.scores import divergence
from vllm_blockq.evaluation.texts import Text
from vllm_blockq.evaluation.windows import SAMPLE, cut_windows, read_text


@torch.no_grad()
def test_the_scores_are_the_usual_ones(run):
    report = run("--text", "text", "--json")
    windows = torch.tensor([AutoTokenizer.from_pretrained("float")(TEXT).input_ids]).split(256, 1)
    logs, perplexities = [], []
    for name in ("float", "out"):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        outputs = [model(window, labels=window) for window in windows]
        logs.append(torch.cat([output.logits[0] for output in outputs]).log_softmax(-1))
        total = sum(output.loss * (output.logits.shape[1] - 1) for output in outputs)
        perplexities.append(float((total / (len(logs[0]) - 2)).exp()))
    each = F.kl_div(*logs[::-1], log_target=True, reduction="none").sum(-1)
    expected = {
        "kl_divergence_p99": float(each.quantile(0.99)),
        "kl_divergence_max": float(each.max()),
        "interval_count": 2,
        "kl_divergence": float(F.kl_div(*logs[::-1], log_target=True, reduction="batchmean")),
        "top1_agreement": float((logs[0].argmax(-1) == logs[1].argmax(-1)).float().mean()),
        "float_perplexity": perplexities[0],
        "perplexity": perplexities[1],
        "tokens": len(TEXT.encode()),
        "windows": 2,
        "activation_bits": 16,
        "chats": 0,
        "documents": 0,
    }
    assert (report.pop("device"), report.pop("dtype")) == ("cpu", "float32")
    assert (report.pop("scored"), report.pop("interval_over")) == ("plain text", "windows")
    low, high = report.pop("kl_divergence_interval")
    assert low < report["kl_divergence"] < high
    assert report == pytest.approx(expected, rel=1e-4)
    assert f"KL divergence    {report['kl_divergence']:.4f}\n" in run("--text", "text")


@pytest.mark.gpu
def test_a_gpu_gives_nearly_the_same_scores(run):
    on_cpu, on_gpu = run("--json"), run("--json", device="cuda")
    assert (on_gpu["device"], on_gpu["dtype"]) == ("cuda", "bfloat16")
    assert on_gpu["kl_divergence"] == pytest.approx(on_cpu["kl_divergence"], rel=0.05)


def test_a_token_that_both_models_rule_out_adds_nothing():
    logs = torch.tensor([0.5, 0.5, 0]).log()
    assert divergence(logs, logs) == 0


def test_text_as_windows_saves_it_gives_the_same_scores(run, tmp_path):
    (tmp_path / "saved").write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
    assert run("--text", "saved", "--json") == run("--text", "text", "--json")


def test_models_as_windows_saves_them_give_the_same_scores(run, tmp_path):
    expected = run("--text", "text", "--json")
    for file in tmp_path.glob("*/*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert run("--text", "text", "--json") == expected


def test_any_number_of_windows_may_be_asked_for():
    assert read_text(SAMPLE, 10**12).records == [SAMPLE.read_text(encoding="utf-8")]


def test_each_model_may_be_a_revision_on_the_hub(run, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for folder, commit in {"float": "0" * 40, "out": "1" * 40}.items():
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs" / folder).write_text(commit)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    flags = "--text", "text", "--revision", "out", "--against-revision", "float"
    assert run(*flags, path="someone/tiny", against="someone/tiny") == run("--text", "text")


def test_a_model_that_also_takes_images_is_measured_on_text(run, tmp_path):
    text = AutoConfig.from_pretrained("float")
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_attention_heads": 1, "num_hidden_layers": 1}
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained("both")
    byte_tokenizer().save_pretrained("both")
    report = run("--text", "text", "--json", path=store(tmp_path / "both"), against="both")
    assert 0 < report["kl_divergence"] < 0.1


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own_to_measure"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_code_runs_only_on_request(run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.syspath_prepend(tmp_path / "py")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)  # an earlier test's
    expected = run("--text", "text")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    own = {"model_type": "own_to_measure", "architectures": ["OwnModel"], "auto_map": classes}
    for folder in (tmp_path / "float", tmp_path / "out"):
        (folder / "own.py").write_text(OWN_CODE)
        edit_config(folder, lambda config: config.update(own))
    assert "--trust-remote-code" in run()
    assert run("--text", "text", "--trust-remote-code") == expected


def test_a_divergence_that_rounding_takes_below_zero_prints_as_zero(run, monkeypatch):
    for module in ("scores", "blame"):
        target = f"vllm_blockq.evaluation.{module}.divergence"
        monkeypatch.setattr(target, lambda *pair: divergence(*pair) * 0 - 1e-9)
    words = run("--windows", "1", "--breakdown")
    assert "KL divergence    0.0000" in words
    assert "-0.00000" not in words


def test_the_built_in_text_is_the_default(run):
    report = run("--windows", "1", "--json")
    assert report == run("--windows", "1", "--json", "--text", str(SAMPLE))
    assert report["tokens"] == 256


def test_each_window_starts_as_the_tokenizer_starts_a_text(made):
    tokenizer, text = byte_tokenizer(with_start=True), Text(SAMPLE, [TEXT], is_plain=True)
    config = AutoConfig.from_pretrained(made()[0])
    windows = [window.ids for window in cut_windows(text, tokenizer, config, 8)]
    assert [(int(window[0]), len(window)) for window in windows] == [(0, 256), (0, 70)]
    assert [0, *torch.cat([window[1:] for window in windows])] == tokenizer(TEXT).input_ids


def test_the_plot_blames_the_layer_that_has_the_narrowest_codes(run, made, tmp_path):
    pytest.importorskip("matplotlib")
    name = r"$\frac{odd$ [bold]"
    shutil.copytree(made(bits=8, overrides={"model.layers.1.*": {"bits": 2}})[1], name)
    report = run("--windows", "1", "--plot", "layers.svg", "--json", path=name)
    losses = report["kl_divergence_by_layer"]
    assert list(losses) == ["model.embed_tokens", "model.layers.0", "model.layers.1"]
    assert losses.pop("model.layers.1") == pytest.approx(report["kl_divergence"], rel=0.05)
    assert all(0 < loss < report["kl_divergence"] / 20 for loss in losses.values())
    drawing = (tmp_path / "layers.svg").read_text()
    assert name in drawing
    assert "model.layers.1" in drawing


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "holds no text"),
        (b"a", "fewer than two tokens"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "as UTF-16 does"),
        (TEXT.encode("latin-1"), "not UTF-8"),
    ],
)
def test_bad_text_is_refused(run, tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    assert message in run("--text", "bad")


def test_bad_arguments_are_refused(run, made):
    assert "absent" in run("--text", "absent")
    assert "not a blockq checkpoint" in run(path="float")
    assert "Convert it with `blockq quantize`" in run(path=foreign.ROOT / "gptq")
    assert "no device 'tpu'" in run(device="tpu")
    assert "out is quantized" in run(against="out")
    assert "model_type is llama and gemma2" in run(against=made("gemma2")[0])
    assert "tokenizer" in run(against=made()[0])


def test_models_that_cannot_be_compared_are_refused(run, tmp_path):
    narrow = save_tiny(tmp_path / "narrow", intermediate_size=64)
    assert "gate_proj.weight is [208, 128] and [64, 128]" in run(against=narrow)
    edit_config(narrow, lambda config: config.update(num_attention_heads="2"))
    assert "num_attention_heads" in run(against=narrow)
    AutoModel.from_pretrained("float").save_pretrained("body")
    assert "body is a LlamaModel" in run(path=store(tmp_path / "body"), against="body")
    tensors = read_tensors(tmp_path / "float")
    tensors["model.norm.weight"][0] = torch.nan
    write_tensors(tmp_path / "float", tensors)
    assert "their fingerprint differs" in run()
    edit_config(tmp_path / "out", lambda config: config["quantization_config"].pop("origin"))
    assert "The float model predicts NaN" in run("--json")
    (tmp_path / "float/tokenizer.json").write_text("{}")
    assert "The tokenizer of float cannot be loaded" in run()


def test_a_plot_in_and_of_folders_whose_names_are_not_utf8(run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    shutil.copytree("out", folder)
    monkeypatch.chdir(folder)
    flags = "--windows", "1", "--plot", str(folder / "layers.svg")
    assert "KL divergence" in run(*flags, path=".", against=tmp_path / "float")
    assert "caf\ufffd" in (folder / "layers.svg").read_text()


@pytest.mark.parametrize(
    "tensor", ["model.layers.0.input_layernorm.weight", "model.layers.1.self_attn.v_proj.weight"]
)
def test_another_fine_tune_is_refused(run, tmp_path, tensor):
    tensors = read_tensors(tmp_path / "float")
    tensors[tensor] += 0.01 * tensors[tensor].flip(0)  # far less than a step of the codes
    write_tensors(tmp_path / "float", tensors)
    assert f"out was not made from float: their {tensor} differs" in run()


def test_a_fine_tune_of_the_first_layer_is_told_under_other_names(made, tmp_path):
    source, stored = made()
    checkpoint, up = open_checkpoint(stored), "layers.0.mlp.up_proj.weight"
    tensors = {name.removeprefix("model."): t for name, t in read_tensors(source).items()}
    write_tensors(other := shutil.copytree(source, tmp_path / "other"), tensors)
    require_made_from(checkpoint, open_checkpoint(other))
    write_tensors(other, tensors | {up: tensors[up].flip(0)})
    with pytest.raises(ValueError, match=f"{up} differs"):
        require_made_from(checkpoint, open_checkpoint(other))
    edit_config(other, lambda config: config.update(hidden_act="gelu"))
    with pytest.raises(ValueError, match="hidden_act differs"):
        require_made_from(checkpoint, open_checkpoint(other))


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_copy_of_the_original_in_a_narrower_type_is_accepted(run, tmp_path, family):
    randomize(tiny_model(family).float()).save_pretrained("wide")
    AutoModelForCausalLM.from_pretrained("wide", dtype=torch.bfloat16).save_pretrained("copy")
    byte_tokenizer().save_pretrained("copy")
    stored = store(tmp_path / "wide", {"bits": 8})
    assert run("--text", "text", "--json", path=stored, against="copy")["kl_divergence"] < 0.01


def test_another_tools_checkpoint_may_have_rescaled_its_layers(run, tmp_path):
    converted = quantize_checkpoint(foreign.ROOT / "awq", tmp_path / "awq")
    config = AutoConfig.from_pretrained(foreign.ROOT / "awq")
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained("other")
    model.model.norm.weight.data[:] = read_tensors(foreign.ROOT / "awq")["model.norm.weight"]
    model.save_pretrained("unscaled")
    require_made_from(open_checkpoint(converted), open_checkpoint("unscaled"))
    assert "their model.norm.weight differs" in run(path=converted, against="other")


def test_a_plot_that_cannot_be_made_is_refused(run, made, tmp_path):
    pytest.importorskip("matplotlib")
    assert "must end in" in run("--plot", "layers.txt")
    assert "a folder that exists" in run("--plot", "absent/layers.png")
    (tmp_path / "link.png").symlink_to("absent/layers.png")
    assert "a folder that exists" in run("--plot", "link.png", path="never read")
    assert "cannot be written" in run("--plot", "long" * 99 + ".png", path="never read")
    floats = made(skip=["*_proj"], embedding_bits=16)[1]
    assert "no quantized layer" in run("--plot", "layers.png", path=floats)
    assert not (tmp_path / "layers.png").exists()
