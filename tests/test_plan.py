"""The options, and the format that they give each module."""

from itertools import permutations

import pytest

from blockq_kernels.format import Format
from vllm_blockq.modules import Module, Role
from vllm_blockq.plan import check_patterns, plan
from vllm_blockq.recipe import Recipe

DEFAULT = Format(bits=4, block_size=32, symmetric=False)
QKV = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.1.mlp.experts"
MODULES = [
    *(Module(name, Role.LINEAR) for name in (*QKV, DOWN)),
    Module("model.embed_tokens", Role.EMBEDDING),
    Module("lm_head", Role.HEAD),
    *(Module(f"{EXPERTS}.{n}.w{k}", Role.EXPERT_UP, EXPERTS) for n in "01" for k in "13"),
    *(Module(f"{EXPERTS}.{n}.w2", Role.EXPERT_DOWN, EXPERTS) for n in "01"),
]


def format_of(recipe, name, role=Role.LINEAR, tied=False):
    return plan([Module(name, role)], recipe, tied=tied)[name]


def test_defaults():
    recipe = Recipe.parse({})
    assert format_of(recipe, QKV[0]) == format_of(recipe, "wte", Role.EMBEDDING) == DEFAULT


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Format(4, 32, symmetric=True, rank=8)),
        ({"embedding_bits": 2, "embedding_rank": 32}, Format(2, 32, symmetric=True, rank=32)),
        ({"embedding_rank": 0}, DEFAULT),
        ({"bits": 6}, Format(6, 32, symmetric=True, rank=8)),
        ({"bits": 8}, Format(8, 32, symmetric=False)),
        ({"overrides": {"lm_head": {"bits": 8}}}, Format(8, 32, symmetric=False)),
    ],
)
def test_head_is_corrected_below_8_bits(options, expected):
    assert format_of(Recipe.parse(options), "lm_head", Role.HEAD) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 32}, "unknown option 'group_size'; the options are bits, block_size, "),
        ({"embedding_rank": 33}, "embedding_rank = 33: .*less than or equal to 32"),
        ({"embedding_rank": -1}, "greater than or equal to 0"),
        ({"embedding_rank": True}, "valid integer"),
        ({"bits": 7}, r"blockq\.bits = 7: the choices are .*4"),
        ({"bits": "4"}, "the choices are"),
        ({"bits": 4.0}, "the choices are"),
        ({"bits": 16}, "the choices are"),
        ({"block_size": 48}, "the choices are 16, 32, 64, 128, 256"),
        ({"embedding_bits": True}, "the choices are .*16"),
        ({"symmetric": 1}, r"blockq\.symmetric = 1: .*boolean"),
        ({"skip": "lm_head"}, r"blockq\.skip = 'lm_head': .*list"),
        ({"skip": [3]}, "string"),
        ({"overrides": {"*": 4}}, "expected a JSON object with any of bits"),
        ({"overrides": {"*": {"skip": []}}}, "the options are bits, block_size, symmetric"),
        ({"overrides": {"*": {"block_size": 8}}}, r"overrides\.\*\.block_size = 8: the choices"),
        (4, "expected a JSON object"),
    ],
)
def test_bad_option_is_refused_with_the_choices(options, message):
    with pytest.raises(ValueError, match=message):
        Recipe.parse(options)


def test_override_changes_only_what_it_names():
    recipe = Recipe.parse({"symmetric": True, "overrides": {"*.down_proj": {"block_size": 64}}})
    assert format_of(recipe, DOWN) == Format(4, 64, True)
    assert format_of(recipe, QKV[0]) == Format(4, 32, True)


def test_embedding_bits_16_leaves_only_tables_in_float():
    recipe = Recipe.parse({"embedding_bits": 16})
    assert format_of(recipe, "lm_head", Role.HEAD) is None
    assert format_of(recipe, DOWN) == DEFAULT


def test_order_never_matters():
    overrides = [("*.down_proj", {"block_size": 64}), ("*_attn.*", {"symmetric": True})]
    recipes = [
        Recipe.parse({"skip": list(skip), "overrides": dict(items)})
        for skip in permutations(["*.1.*", "lm_head"])
        for items in permutations(overrides)
    ]
    assert all(recipe == recipes[0] for recipe in recipes)
    assert format_of(recipes[0], "model.layers.1.mlp.down_proj") is None


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("model.layers.3.mlp.gate", None),
        ("model.layers.3.block_sparse_moe.router.layer", None),
        ("model.layers.0.self_attn.v_router", None),
        ("model.visual.blocks.0.attn.qkv", None),
        ("vision_tower.encoder.layers.0.mlp.fc1", None),
        ("multi_modal_projector.linear_1", None),
        ("visual_tokenizer.head.0", None),
        ("whisper_encoder.layers.0.fc1", None),
        ("vit_merger.linear_1", None),
        ("apm.layers.0.fc1", None),
        ("score", None),
        ("classifier.out_proj", None),
        ("bert.pooler.dense", None),
        ("model.layers.3.mlp.gate_proj", DEFAULT),
        ("language_model.model.layers.0.mlp.up_proj", DEFAULT),
    ],
)
def test_routers_towers_and_pooling_heads_stay_in_float(module, expected):
    assert format_of(Recipe.parse({}), module) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["down_proj"]}, "'down_proj' in the blockq option skip matches no module"),
        ({"skip": ["LM_HEAD"]}, "matches no module"),
        ({"overrides": {"*norm": {}}}, "matches no quantized module"),
        ({"skip": [DOWN], "overrides": {DOWN: {}}}, "matches no quantized module"),
        ({"overrides": {"*.mlp.*": {}, "*down*": {}}}, f"both match {DOWN}"),
    ],
)
def test_useless_or_overlapping_patterns_are_refused(options, message):
    recipe = Recipe.parse(options)
    with pytest.raises(ValueError, match=message):
        check_patterns(recipe, plan(MODULES, recipe, tied=False), ["model.norm"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["*.k_proj"]}, "split a layer that vLLM fuses: .*k_proj gets float"),
        ({"skip": ["*.1.w1"]}, r"split a layer of experts: .*1\.w1 gets float"),
        ({"skip": ["*.w2"]}, r"split a layer of experts: .*0\.w2 gets float"),
        ({"overrides": {"*.w3": {"bits": 8}}}, r"split a layer of experts: .*0\.w3 gets 8 bits"),
        ({"skip": ["lm_head"]}, "split a tied table: .*lm_head gets float"),
    ],
)
def test_patterns_may_not_split_what_runs_as_one(options, message):
    with pytest.raises(ValueError, match=message):
        plan(MODULES, Recipe.parse(options), tied=True)


def test_parts_of_a_fused_layer_may_differ():
    overrides = {"*.k_proj": {"block_size": 64, "symmetric": True}, "*.v_proj": {"bits": 8}}
    formats = plan(MODULES, Recipe.parse({"bits": 3, "overrides": overrides}), tied=False)
    expected = [Format(3, 32, False), Format(3, 64, True), Format(8, 32, False)]
    assert [formats[name] for name in QKV] == expected


@pytest.mark.parametrize("tied", [True, False])
def test_a_layer_at_a_time_gives_the_plan_of_the_whole(tied):
    recipe = Recipe.parse({"overrides": {"*.w2": {"bits": 8}}, "skip": ["*.down_proj"]})
    whole, by_layer = plan(MODULES, recipe, tied=tied), {}
    for group in {module.group for module in MODULES}:
        by_layer |= plan([m for m in MODULES if m.group == group], recipe, tied=tied)
    assert by_layer == whole
    assert (whole["model.embed_tokens"] == whole["lm_head"]) == tied
    assert (whole[f"{EXPERTS}.1.w1"].bits, whole[f"{EXPERTS}.1.w2"].bits) == (4, 8)
