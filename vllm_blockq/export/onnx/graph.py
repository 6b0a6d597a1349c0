"""The builder's float graph of a model whose matrices have no values.

Each matrix stays on the meta device, where its storage tells which one it is, also in a view of
some of its rows. So no float copy of the model is ever in memory or on the disk.
"""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn

from vllm_blockq.export.contents import Contents
from vllm_blockq.export.onnx.families import Family


@dataclass(frozen=True)
class Rows:
    """What one of the graph's weights stands for."""

    name: str  # of a quantized module or a float tensor
    start: int
    stop: int


def build_graph(
    contents: Contents, family: Family, config: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Rows]]:
    """Give the builder with its graph made, and the rows that each valueless initializer needs."""
    matrices = _fill_all_but_matrices(contents)
    wanted: dict[str, Rows] = {}

    class Builder(family.builder):  # type: ignore[name-defined]
        def load_weights(self, input_path: str) -> nn.Module:
            return contents.model

        def has_lm_head(self, module: nn.Module) -> bool:
            return module is contents.model.get_output_embeddings()  # not any layer of its height

        def make_initializer(self, tensor: Any, /, name: str, **how: Any) -> None:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                stored, columns = matrices[tensor.untyped_storage()]
                start = int(tensor.storage_offset()) // columns
                wanted[name] = Rows(stored, start, start + tensor.numel() // columns)
            super().make_initializer(tensor, name, **how)

    # Apart, the query, key and value can each keep their own format. A windowed cache would fail
    # for any max_length below the window.
    options = {**options, "fuse_qkv": False, "windowed_kv_cache": False}
    builder = Builder(config, ir.DataType.FLOAT, ir.DataType.FLOAT, "cpu", None, options)
    if family.model_type:
        builder.model_type = family.model_type
    builder.make_model("")
    return builder, wanted


def _fill_all_but_matrices(contents: Contents) -> dict[Any, tuple[str, int]]:
    """Load the small tensors, and give each matrix's stored name and columns by its storage."""
    matrices = {}
    for name, place in contents.places.items():
        leaf = place.parameter.rpartition(".")[2]
        if leaf == "weight" and isinstance(place.layer, nn.Linear | nn.Embedding):
            matrices[place.layer.weight.untyped_storage()] = name, place.shape[1]
        else:  # in float32, as the builder adds 1 to some gains
            setattr(place.layer, leaf, nn.Parameter(contents.tensor(name).float(), False))
    return matrices
