"""What `quantize_checkpoint` stores, against the model that transformers holds."""

import json
from fnmatch import fnmatchcase

import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from blockq_kernels import dequantize, embedding, linear, pack, quantize
from blockq_kernels.format import Format
from support.decoding import decode, matrix_in
from support.ort_runner import run_operator
from support.tiny_models import (
    REAL_MODEL,
    read_tensors,
    save_as,
    save_tiny,
    tiny_model,
    write_tensors,
)
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.recipe import Recipe

TABLE = "model.embed_tokens"
ONE_LAYER = {"num_hidden_layers": 1}
ROUTED = {"num_local_experts": 2, "num_experts_per_tok": 1}


def convert(source, name="out", **options):
    return open_checkpoint(quantize_checkpoint(source, source.parent / name, Recipe.parse(options)))


def assert_holds(checkpoint, model, prefix=""):
    """Another matrix, or this one the wrong way round, would be off by 1.4."""
    for name in checkpoint.manifest.modules:
        original = matrix_in(model, prefix + name).float()
        assert (decode(checkpoint, name) - original).norm() < 0.1 * original.norm(), name


def assert_same_tensors(first, second):
    """Placeholders aside, which take the source's names."""
    held = [{n: h for n, h in c.folder.headers.items() if h.nbytes} for c in (first, second)]
    assert held[0] == held[1]
    for name in held[0]:
        assert torch.equal(first.folder.read(name), second.folder.read(name)), name


@pytest.mark.parametrize(
    ("family", "tied", "settings", "float_matrices"),
    [
        ("llama", True, {}, []),
        ("phi", False, {}, []),
        ("gpt2", True, {}, ["*.wpe.weight"]),
        ("opt", True, {"max_position_embeddings": 299}, ["*.embed_positions.weight"]),
        ("mixtral", False, {}, ["*.gate.weight"]),
        ("granitemoe", True, {}, ["*.router.layer.weight"]),
        ("qwen2_moe", True, {}, ["*.gate.weight", "*.shared_expert_gate.weight"]),
        ("llama4_text", False, ROUTED | {"intermediate_size": 64}, ["*.router.weight"]),
    ],
)
def test_every_matrix_is_stored_with_a_row_for_each_output(
    tmp_path, family, tied, settings, float_matrices
):
    model = tiny_model(family, tied, **ONE_LAYER, **settings)
    model.save_pretrained(tmp_path / "float")
    checkpoint = convert(tmp_path / "float")
    assert_holds(checkpoint, model)
    assert (checkpoint.manifest.tied_table is not None) == tied

    source = read_tensors(tmp_path / "float")
    assert all(torch.equal(checkpoint.folder.read(n), source[n]) for n in checkpoint.floats)
    left = sorted(name for name in checkpoint.floats if source[name].ndim > 1)
    assert len(left) == len(float_matrices)
    assert all(map(fnmatchcase, left, float_matrices))
    stored = sum(module.rows * module.columns for module in checkpoint.manifest.modules.values())
    assert (
        stored + sum(source[name].numel() for name in checkpoint.floats) == model.num_parameters()
    )


def test_stacked_separate_and_sharded_sources_give_one_checkpoint(tmp_path):
    model = tiny_model("qwen3_moe", **ONE_LAYER)
    model.save_pretrained(tmp_path / "separate")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False, max_shard_size=100_000)
    assert "experts.gate_up_proj" in next((tmp_path / "stacked").glob("*.index.json")).read_text()
    sharded = quantize_checkpoint(tmp_path / "stacked", tmp_path / "shards", shard_bytes=50_000)
    assert_same_tensors(convert(tmp_path / "separate"), open_checkpoint(sharded))

    index = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 3
    assert all(index[n] == index[n.replace("scales", "qweight")] for n in index if "proj.s" in n)


def test_a_tower_stays_in_float_and_transposed_stacks_are_turned(tmp_path):
    from transformers import Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

    sizes = {"hidden_size": 64, "intermediate_size": 32}
    text = {"vocab_size": 99, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 64}
    text |= {"num_key_value_heads": 1, "num_experts": 2, "moe_intermediate_size": 48}
    vision = {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": []}
    config = Qwen3VLMoeConfig(text_config=sizes | text, vision_config=sizes | vision)
    torch.manual_seed(0)
    model = Qwen3VLMoeForConditionalGeneration(config)
    model.save_pretrained(source := tmp_path / "float", save_original_format=False)
    tensors = read_tensors(source)
    write_tensors(source, {n: t.mT.contiguous() if t.ndim == 3 else t for n, t in tensors.items()})
    checkpoint = convert(source)
    assert_holds(checkpoint, model)
    assert sum(".experts." in name for name in checkpoint.manifest.modules) == 6
    assert {name for name in tensors if ".visual." in name} <= checkpoint.floats.keys()


def test_experts_with_biases_are_refused_outside_gpt_oss(tmp_path):
    auto, family = AutoModelForTokenClassification, "openai_privacy_filter"
    source = save_as(tmp_path / "float", auto, family, **ONE_LAYER, **ROUTED)
    with pytest.raises(ValueError, match=r"cannot store the experts in model\.layers\.0\.mlp\.exp"):
        convert(source)
    assert "model.layers.0.mlp.experts.down_proj" in convert(source, skip=["*.experts.*"]).floats


def test_a_checkpoint_of_the_base_model_loses_only_its_masks(tmp_path):
    model = tiny_model("gpt2", **ONE_LAYER)
    model.save_pretrained(source := tmp_path / "float")
    tensors = {name.removeprefix("transformer."): t for name, t in read_tensors(source).items()}
    write_tensors(source, tensors | {"h.0.attn.bias": torch.ones(1, 1, 256, 256)})
    checkpoint = convert(source)
    assert_holds(checkpoint, model, "transformer.")
    assert checkpoint.manifest.tied_table == "wte"
    assert "h.0.attn.bias" not in checkpoint.floats
    assert "h.0.attn.c_attn.bias" in checkpoint.floats


@pytest.fixture
def llama(tmp_path):
    return save_tiny(tmp_path / "float", **ONE_LAYER)


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_table_is_stored_once_under_the_embeddings_name(llama, keeps_embedding):
    expected, tensors = convert(llama, "expected"), read_tensors(llama)
    tensors["lm_head.weight"] = tensors[f"{TABLE}.weight"].clone()
    if not keeps_embedding:
        del tensors[f"{TABLE}.weight"]
    write_tensors(llama, tensors)
    assert_same_tensors(checkpoint := convert(llama), expected)
    assert checkpoint.manifest == expected.manifest


def test_a_different_head_unties_the_model(llama, caplog):
    tensors = read_tensors(llama)
    write_tensors(llama, tensors | {"lm_head.weight": -tensors[f"{TABLE}.weight"]})
    checkpoint = convert(llama)
    assert "both tables are kept" in caplog.text
    assert checkpoint.manifest.tied_table is None
    assert checkpoint.folder.config["tie_word_embeddings"] is False
    assert [checkpoint.manifest.modules[name].format.rank for name in (TABLE, "lm_head")] == [8, 8]


def test_patterns_go_by_the_sources_names(tmp_path):
    source = save_tiny(tmp_path / "float", "granitemoe")
    overrides = {"*.0.*.output_linear": {"bits": 8}}
    checkpoint = convert(source, skip=["*.1.*_linear"], overrides=overrides, embedding_bits=16)
    modules, experts = checkpoint.manifest.modules, "model.layers.0.block_sparse_moe.experts"
    assert modules[f"{experts}.5.down_proj"].format == Format(8, 32, False)
    assert modules[f"{experts}.5.up_proj"].format == Format(4, 32, False)
    assert "model.layers.1.block_sparse_moe.input_linear.weight" in checkpoint.floats
    assert checkpoint.manifest.tied_table == TABLE
    assert f"{TABLE}.weight" in checkpoint.floats


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["*.q_proj"]}, "split a layer that vLLM fuses"),
        ({"skip": ["*.shared_expert.up_proj"]}, "split a layer that vLLM fuses"),
        ({"skip": ["*.experts.1.*"]}, "split a layer of experts"),
        ({"skip": ["*.experts.*.down_proj"]}, "split a layer of experts"),
        ({"skip": ["lm_head"]}, "split a tied table"),
        ({"skip": ["*.qkv_proj"]}, "matches no module"),
        ({"overrides": {"*.mlp.gate": {"bits": 8}}}, "matches no quantized module"),
        ({"overrides": {"*.o_proj": {"bits": 8}, "*.o_*": {"bits": 2}}}, "both match"),
    ],
)
def test_patterns_are_refused_as_when_loading(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        convert(save_tiny(tmp_path / "float", "qwen2_moe", **ONE_LAYER), **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "norm", "module", "offset"),
    [
        ("llama", "input_layernorm", "self_attn.v_proj", 0),
        ("mixtral", "post_attention_layernorm", "block_sparse_moe.experts.1.w3", 0),
        ("gemma2", "pre_feedforward_layernorm", "mlp.up_proj", 1),
    ],
)
def test_columns_with_a_large_gain_are_kept_best(tmp_path, family, norm, module, offset):
    source = save_tiny(tmp_path / "float", family, **ONE_LAYER)
    gain = torch.tensor([1.0, 0.125, 0.125, 0.125]).repeat(32)
    stored_gain = {f"model.layers.0.{norm}.weight": (gain - offset).bfloat16()}
    write_tensors(source, tensors := read_tensors(source) | stored_gain)
    weight = tensors[f"model.layers.0.{module}.weight"]
    weighted = decode(convert(source), f"model.layers.0.{module}") - weight
    unweighted = dequantize(quantize(weight)).float() - weight
    assert (weighted * gain).norm() < 0.95 * (unweighted * gain).norm()


@pytest.mark.parametrize(
    "options",
    [{}, {"bits": 8, "symmetric": True}, {"bits": 2, "embedding_bits": 2, "block_size": 16}],
)
def test_onnxruntime_takes_the_stored_bytes(tmp_path, options):
    """In float32, as its CPU provider has no bfloat16."""
    model = tiny_model("granitemoe", **ONE_LAYER, **ROUTED)
    model.float().save_pretrained(tmp_path / "float")
    checkpoint = convert(tmp_path / "float", embedding_rank=0, **options)
    generator = torch.Generator().manual_seed(0)
    assert len(checkpoint.manifest.modules) == 11
    for name, module in checkpoint.manifest.modules.items():
        codes, scales = (checkpoint.folder.read(f"{name}.{s}") for s in ("qweight", "scales"))
        zeros = None if module.format.symmetric else checkpoint.folder.read(f"{name}.qzeros")
        shared = {"scales": scales, "zero_points": zeros}
        format = {"bits": module.format.bits, "block_size": module.format.block_size}
        packed = pack(checkpoint.matrix(name))

        x = torch.randn(3, module.columns, generator=generator)
        inputs = {"a": x, "b": codes.view(*scales.shape, -1), **shared}
        product = run_operator("MatMulNBits", inputs, K=module.columns, N=module.rows, **format)
        torch.testing.assert_close(linear(x, packed), product)

        ids = torch.arange(module.rows)
        inputs = {"data": codes, "indices": ids, **shared}
        rows = run_operator("GatherBlockQuantized", inputs, **format)
        assert torch.equal(embedding(ids, packed), rows[:, : module.columns])


@pytest.mark.gpu
def test_a_gpu_quantizes_as_well_as_a_cpu(tmp_path):
    model = tiny_model("granitemoe")
    model.save_pretrained(tmp_path / "float")
    out = quantize_checkpoint(tmp_path / "float", tmp_path / "gpu", device="cuda")
    on_gpu, on_cpu = open_checkpoint(out), convert(tmp_path / "float")
    assert on_gpu.manifest == on_cpu.manifest
    for name in on_cpu.manifest.modules:
        errors = [(decode(c, name) - matrix_in(model, name)).norm() for c in (on_gpu, on_cpu)]
        assert errors[0].item() == pytest.approx(errors[1].item(), rel=0.02), name


@pytest.mark.slow
def test_a_real_model_keeps_its_chat_template_in_80_megabytes(tmp_path):
    out = quantize_checkpoint(REAL_MODEL, tmp_path / "out")
    assert (out / "model.safetensors").stat().st_size < 80e6
    chat = [{"role": "user", "content": "Hello"}]
    ours, theirs = (AutoTokenizer.from_pretrained(model) for model in (out, REAL_MODEL))
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


def test_a_missing_buffer_is_refused(tmp_path):
    source, bias = save_tiny(tmp_path / "float", "deepseek_v3"), "gate.e_score_correction_bias"
    write_tensors(source, {n: t for n, t in read_tensors(source).items() if not n.endswith(bias)})
    with pytest.raises(ValueError, match=f"lacks the tensor .*{bias}"):
        convert(source)
