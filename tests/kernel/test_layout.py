import itertools

import pytest
import torch
from hypothesis import given

from blockq_kernels import PackedMatrix, dequantize, pack, quantize, unpack
from blockq_kernels.bitstream import split_bytes
from blockq_kernels.format import WIDTHS
from blockq_kernels.layout import Layout, to_strips
from support.matrices import matrices, randn, random_matrix


@given(matrices())
def test_unpack_inverts_pack(matrix):
    back = unpack(pack(matrix))
    assert Layout.of(back) == Layout.of(matrix)
    assert torch.equal(back.scales, matrix.scales)
    assert torch.equal(dequantize(back), dequantize(matrix))


@pytest.mark.parametrize("extra", [{"rank": 1}, {"rank": 8}, {"reordered": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_unpack_gives_back_a_correction_or_a_column_order(extra, dtype):
    matrix = random_matrix(37, 99, dtype=dtype, **extra)
    back = unpack(pack(matrix))
    assert Layout.of(back) == Layout.of(matrix)
    assert torch.equal(dequantize(back), dequantize(matrix))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("symmetric", [False, True])
def test_what_quantize_makes_comes_back_byte_for_byte(bits, symmetric):
    matrix = quantize(randn(2001, 300), bits, block_size=128, symmetric=symmetric)
    back = unpack(pack(matrix))
    assert torch.equal(back.codes, matrix.codes)
    assert symmetric or torch.equal(back.zero_points, matrix.zero_points)


def test_words_are_the_register_operands_of_the_ptx_manual():
    """`mma.m16n8k16` and `wgmma.m64k16` both give element `i` of a lane this row and column."""
    matrix = random_matrix(16, 128)
    codes = split_bytes(matrix.codes, 4).flatten(1).tolist()
    words = pack(matrix).data[0, :1024].view(torch.int32).view(2, 32, 4).tolist()
    for tile, lane, operand, i in itertools.product(range(2), range(32), range(4), range(8)):
        row = lane // 4 + (8 if i in (2, 3, 6, 7) else 0)
        column = lane % 4 * 2 + i % 2 + (8 if i >= 4 else 0)
        code = words[tile][lane][operand] >> (i // 2 * 4 + i % 2 * 16) & 15
        assert code == codes[row][tile * 64 + operand * 16 + column]


@pytest.mark.parametrize(("symmetric", "bits_a_weight"), [(True, 4.5), (False, 4.64)])
def test_576_columns_waste_next_to_nothing(symmetric, bits_a_weight):
    data = pack(random_matrix(64, 576, symmetric=symmetric)).data
    assert data.nbytes * 8 / (64 * 576) <= bits_a_weight


def test_a_table_can_be_packed_in_runs_of_strips():
    weight = randn(75, 100, dtype=torch.float16)
    parts = [to_strips(quantize(rows)) for rows in weight.split(32)]
    assert torch.equal(torch.cat(parts), to_strips(quantize(weight)))


@given(matrices())
def test_zero_bytes_are_zero_weights(matrix):
    packed = pack(matrix)
    packed.data.zero_()
    assert not dequantize(unpack(packed)).any()


def test_bytes_that_disagree_with_their_layout_are_refused():
    packed = pack(random_matrix(40, 64))
    with pytest.raises(ValueError, match="data must have shape"):
        PackedMatrix(packed.data[1:], packed.layout)
