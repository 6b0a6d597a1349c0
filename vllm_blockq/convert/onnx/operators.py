"""The weights of each ONNX Runtime operator, as `QuantizedMatrix` or in float."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import torch
from onnx import TensorProto
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from blockq_kernels.bitstream import join_bytes, split_bytes
from blockq_kernels.format import ceil_div
from blockq_kernels.ort.checks import WIDTHS
from blockq_kernels.slicing import take_rows
from vllm_blockq.checkpoint.formats.groups import Grouping, Values, is_reordered, require_width
from vllm_blockq.convert.onnx.graph import NIBBLES, Graph, Node

Weight = QuantizedMatrix | Tensor  # whose rows are outputs or tokens

MATMULS = ("MatMulNBits", "MatMul")
LOOKUPS = ("GatherBlockQuantized", "Gather")


def weight_of(graph: Graph, matmul: Node) -> Weight:
    if matmul.op == "MatMul":
        return _float_matrix(graph, matmul, 1).T
    with _naming(matmul):
        return _matmul_nbits(graph, matmul)


def bias_of(graph: Graph, matmul: Node) -> Tensor | None:
    if matmul.input(5):
        return graph.read(matmul, 5)
    for reader in graph.readers(matmul):
        for place in (0, 1) if reader.op == "Add" else ():
            if graph.tensor_type(reader, place):
                return graph.read(reader, place)
    return None


def table_of(graph: Graph, lookup: Node) -> Weight:
    if lookup.op == "Gather":
        return _float_matrix(graph, lookup, 0)
    with _naming(lookup):
        return _gather_block_quantized(graph, lookup)


def shares_table(graph: Graph, lookup: Node, head: Node) -> bool:
    """Tell whether the lookup reads the head's weights, through a Reshape or a Transpose."""
    view = graph.producer(lookup, 0)
    if view is None or view.op not in ("Reshape", "Transpose") or view.input(0) != head.input(1):
        return False
    if view.op == "Reshape":
        ours, heads = ((n.input(2), n.input(3), _format(n)) for n in (lookup, head))
        if ours != heads or head.input(4):
            raise ValueError(
                f"The node {lookup.name} reads the codes of {head.name} with other scales, zero "
                "points, bits or blocks, so the two do not share one table."
            )
    for node, place in ((view, 0), (lookup, 2), (lookup, 3)):
        graph.note_read(node, place)
    return True


def experts_of(
    graph: Graph, node: Node, may_be_prepacked: bool
) -> Iterator[tuple[QuantizedMatrix, QuantizedMatrix, QuantizedMatrix]]:
    """Read gate, up and down, for each expert of a QMoE."""
    with _naming(node):
        attributes = node.attributes
        prepacked = attributes.get("weights_prepacked", -1)
        if prepacked > 0 or (prepacked < 0 and may_be_prepacked):
            raise ValueError(
                "its weights are prepacked for CUDA. Export for the CPU, or with "
                "qmoe_weights_prepacked=0"
            )
        if (kind := attributes.get("quant_type", "int")) != "int":
            raise ValueError(f"its weights are in the float format {kind}")
        fusion = attributes.get("swiglu_fusion")
        if attributes.get("activation_type") != "swiglu" or fusion not in (1, 2):
            raise ValueError("its activation is not a fused SwiGLU")
        if any(node.input(place) and graph.read(node, place).any() for place in (4, 7)):
            raise ValueError("its experts have biases")
        firsts = _stack(graph, node, "fc1", codes=2, scales=3, zero_points=11)
        seconds = _stack(graph, node, "fc2", codes=5, scales=6, zero_points=12)
        for first, down in zip(firsts, seconds, strict=True):
            rows = torch.arange(first.rows)
            gate, up = (rows[::2], rows[1::2]) if fusion == 1 else rows.chunk(2)
            yield take_rows(first, gate), take_rows(first, up), down


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"blockq cannot carry over the node {node.name}: {cause}.") from None


def _float_matrix(graph: Graph, node: Node, place: int) -> Tensor:
    source = graph.producer(node, place)
    while source and source.op == "Transpose":
        source = graph.producer(source, 0)
    if source and source.op == "DequantizeLinear":
        raise ValueError(f"The node {node.name} is in the QDQ format. Export without use_qdq.")
    matrix = graph.read(node, place)
    if matrix.ndim != 2 or not matrix.is_floating_point():
        raise ValueError(f"{node.input(place)} is not a float matrix.")
    return matrix


def _matmul_nbits(graph: Graph, node: Node) -> QuantizedMatrix:
    if node.attributes.get("weight_prepacked"):
        raise ValueError(
            "its weights are prepacked for CUDA. Export without matmulnbits_weights_prepacked"
        )
    rows, columns = node.attributes.get("N", 0), node.attributes.get("K", 0)
    bits, block_size = _format(node)
    grouping = Grouping.of(rows, columns, bits, block_size, symmetric=not node.input(3))
    _require_bytes(graph, node, 1)
    codes = _read(graph, node, 1, rows, grouping.groups * block_size * bits // 8)
    scales = _read(graph, node, 2, rows, grouping.groups)
    zeros = _zeros(graph, node, 3, (rows,), grouping.groups, bits)
    order = None
    if node.input(4):
        groups = graph.read(node, 4).flatten()[:columns]  # which may be padded to whole blocks
        if len(groups) < columns:
            raise ValueError(f"its g_idx covers {len(groups)} of {columns} columns")
        if is_reordered(groups, block_size):
            order = groups.argsort(stable=True).int()
    return grouping.matrix(Values(codes, scales, zeros), order)


def _gather_block_quantized(graph: Graph, node: Node) -> QuantizedMatrix:
    attributes, kind, codes = node.attributes, graph.tensor_type(node, 0), graph.read(node, 0)
    gathered, quantized = attributes.get("gather_axis", 0), attributes.get("quantize_axis", 1)
    if codes.ndim != 2 or gathered not in (0, -2) or quantized not in (1, -1):
        raise ValueError("it is no table of rows that are each cut into blocks")
    (rows, width), (bits, block_size) = codes.shape, _format(node)
    if node.input(3) and graph.tensor_type(node, 3) != kind:
        raise ValueError("its codes and its zero points differ in type")
    # Without zero points, uint4 alone counts from code 0 and not from the middle.
    symmetric = not node.input(3) and kind != TensorProto.UINT4
    if kind in NIBBLES:
        if bits != 4:
            raise ValueError(f"it says {bits} bits, and its codes have a type of 4")
        grouping = Grouping.of(rows, width, 4, block_size, symmetric)
        sign = 8 if kind == TensorProto.INT4 else 0  # flipping this bit adds 8 to an int4
        codes = join_bytes(codes.bitwise_xor_(sign), 4)
        stated = (
            _read(graph, node, 3, rows, grouping.groups) if node.input(3) else codes.new_zeros(1)
        )
        zeros: Tensor | None = stated ^ sign
    else:
        _require_bytes(graph, node, 0)
        grouping = Grouping.of(rows, width * 8 // bits, bits, block_size, symmetric)
        zeros = _zeros(graph, node, 3, (rows,), grouping.groups, bits)
    return grouping.matrix(Values(codes, _read(graph, node, 2, rows, grouping.groups), zeros), None)


def _stack(
    graph: Graph, node: Node, layer: str, codes: int, scales: int, zero_points: int
) -> Iterator[QuantizedMatrix]:
    common_bits = node.attributes.get("expert_weight_bits", 4)
    require_width(bits := node.attributes.get(f"{layer}_expert_weight_bits", common_bits), WIDTHS)
    _require_bytes(graph, node, codes)
    stack = graph.read(node, codes)
    if stack.ndim != 3:
        raise ValueError(f"{node.input(codes)} is no stack of matrices")
    count, rows, row_bytes = stack.shape
    columns, block_size = row_bytes * 8 // bits, node.attributes.get("block_size")
    grouping = Grouping.of(
        rows, columns, bits, block_size or columns, symmetric=not node.input(zero_points)
    )
    if block_size:
        zeros = _zeros(graph, node, zero_points, (count, rows), grouping.groups, bits)
    else:  # a scale for each row, and zero points that are packed across rows
        zeros = _zeros(graph, node, zero_points, (count,), rows, bits)
    for expert, factors in enumerate(_read(graph, node, scales, count, rows, grouping.groups)):
        own_zeros = None if zeros is None else zeros[expert].reshape(factors.shape)
        yield grouping.matrix(Values(stack[expert], factors, own_zeros), None)


def _zeros(
    graph: Graph, node: Node, place: int, rows: tuple[int, ...], count: int, bits: int
) -> Tensor | None:
    """Read `count` zero points for each row, with a byte for each."""
    if not node.input(place):
        return None
    if graph.tensor_type(node, place) == TensorProto.UINT8:
        packed = _read(graph, node, place, *rows, ceil_div(count * bits, 8))
        return split_bytes(packed, bits)[..., :count]
    zeros = _read(graph, node, place, *rows, count)
    if not zeros.is_floating_point():
        raise ValueError(f"{node.input(place)} holds zero points that are neither uint8 nor float")
    if (zeros != zeros.round()).any():
        raise ValueError(f"{node.input(place)} holds fractional zero points")
    if zeros.min() < 0 or zeros.max() >= 1 << bits:
        raise ValueError(f"{node.input(place)} holds zero points that need more than {bits} bits")
    return zeros.to(torch.uint8)


def _require_bytes(graph: Graph, node: Node, place: int) -> None:
    if graph.tensor_type(node, place) not in (None, TensorProto.UINT8):
        raise ValueError(f"its codes, {node.input(place)}, are not uint8")


def _read(graph: Graph, node: Node, place: int, *shape: int) -> Tensor:
    """Read an input that may be stored flat."""
    tensor = graph.read(node, place)
    if tensor.numel() != prod(shape):
        raise ValueError(
            f"{node.input(place)} has the shape {list(tensor.shape)}, and must hold {list(shape)}"
        )
    return tensor.view(shape)


def _format(node: Node) -> tuple[int, int]:
    """Give a node's bits and block size."""
    require_width(bits := node.attributes.get("bits", 4), WIDTHS)
    return bits, node.attributes.get("block_size", 128)
