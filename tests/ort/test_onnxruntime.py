"""On the same bytes, both operators give ONNX Runtime's answers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockq_kernels import gather_block_quantized, matmul_nbits
from blockq_kernels.format import FLOAT_TYPES
from blockq_kernels.ort.checks import WIDTHS
from support.ort_cases import (
    BLOCK_SIZES,
    assert_is_matmul,
    assert_same_bits,
    gather_case,
    map_tensors,
    matmul_case,
)
from support.ort_runner import Nibbles, run_operator

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
gather_options = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(FLOAT_TYPES),
        "zeros": st.booleans(),
        "index_type": st.sampled_from([torch.int32, torch.int64]),
    }
)


def without_bfloat16(case):
    """The CPU provider has no bfloat16, and float32 holds every value of it."""
    return map_tensors(case, lambda x: x.float() if x.dtype == torch.bfloat16 else x)


def ort_gather(case):
    options = without_bfloat16(case)
    inputs = {key: options.pop(key) for key in ("data", "indices", "scales", "zero_points")}
    packing, shape = options.pop("packing"), options.pop("shape")
    if packing != "uint8":
        inputs["data"] = Nibbles(case["data"], packing, shape)
        if case["zero_points"] is not None:
            inputs["zero_points"] = Nibbles(case["zero_points"], packing, case["scales"].shape)
    return run_operator("GatherBlockQuantized", inputs, **options).to(case["scales"].dtype)


def ort_matmul(case):
    options = without_bfloat16(case)
    inputs = {key: options.pop(key) for key in ("a", "b", "scales", "zero_points", "g_idx", "bias")}
    return run_operator("MatMulNBits", inputs, **options)


def provider_is_right(case):
    """It refuses long 2-bit blocks and float 8-bit zero points, and misreads most `g_idx`."""
    if case["bits"] == 2 and case["block_size"] > 256:
        return False
    zeros = case["zero_points"]
    packed = zeros is not None and zeros.dtype == torch.uint8
    if case["g_idx"] is not None:
        return case["bits"] == 4 and not packed
    return case["bits"] != 8 or zeros is None or packed


@pytest.mark.parametrize("bits", WIDTHS)
@given(
    outer=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    row_bytes=st.integers(1, 70) | st.integers(500, 1100),
    block_size=st.sampled_from(BLOCK_SIZES),
    options=gather_options,
)
def test_gather_of_bytes(bits, outer, row_bytes, block_size, options):
    case = gather_case((*outer, row_bytes * 8 // bits), bits, block_size, **options)
    assert_same_bits(gather_block_quantized(**case), ort_gather(case))


@pytest.mark.parametrize("packing", ["uint4", "int4"])
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data(), gather_options)
def test_gather_of_nibbles_on_any_axes(packing, shape, data, options):
    axis = st.integers(-len(shape), len(shape) - 1)
    axes = data.draw(st.tuples(axis, axis) | st.just((0, -1)))
    shape[axes[1]] = data.draw(st.integers(1, 100))
    block_size = data.draw(st.sampled_from([16, 32, 128]))
    case = gather_case(shape, 4, block_size, packing, axes, **options)
    assert_same_bits(gather_block_quantized(**case), ort_gather(case))


@pytest.mark.parametrize("bits", WIDTHS)
@given(
    sizes=st.tuples(st.integers(1, 70), st.integers(8, 70), st.integers(1, 300) | st.just(530)),
    block_size=st.sampled_from(BLOCK_SIZES),
    dtype=st.sampled_from(FLOAT_TYPES),
    zeros=st.sampled_from([None, "packed", "float"]),
    groups=st.sampled_from([False, False, True]),
    bias=st.booleans(),
)
def test_matmul(bits, sizes, block_size, dtype, zeros, groups, bias):
    case = matmul_case(*sizes, bits, block_size, dtype, zeros, groups, bias)
    y = matmul_nbits(**case)
    assert_is_matmul(y, case)
    if provider_is_right(case):
        expected = ort_matmul(case).float()
        assert (y - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max()
