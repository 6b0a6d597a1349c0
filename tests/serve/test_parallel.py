"""Each rank's share of a model, loaded in turn on one device, with no engine.

The judge of who holds what is vLLM's own loading of the same weights in float, on the same rank.
"""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
from vllm.distributed import get_ep_group, get_pp_group, get_tp_group, model_parallel_is_initialized
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import utils

from support import foreign, fp4, fp8
from support.families import FAMILIES
from support.inspection import DEVICE, packed_layers, rounded
from support.matrices import DEVICES, randn
from support.tiny_models import SPLIT, read_tensors, save_tiny, store, tiny_config, write_tensors
from support.vllm_twins import assert_same_bytes, assert_same_weights, save_twin, weights_of

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("floats_stay_as_loaded")

TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
PIPELINE = {"pipeline_parallel_size": 2}
SPLITS = {"tensor": TENSOR, "expert": EXPERT, "pipeline": PIPELINE}
# Each splits or loads its weights in a way of its own.
DENSE = ["llama", "phi3", "gemma2", "gpt2", "gpt_neox", "qwen3_5", "granite_hybrid", "qwen2_5_vl"]
DENSE += ["phi3-transformers", "gemma3-transformers"]
ROUTED = ["qwen2_moe", "deepseek_v3", "qwen2_moe-transformers"]
CASES = [*product(DENSE, ["tensor", "pipeline"]), *product(ROUTED, SPLITS)]
CASES.remove(("granite_hybrid", "pipeline"))  # vLLM cannot load its stages in float either


@pytest.fixture
def load_ranks(as_worker, load):
    """Loading sends nothing between ranks, so one process can pass for each of them."""

    def load_ranks(folder, options=None, **arguments):
        is_pipeline = "pipeline_parallel_size" in arguments
        with nullcontext() if model_parallel_is_initialized() else as_worker(folder):
            groups = [get_pp_group()] if is_pipeline else [get_tp_group(), get_ep_group()]
        count = arguments["pipeline_parallel_size" if is_pipeline else "tensor_parallel_size"]
        arguments |= {"distributed_executor_backend": "mp"}  # so that vLLM does not count the GPUs
        models = []
        with pytest.MonkeyPatch.context() as patch:
            for rank in range(count):
                place = {"world_size": count, "ranks": [*range(count)]}
                for name, value in (place | {"rank": rank, "rank_in_group": rank}).items():
                    for group in groups:
                        patch.setattr(group, name, value)
                utils._model_to_pp_missing_layer_names.clear()  # keyed on ids, which get reused
                models.append(load(folder, options, **arguments))
        return models

    return load_ranks


@pytest.fixture
def load_as_twins(load_ranks, tmp_path):
    def load_as_twins(folder, options=None, dtype="bfloat16", **arguments):
        twin = save_twin(folder, tmp_path / "twin", getattr(torch, dtype))
        models = load_ranks(folder, options, dtype=dtype, **arguments)
        twins = load_ranks(twin, quantization=None, dtype=dtype, **arguments)
        for model, its_twin in zip(models, twins, strict=True):
            assert_same_weights(model, its_twin)
        return models

    return load_as_twins


@slow
@pytest.mark.parametrize(("family", "split"), CASES)
def test_families(load_ranks, load_as_twins, tmp_path, log, family, split):
    family = FAMILIES[family]
    arguments = SPLITS[split] | {"model_impl": family.implementation}
    source = family.save(tmp_path / "float")
    load_as_twins(store(source), **arguments)
    assert "held in float" not in log.text
    floats = load_ranks(source, quantization=None, **arguments)
    for model, its_floats in zip(load_ranks(source, **arguments), floats, strict=True):
        assert_quantizes_its_shard(model, its_floats)


def assert_quantizes_its_shard(model, floats):
    """Blocks start where the shard does. Tables are quantized whole, and have their own tests."""
    held, bytes_of = weights_of(model), dict(model.named_parameters(remove_duplicate=False))
    assert packed_layers(model)
    for name, weight in floats.named_parameters():
        is_table = isinstance(floats.get_submodule(name.rpartition(".")[0]), VocabParallelEmbedding)
        if not is_table and ".W_U" not in name:  # which vLLM computes from the rounded kv_b_proj
            is_packed = bytes_of[name].dtype == torch.uint8
            assert torch.equal(held[name], rounded(weight) if is_packed else weight), name


@slow
@pytest.mark.parametrize(
    "name",
    ["gptq_act_order", "gptq_2_bits", "awq", "packed_act_order", "autoround_moe", "autoround_odd"],
)
def test_foreign_checkpoints(load_as_twins, name):
    load_as_twins(foreign.ROOT / name, foreign.FLOAT_TABLE, "float16", **TENSOR)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("split", ["tensor", pytest.param("expert", marks=slow)])
def test_fp4_checkpoints(load_as_twins, tmp_path, kind, split):
    source = fp4.with_random_codes(save_tiny(tmp_path / "in", "qwen3_moe"), kind)
    load_as_twins(source, foreign.FLOAT_TABLE, **SPLITS[split])


@slow
def test_eight_ranks_share_two_kv_heads(load_as_twins, tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    load_as_twins(store(save_tiny(tmp_path / "float", **heads)), tensor_parallel_size=8)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=slow)])
def test_parts_of_several_formats_with_a_shared_kv_head(load_ranks, load_as_twins, tmp_path, ranks):
    source = save_tiny(tmp_path / "float", num_attention_heads=4, attention_bias=True)
    split = {"tensor_parallel_size": ranks}
    stored = load_as_twins(store(source, SPLIT), **split)
    for models in zip(stored, load_ranks(source, SPLIT, **split), strict=True):
        for model in models:
            layer = model.model.layers[0].self_attn.qkv_proj
            layouts = [matrix.layout for matrix in layer.quant_method.matrices(layer)]
            assert [(w.rows, w.format.bits) for w in layouts] == [(256 // ranks + 64, 3), (64, 8)]


@slow
def test_rank_without_an_expert_is_refused(load_ranks, tmp_path):
    folder = save_tiny(tmp_path, "qwen2_moe", num_experts=1, num_experts_per_tok=1)
    with pytest.raises(ValueError, match=r"more ranks than experts.*Leave out --enable-expert-par"):
        load_ranks(folder, **EXPERT, model_impl="transformers")


@slow
@pytest.mark.parametrize("source", ["float", "head stored again", "stored", "gptq"])
@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_last_stage_holds_the_first_stages_table(load_ranks, tmp_path, source, implementation):
    folder = foreign.ROOT / source if source == "gptq" else save_tiny(tmp_path / "float")
    if source == "head stored again":
        tensors = read_tensors(folder)
        head = tensors["model.embed_tokens.weight"].clone()
        write_tensors(folder, tensors | {"lm_head.weight": head})
    elif source == "stored":
        folder = store(folder)
    first, last = load_ranks(folder, **PIPELINE, model_impl=implementation)
    lookup, head = first.model.embed_tokens, last.lm_head
    assert head.quant_method.layout == lookup.quant_method.layout
    assert head.quant_method.layout.format.rank == 8
    assert torch.equal(head.weight, lookup.weight)
    tables = [m for m in packed_layers(last).values() if hasattr(m, "shard_indices")]
    assert {table.weight.data_ptr() for table in tables} == {head.weight.data_ptr()}


def test_stages_check_patterns_together(load_ranks, tmp_path, monkeypatch):
    """With no safetensors to list the modules. The first load tells what each stage would send."""
    tiny_config("llama", architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    arguments = PIPELINE | {"load_format": "dummy"}
    sent = {}

    def record(gathered, names, group):
        sent[get_pp_group().rank_in_group] = names
        gathered[:] = names, {"model.norm": None}

    def replay(gathered, names, group):
        assert names.keys() == sent[get_pp_group().rank_in_group].keys()
        gathered[:] = (sent | {get_pp_group().rank_in_group: names}).values()

    monkeypatch.setattr(torch.distributed, "all_gather_object", record)
    load_ranks(tmp_path, {"skip": ["model.norm"]}, **arguments)
    monkeypatch.setattr(torch.distributed, "all_gather_object", replay)
    options = {"overrides": {"model.layers.1.mlp.down_proj": {"bits": 8}}}
    _, last = load_ranks(tmp_path, options, **arguments)
    assert last.model.layers[1].mlp.down_proj.quant_method.layout.format.bits == 8
    with pytest.raises(ValueError, match=r"'model.layers.2.\*' .* matches no module"):
        load_ranks(tmp_path, {"skip": ["model.layers.2.*"]}, **arguments)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", ["odd", *(pytest.param(c, marks=slow) for c in ("reordered", "3 bits", "dealt"))]
)
def test_ranks_results_make_up_the_whole(load, load_ranks, tmp_path, case, device):
    """In float16, whose rounding of each rank's result is all that may differ."""
    if device != DEVICE:
        pytest.skip(f"vLLM loads onto the {DEVICE} here")
    folder = foreign.ROOT / ("gptq_odd_moe" if case == "3 bits" else "gptq_moe")
    split = EXPERT if case == "dealt" else TENSOR
    if case in ("odd", "dealt"):
        odd = {"moe_intermediate_size": 74, "shared_expert_intermediate_size": 206}
        source = save_tiny(
            tmp_path / "float", "qwen2_moe", num_hidden_layers=1, num_experts=5, **odd
        )
        folder = store(source, {"block_size": 128})
    whole, ranks = load(folder, dtype="float16"), load_ranks(folder, dtype="float16", **split)
    checked = []
    for name, layer in whole.named_modules():
        if check := next((c for kind, c in CHECKS.items() if isinstance(layer, kind)), None):
            for tokens in (1, 19, 300):
                check(layer, [model.get_submodule(name) for model in ranks], tokens)
            checked.append(check)
    assert set(checked) == set(CHECKS.values())


def check_row_shards(layer, shards, tokens):
    x = inputs(tokens, layer.input_size)
    parts = [apply(shard, own) for shard, own in zip(shards, x.chunk(2, -1), strict=True)]
    assert_adds_up(parts, apply(layer, x))


def check_column_shards(layer, shards, tokens):
    """A KV head that both ranks hold must give both the same results."""
    x = inputs(tokens, layer.input_size)
    wholes = apply(layer, x).split(layer.output_partition_sizes, -1)
    for rank, shard in enumerate(shards):
        parts = apply(shard, x).split(shard.output_partition_sizes, -1)
        for part, whole in zip(parts, wholes, strict=True):
            assert_adds_up([part], whole if part.shape == whole.shape else whole.chunk(2, -1)[rank])


def check_table_shards(layer, shards, tokens):
    x, rows = inputs(tokens, layer.embedding_dim), layer.org_vocab_size
    logits = torch.cat([apply(shard, x) for shard in shards], -1)
    assert_adds_up([logits[:, :rows]], apply(layer, x)[:, :rows])

    def every_row(table):
        ids = torch.arange(table.shard_indices.num_org_elements, device=DEVICE)
        return table.quant_method.embedding(table, ids)

    assert torch.equal(torch.cat([every_row(shard) for shard in shards]), every_row(layer))


def check_expert_shards(layer, shards, tokens):
    x = inputs(tokens, layer.hidden_size)
    weights, ids = randn(tokens, layer.global_num_experts, device=DEVICE).softmax(-1).topk(2)
    whole, *parts = (
        each.quant_method.apply(each, x, weights, ids.int(), None, None)
        for each in (layer, *shards)
    )
    assert_adds_up(parts, whole)


CHECKS = {
    RowParallelLinear: check_row_shards,
    ColumnParallelLinear: check_column_shards,
    VocabParallelEmbedding: check_table_shards,
    RoutedExperts: check_expert_shards,
}


def inputs(tokens, columns):
    return randn(tokens, columns, dtype=torch.float16, device=DEVICE, seed=tokens)


def apply(layer, x):
    return layer.quant_method.apply(layer, x)


def assert_adds_up(parts, whole):
    """Each result is rounded to one part in 2**11, and an expert's activations are too."""
    largest = max(each.abs().max().item() for each in (*parts, whole))
    total = torch.stack(parts).float().sum(0)
    torch.testing.assert_close(total, whole.float(), rtol=0, atol=2**-9 * largest)


@pytest.mark.parametrize(
    "split", [pytest.param(split, marks=() if split == "expert" else slow) for split in SPLITS]
)
def test_fp8_is_split_like_its_float_model(load_ranks, tmp_path, split):
    coded = fp8.in_fp8(save_tiny(tmp_path / "float", "qwen3_moe"))
    twin = save_twin(coded, tmp_path / "twin", torch.bfloat16)
    ranks = zip(*(load_ranks(folder, **SPLITS[split]) for folder in (coded, twin)), strict=True)
    for model, its_twin in ranks:
        assert packed_layers(model)
        assert_same_bytes(model, its_twin)
