"""AutoRound's own format. The judge is the tool's own decoding of each weight."""

import json

import pytest
import torch

from blockq_kernels import dequantize, pack, reference
from blockq_kernels.folding import with_gains
from support.foreign import FLOAT_TABLE, NAMES, ROOT, decoded_by_tool, edited, with_random_zeros
from support.matrices import randn
from support.tiny_models import read_tensors
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.cli.inspect import inspect
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.recipe import Recipe

W4A8 = "autoround_0_4_w4a8"
DECODED = [name for name in NAMES if name.startswith("autoround") and name != W4A8]
DOWN = "model.layers.0.mlp.down_proj"
MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def assert_equals_the_tools_weights(name, folder):
    renames = MIXTRAL_NAMES if name == "autoround_mixtral" else {}
    expected = {
        ".".join(renames.get(step, step) for step in module.split(".")): weight
        for module, weight in decoded_by_tool(name).items()
    }
    checkpoint = open_checkpoint(folder)
    assert checkpoint.modules.keys() == expected.keys()
    for module, weight in expected.items():
        assert torch.equal(dequantize(checkpoint.matrix(module)).half(), weight), module


def keeping_extra(wanted):
    def change(config):
        settings = config["quantization_config"]
        settings["extra_config"] = {k: v for k, v in settings["extra_config"].items() if wanted(k)}

    return {"config": change}


def extra(entries):
    return {"extra_config": entries}


def setting(suffix, value):
    return {"tensors": lambda tensors: tensors.update({f"{DOWN}.{suffix}": value})}


def spelled(backend):
    return {"quant_method": "intel/auto-round", "packing_format": None, "backend": backend}


@pytest.mark.parametrize("name", DECODED)
def test_weights_equal_the_tools(name):
    assert_equals_the_tools_weights(name, ROOT / name)


@pytest.mark.parametrize("name", ["autoround_mixed", "autoround_awq"])
def test_converting_rounds_nothing(name, tmp_path):
    converted = quantize_checkpoint(ROOT / name, tmp_path / "out", Recipe.parse(FLOAT_TABLE))
    assert_equals_the_tools_weights(name, converted)


def test_inspect_gives_each_module_its_own_format(capsys):
    inspect(str(ROOT / "autoround_mixed"), as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["quant_method"] == "auto-round"
    assert report["bytes"] == sum(t.nbytes for t in read_tensors(ROOT / "autoround_mixed").values())
    assert {m["name"].split(".")[-1]: (m["bits"], m["symmetric"]) for m in report["modules"]} == {
        "q_proj": (4, False),
        "k_proj": (8, True),
        "v_proj": (8, True),
        "o_proj": (8, True),
        "down_proj": (2, True),
        "lm_head": (4, True),
    }
    assert "model.layers.0.mlp.up_proj.weight" in [each["name"] for each in report["floats"]]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("autoround", {"packing_format": None}),
        ("autoround", {"packing_format": "auto"}),
        ("autoround", {"packing_format": "auto_round:gptq", "backend": "auto"}),
        ("autoround", {"backend": "gptq:marlin"}),
        ("autoround", {"backend": "ipex"}),
        ("autoround", {"sym": None, "data_type": None}),
        ("autoround", {"data_type": "rtn_int_sym"}),
        ("autoround", spelled("auto_round:gptq:exllamav2")),
        ("autoround", spelled("auto_gptq")),
        ("autoround", spelled("marlin")),
        ("autoround_awq", {"packing_format": "auto_round:awq"}),
        ("autoround_awq", spelled("auto_round:auto_awq:gemm")),
        ("autoround_gptqmodel", spelled("auto_round:tritonv2")),
        ("autoround_mixed", keeping_extra(lambda key: "*" not in key)),
        ("autoround_moe", keeping_extra(lambda key: "*" in key)),
        ("autoround_mixtral", keeping_extra(lambda key: "*" not in key)),  # as transformers' names
        (
            "autoround",
            {"bits": 16, "data_type": "fp", **extra({"proj$": {"bits": 4, "data_type": "int"}})},
        ),
    ],
)
def test_other_spellings_give_the_same_weights(name, changes, tmp_path):
    assert_equals_the_tools_weights(name, edited(name, tmp_path / "in", **changes))


@pytest.mark.parametrize("key", [DOWN, "down_proj", "0.mlp.down_proj", r"n_pro\w$", ".*none|down"])
def test_key_reaches_its_module(key, tmp_path):
    with pytest.raises(ValueError, match=r"down_proj exactly: it stores codes, .* 16 bits"):
        open_checkpoint(edited("autoround", tmp_path / "in", **extra({key: {"bits": 16}})))


@pytest.mark.parametrize(
    "entries",
    [
        {".*down.*": {"bits": 8}, DOWN: {"bits": 4}},
        {".*down.*": {"bits": 4}, "down_proj": {"bits": 8}},
        {"mlp.gate": {"bits": 16}, "^mlp": {"bits": 16}},
    ],
    ids=["a name before a pattern", "the first of two", "keys that reach nothing"],
)
def test_key_that_does_not_decide(entries, tmp_path):
    folder = edited("autoround", tmp_path / "in", **extra(entries))
    assert_equals_the_tools_weights("autoround", folder)


def test_a_key_for_each_of_many_experts_is_no_pattern(tmp_path):
    entries = {f"model.layers.0.mlp.experts.{n}.up_proj": {"bits": 8} for n in range(20_000)}
    folder = edited("autoround_mixtral", tmp_path / "in", **extra(entries))
    assert_equals_the_tools_weights("autoround_mixtral", folder)


def test_scales_of_activations_are_dropped():
    checkpoint = open_checkpoint(ROOT / W4A8)
    assert f"{DOWN}.act_scales" in checkpoint.dropped
    assert all(name.endswith(".weight") for name in checkpoint.floats)


@pytest.mark.parametrize("module", ["lm_head", "model.layers.0.self_attn.k_proj", DOWN])
def test_negative_scales_multiply_at_both_widths_of_activations(module):
    matrix = open_checkpoint(ROOT / "autoround_mixed").matrix(module)
    assert 0.3 < (matrix.scales < 0).float().mean() < 0.7
    x, weight = randn(64, matrix.columns, dtype=torch.float16), with_gains(pack(matrix))
    truth = x.float() @ decoded_by_tool("autoround_mixed")[module].float().T
    wide, narrow = (reference.linear(x, weight, None, int8=int8) for int8 in (False, True))
    assert (wide - truth).norm() / truth.norm() < 0.001
    assert 0.003 < (narrow - truth).norm() / truth.norm() < 0.02


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        *(("autoround", {"bits": bits}, f"codes of {bits} bits") for bits in (1, 9)),
        *(("autoround", {"bits": bits}, f"settings give {bits} bits") for bits in (3, 6, 7)),
        ("autoround", {"bits": 5}, r"its qzeros .* must be torch.int32 of shape \[4, 10\]"),
        ("autoround", extra({DOWN: {"bits": 3}}), "down_proj exactly: its settings give 3 bits"),
        *(
            ("autoround", {"data_type": kind, "packing_format": "auto_round:fp8"}, f"is '{kind}'")
            for kind in ("mx_fp", "mx_int", "nv_fp", "fp8", "fp", "int_asym_dq")
        ),
        ("autoround", extra({DOWN: {"data_type": "mx_fp"}}), "data_type is 'mx_fp'"),
        ("autoround", {"super_bits": 6}, "GGUF's quantized scales"),
        ("autoround", {"packing_format": "auto_round:fake"}, "'auto_round:fake', a layout"),
        ("autoround", {"packing_format": "auto_round:mlx"}, "'auto_round:mlx', a layout"),
        ("autoround", spelled("auto_round:qbits"), "backend is 'auto_round:qbits', a layout"),
        ("autoround", {"rotation_config": {"block_size": 32}}, "a rotation"),
        ("autoround", {"spinquant_config": {"r1": True}}, "a rotation"),
        ("autoround", {"desc_act": True}, "an activation order"),
        ("autoround", {"backend": "awq"}, "backend 'awq' reads another layout"),
        ("autoround", {"backend": "auto_round:exllamav2"}, "reads another layout"),
        ("autoround", {"packing_format": "auto_round"}, "call it symmetric"),
        ("autoround", setting("qzeros", torch.zeros(4, 8).int()), "call it symmetric"),
        ("autoround", {"tensors": with_random_zeros}, "hold -1"),
        ("autoround_awq", {"sym": True}, "call it symmetric"),
        ("autoround", {"packing_format": "auto_round:auto_awq"}, "its tensors then hold"),
        ("autoround_awq", {"packing_format": "auto_round"}, "its tensors then hold"),
        ("autoround", {"bits": 8}, "give 8 bits and a group_size of 32"),
        ("autoround", {"group_size": 64}, "a group_size of 64"),
        ("autoround_plain", extra({}), "down_proj exactly: its settings give 2 bits"),
        ("autoround_awq", extra({DOWN: {"bits": 8}}), "8 bits, which its words do not hold"),
        ("autoround", {"sym": False, **setting("qzeros", torch.full((4, 8), -1).int())}, "hold -1"),
        ("autoround", setting("g_idx", torch.arange(128).int() % 4), "gives an activation order"),
        ("autoround_awq", setting("g_idx", torch.arange(128).int() % 4), "g_idx"),
        ("autoround", {"tensors": lambda t: t.pop(f"{DOWN}.qzeros")}, "lacks the tensor qzeros"),
        ("autoround", {"bits": "4"}, "its bits is '4'"),
        ("autoround", {"sym": "false"}, "its sym is 'false'"),
        ("autoround", {"group_size": [128, 128]}, "its group_size is"),
        ("autoround", extra(["down_proj"]), "its extra_config is .* must be an object"),
        ("autoround", extra({DOWN: 8}), "must be an object"),
        ("autoround", extra({"(down": {"bits": 8}}), "no regular expression"),
    ],
)
def test_refusals(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        open_checkpoint(edited(name, tmp_path / "in", **changes))
