"""The lines that tell the user what was quantized."""

from collections import Counter
from dataclasses import replace

from torch import nn

from blockq_kernels.layout import Layout
from vllm_blockq.activations import describe_widths
from vllm_blockq.serve.layers.embedding import BlockqTableMethod
from vllm_blockq.serve.layers.linear import BlockqLinearMethod
from vllm_blockq.serve.layers.moe import BlockqExpertsMethod
from vllm_blockq.serve.layers.packed import PackedMethod, method_of
from vllm_blockq.serve.layers.split import is_split


def summarize(model: nn.Module) -> str:
    layers = [m for m in model.modules() if isinstance(method_of(m), PackedMethod)]
    methods = {layer.weight: vars(layer)["quant_method"] for layer in layers}
    tables = sum(isinstance(method, BlockqTableMethod) for method in methods.values())
    layouts = {
        matrix.data: _unfilled(matrix.layout, layer)
        for layer in layers
        for matrix in methods[layer.weight].matrices(layer)
    }
    formats = Counter(str(layout.format) for layout in layouts.values())
    float_bytes = {weight: _float_bytes(layout) for weight, layout in layouts.items()}
    splits = sum(map(is_split, layers))

    experts = 0
    for layer in model.modules():
        if isinstance(method := method_of(layer), BlockqExpertsMethod):
            held = method.experts(layer)
            experts += (count := len(held.up))
            formats[str(held.layout.up.format)] += count
            formats[str(held.layout.down.format)] += count
            float_bytes[held.up] = count * _float_bytes(held.layout.up)
            float_bytes[held.down] = count * _float_bytes(held.layout.down)

    after = sum(weight.nbytes for weight in model.parameters())
    before = sum(float_bytes.get(weight, weight.nbytes) for weight in model.parameters())
    floats = sum(
        weight.ndim > 1 and weight.is_floating_point() and not name.endswith("bias")
        for name, weight in model.named_parameters()
    )
    return (
        f"blockq: weights take {after / 1e6:.1f} MB, down from {before / 1e6:.1f} MB. "
        f"Quantized linear layers: {len(methods) - tables}"
        + (f" ({splits} split by format)" if splits else "")
        + (f", experts: {experts}" if experts else "")
        + f", tables: {tables}"
        + (" (embedding and head tied)" if len(methods) < len(layers) else "")
        + "".join(f"; {count} at {format}" for format, count in formats.most_common())
        + f". Matrices left in float: {floats}."
    )


def summarize_activations(model: nn.Module) -> str:
    methods = map(method_of, model.modules())
    widths = (m.width for m in methods if isinstance(m, BlockqLinearMethod | BlockqExpertsMethod))
    return f"blockq: {describe_widths(widths)}"


def _unfilled(layout: Layout, layer: nn.Module) -> Layout:
    """A layout without the columns that fill up a tensor-parallel shard."""
    return replace(layout, columns=vars(layer).get("input_size_per_partition", layout.columns))


def _float_bytes(layout: Layout) -> int:
    return layout.rows * layout.columns * layout.scale_dtype.itemsize
