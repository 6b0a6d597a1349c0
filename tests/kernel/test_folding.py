"""The INT8 arithmetic of `folding.py`, against float64 products."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given

from blockq_kernels import PackedMatrix, dequantize, embedding, linear, pack, quantize, unpack
from blockq_kernels.folding import fold_rows, folding_error, quantize_tokens, rotate
from blockq_kernels.heuristics.linear import MOST_16_BIT_TOKENS
from support.matrices import HALF_TYPES, matrices, randn, random_matrix

MANY = MOST_16_BIT_TOKENS + 1


def relative_error(y, exact):
    return float((y - exact).norm() / exact.norm())


@pytest.mark.parametrize("run", [16, 32])
def test_the_rotation_is_a_hadamard_matrix_within_a_run(run):
    rotation = rotate(torch.eye(64), run)
    assert torch.equal(rotation @ rotation.T, 4 * torch.eye(64))
    assert rotation.abs().unique().tolist() == [0, 1]
    rows, columns = rotation.nonzero().T
    assert torch.equal(rows // run, columns // run)


@given(matrices(HALF_TYPES))
def test_a_folded_weight_is_the_nearest_int8_but_for_its_ratio_in_fixed_point(matrix):
    weight, run = pack(matrix, activation_bits=8), min(matrix.block_size, 32)
    folded, scales = fold_rows(weight, slice(0, matrix.rows))
    exact = rotate(dequantize(matrix.to(dtype=torch.float32)), run) / (4 * scales)[:, None]
    assert folded.abs().max() <= 127
    unscaled = replace(matrix, scales=torch.ones_like(matrix.scales), correction=None)
    codes = rotate(dequantize(unscaled.to(dtype=torch.float32)), run).abs()
    # A ratio has 8 bits of fraction, less those by which a row's codes are shifted.
    shifts = (torch.arange(matrix.rows)[:, None] % 16 >= 8) * (matrix.bits % 8)
    assert ((folded - exact).abs() <= 0.5 + 2 / 256 + codes * 2.0 ** (shifts - 9) + 2**-14).all()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_folding_has_no_bias_for_a_mean_of_the_inputs_to_meet(bits):
    matrix = quantize(randn(64, 8192), bits)
    folded, scales = fold_rows(pack(matrix, activation_bits=8), slice(0, 64))
    errors = folded - rotate(dequantize(matrix), 32) / (4 * scales)[:, None]
    assert errors.view(4, 2, -1).mean((0, 2)).abs().max() < 0.004  # ties all one way give 1 / 32


@given(matrices(HALF_TYPES))
def test_gains_take_four_bytes_a_row_and_change_nothing_at_16_bits(matrix):
    plain, both = pack(matrix), pack(matrix, activation_bits=8)
    x = randn(MANY, matrix.columns, dtype=matrix.scales.dtype)
    assert both.data.nbytes - plain.data.nbytes == plain.layout.strips * 16 * 4
    assert torch.equal(linear(x, both), linear(x, plain))
    assert torch.equal(embedding(torch.arange(matrix.rows), both), dequantize(matrix))
    assert torch.equal(pack(unpack(both)).data, plain.data)


def test_a_tokens_largest_value_takes_the_largest_code():
    x, format = randn(9, 200) * torch.logspace(-20, 20, 9)[:, None], random_matrix(1, 200).format
    codes, scales = quantize_tokens(x, format)
    assert codes.abs().amax(1).tolist() == [127] * 9
    assert (codes - rotate(x, 32) / scales).abs().max() <= 0.5 + 2**-15


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_product_is_within_the_noise_of_two_roundings(bits):
    """Among a thousand normal values the peak is near 3.5, and a rounding adds step / sqrt(12)."""
    matrix, x = quantize(randn(64, 1024), bits), randn(MANY, 1024, seed=1)
    y = linear(x, pack(matrix, activation_bits=8), activation_bits=8)
    one_rounding = 3.5 / 127 / 12**0.5
    error = relative_error(y, x.double() @ dequantize(matrix).double().T)
    assert error == pytest.approx(2**0.5 * one_rounding, rel=0.15)


def test_the_rotation_halves_the_harm_of_an_outlying_column():
    matrix, x = quantize(randn(64, 1024)), randn(MANY, 1024, seed=1)
    x[:, 77] = 200
    weight = dequantize(matrix).double()
    y, exact = linear(x, pack(matrix, activation_bits=8), activation_bits=8), x.double() @ weight.T
    plain = (x * 127 / 200).round().double() * 200 / 127 @ weight.T
    assert relative_error(y, exact) < 0.6 * relative_error(plain, exact)


def test_small_batches_keep_16_bits():
    weight, x = pack(random_matrix(40, 200), activation_bits=8), randn(MANY, 200).bfloat16()
    assert torch.equal(linear(x[1:], weight, activation_bits=8), linear(x[1:], weight))
    assert not torch.equal(linear(x, weight, activation_bits=8), linear(x, weight))


def test_the_measured_error_is_that_of_the_folded_weights():
    matrix = quantize(randn(64, 1024))
    weight = pack(matrix, activation_bits=8)
    folded, scales = fold_rows(weight, slice(0, 64))
    error = relative_error(folded * 4 * scales[:, None], rotate(dequantize(matrix), 32))
    assert folding_error([weight]) == pytest.approx(error, rel=0.03)


def test_an_outlying_weight_cannot_hide_its_harm_and_zeros_have_none():
    floats = randn(64, 1024)
    floats[:, 5] = 100
    assert folding_error([pack(quantize(floats), activation_bits=8)]) > 0.1
    assert folding_error([pack(quantize(floats * 0), activation_bits=8)]) == 0


@pytest.mark.parametrize("bits", [4, 8.0, "8", None, True])
def test_another_width_is_refused(bits):
    matrix = random_matrix(16, 64)
    with pytest.raises(ValueError, match=r"activation_bits must be one of \[8, 16\]"):
        pack(matrix, activation_bits=bits)
    with pytest.raises(ValueError, match=r"activation_bits must be one of \[8, 16\]"):
        linear(randn(1, 64).bfloat16(), pack(matrix), activation_bits=bits)


def test_a_matrix_without_gains_is_refused():
    with pytest.raises(ValueError, match=r"pack\(matrix, activation_bits=8\)"):
        linear(randn(1, 64).bfloat16(), pack(random_matrix(16, 64)), activation_bits=8)
    weight = pack(random_matrix(16, 64))
    with pytest.raises(ValueError, match="data"):
        PackedMatrix(weight.data, replace(weight.layout, activation_bits=8))


def test_a_row_that_could_overflow_an_accumulator_is_refused():
    with pytest.raises(ValueError, match="at most 131072 columns"):
        pack(random_matrix(1, 131073), activation_bits=8)
