"""`linear` and `embedding` as a caller sees them, on either device."""

import random
from dataclasses import replace

import pytest
import torch

from blockq_kernels import (
    PackedMatrix,
    QuantizedMatrix,
    dequantize,
    embedding,
    linear,
    pack,
    unpack,
)
from blockq_kernels.bitstream import join_bytes
from blockq_kernels.epilogue import IDENTITY
from blockq_kernels.format import WIDTHS
from support.matrices import (
    DEVICES,
    FORMATS,
    HALF_TYPES,
    assert_is_product,
    check_both_operators,
    randn,
    random_matrix,
)

pytestmark = pytest.mark.parametrize("device", DEVICES)
# Every fourth gives each width in each type, with zero points and without, and each block size.
SWEEP = [pytest.param(*f, marks=pytest.mark.slow if i % 4 else ()) for i, f in enumerate(FORMATS)]


@pytest.mark.parametrize(("bits", "dtype", "symmetric", "block_size"), SWEEP, ids=str)
def test_every_format_on_an_odd_shape(device, bits, block_size, symmetric, dtype):
    draw = random.Random(f"{bits} {block_size} {symmetric} {dtype}")
    rows, columns = draw.randint(1, 300), draw.randint(1, 5000)
    check_both_operators(random_matrix(rows, columns, bits, block_size, symmetric, dtype, device))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (15, 8), (17, 63), (16, 65), (960, 576)])
def test_shapes_at_the_edges_of_a_tile(device, rows, columns):
    check_both_operators(random_matrix(rows, columns, device=device))


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "rank"),
    [
        (1, 1, torch.bfloat16, 1),
        (333, 1101, torch.float16, 3),
        (960, 576, torch.bfloat16, 8),
        (50, 4104, torch.bfloat16, 32),
    ],
)
def test_a_corrected_table(device, rows, columns, dtype, rank):
    check_both_operators(random_matrix(rows, columns, 4, 32, True, dtype, device, rank))


@pytest.mark.parametrize(("rows", "columns"), [(17, 63), (300, 2048)])
def test_a_column_order(device, rows, columns):
    matrix = random_matrix(rows, columns, device=device, reordered=True)
    stored = dequantize(replace(matrix, column_order=None))
    assert torch.equal(dequantize(matrix)[:, matrix.column_order], stored)
    check_both_operators(matrix)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_every_code_and_zero_point_decodes_exactly_over_the_range_of_scales(device, bits, dtype):
    limits, places = torch.finfo(dtype), torch.arange(256, device=device)
    codes = (places % 2**bits).byte()
    zero_points = join_bytes(codes[:, None].expand(-1, 8), bits)
    tiniest = limits.smallest_normal * limits.eps
    scales = [tiniest, -limits.smallest_normal, 0, 1 / 3, -0.0123, 77, limits.max / 256, 1]
    scales = torch.tensor(scales, dtype=dtype, device=device).expand(256, -1)
    blocks = join_bytes(codes.expand(256, -1), bits).view(256, 8, -1)
    matrix = QuantizedMatrix(blocks, scales, zero_points, columns=256, bits=bits)
    assert torch.equal(embedding(places, pack(matrix)), dequantize(matrix))


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3), (4, 1, 100)])
def test_inputs_have_any_rank(device, batch):
    matrix = random_matrix(40, 96, device=device)
    weight = pack(matrix)
    x = randn(*batch, 96, dtype=torch.bfloat16, device=device)
    y = linear(x, weight)
    assert y.shape == (*batch, 40)
    assert torch.equal(y.view(-1, 40), linear(x.view(-1, 96), weight))
    ids = torch.full(batch, 7, device=device)
    assert torch.equal(embedding(ids, weight), dequantize(matrix)[ids])


@pytest.mark.parametrize("tokens", [5, 400])
@pytest.mark.parametrize("columns", [96, 99])
def test_strided_and_unaligned_inputs(device, tokens, columns):
    matrix = random_matrix(40, columns, device=device)
    weight, like = pack(matrix), {"dtype": torch.bfloat16, "device": device}
    bias = randn(81, **like)[1::2]
    for x in (
        randn(columns, tokens, **like).T,
        randn(tokens, 200, **like)[:, 3 : 3 + columns],
        randn(tokens * columns + 1, **like)[1:].view(tokens, columns),
        randn(1, columns, **like).expand(tokens, columns),
    ):
        assert_is_product(linear(x, weight, bias), x, matrix, bias)
    ids = torch.arange(40, device=device).view(5, 8).T
    assert torch.equal(embedding(ids, weight), dequantize(matrix)[ids])


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_negative_ids_wrap_and_strays_give_zeros(device, id_type):
    matrix = random_matrix(40, 96, device=device)
    limits = torch.iinfo(id_type)
    ids = torch.tensor([-1, -40, -41, 40, 47, limits.max, limits.min], dtype=id_type, device=device)
    rows = embedding(ids, pack(matrix))
    assert torch.equal(rows[:2], dequantize(matrix)[[39, 0]])
    assert not rows[2:].any()


@pytest.mark.parametrize("tokens", [1, 16, 64, 400])
def test_partial_sums_may_pass_the_float16_range(device, tokens):
    codes = torch.full((32, 256, 16), 0xFF, dtype=torch.uint8, device=device)
    scales = torch.ones(32, 256, dtype=torch.float16, device=device)
    x = torch.tensor([2048, -2047], dtype=torch.float16, device=device).repeat_interleave(4096)
    y = linear(x.expand(tokens, -1), pack(QuantizedMatrix(codes, scales, columns=8192)))
    assert (y == 7 * 4096).all()


def test_spare_codes_cannot_overflow_into_the_sum(device):
    codes = torch.zeros(1, 1, 16, dtype=torch.uint8, device=device)
    codes[..., 0] = 9
    scales = torch.full((1, 1), 60000, dtype=torch.float16, device=device)
    weight = pack(QuantizedMatrix(codes, scales, columns=1))
    assert linear(torch.ones_like(scales), weight).item() == 60000


def test_a_nan_stays_in_its_own_token(device):
    weight = pack(random_matrix(40, 96, device=device))
    x = randn(5, 96, dtype=torch.bfloat16, device=device)
    clean = linear(x, weight)
    x[4] = torch.nan
    assert torch.equal(linear(x, weight)[:4], clean[:4])


def test_the_fakes_agree_with_the_ops(device):
    weight = pack(random_matrix(40, 96, device=device))
    data, key = weight.data, weight.layout.key
    x, ids = randn(3, 96, dtype=torch.bfloat16, device=device), torch.arange(6, device=device)
    for op, arguments in (
        (torch.ops.blockq.linear, (x, data, None, key, IDENTITY.key, 16)),
        (torch.ops.blockq.embedding, (ids.view(2, 3).T, data, key)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_one_traced_graph_serves_every_token_count(device):
    table, graphs = pack(random_matrix(40, 96, device=device)), []

    def logits(ids, data):
        weight = PackedMatrix(data, table.layout)
        return linear(embedding(ids, weight), weight)

    def record(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(logits, backend=record, fullgraph=True)
    for tokens in (2, 16, 400):
        ids = torch.arange(tokens, device=device) % 40
        torch._dynamo.mark_dynamic(ids, 0)
        assert torch.equal(compiled(ids, table.data), logits(ids, table.data))
    assert len(graphs) == 1


@pytest.mark.parametrize("tokens", [3, 400])
def test_the_callers_autocast_and_autograd_change_nothing(device, tokens):
    weight = pack(random_matrix(40, 96, dtype=torch.float16, device=device))
    x = randn(tokens, 96, dtype=torch.float16, device=device)
    bias, expected = x[0, :40].clone().requires_grad_(), linear(x, weight, x[0, :40])
    with torch.autocast(device, dtype=torch.bfloat16):
        y = linear(x.requires_grad_(), weight, bias)
    assert torch.equal(y, expected)
    assert not y.requires_grad


def test_bad_arguments_are_refused_by_name(device):
    weight = pack(random_matrix(40, 96, device=device))
    x = torch.ones(2, 96, dtype=torch.bfloat16, device=device)
    for call, message in (
        (lambda: linear(x[:, :95], weight), r"x must have shape \[..., 96\], got \[2, 95\]"),
        (lambda: linear(x.half(), weight), "x must be torch.bfloat16, got torch.float16"),
        (lambda: linear(x.to("meta"), weight), f"x must be on {device}"),
        (lambda: linear(x, weight, x[0]), r"bias must have shape \[40\]"),
        (lambda: linear(x, weight, x[0, :40].float()), "bias must be torch.bfloat16"),
        (lambda: linear(x, unpack(weight)), "weight must be a PackedMatrix, got QuantizedMatrix"),
        (lambda: embedding([1], weight), "ids must be a Tensor, got list"),
        (lambda: pack(x), "matrix must be a QuantizedMatrix"),
        (lambda: embedding(x, weight), "ids must be torch.int32 or torch.int64"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
