"""Other tools' codes of 3, 5, 6 and 7 bits. test_foreign.py holds their answers to each tool's."""

import json

import pytest
import torch

from blockq_kernels import dequantize
from support.decoding import decode
from support.foreign import FLOAT_TABLE, NAMES, ROOT, edited
from support.tiny_models import read_tensors
from vllm_blockq import quantize_model
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.report import describe
from vllm_blockq.cli.inspect import inspect
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.recipe import Recipe

LAYER = "model.layers.0"
OUT = f"{LAYER}.self_attn.o_proj"


def in_words(codes, bits, per_word=None):
    """Each row as a stream, or with `per_word` whole codes in each word."""

    def place(n):
        return n // per_word * 32 + n % per_word * bits if per_word else n * bits

    numbers = [sum(code << place(n) for n, code in enumerate(row)) for row in codes.tolist()]
    starts = range(0, place(codes.shape[1] - 1) + bits, 32)
    return torch.tensor(
        [[each >> start & 0xFFFFFFFF for start in starts] for each in numbers]
    ).int()


def with_packed_module(out, bits, columns, size, per_word, rows=70):
    """Give a checkpoint whose o_proj has every code and zero point, and that module's weights."""
    generator, groups = torch.Generator().manual_seed(0), -(-columns // size)
    codes = torch.randint(1 << bits, (rows, columns), generator=generator)
    zeros = torch.randint(1 << bits, (rows, groups), generator=generator)
    codes[0, 0], zeros[0, 0], codes[1, 0], zeros[1, 0] = 0, 2**bits - 1, 2**bits - 1, 0
    scales = torch.randn(rows, groups, generator=generator).half()
    index = torch.randperm(columns, generator=generator) // size
    parts = {
        "packed": in_words(codes, bits, per_word),
        "zero_point": in_words(zeros.T, bits, per_word).T,
        "scale": scales,
        "g_idx": index.int(),
        "shape": torch.tensor([rows, columns]),
    }
    weights = {"num_bits": bits, "group_size": size, "symmetric": False, "actorder": "group"}
    scheme = {"own": {"targets": [OUT], "weights": weights}}
    folder = edited(
        "packed",
        out,
        lambda tensors: tensors.update({f"{OUT}.weight_{part}": t for part, t in parts.items()}),
        lambda config: config["quantization_config"]["config_groups"].update(scheme),
    )
    return folder, (codes - zeros[:, index]) * scales[:, index].float()


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("columns", "size"), [(181, 48), (1040, 512)])
def test_every_code_and_zero_point_keeps_its_value(bits, is_padded, columns, size, tmp_path):
    per_word = 32 // bits if is_padded else None
    folder, expected = with_packed_module(tmp_path / "in", bits, columns, size, per_word)
    matrix = open_checkpoint(folder).matrix(OUT)
    assert matrix.bits == (8 if bits == 7 else bits)
    assert torch.equal(dequantize(matrix.to(dtype=torch.float32)), expected)


def test_words_that_fit_both_packings_are_refused(tmp_path):
    folder, _ = with_packed_module(tmp_path / "in", 5, 16, 16, None)
    with pytest.raises(ValueError, match="16 columns are too few to tell how its words are packed"):
        open_checkpoint(folder)


def test_inspect_tells_how_they_are_stored(capsys):
    inspect(str(ROOT / "packed_odd"), as_json=True)
    report = json.loads(capsys.readouterr().out)
    formats = {m["name"].rpartition(".")[2]: (m["bits"], m["symmetric"]) for m in report["modules"]}
    expected = {"q_proj": (5, False), "o_proj": (6, True), "up_proj": (7, False)}
    assert formats.items() >= (expected | {"down_proj": (3, False), "k_proj": (3, True)}).items()
    assert report["bytes"] == sum(t.nbytes for t in read_tensors(ROOT / "packed_odd").values())


def test_the_log_says_what_grows(tmp_path, caplog):
    quantize_checkpoint(ROOT / "packed_odd", tmp_path / "out", Recipe.parse(FLOAT_TABLE))
    grown = f"1 modules of 7 bits, such as {LAYER}.mlp.up_proj, keep their values and take 8 bits"
    assert grown in caplog.text
    assert caplog.text.count("keep their values") == 1


@pytest.mark.parametrize("name", [name for name in NAMES if "odd" in name])
def test_converting_keeps_each_width(name, tmp_path):
    source = open_checkpoint(ROOT / name)
    forecast = quantize_model(ROOT / name, tmp_path / "out", dry_run=True)
    stored = open_checkpoint(quantize_checkpoint(ROOT / name, tmp_path / "out"))
    assert forecast["bytes"] == describe(stored)["bytes"]
    widths = {entry["name"]: entry["bits"] for entry in describe(source)["modules"]}
    assert {3, 5, 6} & {*widths.values()}
    for module, bits in widths.items():
        assert stored.modules[module].format.bits == (8 if bits == 7 else bits)
        weight = dequantize(source.matrix(module).to(dtype=torch.float32))
        assert torch.equal(decode(stored, module), weight)


def by(quantizer):
    return {"meta": {"quantizer": [quantizer]}}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (
            "gptq_odd_planes",
            {"format": "gptq_v2", "checkpoint_format": "gptq_v2"},
            "[567] bits, whose order only the format gptq_p fixes",
        ),
        ("gptq_odd_planes", {"checkpoint_format": "gptq"}, "both gptq and gptq_p"),
        ("gptq_6_0", by("gptqmodel"), "depend on the release of GPTQModel"),
        ("gptq_6_0_odd", by("gptqmodel:7.1.0"), "zero points of 4 bits as if they had 3"),
        ("olive_tied", {"bits": 3}, "codes of 3 bits, and blockq reads 2, 4 or 8 there"),
        ("awq", {"bits": 5}, "codes of 5 bits, and AWQ's GEMM layout holds 4"),
    ],
)
def test_refusals(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        open_checkpoint(edited(name, tmp_path / "in", **changes))
