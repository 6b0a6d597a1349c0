"""`blockq quantize` never asks vLLM, and must still make the plan of online quantization."""

from functools import partial

import pytest
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from vllm.model_executor.model_loader import get_model

from support.families import FAMILIES
from support.tiny_models import (
    EXPERTS,
    read_tensors,
    save_as,
    save_tiny,
    store,
    write_tensors,
)
from vllm_blockq.checkpoint.formats import open_checkpoint

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

MIXED = {"skip": ["*.o_proj"], "overrides": {"model.layers.1.*.down_proj": {"bits": 8}}}
GRANITE_STACKS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


@pytest.fixture
def agreed_plan(as_worker):
    """Check that both hosts give each of a checkpoint's matrices one format, and return those."""

    def agreed_plan(source, options=None, **arguments):
        with as_worker(source, options, **arguments) as config:
            get_model(vllm_config=config)
        online = dict(as_stored(config.quant_config.load.plan))
        manifest = open_checkpoint(store(source, options)).manifest
        offline = {name: module.format for name, module in manifest.modules.items()}
        if manifest.tied_table and "lm_head" in online:
            offline["lm_head"] = offline[manifest.tied_table]
        # What a host does not list, it leaves in float.
        matrices = [
            n.removesuffix(".weight") for n, t in read_tensors(source).items() if t.ndim > 1
        ]
        floats = dict.fromkeys([*matrices, *online, *offline])
        assert floats | online == floats | offline
        assert sum(map(bool, online.values())) > 5
        return floats | online

    return agreed_plan


def as_stored(plan):
    """`blockq quantize` stores a stack of experts as one matrix for each."""
    for name, format in plan.items():
        parent, _, leaf = name.rpartition(".")
        if "moe" in parent and leaf in GRANITE_STACKS:
            for projection in GRANITE_STACKS[leaf]:
                yield from ((f"{parent}.experts.{n}.{projection}", format) for n in range(EXPERTS))
        elif parent.endswith(".experts"):  # gpt-oss's
            count = FAMILIES["gpt_oss"].settings["num_local_experts"]
            yield from ((f"{parent}.{n}.{leaf}", format) for n in range(count))
        else:
            yield name, format


def layouts(model):
    methods = {name: getattr(layer, "quant_method", None) for name, layer in model.named_modules()}
    return {name: method.layout for name, method in methods.items() if hasattr(method, "layout")}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(agreed_plan, tmp_path, name):
    family = FAMILIES[name]
    source = family.save(tmp_path / "float")
    agreed_plan(source, model_impl=family.implementation, skip_tokenizer_init=not family.vision)


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("qwen2_moe", False, MIXED),
        ("mixtral", False, {"skip": ["*.0.*.experts.*"], "overrides": {"*.w2": {"bits": 8}}}),
        ("gpt2", True, {"skip": ["*.h.1.mlp.*"]}),
        ("granitemoe", True, {"skip": ["*.1.*_linear"]}),
        ("gpt_neox", False, {"embedding_bits": 8}),
        ("opt", True, {"symmetric": True}),
    ],
)
@pytest.mark.usefixtures("floats_stay_as_loaded")  # the CUDA build cannot repack experts on a CPU
def test_options_and_the_layouts_that_they_load_to(
    agreed_plan, load, tmp_path, family, tied, options
):
    source = save_tiny(tmp_path / "float", family, tied)
    agreed_plan(source, options)
    expected = layouts(load(source, options))
    assert len(expected) > 5
    assert layouts(load(tmp_path / "float-stored", quantization=None)) == expected


def test_classifier(agreed_plan, tmp_path):
    source = save_as(tmp_path / "float", AutoModelForSequenceClassification, "qwen3", tied=False)
    assert agreed_plan(source, runner="pooling")["score"] is None


@pytest.mark.parametrize(
    "auto", [AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification]
)
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_encoders(agreed_plan, load, tmp_path, family, auto):
    source = save_as(tmp_path / "float", auto, family)
    skipped = next(
        name.removesuffix(".weight")
        for name in read_tensors(source)
        if name.endswith(("1.intermediate.dense.weight", "1.mlp.Wi.weight"))
    )
    options = {"skip": [skipped]}
    assert agreed_plan(source, options, runner="pooling")[skipped] is None
    expected = layouts(load(source, options, runner="pooling"))
    assert len(expected) == 8
    assert layouts(load(tmp_path / "float-stored", runner="pooling")) == expected


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "bert"])
@pytest.mark.parametrize("head", [[], ["lm_head"]])
@pytest.mark.parametrize("bits", [8, None])
def test_tied_classifier_may_name_lm_head(agreed_plan, tmp_path, family, head, bits):
    source = save_as(tmp_path / "float", AutoModelForSequenceClassification, family)
    table = "bert.embeddings.word_embeddings" if family == "bert" else "model.embed_tokens"
    names = [table, *head]
    options = {"overrides": {n: {"bits": bits} for n in names}} if bits else {"skip": names}
    format = agreed_plan(source, options, runner="pooling")[table]
    assert (format and format.bits) == bits


def test_tied_classifier_may_not_name_lm_head_alone(load, tmp_path):
    source = save_as(tmp_path / "float", AutoModelForSequenceClassification, "qwen3")
    for host in (store, partial(load, runner="pooling")):
        with pytest.raises(ValueError, match=r"split a tied table.*call a tied head lm_head"):
            host(source, {"skip": ["lm_head"]})


def test_tied_config_with_a_different_stored_head(agreed_plan, tmp_path):
    tensors = read_tensors(source := save_tiny(tmp_path / "float"))
    write_tensors(
        source, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}
    )
    plan = agreed_plan(source)
    assert plan["model.embed_tokens"].rank == plan["lm_head"].rank == 8
