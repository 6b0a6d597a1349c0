"""Values that other kernels get wrong, and the corners of the contract."""

import numpy as np
import pytest
import torch

from blockq_kernels import gather_block_quantized, matmul_nbits
from blockq_kernels.bitstream import join_bytes
from support.matrices import DEVICES, randn
from support.ort_cases import (
    assert_is_matmul,
    assert_same_bits,
    exact_weights,
    gather_case,
    map_tensors,
    matmul_case,
    on,
)

pytestmark = pytest.mark.parametrize("device", DEVICES)


def span(first, last):
    step = 1 if last > first else -1
    return list(range(first, last + step, step))


def gather_codes(device, codes, scales, zeros, index, bits=4, packing="uint8"):
    """One slice of a table of 16-wide blocks, all of it given as plain numbers."""

    def packed(values):
        values = (torch.tensor(values, device=device) % 2**bits).byte()
        return join_bytes(values if packing == "uint8" else values.flatten(), bits)

    return gather_block_quantized(
        packed(codes),
        torch.tensor(index, device=device),
        torch.tensor(scales, dtype=torch.float32, device=device),
        None if zeros is None else packed(zeros),
        bits=bits,
        block_size=16,
        quantize_axis=-1,
        packing=packing,
        shape=None if packing == "uint8" else torch.tensor(codes).shape,
    ).tolist()


# The next five are the tables of ONNX Runtime's CUDA tests, with the values of its schema.
RANK_3_SCALES = [[[1], [2], [1]], [[2], [1], [2]]]


def test_rows_of_zero_points_start_on_a_new_byte(device):
    codes = [span(0, 15), span(8, 15) + span(0, 7)]
    assert gather_codes(device, codes, [[2], [1]], [[6], [9]], 1) == span(-1, 6) + span(-9, -2)


def test_8_bit_zero_points(device):
    row = gather_codes(device, [span(0, 15), span(128, 143)], [[1], [2]], [[138], [123]], 1, bits=8)
    assert row == list(range(10, 41, 2))


@pytest.mark.parametrize(("packing", "shift"), [("uint4", 0), ("int4", -8)])
def test_zero_points_of_nibbles_run_on_across_rows(device, packing, shift):
    starts, zeros = [[0, 4, 8], [12, 12, 4]], [[7, 9, 8], [8, 9, 7]]
    codes = [[span(first + shift, first + shift + 3) * 4 for first in part] for part in starts]
    zeros = [[[zero + shift] for zero in part] for part in zeros]
    rows = gather_codes(device, codes, RANK_3_SCALES, zeros, 1, packing=packing)
    assert rows == [[8, 10, 12, 14] * 4, span(3, 6) * 4, [-6, -4, -2, 0] * 4]


def test_4_bit_default_zero_point(device):
    low, middle, high = span(0, 3) * 4, span(8, 11) * 4, span(15, 12) * 4
    rows = gather_codes(device, [[low, low, middle], [middle, high, high]], RANK_3_SCALES, None, 0)
    assert rows == [span(-8, -5) * 4, [-16, -14, -12, -10] * 4, span(0, 3) * 4]


def test_8_bit_default_zero_point(device):
    high, middle = span(255, 240), span(128, 143)
    codes = [[high, high, middle], [middle, high, high]]
    rows = gather_codes(device, codes, RANK_3_SCALES, None, 0, bits=8)
    assert rows == [span(127, 112), list(range(254, 223, -2)), span(0, 15)]


@pytest.mark.parametrize(
    ("packing", "bits", "code", "weight"),
    [("uint8", 2, 3, 0.5), ("uint8", 4, 10, 1.0), ("uint4", 4, 10, 5.0), ("int4", 4, -6, -3.0)],
)
def test_the_default_zero_point_follows_the_storage(device, packing, bits, code, weight):
    assert gather_codes(device, [[code] * 16], [[0.5]], None, 0, bits, packing) == [weight] * 16


@pytest.mark.parametrize(("packing", "width"), [("uint8", 18), ("uint4", 18), ("uint4", 17)])
def test_blocks_restart_after_a_short_one(device, packing, width):
    codes, zeros = [[1] * width] * 2, [[0, 0]] * 2
    row = gather_codes(device, codes, [[1, 2], [3, 4]], zeros, 1, packing=packing)
    assert row == [3] * 16 + [4] * (width - 16)


def test_indices_beyond_32_bits_are_strays(device):
    indices = [2**32, -(2**32), 2**63 - 1, -(2**63), -1]
    rows = gather_codes(device, [[9] * 16], [[3]], None, indices)
    assert rows == [[0] * 16] * 4 + [[3] * 16]


def test_float16_gather_overflows_to_infinity(device):
    data = torch.tensor([[0xF0, 0x98] * 4], dtype=torch.uint8, device=device)
    scales = torch.tensor([[60000]], dtype=torch.float16, device=device)
    row = gather_block_quantized(data, torch.tensor(0, device=device), scales, block_size=16)
    assert row.tolist() == [-torch.inf, torch.inf, 0, 60000] * 4


@pytest.mark.parametrize(
    ("scale", "first_half", "second_half", "bias", "expected"),
    [
        pytest.param(1, 2048, -2032, 0, 14336, id="partial sums pass 65504"),
        pytest.param(1, 64, 64, -60000, 54688, id="the bias brings the sum back"),
        pytest.param(2**15, 2**-12, 2**-12, 0, 14336, id="weights pass 65504"),
        pytest.param(1, 64, 64, 0, torch.inf, id="the result overflows"),
    ],
)
def test_only_a_float16_result_can_overflow(device, scale, first_half, second_half, bias, expected):
    case = matmul_case(1, 4, 256, dtype=torch.float16, zeros=None)
    case["b"].fill_(0xFF)  # 7 steps above the zero point
    case["scales"].fill_(scale)
    case["bias"].fill_(bias)
    case["a"][:, :128], case["a"][:, 128:] = first_half, second_half
    assert matmul_nbits(**on(device, case)).tolist() == [[expected] * 4]


@pytest.mark.parametrize("zeros", ["packed", "float"])
def test_flat_scales_and_padded_g_idx(device, zeros):
    case = matmul_case(3, 5, 70, zeros=zeros, groups=True)
    flat = {key: case[key].flatten() for key in ("scales", "zero_points")}
    flat["g_idx"] = torch.cat([case["g_idx"], torch.zeros(26, dtype=torch.int32)])
    assert_is_matmul(matmul_nbits(**on(device, case | flat)), case)


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_inputs_of_any_rank_keep_full_precision(device, batch, accuracy_level):
    case = matmul_case(1, 5, 70) | {"a": randn(*batch, 70)}
    assert_is_matmul(matmul_nbits(**on(device, case), accuracy_level=accuracy_level), case)


def test_empty_products(device):
    assert matmul_nbits(**on(device, matmul_case(0, 5, 70))).shape == (0, 5)
    assert matmul_nbits(**on(device, matmul_case(3, 0, 70))).shape == (3, 0)
    case = matmul_case(3, 5, 0)
    assert_same_bits(matmul_nbits(**on(device, case)), case["bias"].repeat(3, 1))
    assert_same_bits(matmul_nbits(**on(device, case | {"bias": None})), torch.zeros(3, 5))


def test_empty_gathers(device):
    no_indices = gather_case((3, 32)) | {"indices": torch.zeros(2, 0, dtype=torch.int32)}
    assert gather_block_quantized(**on(device, no_indices)).shape == (2, 0, 32)
    no_rows = gather_block_quantized(**on(device, gather_case((0, 32))))
    assert_same_bits(no_rows, torch.zeros(2, 2, 32))


def test_a_tied_table_has_the_same_weights_in_both_operators(device):
    case = matmul_case(70, 9, 70, dtype=torch.float16, bias=False)
    head = on(device, case | {"a": torch.eye(70, dtype=torch.float16)})
    table = (head["b"].flatten(1), torch.arange(9, device=device), head["scales"])
    rows = gather_block_quantized(*table, head["zero_points"], block_size=32)[:, :70]
    assert torch.equal(rows.cpu(), exact_weights(case).half())
    assert torch.equal(matmul_nbits(**head).T, rows)


def strided(tensor):
    return torch.stack([tensor, tensor + 1], dim=-1)[..., 0]


def column_major(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def unaligned(tensor):
    return torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("layout", [strided, column_major, unaligned])
def test_odd_memory_layouts(device, layout):
    for packing, axes in (("uint8", (0, 2)), ("int4", (1, 0))):
        case = on(device, gather_case((5, 3, 64), packing=packing, axes=axes, dtype=torch.float16))
        moved = gather_block_quantized(**map_tensors(case, layout))
        assert_same_bits(moved, gather_block_quantized(**case))
    for groups in (False, True):
        case = on(device, matmul_case(3, 16, 96, dtype=torch.float16, groups=groups))
        assert_is_matmul(matmul_nbits(**map_tensors(case, layout)), case)


@pytest.mark.parametrize("shape", [(8, 0, 16), (0, 3, 16), (0, 0, 0)])
def test_an_empty_b_gives_the_bias(device, shape):
    case = matmul_case(2, 8, 70, 4, 32) | {"b": torch.empty(shape, dtype=torch.uint8)}
    case["bias"] = torch.arange(8.0)
    assert torch.equal(matmul_nbits(**on(device, case)).cpu(), case["bias"].expand(2, 8))


def test_float_zero_points_of_another_type_and_numpy_sizes(device):
    case = matmul_case(2, 8, 70, 4, 32, torch.float16, "float")
    case["zero_points"] = case["zero_points"].float() + 1e-4
    assert_is_matmul(matmul_nbits(**on(device, case | {"K": np.int64(70)})), case)
