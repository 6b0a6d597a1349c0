"""The embedding and the LM head, made whole from the checkpoint's tensor, and then sharded."""

from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from blockq_kernels import QuantizedMatrix, embedding, pack
from blockq_kernels.format import Format, row_chunks
from blockq_kernels.layout import Layout
from blockq_kernels.quantizers.matrix import quantize_to
from blockq_kernels.slicing import pad_rows, take_rows
from vllm_blockq import audit
from vllm_blockq.serve.layers.packed import PackedMethod, is_reloaded
from vllm_blockq.serve.sharding import ProxyTensor, ShardMap

DUMMY_RANGE = 1e-3  # as in vLLM's dummy loader


class BlockqTableMethod(PackedMethod):
    """Runs an embedding or an LM head, from a float or a quantized checkpoint.

    Until loading ends, `weight` is a placeholder that points at the method which fills it. However
    a model ties its head, the two layers end up with one placeholder, and so one table.
    """

    def __init__(self, name: str, format: Format, dummy: bool) -> None:
        super().__init__(format, dummy)
        self.name = name
        self.table: nn.Parameter | None = None
        self.is_installed = False

    def create_weights(
        self,
        layer: VocabParallelEmbedding,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        self.layout = Layout(*shape, self.format, params_dtype)
        self.device = torch.get_default_device()
        self.stored_shape = layer.org_vocab_size, layer.embedding_dim
        self.shard = layer.shard_indices
        placeholder = torch.empty(shape, dtype=params_dtype, device="meta")
        layer.weight = nn.Parameter(placeholder, requires_grad=False)
        vars(layer.weight).update(weight_loader=self._load, blockq_owner=self)

    def embedding(self, layer: VocabParallelEmbedding, ids: Tensor) -> Tensor:
        return embedding(ids, self.matrix(layer))

    def process_weights_after_loading(self, layer: VocabParallelEmbedding) -> None:
        if is_reloaded(layer.weight):
            install_table(self.name, layer)

    def loaded_table(self) -> nn.Parameter:
        if self.table is None and self.dummy:
            self._hold(self._quantized(self._random_table()))
        if self.table is None:
            audit.refuse_missing(f"{self.name}.weight")
        self.is_installed = True
        return self.table

    def _load(self, param: Tensor, loaded_weight: Tensor) -> None:
        if loaded_weight.shape != self.stored_shape:
            raise ValueError(
                f"{self.name}.weight has the shape {tuple(loaded_weight.shape)}, and the model "
                f"needs {self.stored_shape}. Check vocab_size and hidden_size in config.json."
            )
        if self.is_installed and param.is_meta:
            param.copy_(param)  # a reload first tries each call, to count what it copies
            return
        is_stored = isinstance(loaded_weight, ProxyTensor)
        self._hold(self._read(loaded_weight) if is_stored else self._quantized(loaded_weight))

    def _read(self, proxy: Tensor) -> QuantizedMatrix:
        whole = torch.empty(self.stored_shape, dtype=self.layout.scale_dtype, device="meta")
        shard_map = ShardMap(whole)
        whole.copy_(proxy)
        return shard_map.read(shard_map.rows, self.device).matrix

    def _quantized(self, weight: Tensor) -> QuantizedMatrix:
        dtype = self.layout.scale_dtype
        audit.require_loaded(f"{self.name}.weight", torch.stack(weight.aminmax()).to(dtype))
        return quantize_to(weight, self.format, device=self.device, dtype=dtype)

    def _random_table(self) -> Tensor:
        """Make a dummy table: on the CPU like a checkpoint's, but drawn on the quicker device."""
        table = torch.empty(self.stored_shape, dtype=self.layout.scale_dtype, device="cpu")
        generator = torch.Generator(self.device).manual_seed(0)
        for rows in row_chunks(*self.stored_shape, self.device):
            drawn = torch.empty_like(table[rows], device=self.device)
            table[rows] = drawn.uniform_(-DUMMY_RANGE, DUMMY_RANGE, generator=generator)
        return table

    def _hold(self, table: QuantizedMatrix) -> None:
        start = self.shard.padded_org_vocab_start_index
        stop = start + self.layout.rows
        table = pad_rows(table, max(stop - table.rows, 0))
        packed = pack(take_rows(table, slice(start, stop)))
        if self.is_installed:  # graphs and tied layers hold on to its memory
            self.loaded_table().data.copy_(packed.data)
            return
        self.layout = packed.layout
        self.table = nn.Parameter(packed.data, requires_grad=False)


def install_table(name: str, layer: VocabParallelEmbedding) -> None:
    """Replace a layer's placeholder, if it has one, by the table that it stands for."""
    owner = getattr(getattr(layer, "weight", None), "blockq_owner", None)
    if _grid(owner) != _grid(layer.quant_method):
        raise ValueError(
            f"{name} is tied to a table of another format. Set the blockq option embedding_bits "
            "to 16 to leave both in float."
        )
    if owner is not None:
        layer.weight = owner.loaded_table()
        layer.quant_method.layout = owner.layout


def _grid(method: object) -> tuple[str, int, int] | None:
    """A table's format, but for the correction: a model may tie though its config does not."""
    if isinstance(method, BlockqTableMethod):
        return method.format.kind, method.format.bits, method.format.block_size
    return None


def share_if_equal(head: VocabParallelEmbedding, lookup: VocabParallelEmbedding) -> bool:
    """Tie a head that the checkpoint stores a second time."""
    equal = torch.equal(head.weight, lookup.weight)
    if equal:
        head.weight = head.quant_method.table = lookup.weight
    return equal


class _FindsConfig:
    """Fills in the quantization config, which most models do not give their tables."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        call = signature(super().__init__).bind(*args, **kwargs)
        config = getattr(get_current_vllm_config_or_none(), "quant_config", None)
        if config is not None and config.get_name() == "blockq":
            call.arguments["quant_config"] = call.arguments.get("quant_config") or config
        super().__init__(*call.args, **call.kwargs)


class BlockqEmbedding(_FindsConfig, VocabParallelEmbedding):
    pass


class BlockqLMHead(_FindsConfig, ParallelLMHead):
    pass


@cache
def register_tables() -> None:
    """Put our subclasses in the place of vLLM's two table layers, in this process."""
    VocabParallelEmbedding.register_oot(BlockqEmbedding)
    ParallelLMHead.register_oot(BlockqLMHead)
