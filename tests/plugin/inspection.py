"""Looking inside a loaded vLLM model."""

import torch

from blockq_kernels import PackedMatrix, dequantize, quantize, unpack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rounded(weight, **format):
    """What a float weight should come to."""
    return dequantize(quantize(weight.to(DEVICE).flatten(0, -2), **format)).view(weight.shape)


def held_weight(layer):
    return dequantize(unpack(layer.quant_method.matrix(layer)))


def held_experts(layer):
    """The gate and up matrices of each expert as a checkpoint fuses them, and the down matrices."""
    experts = layer.quant_method.experts(layer)
    up, down = (
        torch.stack([dequantize(unpack(PackedMatrix(data, layout))) for data in stack])
        for stack, layout in ((experts.up, experts.layout.up), (experts.down, experts.layout.down))
    )
    gated = experts.layout.activation.gated
    return torch.cat([up[:, ::2], up[:, 1::2]], dim=1) if gated else up, down


def packed_layers(model):
    return {
        name: layer
        for name, layer in model.named_modules()
        if getattr(getattr(layer, "weight", None), "dtype", None) == torch.uint8
    }


def float_matrices(model):
    return [name for name, w in model.named_parameters() if w.ndim > 1 and w.is_floating_point()]


def weight_bytes(model):
    storages = [weight.untyped_storage() for weight in model.parameters()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
