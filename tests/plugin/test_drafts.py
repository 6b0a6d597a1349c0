"""Draft models, which vLLM builds beside their target."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.model_loader import get_model

from plugin.checkpoints import read_tensors, save_tiny, write_tensors
from plugin.inspection import float_matrices, packed_layers


@pytest.fixture(scope="module")
def target(load, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("target"))
    load(folder)  # for the process group
    return folder


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    """Like the published drafts, it stores no table and borrows its target's."""
    folder = save_tiny(tmp_path_factory.mktemp("eagle"), tied=False, num_hidden_layers=1)
    layers = {
        name.removeprefix("model."): weight
        for name, weight in read_tensors(folder).items()
        if "layers" in name and "input_layernorm" not in name
    }
    write_tensors(folder, layers | {"fc.weight": torch.ones(128, 256, dtype=torch.bfloat16)})
    return {"method": "eagle", "model": str(folder), "num_speculative_tokens": 2}


def build(config, model_config=None):
    with set_current_vllm_config(config):
        return get_model(vllm_config=config, model_config=model_config)


def test_draft_stays_in_float(configure, target, eagle):
    config = configure(target, {"skip": ["*.1.mlp.down_proj"]}, speculative_config=dict(eagle))
    model = build(config)
    draft = build(config, config.speculative_config.draft_model_config)
    assert len(packed_layers(model)) == 9
    assert not packed_layers(draft)
    assert "model.embed_tokens.weight" in float_matrices(draft)
    assert not any(weight.is_meta for weight in draft.parameters())


def test_mtp_draft_that_inherits_blockq_stays_in_float(configure, target, eagle):
    config = configure(target, speculative_config=dict(eagle))
    build(config)
    config.speculative_config.method = "mtp"
    config.speculative_config.draft_model_config.quantization = "blockq"
    with set_current_vllm_config(config):
        layer = ReplicatedLinear(64, 64, quant_config=config.quant_config, prefix="mtp.fc")
    assert type(layer.quant_method) is UnquantizedLinearMethod


@pytest.mark.parametrize("quantization", ["blockq", None])
def test_draft_that_asks_for_blockq_is_refused(configure, target, eagle, quantization):
    speculation = eagle | {"quantization": "blockq"}
    config = configure(target, quantization=quantization, speculative_config=speculation)
    build(config)
    with pytest.raises(ValueError, match="cannot quantize the eagle draft"):
        build(config, config.speculative_config.draft_model_config)


@pytest.mark.parametrize("speculates", [False, True])
def test_target_built_again_from_one_config_is_quantized(configure, target, eagle, speculates):
    config = configure(target, speculative_config=dict(eagle) if speculates else None)
    models = [build(config)]
    config.compilation_config.static_forward_context.clear()
    models.append(build(config))
    assert [float_matrices(model) for model in models] == [[], []]
