"""Other tools' checkpoints, converted. The judge is each tool's own log-probabilities."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from blockq_kernels import dequantize, quantize
from blockq_kernels.bitstream import join_bytes
from support.foreign import (
    FLOAT_TABLE,
    NAMES,
    ROOT,
    as_first_saved,
    as_later_olive,
    divergence,
    edited,
    prompt_of,
    sharded,
    with_filler_biases,
)
from support.tiny_models import edit_config, read_tensors, save_tiny, write_tensors
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.cli.inspect import inspect
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.recipe import Recipe

OUT = "model.layers.1.self_attn.o_proj"
EXACT = 1e-4  # the tools ran in float16


def convert(folder, tmp_path, options=FLOAT_TABLE):
    return quantize_checkpoint(folder, tmp_path / "converted", Recipe.parse(options))


@torch.no_grad()
def assert_gives_the_tools_answers(name, converted):
    model = AutoModelForCausalLM.from_pretrained(converted, dtype=torch.float32)
    assert divergence(name, model(prompt_of(name)[None]).logits[0].log_softmax(-1)) < EXACT


def weight_of(folder, module):
    return dequantize(open_checkpoint(folder).matrix(module).to(dtype=torch.float32))


@pytest.mark.parametrize("name", NAMES)
def test_converted_checkpoint_gives_the_tools_answers(name, tmp_path):
    assert_gives_the_tools_answers(name, convert(ROOT / name, tmp_path))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("olive_tied", as_later_olive),
        ("olive_overrides", as_later_olive),
        ("gptq_v2", with_filler_biases),
        ("gptq_moe", with_filler_biases),
        ("gptq", lambda t: [t.pop(key) for key in list(t) if key.endswith("g_idx")]),
        ("gptq", lambda t: [t[key].zero_() for key in t if key.endswith("g_idx")]),
        ("gptq", lambda t: t.update({key: t[key][:0] for key in t if key.endswith("g_idx")})),
    ],
)
def test_other_releases_of_the_tools(name, change, tmp_path):
    assert_gives_the_tools_answers(name, convert(edited(name, tmp_path / "in", change), tmp_path))


def test_quantized_router_becomes_floats(tmp_path):
    router, expert = "model.layers.0.mlp.gate", "model.layers.0.mlp.experts.0.up_proj"

    def take_four_rows_of_an_expert(tensors):
        del tensors[f"{router}.weight"]
        tensors[f"{router}.weight_shape"] = torch.tensor([4, 64])
        for suffix, rows in {"packed": 4, "scale": 4, "zero_point": 1}.items():
            tensors[f"{router}.weight_{suffix}"] = tensors[f"{expert}.weight_{suffix}"][:rows]

    folder = edited("packed_moe", tmp_path / "in", take_four_rows_of_an_expert, ignore=["lm_head"])
    model = AutoModelForCausalLM.from_pretrained(convert(folder, tmp_path), dtype=torch.float32)
    assert torch.equal(model.get_submodule(router).weight, weight_of(folder, expert)[:4])


@pytest.mark.parametrize("name", ["gptq", "awq"])
@pytest.mark.parametrize("saved", [as_first_saved, sharded])
def test_other_arrangements_of_files(name, saved, tmp_path):
    assert_gives_the_tools_answers(name, convert(saved(name, tmp_path / "in"), tmp_path))


def test_static_groups_need_no_group_index(tmp_path):
    folder = edited("gptq", tmp_path / "in", **without("g_idx"), desc_act=True, static_groups=True)
    assert torch.equal(weight_of(folder, OUT), weight_of(ROOT / "gptq", OUT))


def test_other_spellings_that_compressed_tensors_reads(tmp_path):
    def respell(config):
        groups = config["quantization_config"]["config_groups"]
        for weights in (group["weights"] for group in groups.values()):
            weights.update(type="INT", strategy=weights["strategy"].upper())
            if "block_structure" in weights:
                weights["block_structure"] = "16x32"
        groups["in_float"] = {"targets": ["re:.*norm"], "weights": None}
        ordered = {"num_bits": 8, "group_size": 32, "actorder": "group"}  # and fits the tables
        groups["ordered"] = {"targets": ["re:.*gate$"], "weights": ordered}

    folder = edited("packed_mixed", tmp_path / "in", config=respell)
    assert_gives_the_tools_answers("packed_mixed", convert(folder, tmp_path))


def test_file_beside_the_config_adds_what_that_leaves_out(tmp_path):
    folder = edited("gptq_v2", tmp_path / "in")
    layout = {"format": "gptq_v2", "checkpoint_format": "gptq_v2"}
    edit_config(folder, lambda config: [config["quantization_config"].pop(key) for key in layout])
    (folder / "quantize_config.json").write_text(json.dumps(layout))
    assert_gives_the_tools_answers("gptq_v2", convert(folder, tmp_path))


def test_file_beside_a_float_model_says_nothing(tmp_path):
    folder = save_tiny(tmp_path / "in", num_hidden_layers=1)
    (folder / "quantize_config.json").write_text('{"bits": 3}')
    assert open_checkpoint(convert(folder, tmp_path, {"bits": 8})).manifest.options["bits"] == 8


def test_several_files_need_an_index(tmp_path):
    (sharded("gptq", tmp_path / "in") / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"neither .* which of model-00001"):
        convert(tmp_path / "in", tmp_path)


def test_float_table_takes_our_options_and_is_stored_once(tmp_path):
    manifest = open_checkpoint(convert(ROOT / "gptq", tmp_path, {"embedding_rank": 3})).manifest
    assert manifest.tied_table == "model.embed_tokens"
    assert manifest.modules[manifest.tied_table].format.rank == 3
    assert "lm_head" not in manifest.modules


def test_options_cannot_reach_the_layers(tmp_path, caplog):
    with pytest.raises(ValueError, match=r"'\*\.o_proj' matches no float embedding or head"):
        convert(ROOT / "awq", tmp_path, {"skip": ["*.o_proj"]})
    convert(ROOT / "olive_tied", tmp_path, {"bits": 8})
    assert "the options have no effect" in caplog.text


@pytest.mark.parametrize(
    ("options", "is_told"),
    [({"bits": 4}, True), ({"symmetric": True}, True), ({"symmetric": False}, False)],
)
def test_a_format_that_the_layers_do_not_get_is_pointed_out(tmp_path, caplog, options, is_told):
    convert(ROOT / "gptq", tmp_path, options)
    assert ("own codes stay as they are" in caplog.text) == is_told


def test_inspect_counts_the_stored_bytes(capsys):
    inspect(str(ROOT / "gptq_act_order"), as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["quant_method"] == "gptq"
    assert report["bytes"] == sum(t.nbytes for t in read_tensors(ROOT / "gptq_act_order").values())
    modules = {m["name"]: (m["bits"], m["symmetric"], m["column_order"]) for m in report["modules"]}
    assert modules[OUT] == (4, False, True)
    assert modules["model.layers.0.mlp.down_proj"] == (2, True, True)
    assert modules["lm_head"][0] == 8
    assert "model.layers.1.mlp.down_proj.weight" in [each["name"] for each in report["floats"]]


def words(values, bits, dtype=torch.int32):
    return join_bytes(values.to(torch.uint8).contiguous(), bits).view(dtype)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("quantizer", ["gptqmodel:7.6.0", None])
@pytest.mark.parametrize(("columns", "size"), [(176, 48), (1040, 512), (80, 80)])
def test_gptq_with_odd_groups_and_zero_points_of_0(bits, quantizer, columns, size, tmp_path):
    generator, groups = torch.Generator().manual_seed(0), -(-columns // size)
    codes = torch.randint(1 << bits, (32, columns), generator=generator)
    zeros = torch.randint(3, (groups, 32), generator=generator)
    scales = torch.randn(groups, 32, generator=generator).half()
    index = torch.randperm(columns, generator=generator) // size
    ones = words(torch.ones_like(zeros), bits)
    less_one = words(zeros, bits) - ones if quantizer else words((zeros - 1) % (1 << bits), bits)
    parts = {"qweight": words(codes, bits).T, "qzeros": less_one, "scales": scales, "g_idx": index}
    tensors = {f"{OUT}.{suffix}": tensor for suffix, tensor in parts.items()}
    meta = {"quantizer": [quantizer]}
    dynamic = {OUT: {"bits": bits, "group_size": size, "sym": False, "desc_act": True}}
    folder = edited(
        "gptq", tmp_path / "in", lambda stored: stored.update(tensors), meta=meta, dynamic=dynamic
    )
    assert torch.equal(weight_of(folder, OUT), (codes - zeros[index].T) * scales[index].T.float())


def test_olive_with_one_scale_for_a_tensor(tmp_path):
    scale, zero = torch.full((1, 1), 0.5), torch.full((1, 1), 3, dtype=torch.uint8)
    tensors = {f"{OUT}.scales": scale, f"{OUT}.qzeros": zero}
    overrides = {r"re:.*\.1\..*o_proj": {"group_size": 0, "symmetric": False, "bits": None}}
    folder = edited("olive_tied", tmp_path / "in", lambda t: t.update(tensors), overrides=overrides)
    low_codes = read_tensors(folder)[f"{OUT}.qweight"].int() & 15
    assert torch.equal(weight_of(folder, OUT)[:, ::2], (low_codes - 3) / 2)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_olive_with_stacks_of_experts(family, tmp_path):
    """No release writes these yet, so they are made here, in the layout of Olive's source."""
    folder = save_tiny(tmp_path / "in", family, num_hidden_layers=1, intermediate_size=96)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    tensors = {name: weight.clone() for name, weight in model.named_parameters()}
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            matrix = quantize(tensors.pop(name).flatten(0, 1), bits=8 if "down" in name else 4)
            stack.copy_(dequantize(matrix).view_as(stack))
            parts = matrix.codes.flatten(1), matrix.scales, matrix.zero_points
            for suffix, part in zip(("qweight", "scales", "qzeros"), parts, strict=True):
                tensors[f"{name}_{suffix}"] = part.unflatten(0, stack.shape[:2])
    write_tensors(folder, tensors)
    settings = {"quant_method": "olive", "bits": 4, "symmetric": False, "group_size": 32}
    settings["overrides"] = {"re:.*down_proj": {"bits": 8}}
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    ours = AutoModelForCausalLM.from_pretrained(convert(folder, tmp_path), dtype=torch.float32)
    ids = torch.arange(20)[None]
    torch.testing.assert_close(ours(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def scheme(weights=(), **others):
    group = {"weights": {"num_bits": 4, "group_size": 32, **dict(weights)}, **others}
    return {"config_groups": {"group_0": group}}


def setting(suffix, change):
    return {"tensors": lambda t: t.update({f"{OUT}.{suffix}": change(t.get(f"{OUT}.{suffix}"))})}


def without(suffix):
    return {"tensors": lambda tensors: tensors.pop(f"{OUT}.{suffix}")}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq", {"bits": 1}, "codes of 1 bits"),
        ("gptq", {"bits": 3}, "give 3 bits, and its qweight has 256 bits for the 64 columns"),
        ("gptq", setting("qzeros", lambda t: t[:, :6]), r"its qzeros is .* shape \[2, 6\]"),
        ("gptq", {"dynamic": {OUT: {"bits": 9}}}, "o_proj exactly: it has codes of 9 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin', a layout"),
        ("gptq", {"is_marlin_format": True}, "prepacked marlin"),
        ("gptq", {"rotation": "hadamard"}, "a rotation"),
        ("gptq", {"quant_method": "hqq"}, "already quantized with hqq"),
        ("gptq", {"meta": 7}, "its meta is 7"),
        ("gptq_v2", setting("qzeros", torch.Tensor.half), "fractional zero points"),
        ("gptq", setting("g_idx", lambda t: t * 2), "g_idx does not give each group 32"),
        ("gptq", setting("g_idx", lambda t: torch.arange(64) // 8), "each group 32"),
        ("gptq", setting("scales", lambda t: t / 0), "o_proj exactly: its scales hold NaN"),
        ("gptq", setting("lora_A", lambda _: torch.ones(2)), "unknown tensor .*o_proj.lora_A"),
        ("gptq", setting("bias", lambda _: torch.ones(64)), "unknown tensor .*o_proj.bias"),
        ("gptq_act_order", without("g_idx"), "o_proj exactly: .* order .* no g_idx"),
        ("gptq_act_order", setting("g_idx", torch.zeros_like), "order .* no g_idx"),
        ("packed_act_order", without("weight_g_idx"), "order .* no weight_g_idx"),
        ("gptq", without("qweight"), "o_proj exactly: it lacks the tensor qweight"),
        ("gptq", {"config": lambda c: c.update(model_type="new")}, "know the model_type 'new'"),
        ("gptq", {"config": lambda c: c.update(intermediate_size=64)}, "config.json implies"),
        ("awq", {"version": "gemv"}, "'gemv', a layout"),
        ("awq", {"bits": 8}, "codes of 8 bits"),
        ("awq", setting("act.scales", lambda _: torch.ones(64)), "a scaled activation"),
        ("packed", scheme({"type": "float", "group_size": 64}), "neither NVFP4 nor MXFP4"),
        ("packed", scheme({"num_bits": 1}), "codes of 1 bits"),
        ("packed", scheme({"num_bits": 3}), "none of the config_groups .* fit"),
        ("packed", scheme({"group_size": 16}), "none of the config_groups .* fit"),
        ("packed", scheme({"symmetric": False}), "lacks the tensor weight_zero_point"),
        ("packed", {"format": "marlin-24"}, "'marlin-24', a layout"),
        ("packed", {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("packed", {"quant_method": "gptq", "format": None, "bits": 4}, "holds no qweight tensor"),
        ("olive_tied", setting("qweight", lambda t: t.view(torch.int32)), "must be torch.uint8"),
        ("olive_tied", {"symmetric": False}, "lacks the tensor qzeros"),
        ("olive_tied", {"overrides": {"re:(": {}}}, "no regular expression"),
        ("olive_tied", {"group_size": 8}, "groups of 8"),
    ],
)
def test_refusals_name_their_cause(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        convert(edited(name, tmp_path / "in", **changes), tmp_path)
    assert not (tmp_path / "converted").exists()
