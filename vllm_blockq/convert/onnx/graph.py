"""An ONNX graph's nodes, and its tensors, which are read one at a time and all accounted for."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from blockq_kernels.bitstream import split_bytes
from blockq_kernels.format import ceil_div

NIBBLES = (TensorProto.INT4, TensorProto.UINT4)
_DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.INT32: torch.int32,
    TensorProto.UINT8: torch.uint8,
    **dict.fromkeys(NIBBLES, torch.uint8),
}
_MOST_AXES = 8
# Of the attributes that blockq computes with, or compares as numbers.
_WHOLE_NUMBERS = (
    *("K", "N", "bits", "block_size", "gather_axis", "quantize_axis", "local_window_size"),
    *("weight_prepacked", "weights_prepacked"),
)


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def scope(self) -> str:
        """Give a path such as /model/layers.0/attn/o_proj. Quantizers change only what follows."""
        return self.name.rpartition("/")[0]

    def input(self, place: int) -> str:
        return self.inputs[place] if place < len(self.inputs) else ""


class Graph:
    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            graph = onnx.load(file, "protobuf", load_external_data=False).graph
        except DecodeError as error:
            raise ValueError(f"{file} is truncated or is not ONNX: {error}.") from None
        self.nodes = [_node(proto) for proto in graph.node]
        self._tensors = dict(_tensors_of(graph))
        self._spans = {
            name: self._span(name, tensor)
            for name, tensor in self._tensors.items()
            if tensor.data_location == TensorProto.EXTERNAL
        }
        self._producers = {output: node for node in self.nodes for output in node.outputs}
        self._scopes: dict[str, list[Node]] = defaultdict(list)
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self._scopes[node.scope].append(node)
            for name in node.inputs:
                self._readers[name].append(node)
        self._unread = dict.fromkeys(
            (node, name)
            for node in self.nodes
            for name in node.inputs
            if name in self._tensors and not _is_plumbing(node, self._tensors[name])
        )
        self._bytes_left = {name: size for name, (_, _, size) in self._spans.items()}
        self._total_bytes = sum(self._bytes_left.values())

    @property
    def progress(self) -> tuple[int, int]:
        """Count the bytes of external data that have been read, and their total."""
        return self._total_bytes - sum(self._bytes_left.values()), self._total_bytes

    def find(self, scope: str, ops: Collection[str]) -> Node | None:
        return next((node for node in self._scopes.get(scope, ()) if node.op in ops), None)

    def producer(self, node: Node, place: int) -> Node | None:
        return self._producers.get(node.input(place))

    def readers(self, node: Node) -> list[Node]:
        return [reader for output in node.outputs[:1] for reader in self._readers.get(output, ())]

    def tensor_type(self, node: Node, place: int) -> int | None:
        """Give the ONNX type of an input that is stored."""
        tensor = self._tensors.get(node.input(place))
        return None if tensor is None else tensor.data_type

    def read(self, node: Node, place: int) -> Tensor:
        """Read a stored input. int4 and uint4 come as a byte for each code, from 0 to 15."""
        name = node.input(place)
        if name not in self._tensors:
            raise ValueError(f"Input {place} of the node {node.name} is not a stored tensor.")
        tensor = self._tensors[name]
        if tensor.data_type not in _DTYPES:
            kind = TensorProto.DataType.Name(tensor.data_type)
            raise ValueError(f"{name} has the type {kind}, which blockq cannot carry over.")
        self.note_read(node, place)
        dtype, count, raw = _DTYPES[tensor.data_type], prod(tensor.dims), self._bytes_of(name)
        size = ceil_div(count, 2) if tensor.data_type in NIBBLES else count * dtype.itemsize
        if len(raw) != size or not size or min(tensor.dims, default=1) < 1:
            raise ValueError(f"{name} has {len(raw)} bytes, and the shape {list(tensor.dims)}.")
        values = torch.frombuffer(raw, dtype=dtype)
        if tensor.data_type in NIBBLES:
            values = split_bytes(values, 4)[:count]
        if values.is_floating_point() and not torch.stack(values.aminmax()).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values.")
        return values.view(tuple(tensor.dims))

    def note_read(self, node: Node, place: int) -> None:
        self._unread.pop((node, node.input(place)), None)

    def require_all_read(self) -> None:
        for node, name in self._unread:
            raise ValueError(
                f"{self.file} has an unknown tensor {name}, at the node {node.name}: the model "
                "that --base describes has no place for it."
            )
        for name in self._tensors.keys() - self._readers.keys():
            if not _is_shape(self._tensors[name]):
                raise ValueError(f"{self.file} has an unknown tensor {name}, which no node reads.")

    def _bytes_of(self, name: str) -> bytearray:
        if name not in self._spans:
            tensor = self._tensors[name]  # which may list its values in place of bytes
            if not tensor.HasField("raw_data"):
                tensor = numpy_helper.from_array(numpy_helper.to_array(tensor))
            return bytearray(tensor.raw_data)
        path, offset, size = self._spans[name]
        raw = bytearray(size)
        with path.open("rb") as data:
            data.seek(offset)
            data.readinto(raw)
        self._bytes_left.pop(name, None)
        return raw

    def _span(self, name: str, tensor: TensorProto) -> tuple[Path, int, int]:
        """Check and give the file, offset and size of external data."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(entries.get("location", ""))
        path = self.file.parent / location
        # In the hub's cache, the graph and its data are both links into one other folder.
        homes = self.file.parent.resolve(), self.file.resolve().parent
        real = Path(os.path.realpath(path))
        is_inside = real.is_relative_to(homes[0]) or real.parent == homes[1]
        if location.is_absolute() or ".." in location.parts or not is_inside:
            raise ValueError(
                f"{self.file} keeps the external data of {name} in {location}, which is outside "
                "its folder. The data must be a file in that folder."
            )
        if not path.is_file():
            raise ValueError(f"{path} is missing, and holds the external data of {name}.")
        if not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise ValueError(f"The offset or length of the external data of {name} is no number.")
        offset, available = int(entries.get("offset", 0)), path.stat().st_size
        size = int(entries.get("length", available - offset))
        if not 0 <= offset <= offset + size <= available:
            raise ValueError(f"{path} is truncated: it lacks the external data of {name}.")
        return path, offset, size


def _node(proto: onnx.NodeProto) -> Node:
    attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
    texts = {k: v.decode(errors="replace") for k, v in attributes.items() if type(v) is bytes}
    for name in _WHOLE_NUMBERS:
        if type(attributes.get(name, 0)) is not int:
            raise ValueError(f"The {name} of the node {proto.name} is not a whole number.")
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    return Node(proto.name, proto.op_type, inputs, outputs, attributes | texts)


def _tensors_of(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("Constant", "value"):
                yield node.output[0], attribute.t
            elif (node.op_type, attribute.name) == ("If", "else_branch"):
                # LongRoPE picks its tables by the length. These are the ones for short texts.
                inner = dict(_tensors_of(attribute.g))
                for outer, result in zip(node.output, attribute.g.output, strict=False):
                    if result.name in inner:
                        yield outer, inner[result.name]


def _is_shape(tensor: TensorProto) -> bool:
    is_integer = tensor.data_type in (TensorProto.INT32, TensorProto.INT64)
    return is_integer and prod(tensor.dims) <= _MOST_AXES


def _is_plumbing(node: Node, tensor: TensorProto) -> bool:
    """Tell shapes, axes and the attention mask's fillers, which say nothing of the model."""
    return _is_shape(tensor) or (
        node.name.startswith("/model/attn_mask_reformat/") and prod(tensor.dims) == 1
    )
