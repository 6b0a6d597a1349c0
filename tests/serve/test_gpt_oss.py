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
from support.tiny_models import read_tensors, store, write_tensors
from support.vllm_twins import assert_same_bytes

FAMILY, EXPERTS = FAMILIES["gpt_oss"], "model.layers.1.mlp.experts"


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


@pytest.mark.parametrize("save", [FAMILY.save, save_gpt_oss])
def test_a_reload_brings_the_new_experts(as_worker, load, tmp_path, save):
    old, new = save(tmp_path / "old"), save(tmp_path / "new")
    write_tensors(
        new, {n: t.flip(0) if "experts" in n else t for n, t in read_tensors(new).items()}
    )
    with as_worker(old) as config:
        model = get_model(vllm_config=config)
        reload_weights(config, model, None, str(new), True)
    assert_same_bytes(model, load(new))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("down_proj_bias", lambda _: None, r"missing .*down_proj\.bias"),
        ("gate_up_proj", lambda stack: stack[1:], r"missing .*7\.gate_proj"),
        ("gate_up_proj_bias", lambda stack: stack[:, 2:], r"shape \[190\], and config.json"),
        ("down_proj", lambda stack: torch.cat([stack, stack]), "no place for it"),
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
