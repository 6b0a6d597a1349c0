"""The line that tells the user what was quantized."""

from collections import Counter

from torch import nn

from vllm_blockq.layers.embedding import BlockqTableMethod
from vllm_blockq.layers.packed import PackedMethod


def summarize(model: nn.Module) -> str:
    layers = [m for m in model.modules() if isinstance(vars(m).get("quant_method"), PackedMethod)]
    methods = {layer.weight: vars(layer)["quant_method"] for layer in layers}
    before = after = tables = floats = 0
    for weight in model.parameters():
        after += weight.nbytes
        if method := methods.get(weight):
            before += method.layout.rows * method.layout.columns * method.layout.dtype.itemsize
            tables += isinstance(method, BlockqTableMethod)
        else:
            before += weight.nbytes
            floats += weight.ndim > 1
    formats = Counter(method.format for method in methods.values())
    return (
        f"blockq: weights take {after / 1e6:.1f} MB, down from {before / 1e6:.1f} MB. "
        f"Quantized linear layers: {len(methods) - tables}, tables: {tables}"
        + (" (embedding and head tied)" if len(methods) < len(layers) else "")
        + "".join(f"; {count} at {format}" for format, count in formats.most_common())
        + f". Matrices left in float: {floats}."
    )
