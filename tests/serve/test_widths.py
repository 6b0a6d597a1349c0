"""3, 5 and 6 bits in linear layers, experts and tables."""

import pytest
import torch

from support.inspection import DEVICE, held_weight, rounded
from support.tiny_models import VOCABULARY, save_tiny, store
from support.vllm_twins import assert_same_weights, save_twin, weights_of

pytestmark = pytest.mark.usefixtures("floats_stay_as_loaded")


@pytest.mark.parametrize("bits", [3, 5, 6])
def test_a_mixture_is_held_in_that_many_bits(load, tmp_path, log, bits):
    source = save_tiny(tmp_path / "float", "qwen2_moe", tied=False, num_hidden_layers=1)
    options = {"bits": bits, "embedding_bits": bits}
    model, floats = load(source, options | {"activation_bits": 8}), load(source, quantization=None)
    assert "8-bit activations in 5 of 5 layers." in log.text
    assert f"17 at {bits} bits in blocks of 32, with zero points; 1 at {bits} bits" in log.text
    held = weights_of(model)
    for name, weight in floats.named_parameters():
        if model.get_parameter(name).dtype == torch.uint8:
            weight = weight[:VOCABULARY]
            expected = rounded(weight, bits=bits, is_head="lm_head" in name)
            assert torch.equal(held[name][:VOCABULARY], expected), name
    table, ids = model.model.embed_tokens, torch.arange(VOCABULARY, device=DEVICE)
    assert torch.equal(table(ids), held_weight(table)[:VOCABULARY])

    stored = store(source, options)
    model = load(stored)
    twin = load(save_twin(stored, tmp_path / "twin", torch.bfloat16), quantization=None)
    assert_same_weights(model, twin)
    for name, weight in twin.named_parameters():
        if ".layers." in name and (data := model.get_parameter(name)).dtype == torch.uint8:
            # A block has a scale and a zero point, and a row of 96 columns is padded to 128.
            padded = weight.numel() * (4 / 3 if weight.shape[-1] == 96 else 1)
            assert bits < 8 * data.nbytes / padded <= bits + 0.75, name
