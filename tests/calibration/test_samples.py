"""The text that calibration reads: the user's, or the model's own."""

import json
import re
from itertools import pairwise

import pytest
import torch

from support.evaluating import byte_tokenizer
from support.tiny_models import tiny_model
from vllm_blockq.calibration.fitting import _floors_of
from vllm_blockq.calibration.layered import Batch
from vllm_blockq.calibration.samples import cut_samples, openings_in, read_data
from vllm_blockq.calibration.writing import Author, _draw
from vllm_blockq.checkpoint.formats import open_checkpoint

TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
)
CHAT = {"messages": [{"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Ho."}]}


def chat_tokenizer():
    tokenizer = byte_tokenizer(with_start=True)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def test_one_sample_in_four_is_a_chat_in_the_templates_own_marks():
    tokenizer = chat_tokenizer()
    with torch.no_grad():
        ids = Author(tokenizer, 301).write(tiny_model("llama"), range(8), 256, seed=0)
    assert ids.shape == (8, 256)
    assert ids.max() < len(tokenizer)
    texts = tokenizer.batch_decode(ids)
    for text in texts[::4]:
        assert text.startswith("2025[user]")
        roles = re.findall(r"<end>\[(user|assistant)\]", text)
        assert roles[0] == "assistant"
        assert all(one != other for one, other in pairwise(roles))
    plain = [text for number, text in enumerate(texts) if number % 4]
    assert all(text.startswith("<s>") and "<end>" not in text for text in plain)


def test_every_other_sample_opens_a_sentence():
    tokenizer = byte_tokenizer(with_start=False)
    author = Author(tokenizer, 301)
    author._openers = [stand_in := 7]  # a vocabulary of bytes has no words
    with torch.no_grad():
        ids = author.write(tiny_model("llama"), range(8), 16, seed=0)
    opening = [*tokenizer(".").input_ids, stand_in]
    assert [row[1:3].tolist() == opening for row in ids] == [False, True] * 4


def test_openings_start_anywhere_in_the_text_unless_a_bos_token_comes_first():
    samples = torch.arange(64 * 512).view(64, 512)
    openings = torch.cat(openings_in(samples.split(4)))
    assert len(openings[:, 0].unique()) == len(openings) == 512
    assert (openings.diff() == 1).all()
    assert openings[:, 0].max() > 63 * 512
    samples[:, 0] = 1
    assert openings_in(samples.split(4)) == []


def test_a_first_token_counts_for_more_until_it_has_become_a_sink():
    hidden = torch.ones(2, 8, 4)
    hidden[1, 0] = 1000
    floors = _floors_of([Batch(hidden, [])]).view(2, 8)
    assert (floors[:, 1:] == 1).all()
    assert floors[0, 0] > 10
    assert floors[1, 0] < 0.001


def test_tokens_are_drawn_by_their_probability():
    chances = torch.tensor([0.1, 0, 0.6, 0.3])
    drawn = _draw(chances.log().expand(20_000, -1), torch.Generator().manual_seed(0))
    assert torch.tensor(drawn).bincount() / 20_000 == pytest.approx(chances, abs=0.01)
    assert 1 not in drawn


def test_chats_and_documents_are_joined_and_each_sample_starts_as_a_text_does(tmp_path):
    lines = [json.dumps(each) for each in [CHAT, {"text": "A document."}] * 40]
    (path := tmp_path / "data.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    tokenizer = chat_tokenizer()
    texts = tokenizer.batch_decode(cut_samples(read_data(path), tokenizer, 20, 64, seed=0))
    assert len(texts) == 20
    assert all(text.startswith("<s>") for text in texts)
    assert "2025[user]Hi?<end>[assistant]Ho.<end>" in "".join(texts)
    assert "A document.<end>" in "".join(texts)


def test_the_users_data_is_used_as_far_as_it_goes_and_not_recorded(source, calibrate, tmp_path):
    (data := tmp_path / "secret-name.txt").write_text("A secret of the user's. " * 60)
    out = calibrate(source(), calibrate=False, calibration_data=data)
    record = open_checkpoint(out).manifest.origin.calibration
    assert (record.data, record.samples, record.kept) == ("user", 20, True)
    assert not any(b"secret" in file.read_bytes() for file in out.iterdir())
