"""A quantized checkpoint's twin has the same weights in float, for vLLM to load by itself."""

import json

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from blockq_kernels import dequantize
from support.inspection import held_experts, held_weight
from support.tiny_models import write_tensors
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.serve.layers.packed import PackedMethod


def save_twin(folder, twin, dtype):
    checkpoint = open_checkpoint(folder)
    config = checkpoint.folder.config
    tensors = {name: checkpoint.folder.read(name) for name in checkpoint.floats}
    for name in checkpoint.manifest.modules:
        weight = dequantize(checkpoint.matrix(name).to(dtype=dtype))
        is_sideways = config["model_type"] == "gpt2" and ".c_" in name
        tensors[f"{name}.weight"] = weight.T.contiguous() if is_sideways else weight
    twin.mkdir(exist_ok=True)
    write_tensors(twin, tensors)
    (twin / "config.json").write_text(json.dumps(checkpoint.config))
    return twin


def weights_of(model):
    """Each parameter as the floats that it stands for."""
    held = dict(model.named_parameters(remove_duplicate=False))
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, RoutedExperts) and layer.w2_weight.dtype == torch.uint8:
            held[f"{name}.w13_weight"], held[f"{name}.w2_weight"] = _experts(layer)
        elif isinstance(vars(layer).get("quant_method"), PackedMethod):
            held[f"{name}.weight"] = _matrix(layer)
    return held


def assert_same_weights(model, twin):
    held = weights_of(model)
    for name, weight in twin.named_parameters():
        assert torch.equal(held[name], weight), name


def assert_same_bytes(model, other):
    weights, others = dict(model.named_parameters()), dict(other.named_parameters())
    assert weights.keys() == others.keys()
    assert [name for name in weights if not torch.equal(weights[name], others[name])] == []


def _matrix(layer):
    weight = held_weight(layer)
    if shard := getattr(layer, "shard_indices", None):
        weight[shard.num_org_elements :] = 0  # padding gets the correction's mean
    if (inputs := getattr(layer, "input_columns", None)) is not None:
        plain = weight.new_zeros(len(weight), layer.input_size_per_partition)
        return plain.index_add(1, inputs, weight)
    return weight


def _experts(layer):
    """Without the channels that only fill up a shard, whose down columns are zeros."""
    up, down = held_experts(layer)
    is_real = down.flatten(0, 1).any(0)
    return up[:, is_real.repeat(up.shape[1] // len(is_real))], down[..., is_real]
