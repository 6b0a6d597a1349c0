"""What calibration stores, judged by transformers on tokens that it has not seen."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from blockq_kernels import dequantize
from support.evaluating import byte_tokenizer
from support.families import FAMILIES
from support.matrices import DEVICES, randn
from support.tiny_models import SPLIT, read_tensors, store, write_tensors
from vllm_blockq import evaluate
from vllm_blockq.calibration import driver, steps, writing
from vllm_blockq.calibration.fitting import LayerFit
from vllm_blockq.calibration.sensitivity import sensitivities
from vllm_blockq.calibration.writing import Author
from vllm_blockq.checkpoint.formats import open_checkpoint

IDS = torch.randint(257, (16, 64), generator=torch.Generator().manual_seed(5))
QUICK = ("llama", "gpt2", "qwen2_moe", "qwen3_5", "qwen2_5_vl")
EACH_FAMILY = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in FAMILIES
        if "transformers" not in name
    ],
)


@torch.no_grad()
def divergences(original, *folders, kind=AutoModelForCausalLM):
    models = (kind.from_pretrained(each, dtype=torch.float32) for each in (original, *folders))
    truth, *found = (m(IDS, use_cache=False).logits.flatten(0, 1).log_softmax(-1) for m in models)
    return [float(F.kl_div(logs, truth, log_target=True, reduction="batchmean")) for logs in found]


def with_related_tokens(folder):
    """As in a trained model. Inputs that are alike in all directions leave nothing to win."""
    tensors = read_tensors(folder)
    for name in filter(lambda name: name.endswith("embed_tokens.weight"), tensors):
        rows, columns = tensors[name].shape
        shared = randn(rows, 16) @ randn(16, columns, seed=1) * 0.02
        tensors[name] = (shared + 0.3 * tensors[name]).bfloat16()
    write_tensors(folder, tensors)
    return folder


def record_of(folder):
    return open_checkpoint(folder).manifest.origin.calibration


@EACH_FAMILY
def test_each_family_loses_less_in_the_same_bytes(tmp_path, calibrate, monkeypatch, name):
    """The samples are given, as a random model may write one token for ever."""
    ids = torch.randint(257, (32, 64), generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(driver, "WINDOW_TOKENS", 64)
    monkeypatch.setattr(Author, "write", lambda *_: ids)
    original = with_related_tokens(FAMILIES[name].save(tmp_path / "float"))
    byte_tokenizer().save_pretrained(original)
    plain, out = store(original), calibrate(original)
    without, loss = divergences(original, plain, out, kind=FAMILIES[name].model_class)
    assert loss < 0.9 * without
    assert record_of(out).kl_with == pytest.approx(loss, rel=0.3)
    assert open_checkpoint(out).folder.headers == open_checkpoint(plain).folder.headers


def test_the_parts_of_a_fused_layer_keep_their_own_formats(source, calibrate):
    original = with_related_tokens(source())
    options = SPLIT | {"embedding_bits": 5}
    plain, out = store(original, options), calibrate(original, **options)
    without, loss = divergences(original, plain, out)
    assert loss < 0.9 * without
    assert open_checkpoint(out).manifest.modules == open_checkpoint(plain).manifest.modules


@EACH_FAMILY
@torch.no_grad()
def test_each_family_writes_what_it_predicts_without_a_cache(tmp_path, monkeypatch, name):
    seen = []
    monkeypatch.setattr(
        writing, "_draw", lambda x, _: seen.append(x) or IDS[:3, len(seen)].tolist()
    )
    family = FAMILIES[name]
    model = family.model_class.from_pretrained(family.save(tmp_path), dtype=torch.float32)
    ids = Author(byte_tokenizer(), 301).write(model, range(3), 40, seed=0)
    expected = model(ids, use_cache=False).logits[:, :-1, :257]
    torch.testing.assert_close(torch.stack(seen, 1), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"embedding_bits": 16, "skip": ["*.0.mlp.*"]},
        {"embedding_rank": 0, "symmetric": True, "overrides": {"*.down_proj": {"block_size": 128}}},
    ],
)
def test_the_recipe_holds(source, calibrate, options):
    plain, out = store(original := source(), options), calibrate(original, **options)
    assert open_checkpoint(out).modules == open_checkpoint(plain).modules
    without, loss = divergences(original, plain, out)
    assert loss < 0.9 * without


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_each_device_loses_less(source, calibrate, family, device):
    original = with_related_tokens(source(family))
    without, loss = divergences(original, store(original), calibrate(original, device=device))
    assert loss < 0.9 * without


@pytest.mark.slow
def test_experts_fitted_together_lose_what_they_do_one_by_one(source, calibrate, monkeypatch):
    together = calibrate(original := source("qwen3_moe"), "together")
    monkeypatch.setattr("vllm_blockq.calibration.fitting._CPU_BYTES", 0)
    expected, loss = divergences(original, calibrate(original), together)
    assert loss == pytest.approx(expected, rel=0.1)


def test_each_stack_of_experts_keeps_its_format(source, calibrate):
    options = {"overrides": {"*.experts.*.down_proj": {"bits": 8}}}
    plain, out = store(original := source("qwen3_moe"), options), calibrate(original, **options)
    assert open_checkpoint(out).modules == open_checkpoint(plain).modules
    without, loss = divergences(original, plain, out)
    assert loss < 0.9 * without


def test_batches_are_weighed_together_as_alone(source, calibrate, monkeypatch):
    def compared(student, ids, seeds):
        alone = sensitivities(student, ids, seeds)
        together = sensitivities(student, [IDS[:4], *ids], [9, *seeds])
        torch.testing.assert_close(together[1:], alone, rtol=0, atol=0)
        return alone

    monkeypatch.setattr(steps, "sensitivities", compared)
    calibrate(source(), calibration_samples=16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_source_of_another_type(source, calibrate, dtype):
    tensors = read_tensors(original := source("mixtral", tied=False))
    write_tensors(original, {name: tensor.to(dtype) for name, tensor in tensors.items()})
    without, loss = divergences(original, store(original), calibrate(original))
    assert loss < 0.9 * without


def test_distilling_alone_wins(source, calibrate, monkeypatch):
    monkeypatch.setattr(LayerFit, "run", lambda *_: {})
    monkeypatch.setattr(steps, "fit_head", lambda *_: {})
    original = source()
    out = calibrate(original, bits=2, calibration_samples=128)
    without, loss = divergences(original, store(original, {"bits": 2}), out)
    assert loss < 0.95 * without


def test_an_expert_with_no_tokens_is_no_worse_on_any(source, calibrate):
    tensors = read_tensors(original := source("deepseek_v3", tied=False))
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"][3] = -100
    write_tensors(original, tensors)
    seen, model = [], AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, x: seen.append(x[0].detach()))
    model(IDS)

    def expert(weight_of):
        parts = (f"model.layers.1.mlp.experts.3.{part}_proj" for part in ("gate", "up", "down"))
        gate, up, down = (weight_of(name).float() for name in parts)
        return (F.silu(seen[0] @ gate.T) * (seen[0] @ up.T)) @ down.T

    truth = expert(lambda name: tensors[f"{name}.weight"])
    without, error = (
        (expert(lambda name, stored=stored: dequantize(stored.matrix(name))) - truth).norm()
        for stored in map(open_checkpoint, (store(original), calibrate(original)))
    )
    assert error <= without


def test_a_worse_result_is_not_stored(source, calibrate, monkeypatch, capsys):
    monkeypatch.setattr("vllm_blockq.calibration.fitting._REFIT", 30)
    plain, out = store(original := source()), calibrate(original)
    assert "won nothing" in capsys.readouterr().err
    assert not record_of(out).kept
    expected, found = read_tensors(plain), read_tensors(out)
    assert all(torch.equal(found[name], expected[name]) for name in expected if "model" in name)


def test_distilling_that_diverges_leaves_the_fitted_weights(source, calibrate, monkeypatch):
    monkeypatch.setattr("vllm_blockq.calibration.distilling._WARM_UP", torch.nan)
    without, loss = divergences(original := source(), store(original), calibrate(original))
    assert loss < 0.9 * without


def test_results_that_are_not_finite_leave_the_plain_weights(source, calibrate, monkeypatch):
    monkeypatch.setattr(steps.Steps, "check", lambda *_: [0.5, torch.nan, torch.inf])
    record = record_of(calibrate(source()))
    assert (record.kept, record.kl) == (False, 0.5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_does_not_fit_writes_packed_and_distils_from_the_host(
    source, calibrate, monkeypatch, device
):
    loaded, load = [], driver.load_model
    monkeypatch.setattr(steps, "_WRITER_SHARE", 0)
    monkeypatch.setattr(steps, "_RESIDENT_SHARE", 0)
    monkeypatch.setattr(driver, "load_model", lambda k, f, **o: loaded.append(f) or load(k, f, **o))
    out = calibrate(original := source(), device=device)
    without, loss = divergences(original, store(original), out)
    assert [checkpoint.folder.path.name for checkpoint in loaded] == ["float", "plain"]
    assert loss < 0.9 * without


def test_eval_takes_it_for_its_sources_and_the_card_has_its_loss(source, calibrate):
    out = calibrate(original := source())
    plain, calibrated = (evaluate(each, original, windows=4) for each in (store(original), out))
    assert calibrated["kl_divergence"] < plain["kl_divergence"]
    assert f"{record_of(out).kl_with:.4f}" in (out / "README.md").read_text()
