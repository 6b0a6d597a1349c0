"""gpt-oss's experts in vLLM's layers, from BF16, from MXFP4 and from a stored checkpoint."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from support.families import FAMILIES
from support.fp4 import decoded_by_transformers, save_gpt_oss
from support.inspection import DEVICE, float_matrices, round_matrices
from support.matrices import randn
from support.tiny_models import edit_config, read_tensors, store, write_tensors
from support.vllm_twins import assert_same_bytes

FAMILY, EXPERTS = FAMILIES["gpt_oss"], "model.layers.1.mlp.experts"
SKIPPED = {"skip": ["*.experts.*"]}


def from_floats(folder):
    model = AutoModelForCausalLM.from_pretrained(FAMILY.save(folder))
    round_matrices(model, FAMILY.stays_float)
    return folder, model


def from_mxfp4(folder):
    return save_gpt_oss(folder), decoded_by_transformers(folder)


def converted(folder):
    return store(save_gpt_oss(folder)), decoded_by_transformers(folder)


@pytest.mark.parametrize("make", [from_floats, from_mxfp4, converted])
def test_a_layer_of_experts_agrees_with_transformers(as_worker, tmp_path, make):
    folder, theirs = make(tmp_path / "in")
    x = randn(20, 128, dtype=torch.bfloat16)
    with as_worker(folder) as config:
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            model.model.layers[0].mlp(x.to(DEVICE))  # vLLM tells the layers by the order of calls
            found = model.model.layers[1].mlp(x.to(DEVICE)).cpu()
    expected = theirs.float().model.layers[1].mlp(x.float()[None])[0][0]
    assert (found - expected).norm() < torch.finfo(x.dtype).eps * expected.norm()
    assert all(map(FAMILY.stays_float, float_matrices(model)))
    layouts = [m.quant_method.layout for m in model.modules() if hasattr(m, "w13_weight")]
    kinds = {matrix.format.kind for layout in layouts for matrix in (layout.up, layout.down)}
    assert kinds == {"int" if make is from_floats else "mxfp4"}


def with_usual_activation(folder):
    edit_config(FAMILY.save(folder), lambda config: config.pop("swiglu_limit"))
    return folder


@pytest.mark.parametrize(
    ("save", "options"), [(FAMILY.save, {}), (save_gpt_oss, {}), (with_usual_activation, SKIPPED)]
)
@pytest.mark.usefixtures("floats_stay_as_loaded")
def test_a_reload_brings_every_new_tensor(as_worker, load, tmp_path, save, options):
    old, new = save(tmp_path / "old"), save(tmp_path / "new")
    write_tensors(new, {name: tensor.flip(0) for name, tensor in read_tensors(new).items()})
    with as_worker(old, options) as config:
        model = get_model(vllm_config=config)
        reload_weights(config, model, None, str(new), True)
    assert_same_bytes(model, load(new, options))


def test_a_reload_that_lacks_a_bias_is_refused(as_worker, tmp_path):
    old, new = save_gpt_oss(tmp_path / "old"), save_gpt_oss(tmp_path / "new")
    lacking = f"{EXPERTS}.down_proj_bias"
    write_tensors(new, {name: t for name, t in read_tensors(new).items() if name != lacking})
    with as_worker(old) as config:
        model = get_model(vllm_config=config)
        with pytest.raises(ValueError, match=f"missing {lacking}"):
            reload_weights(config, model, None, str(new), True)


@pytest.mark.usefixtures("floats_stay_as_loaded")
def test_float_experts_are_those_that_vllm_loads(load, tmp_path):
    folder = with_usual_activation(tmp_path)
    ours, theirs = load(folder, SKIPPED), load(folder, quantization=None)
    names = [
        name for name, _ in theirs.named_parameters() if ".experts." in name or "sinks" in name
    ]
    assert len(names) >= 10
    assert all(ours.get_parameter(name).equal(theirs.get_parameter(name)) for name in names)


def test_float_experts_with_another_limit_are_refused(load, tmp_path):
    with pytest.raises(ValueError, match=r"with a swiglu_limit of 7\.0"):
        load(FAMILY.save(tmp_path), SKIPPED)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("down_proj_bias", lambda _: None, r"missing .*down_proj\.bias"),
        ("gate_up_proj", lambda stack: stack[1:], r"shape \[7, 128, 192\], and config.json"),
        ("gate_up_proj_bias", lambda stack: stack[0, 0], r"shape \[\], and config.json"),
        ("down_proj", lambda stack: torch.cat([stack, stack]), r"implies \[8, 96, 128\]"),
        ("stray", lambda _: torch.ones(8, 4), "no place for it"),
    ],
)
def test_experts_that_do_not_fit_are_refused(load, tmp_path, name, change, cause):
    tensors = read_tensors(FAMILY.save(tmp_path))
    if (new := change(tensors.pop(f"{EXPERTS}.{name}", None))) is not None:
        tensors[f"{EXPERTS}.{name}"] = new.contiguous()
    write_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)
