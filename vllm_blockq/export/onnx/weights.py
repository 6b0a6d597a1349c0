"""Putting the checkpoint's matrices in the place of a graph's valueless float ones.

    MatMul  ->  [Gather of the column order] MatMulNBits [+ x right' left' + x mean']
    Gather  ->  GatherBlockQuantized [Slice] [Gather of the order] [+ left[ids] right + mean]

Each tensor is read only as the graph is saved. A tied table's serve both of its nodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from blockq_kernels.format import Format, ceil_div
from blockq_kernels.ort.checks import WIDTHS
from blockq_kernels.slicing import take_rows
from vllm_blockq.export.contents import Contents
from vllm_blockq.export.onnx.graph import Rows
from vllm_blockq.export.widening import in_integers, widened

_MICROSOFT = "com.microsoft"
_FLOAT, _BYTE, _INDEX = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT32


def format_in_onnx(format: Format) -> Format:
    format = in_integers(format)
    return replace(format, bits=min(bits for bits in WIDTHS if bits >= format.bits))


class Weights:
    def __init__(self, graph: ir.Graph, contents: Contents) -> None:
        self._graph, self._contents = graph, contents
        self._tape = ir.tape.Tape()
        self._values: dict[tuple[Rows, str], ir.Value] = {}
        self._read = lru_cache(maxsize=1)(self._read_matrix)  # a matrix's tensors are saved in turn

    def put(self, initializer: str, rows: Rows) -> None:
        weight = self._graph.initializers.pop(initializer)
        (old,) = weight.consumers()
        self._tape = ir.tape.Tape()
        if old.op_type == "Gather":
            new = self._lookup(old.inputs[1], rows)
        else:
            assert old.op_type == "MatMul"
            new = self._product(old.inputs[0], rows)
        for number, node in enumerate(self._tape.nodes):
            node.name = f"{old.name}/{node.op_type}_{number}"
            node.outputs[0].name = f"{node.name}/output_0"
        ir.convenience.replace_nodes_and_values(
            self._graph, old, [old], self._tape.nodes, old.outputs, [new]
        )

    def sizes(self) -> dict[str, int]:
        """Count the bytes that each quantized module or float matrix takes in the graph."""
        sizes = dict.fromkeys((rows.name for rows, _ in self._values), 0)
        for (rows, _), value in self._values.items():
            assert value.const_value is not None
            sizes[rows.name] += value.const_value.nbytes
        return sizes

    def _product(self, x: ir.Value | None, rows: Rows) -> ir.Value:
        if rows.name not in self._contents.checkpoint.modules:
            return self._times_transposed(x, self._floats(rows))
        format, columns, _ = self._layout(rows)
        count, op = rows.stop - rows.start, self._tape.op
        codes, *grid = self._codes_and_grid(rows)
        if format.reordered:
            order = self._part(rows, "column_order", _INDEX, [columns])
            x = op("Gather", [x, order], {"axis": -1})
        # Without an accuracy_level, the activations stay in float32.
        sizes = {"K": columns, "N": count, "bits": format.bits, "block_size": format.block_size}
        y = op("MatMulNBits", [x, codes, *grid], sizes, domain=_MICROSOFT)
        if not format.rank:
            return y
        left, right, mean = self._correction(rows)
        low_rank = self._times_transposed(self._times_transposed(x, right), left)
        return op("Add", [y, op("Add", [low_rank, self._times_transposed(x, mean)])])

    def _lookup(self, ids: ir.Value | None, rows: Rows) -> ir.Value:
        op = self._tape.op
        if rows.name not in self._contents.checkpoint.modules:
            return op("Gather", [self._floats(rows), ids])
        format, columns, blocks = self._layout(rows)
        codes, *grid = self._codes_and_grid(rows)
        flat = op("Reshape", [codes, self._integers(0, -1)])
        axes = {"gather_axis": 0, "quantize_axis": 1}
        sizes = {"bits": format.bits, "block_size": format.block_size}
        y = op("GatherBlockQuantized", [flat, ids, *grid], axes | sizes, domain=_MICROSOFT)
        if columns < blocks * format.block_size:
            y = op("Slice", [y, *map(self._integers, (0, columns, -1))])
        if format.reordered:
            places = self._part(rows, "column_places", _INDEX, [columns], _inverse_order)
            y = op("Gather", [y, places], {"axis": -1})
        if not format.rank:
            return y
        left, right, mean = self._correction(rows)
        return op("Add", [y, op("Add", [op("MatMul", [op("Gather", [left, ids]), right]), mean])])

    def _times_transposed(self, x: ir.Value | None, matrix: ir.Value) -> ir.Value:
        return self._tape.op("FusedMatMul", [x, matrix], {"transB": 1}, domain=_MICROSOFT)

    def _integers(self, *values: int) -> ir.Value:
        return self._tape.op("Constant", [], {"value_ints": list(values)})

    def _layout(self, rows: Rows) -> tuple[Format, int, int]:
        module = self._contents.checkpoint.modules[rows.name]
        format = format_in_onnx(module.format)
        return format, module.columns, ceil_div(module.columns, format.block_size)

    def _codes_and_grid(self, rows: Rows) -> list[ir.Value]:
        (format, _, blocks), count = self._layout(rows), rows.stop - rows.start
        block_bytes, zero_bytes = (
            format.block_size * format.bits // 8,
            ceil_div(blocks * format.bits, 8),
        )
        values = [
            self._part(rows, "codes", _BYTE, [count, blocks, block_bytes]),
            self._part(rows, "scales", _FLOAT, [count, blocks]),
        ]
        if not format.symmetric:
            values.append(self._part(rows, "zero_points", _BYTE, [count, zero_bytes]))
        return values

    def _correction(self, rows: Rows) -> list[ir.Value]:
        format, columns, _ = self._layout(rows)
        return [
            self._part(rows, "correction.left", _FLOAT, [rows.stop - rows.start, format.rank]),
            self._part(rows, "correction.right", _FLOAT, [format.rank, columns]),
            self._part(rows, "correction.mean", _FLOAT, [1, columns]),
        ]

    def _floats(self, rows: Rows) -> ir.Value:
        shape = [rows.stop - rows.start, self._contents.checkpoint.floats[rows.name].shape[1]]
        return self._initializer(
            rows,
            "floats",
            _FLOAT,
            shape,
            lambda: self._contents.tensor(rows.name)[rows.start : rows.stop],
        )

    def _part(
        self,
        rows: Rows,
        part: str,
        dtype: ir.DataType,
        shape: Sequence[int],
        take: Callable[[QuantizedMatrix], Tensor] | None = None,
    ) -> ir.Value:
        """Give a tensor of a quantized matrix: the attribute that `part` names, or `take`'s."""
        get = take or attrgetter(part)
        return self._initializer(rows, part, dtype, shape, lambda: get(self._read(rows)))

    def _initializer(
        self,
        rows: Rows,
        part: str,
        dtype: ir.DataType,
        shape: Sequence[int],
        read: Callable[[], Tensor],
    ) -> ir.Value:
        def load() -> Any:
            return TorchTensor(read().to(to_torch_dtype(dtype)).reshape(shape).contiguous())

        if (rows, part) not in self._values:
            name = f"{rows.name}.{part}" + (f".from_row_{rows.start}" if rows.start else "")
            tensor = ir.LazyTensor(load, dtype, ir.Shape(shape), name=name)
            self._values[rows, part] = ir.val(name, dtype, tensor.shape, const_value=tensor)
            self._graph.register_initializer(self._values[rows, part])
        return self._values[rows, part]

    def _read_matrix(self, rows: Rows) -> QuantizedMatrix:
        matrix = take_rows(self._contents.matrix(rows.name), slice(rows.start, rows.stop))
        return widened(matrix, format_in_onnx(matrix.format))


def _inverse_order(matrix: QuantizedMatrix) -> Tensor:
    assert matrix.column_order is not None
    return torch.argsort(matrix.column_order)
