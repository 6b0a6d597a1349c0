"""Fused linear layers whose parts differ in format.

Each run of like neighbours is a matrix and a GEMM of its own, so no part grows to another's width.
The first is the layer's `weight`, and the others are `weight_1` and so on.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method

from blockq_kernels import PackedMatrix, QuantizedMatrix, linear
from blockq_kernels.quantizers.matrix import quantize_to
from vllm_blockq.serve.layers.linear import BlockqLinearMethod, StoredLinearMethod
from vllm_blockq.serve.layers.packed import method_of
from vllm_blockq.serve.sharding import ShardMap


@register_weight_loader_v2_supported_method
class SplitLinearMethod(BlockqLinearMethod):
    def matrices(self, layer: nn.Module) -> list[PackedMatrix]:
        return [PackedMatrix(getattr(layer, name), layout) for name, layout in self.layouts.items()]

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        matrices, bits = self.matrices(layer), self.layout.activation_bits
        x, heights = x.to(self.layout.scale_dtype), [each.layout.rows for each in matrices]
        biases = [None] * len(heights) if bias is None else bias.split(heights)
        pairs = zip(matrices, biases, strict=True)
        return torch.cat([linear(x, each, own, activation_bits=bits) for each, own in pairs], -1)

    def _quantized(self, weight: Tensor) -> Iterator[QuantizedMatrix]:
        if (heights := self.part_rows) is None:
            raise ValueError(
                f"blockq cannot tell where {' and '.join(self.formats)} meet in the layer that "
                "vLLM makes of them. Give them one format, or store them with `blockq quantize`."
            )
        start = 0
        for format, run in groupby(self.formats, self.formats.__getitem__):
            stop = start + sum(heights[part] for part in run)
            yield quantize_to(weight[start:stop], format)
            start = stop

    def _hold(self, layer: nn.Module, matrices: Sequence[PackedMatrix]) -> None:
        super()._hold(layer, matrices[:1])
        self.layouts = {"weight": self.layout}
        for number, matrix in enumerate(matrices[1:], 1):
            self.layouts[name := f"weight_{number}"] = matrix.layout
            setattr(layer, name, nn.Parameter(matrix.data, requires_grad=False))


@register_weight_loader_v2_supported_method
class StoredSplitLinearMethod(StoredLinearMethod, SplitLinearMethod):
    def _runs(self, shard_map: ShardMap) -> Sequence[Tensor]:
        return shard_map.source.runs_of_one_format(shard_map.rows)


def is_split(module: nn.Module) -> bool:
    return isinstance(method_of(module), SplitLinearMethod)
