"""Linear layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import ModelWeightParameter

from blockq_kernels import PackedMatrix, QuantizedMatrix
from blockq_kernels.folding import with_gains
from blockq_kernels.format import Format
from blockq_kernels.layout import Layout, to_strips
from blockq_kernels.ops.linear import prepare
from blockq_kernels.quantizers.matrix import quantize_to
from vllm_blockq import audit
from vllm_blockq.activations import ActivationWidth
from vllm_blockq.modules import projections_in
from vllm_blockq.serve.layers.packed import PackedMethod, is_reloaded, warn_of_fillers
from vllm_blockq.serve.sharding import ProxyTensor, ShardMap, take_shard_map, track_shards


@register_weight_loader_v2_supported_method
class BlockqLinearMethod(PackedMethod):
    """Online quantization: vLLM collects the layer's shards in float, and we quantize at once."""

    def __init__(self, formats: Mapping[str, Format], width: ActivationWidth, dummy: bool) -> None:
        super().__init__(next(iter(formats.values())), dummy)
        self.formats = formats  # of the modules that are its parts, in order
        self.width = width

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., None],
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        self.layout = Layout(*shape, self.format, params_dtype)
        self.part_rows = _rows_of_parts(self.formats, output_partition_sizes)
        layer.weight = ModelWeightParameter(
            data=torch.empty(shape, dtype=params_dtype, device="meta"),
            input_dim=1,
            output_dim=0,
            weight_loader=weight_loader,
        )

    def expect_weights(self, layer: LinearBase) -> None:
        """Wrap the layer's weight loader, once the model is built: Mamba's mixers replace it."""
        layer.weight.weight_loader = audit.marking_first(layer.weight.weight_loader)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Quantize and pack. vLLM calls this when the layer is complete, and again at the end."""
        if not layer.weight.is_floating_point():
            return
        if not self.dummy or audit.was_marked(layer.weight):  # real weights may follow dummy ones
            self._require_loaded(layer.weight)
        self._pack(layer, self._quantized(layer.weight.data))
        vars(layer.weight)["weight_loader"] = self._refuse_another

    def _quantized(self, weight: Tensor) -> Iterable[QuantizedMatrix]:
        return [quantize_to(weight, self.format)]

    def _pack(self, layer: LinearBase, matrices: Iterable[QuantizedMatrix]) -> None:
        packed = [PackedMatrix(to_strips(each), Layout.of(each)) for each in matrices]
        if self.width.bits == 8 and self.width.admits(folded := [*map(with_gains, packed)]):
            packed = folded
        for each in packed:
            prepare(each, self.width.bits)
        self._hold(layer, packed)

    def _hold(self, layer: nn.Module, matrices: Sequence[PackedMatrix]) -> None:
        (matrix,) = matrices
        self.layout = matrix.layout
        layer.weight = nn.Parameter(matrix.data, requires_grad=False)

    def _refuse_another(self, *_: object, **__: object) -> NoReturn:
        audit.refuse_extra(f"a second weight for {' or '.join(self.formats)}")

    def _require_loaded(self, weight: Tensor) -> None:
        names = [f"{part}.weight" for part in self.formats]
        if not audit.was_marked(weight):
            audit.refuse_missing(", ".join(names))
        if self.part_rows:
            heights = list(self.part_rows.values())
            for name, rows in zip(names, weight.data.split(heights), strict=True):
                audit.require_loaded(name, rows)
        else:
            audit.require_loaded(" + ".join(names), weight.data)


def _rows_of_parts(parts: Iterable[str], partitions: Sequence[int]) -> dict[str, int] | None:
    """Each part's rows on this rank, if vLLM's partitions of the layer tell."""
    counts, rest = {part: projections_in(part) for part in parts}, iter(partitions)
    if sum(counts.values()) != len(partitions):
        return None
    return {part: sum(islice(rest, count)) for part, count in counts.items()}


@register_weight_loader_v2_supported_method
class StoredLinearMethod(BlockqLinearMethod):
    """From a quantized checkpoint. It holds no memory until `install`, when loading ends."""

    has_fillers = False  # as a tensor-parallel shard may; see `Shard`

    def expect_weights(self, layer: LinearBase) -> None:
        self.device = torch.get_default_device()
        self.placeholder = track_shards(layer.weight)
        weight_loader = layer.weight.weight_loader

        def load_upright(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            # GPT-2 transposes its floats, which lie the other way from any stored matrix.
            if isinstance(loaded_weight, ProxyTensor) and not loaded_weight.is_upright:
                loaded_weight = loaded_weight.t()
            return weight_loader(param, loaded_weight, *args, **kwargs)

        layer.weight.weight_loader = load_upright

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if is_reloaded(layer.weight):
            layer.weight = self.placeholder
            self.install(layer)

    def install(self, layer: LinearBase) -> None:
        shard_map = take_shard_map(layer.weight, " + ".join(self.formats))
        for part in shard_map.source.modules_of(shard_map.rows) if layer.bias is None else ():
            if f"{part}.bias" in shard_map.source.floats_on_offer:
                audit.refuse_extra(f"{part}.bias")
        shards = [shard_map.read(rows, self.device) for rows in self._runs(shard_map)]
        inputs = shards[0].inputs
        if not all(shard.has_inputs(inputs) for shard in shards):
            raise ValueError(
                f"vLLM fuses {' with '.join(self.formats)}, and tensor parallelism cannot cut "
                "across their different column orders. Use pipeline parallelism."
            )
        self._pack(layer, (shard.matrix for shard in shards))
        if inputs is not None:
            self.has_fillers = True
            layer.input_columns = nn.Parameter(inputs, requires_grad=False)
            warn_of_fillers()

    def _runs(self, shard_map: ShardMap) -> Sequence[Tensor]:
        """The stored rows of each matrix that the layer holds."""
        return [shard_map.rows]

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.has_fillers:
            x = x.index_select(-1, layer.input_columns)  # type: ignore[arg-type]
        return super().apply(layer, x, bias)
