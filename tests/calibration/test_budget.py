"""`--target-size`: the choice of formats, and the measure that it goes by."""

import itertools
import os
import random
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from blockq_kernels import dequantize
from blockq_kernels.format import Format
from blockq_kernels.quantizers.feedback import Feedback
from blockq_kernels.quantizers.matrix import quantize_to
from support.matrices import randn
from support.tiny_models import read_tensors, store, write_tensors
from vllm_blockq import evaluate
from vllm_blockq.calibration import harm, steps
from vllm_blockq.calibration.budget import Budget, least_harm
from vllm_blockq.calibration.student import Student
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.report import describe
from vllm_blockq.convert.checkpoint_source import CheckpointSource
from vllm_blockq.convert.forecast import Forecast
from vllm_blockq.recipe import Recipe

slow = pytest.mark.slow
FEW = {"calibrate": False, "calibration_samples": 16}


def bytes_in(folder):
    return sum(tensor.nbytes for tensor in read_tensors(folder).values())


def budget_for(folder, size, **options):
    source = CheckpointSource(open_checkpoint(folder), trust_remote_code=False)
    return Budget(source, Recipe(**options), size), Forecast(source)


def made_up_harms(budget, seed=0):
    chance = random.Random(seed)
    weights = {name: chance.lognormvariate(0, 1) for name in budget.candidates}
    return {
        name: {
            f: weights[name] * f.block_size**0.3 * (1 + f.symmetric / 4) / 4**f.bits
            for f in formats
        }
        for name, formats in budget.candidates.items()
    }


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_finds_what_trying_all_does(seed):
    chance = random.Random(seed)
    groups = [[(chance.randrange(100), chance.random()) for _ in range(3)] for _ in range(5)]
    spare, least = chance.randrange(250), sum(min(group)[0] for group in groups)
    fitting = (
        each for each in itertools.product(*groups) if sum(s for s, _ in each) <= least + spare
    )
    best = min(fitting, key=lambda each: sum(loss for _, loss in each))
    assert [g[n] for g, n in zip(groups, least_harm(groups, spare), strict=True)] == list(best)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen2_moe", marks=slow)])
def test_a_plan_is_within_a_percent_of_any_size_and_never_over(source, family):
    folder = source(family, num_hidden_layers=4)
    default = bytes_in(store(folder))
    for seed, share in enumerate((0.7, 0.9, 1.0, 1.3, 1.7)):
        budget, forecast = budget_for(folder, size := int(share * default))
        assert (
            0.99 * size <= forecast.total_bytes(budget.spend(made_up_harms(budget, seed))) <= size
        )
    budget, _ = budget_for(folder, 10**15)
    assert {f.bits for f in budget.spend(made_up_harms(budget)).values() if f} == {8}


def test_the_options_hold(source):
    overrides = {"*.1.*.o_proj": {"bits": 8}, "*.1.*.v_proj": {"bits": 8}}
    options = {"skip": ["*.0.mlp.*"], "overrides": overrides, "block_size": 64, "embedding_bits": 8}
    budget, _ = budget_for(source(), 315_000, **options)
    formats = budget.spend(made_up_harms(budget))
    assert formats["model.layers.0.mlp.down_proj"] is None
    assert (
        formats["model.layers.1.self_attn.o_proj"].bits == formats["model.embed_tokens"].bits == 8
    )
    q, k, v = (formats[f"model.layers.1.self_attn.{part}_proj"] for part in "qkv")
    assert q == k
    assert q.bits < v.bits == 8
    assert {f.block_size for name, f in formats.items() if f} == {64}
    assert min(f.bits for f in formats.values() if f) < 4


def test_a_module_that_no_sample_reaches_keeps_the_recipes_format(source):
    budget, _ = budget_for(source(), 150_000)
    harms = made_up_harms(budget)
    del harms[name := "model.layers.0.mlp.down_proj"]
    assert budget.spend(harms)[name] == Format(4, 32, False)


def test_a_size_that_cannot_be_met_is_refused_at_once_with_the_least(source, calibrate, cache):
    with pytest.raises(ValueError, match="does not fit in 50,000 bytes") as refusal:
        calibrate(folder := source(), target_size="50kB")
    assert not cache.exists()
    least = round(float(re.search(r"--target-size ([\d.]+)MB", str(refusal.value))[1]) * 10**6)
    budget_for(folder, least)
    with pytest.raises(ValueError, match="does not fit"):
        budget_for(folder, least - 10_000)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"target_size": "large"}, "target_size = 'large'"),
        ({"target_size": "18 GX"}, "target_size = '18 GX'"),
        ({"target_size": "1,500MB"}, "write a size such as"),
        ({"target_size": "4bit"}, "write a size such as"),
        ({"target_size": "18GB or so"}, "write a size such as"),
        ({"dry_run": True, "calibration_data": os.devnull}, "null"),
        ({"target_size": "1MB", "bits": 4}, "Leave out --bits"),
    ],
)
def test_bad_flags_are_refused(source, calibrate, flags, cause):
    with pytest.raises(ValueError, match=cause):
        calibrate(source(), **flags)


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("gpt2", False), ("mixtral", False)])
@torch.no_grad()
def test_the_measure_foretells_what_rounding_one_matrix_loses(source, monkeypatch, family, tied):
    """Without error feedback, against the divergence that transformers' model then has."""
    monkeypatch.setattr(harm._Fisher, "add_inputs", lambda *_: None)
    folder, format = source(family, tied, num_hidden_layers=1), Format(4, 64, False)
    model, taken = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for _ in "ab")
    student = Student(taken, torch.device("cpu"))
    student.take(checkpoint := open_checkpoint(store(folder)))
    ids = torch.randint(256, (32, 64), generator=torch.Generator().manual_seed(0))
    student.model.require_faithful(ids[:2])
    harms = harm.HarmMeter(student, dict.fromkeys(checkpoint.modules, (format,))).measure(
        ids.split(4)
    )

    expected = model(ids).logits.log_softmax(-1)
    for part, slots in student.slots.items():
        layers = "transformer.h" if family == "gpt2" else "model.layers"
        for slot in slots:
            parameter = model.get_parameter(f"{layers}.{part}." * (part >= 0) + slot.parameter)
            original, matrices = parameter.clone(), slot.upright(parameter)
            matrices.copy_(
                dequantize(quantize_to(matrices.flatten(0, 1), format)).view(matrices.shape)
            )
            lost = (expected.exp() * (expected - model(ids).logits.log_softmax(-1))).sum(-1).mean()
            parameter.copy_(original)
            if family != "mixtral" or "experts" in slot.name:  # it foresees no change of route
                assert harms[slot.name][format] == pytest.approx(float(lost), rel=0.15), slot.name


@pytest.mark.parametrize("shared", [0, 1, 3])
def test_the_measure_foretells_what_error_feedback_leaves(shared):
    """The inputs have `shared` times as much in a few common directions as in their own."""
    x = randn(4096, 256) + shared * randn(4096, 16, seed=1) @ randn(16, 256, seed=2) / 4
    weight, format, hessian = randn(64, 256, seed=3), Format(4, 32, False), x.T @ x
    fisher = harm._Fisher(weight[None])
    fisher.add_gradient(hessian.diagonal().sqrt().expand(64, -1))
    fisher.add_inputs(x, torch.ones(len(x), 1))
    error = dequantize(Feedback(hessian).quantize(weight, format, torch.float32)) - weight
    lost = float((error @ hessian * error).sum() / 2)
    assert fisher.harms([format])[format] == pytest.approx(lost, rel=0.1)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=slow)])
def test_the_checkpoint_fits_and_has_the_formats_of_the_dry_run(
    source, calibrate, cache, tmp_path, family
):
    size = bytes_in(store(folder := source(family)))
    foretold = calibrate(folder, target_size=size, dry_run=True, **FEW)
    assert not (tmp_path / "out").exists()
    assert not list(cache.iterdir())
    written = describe(open_checkpoint(out := calibrate(folder, target_size=size, **FEW)))
    assert 0.99 * size <= bytes_in(out) <= size
    assert sorted(foretold["modules"], key=str) == sorted(written["modules"], key=str)
    assert written["origin"]["calibration"]["target_size"] == size


@slow
def test_bytes_go_where_they_matter(source, calibrate):
    """The first layer is all but cut off, so its bytes are better spent on the second."""
    tensors = read_tensors(folder := source())
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.0.{name}.weight"] *= 0.001
    write_tensors(folder, tensors)
    uniform = calibrate(folder, "uniform")
    sized = calibrate(folder, "sized", target_size=bytes_in(uniform))
    assert open_checkpoint(sized).modules["model.layers.0.mlp.up_proj"].format.bits == 2
    before, after = (evaluate(each, folder)["kl_divergence"] for each in (uniform, sized))
    assert after < before / 2


@slow
def test_a_stopped_run_does_not_measure_again(source, calibrate, monkeypatch):
    expected = read_tensors(calibrate(folder := source(), "whole", target_size="200kB", **FEW))
    with monkeypatch.context() as patch:
        patch.delattr(steps.Steps, "fit")
        with pytest.raises(AttributeError):
            calibrate(folder, target_size="200kB", **FEW)
    monkeypatch.delattr(harm.HarmMeter, "measure")
    found = read_tensors(calibrate(folder, target_size="200kB", **FEW))
    assert all(torch.equal(found[name], expected[name]) for name in expected)
