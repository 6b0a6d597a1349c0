"""Settings that contradict each other or the tensors give the tool's weights, or a refusal."""

import json
import re
from functools import cache
from math import inf, nan

import pytest
import torch

from blockq_kernels import dequantize
from support.foreign import ROOT, edited, with_random_zeros
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import open_checkpoint, rules

BY_AUTOROUND = {"autoround_version": "0.7.1", "meta": None}
OUT = "model.layers.1.self_attn.o_proj"
ENDLESS = r"(.*)*(.*)*\2[!?]"


def weights_of(folder):
    checkpoint = open_checkpoint(folder)
    return {
        name: dequantize(checkpoint.matrix(name).to(dtype=torch.float32))
        for name in checkpoint.manifest.modules
    }


@cache
def written(name):
    """test_foreign.py holds these to each tool's own answers."""
    return weights_of(ROOT / name)


def changed_modules(name, folder):
    found = weights_of(folder)
    assert found.keys() == written(name).keys()
    return {module for module, weight in written(name).items() if not weight.equal(found[module])}


def without(suffix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.endswith(suffix)]


def in_group(group="group_0", **weights):
    def change(config):
        config["quantization_config"]["config_groups"][group]["weights"].update(weights)

    return {"config": change}


def zero_points(value, dtype):
    def change(tensors):
        rows, groups = tensors[f"{OUT}.weight_scale"].shape
        shape = (rows if dtype == torch.int8 else rows // 8, groups)
        tensors[f"{OUT}.weight_zero_point"] = torch.full(shape, value).to(dtype)

    return {"tensors": change}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq", {"tensors": with_random_zeros}),
        ("gptq", {"tensors": without("qzeros")}),
        ("gptq", {"format": "gptq_v2"}),
        ("gptq", {"format": "gptq_v2", "checkpoint_format": "gptq_v2"}),
        ("gptq", {"tensors": with_random_zeros, "sym": False, "dynamic": {".*": {"sym": True}}}),
        ("gptq", {"sym": False}),
        ("gptq", BY_AUTOROUND),
        ("gptq_v2", BY_AUTOROUND | {"sym": True}),
        ("gptq_6_0", {"autoround_version": "0.7.1"}),  # and saved again by GPTQModel
        ("gptq", {"dynamic": {".*qkv_proj": {"sym": False}}}),
        ("gptq_2_bits", {"sym": None, "group_size": None}),
        ("gptq_2_bits", {"sym": True, "dynamic": {"+:model": {"sym": False}, ".*": {"sym": True}}}),
        ("gptq_moe", {"desc_act": None}),
        ("gptq_phi3", {"dynamic": {r".*\.0\.mlp\.gate_up_proj": {"bits": 8, "sym": True}}}),
        ("awq", {"group_size": 64, "dynamic": {".*": {"group_size": 32}}}),
        ("awq", {"w_bit": 4, "q_group_size": 32}),
        ("packed", zero_points(0, torch.int8)),
        ("packed", zero_points(0x88888888, torch.int32)),
    ],
)
def test_one_meaning_is_followed(name, changes, tmp_path):
    assert not changed_modules(name, edited(name, tmp_path / "in", **changes))


def test_only_an_asymmetric_module_has_its_zero_points_read(tmp_path):
    dynamic = {r"+:.*\.1\..*o_proj": {"sym": False}}
    folder = edited("gptq", tmp_path / "in", with_random_zeros, dynamic=dynamic)
    assert changed_modules("gptq", folder) == {OUT}


def with_another_head(tensors):
    for suffix in ("qweight", "scales"):
        tensors[f"lm_head.{suffix}"] = tensors[f"model.embed_tokens.{suffix}"].flip(0)


def with_a_symmetric_group_too(config):
    weights = {"num_bits": 4, "group_size": 32}
    groups = config["quantization_config"]["config_groups"]
    groups["other"] = {"targets": ["Embedding"], "weights": weights}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq", {"bits": 8}, "give 8 bits, and its qweight has"),
        ("gptq", {"bits": 8, "tensors": without("g_idx")}, "give 8 bits and a group_size of 32"),
        ("gptq", {"group_size": 64}, "group_size of 64, .* 64 columns in 2 groups"),
        ("gptq", {"group_size": -1}, "group_size of -1"),
        ("gptq", {"group_size": None, "tensors": without("g_idx")}, "no group_size"),
        ("gptq", {"group_size": inf}, "group_size is inf, and must be a whole number"),
        ("gptq", {"sym": "false"}, "sym is 'false', and must be true or false"),
        ("gptq", {"sym": False, "tensors": without("qzeros")}, "lacks the tensor qzeros"),
        ("gptq", {"dynamic": {".*": {"rotation": "hadamard"}}}, "a rotation"),
        ("gptq", {"dynamic": {"+:(": {}}}, "no regular expression"),
        ("gptq", {"dynamic": {"(" * 5000 + ")" * 5000: {}}}, "no regular expression"),
        ("gptq", {"dynamic": {"((a{999}){999}){999}": {}}}, "too many counted repeats"),
        ("gptq", {"dynamic": {"a" * 10**6: {}}}, "more than 500,000 characters"),
        ("gptq", {"dynamic": {ENDLESS: {}}}, "takes too long to match"),
        (
            "gptq",
            {"dynamic": {".*qkv_proj": {"sym": False}}, "tensors": with_random_zeros},
            "a dynamic rule that matches no module",
        ),
        ("gptq", BY_AUTOROUND | {"tensors": with_random_zeros}, "qzeros hold -1"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, "both gptq and gptq_v2"),
        ("gptq_moe", {"desc_act": False}, "activation order, and its desc_act is false"),
        ("gptq_act_order", {"dynamic": None}, "its settings give 4 bits"),
        ("awq", {"zero_point": False}, "call it symmetric, and its qzeros"),
        ("awq", {"sym": True}, "sym and its zero_point are both true"),
        ("awq", {"w_bit": 8}, "its bits is 4, and its w_bit is 8"),
        ("awq", {"q_group_size": 64}, "its group_size is 32, and its q_group_size is 64"),
        ("awq", {"group_size": 128}, "group_size of 128"),
        ("packed", zero_points(1, torch.int8), "call it symmetric, and its weight_zero_point"),
        ("packed", zero_points(0, torch.int32), "call it symmetric, and its weight_zero_point"),
        ("packed", in_group(strategy="channel"), "'channel', and a group_size of 32"),
        ("packed", in_group(block_structure=[1, 32]), "'group', and blocks"),
        ("packed", in_group(dynamic=True), "computed as it runs"),
        ("packed_act_order", in_group(actorder="weight"), "and its actorder none"),
        ("packed_mixed", in_group("group_1", symmetric=True), "call it symmetric"),
        ("packed_mixed", in_group("group_2", num_bits=4), "v_proj exactly: none of"),
        (
            "packed_moe",
            {"config": with_a_symmetric_group_too, "tensors": without("q_proj.weight_zero_point")},
            "q_proj exactly: it lacks the tensor weight_zero_point",
        ),
        ("olive_overrides", {"symmetric": True}, "stores qzeros"),
        ("olive_tied", {"overrides": {f"re:{ENDLESS}": {}}}, "takes too long to match"),
        ("olive_tied", {"tensors": with_another_head}, "lm_head differs from model.embed_tokens"),
    ],
)
def test_contradictions_are_refused(name, changes, cause, tmp_path, monkeypatch):
    if "too long" in cause:
        monkeypatch.setattr(rules, "_SECONDS", 0.2)
    with pytest.raises(ValueError, match=cause):
        weights_of(edited(name, tmp_path / "in", **changes))


@pytest.mark.parametrize(
    ("name", "beside", "cause"),
    [
        ("gptq", {"sym": False}, "sym is True in config.json, and False in the quantize_config"),
        ("gptq", {"desc_act": True}, "desc_act is False in config.json"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin', a layout"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, "both gptq and gptq_v2"),
        ("awq", {"quant_method": "awq", "q_group_size": 64}, "q_group_size is 64"),
        ("awq", {"quant_method": "awq", "version": "GEMV"}, "version is 'gemm' in config.json"),
        ("awq", {"quant_method": "awq", "version": "GEMM", "w_bit": 4}, None),
        ("gptq", {"checkpoint_format": "gptq_v2", "damp_percent": 0.1, "sym": None}, None),
    ],
)
def test_file_beside_the_config_must_agree_with_it(name, beside, cause, tmp_path):
    folder = edited(name, tmp_path / "in")
    (folder / "quantize_config.json").write_text(json.dumps(beside))
    if cause is None:
        assert not changed_modules(name, folder)
    else:
        with pytest.raises(ValueError, match=cause):
            weights_of(folder)


@pytest.mark.parametrize("whole", [False, True])
def test_rules_that_spell_out_a_name_match_as_re_does(whole):
    leaves = ("gate", "gate_proj", "experts.1.up", "experts.11.up")
    names = [
        f"{p}model.{n}.{leaf}" for p in ("", "draft.", "a_") for n in (1, 11) for leaf in leaves
    ]
    keys = [
        start + spelled + end
        for name in names
        for spelled in (name, re.escape(name))
        for start in ("", "^", ".*")
        for end in ("", "$", ".*")
    ]
    found = rules.Rules(((f"re:{key}", key) for key in keys), whole)
    found.match(names)
    match = re.fullmatch if whole else re.match
    assert all(found.of(name) == [key for key in keys if match(key, name)] for name in names)


def test_a_rule_for_each_expert_of_a_large_model():
    names = [f"model.layers.{n}.mlp.experts.{e}.up_proj" for n in range(60) for e in range(384)]
    found = rules.Rules((f"re:.*{re.escape(name)}.*", name) for name in names)
    found.match(names)
    assert all(found.of(name) == [name] for name in names)


def places_in(settings):
    for key, value in list(settings.items()):
        yield settings, key
        if isinstance(value, dict) and key != "meta":
            yield from places_in(value)


@pytest.mark.parametrize("name", ["gptq_phi3", "awq", "packed_mixed", "olive_overrides"])
def test_no_absurd_value_changes_a_weight_or_gives_a_traceback(name):
    folder = Folder(ROOT / name)
    for section, key in list(places_in(folder.config["quantization_config"])):
        right = section[key]
        for value in (
            inf,
            nan,
            -7,
            10**30,
            2**31 - 1,
            0.5,
            "32",
            "re:(",
            [[]],
            [1, 10**30],
            {"a": 1},
        ):
            section[key] = value
            try:
                assert not changed_modules(name, folder), (key, value)
            except ValueError as error:
                assert len(str(error).splitlines()) == 1  # noqa: PT017
        section[key] = right
