"""Looking inside a loaded vLLM model."""

import torch
from transformers.pytorch_utils import Conv1D

from blockq_kernels import PackedMatrix, dequantize, quantize, unpack
from blockq_kernels.format import Format
from blockq_kernels.quantizers.matrix import quantize_to

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def quantized(weight, is_head=False, bits=4, block_size=32, symmetric=False):
    """What a float weight should come to. A tied table counts as a head."""
    if is_head and bits < 8:
        return quantize_to(weight.to(DEVICE), Format(bits, block_size, True, rank=8))
    return quantize(weight.to(DEVICE).flatten(0, -2), bits, block_size, symmetric)


def rounded(weight, **format):
    return dequantize(quantized(weight, **format)).view(weight.shape)


def round_matrices(model, stays_float, **format):
    """Give a transformers model the weights that blockq should hold, and return them by name."""
    head = model.get_output_embeddings().weight
    is_tied = head is model.get_input_embeddings().weight
    matrices = {}
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not stays_float(name):
            module = model.get_submodule(name.rpartition(".")[0])
            is_head = weight is head or (is_tied and isinstance(module, torch.nn.Embedding))
            is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            matrix = matrices[name] = weight.mT if is_transposed else weight
            matrix.copy_(rounded(matrix.contiguous(), is_head=is_head, **format))
    return matrices


def held_weight(layer):
    return torch.cat([dequantize(unpack(each)) for each in layer.quant_method.matrices(layer)])


def held_experts(layer):
    """The gate and up matrices of each expert as a checkpoint fuses them, and the down matrices."""
    experts = layer.quant_method.experts(layer)
    up, down = (
        torch.stack([dequantize(unpack(PackedMatrix(data, layout))) for data in stack])
        for stack, layout in ((experts.up, experts.layout.up), (experts.down, experts.layout.down))
    )
    gated = experts.layout.epilogue.gated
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
