"""What calibration cannot do is refused in one line, before any work."""

import json

import pytest
from transformers import AutoModel
from transformers.models.llama.modeling_llama import LlamaModel

from support import foreign
from support.evaluating import byte_tokenizer
from support.tiny_models import save_as, save_tiny
from vllm_blockq.cli.main import main

DOCUMENT = json.dumps({"text": "Enough words to go on. " * 60})


@pytest.fixture
def refusal(tmp_path, cache, capsys):
    def refusal(model, *flags):
        capsys.readouterr()
        assert main(["quantize", str(model), str(tmp_path / "out"), *map(str, flags)])
        (line,) = capsys.readouterr().err.splitlines()
        assert not list(cache.glob("*/plain"))
        return line

    return refusal


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no text"),
        ('{"text": "Too little."}', "has 11 tokens, and calibration needs at least 1,024"),
        (json.dumps({"text": "a" * 5000}), "has only 1 different tokens"),
        (f"{DOCUMENT}\n{DOCUMENT[:-2]}\n{DOCUMENT}", "Line 2 of"),
        (f'{DOCUMENT}\n\n{{"prompt": "x"}}', "Line 3 of"),
        (f'{DOCUMENT}\n{{"messages": [{{"role": "user", "content": "x"}}]}}', "no chat template"),
    ],
    ids=["empty", "tiny", "one letter", "cut line", "other keys", "chat"],
)
def test_bad_data(refusal, source, tmp_path, content, message):
    (data := tmp_path / "data.jsonl").write_text(content)
    assert message in refusal(source(), "--calibration-data", data)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--calibration-data", "absent.txt"], "absent.txt: No such file"),
        (["--calibrate", "--calibration-samples", 3], "greater than or equal to 16"),
        (["--calibrate", "--seed", -1], "greater than or equal to 0"),
        (["--seed", 0], "go with --calibrate"),
        (["--calibrate", "--skip", "*"], "every matrix in float"),
    ],
)
def test_bad_flags(refusal, source, flags, message):
    assert message in refusal(source(), *flags)


def test_a_taken_folder(refusal, source, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes").touch()
    assert str(tmp_path / "out") in refusal(source(), "--calibrate")


def test_other_models(refusal, tmp_path):
    assert "needs the float or FP8 original" in refusal(foreign.ROOT / "awq", "--calibrate")
    encoder = save_as(tmp_path / "bert", AutoModel, "bert")
    assert "is for causal language models" in refusal(encoder, "--calibrate")


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2", "llama"])
def test_a_model_without_a_tokenizer(refusal, tmp_path, family):
    assert "tokenizer" in refusal(save_tiny(tmp_path / "float", family), "--calibrate")


def test_a_template_with_tokens_that_the_model_lacks(refusal, source):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(60)])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<59>{% endfor %}"
    tokenizer.save_pretrained(model := source())
    assert "gives the token 316, and the model has only 301" in refusal(model, "--calibrate")


def test_a_model_that_works_between_its_layers(refusal, source, monkeypatch):
    def forward(self, *arguments, real=LlamaModel.forward, **keywords):
        with self.layers[0].register_forward_hook(lambda _, __, hidden: hidden * 2):
            return real(self, *arguments, **keywords)

    monkeypatch.setattr(LlamaModel, "forward", forward)
    assert "other answers when it runs a layer at a time" in refusal(source(), "--calibrate")


def test_a_cache_that_cannot_be_written(refusal, source, cache):
    cache.touch()
    assert "Set BLOCKQ_CACHE_DIR" in refusal(source(), "--calibrate")
