"""Error feedback, against GPTQ as its paper states it, in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockq_kernels import dequantize, quantize
from blockq_kernels.format import WIDTHS, Format
from blockq_kernels.quantizers.feedback import Feedback
from blockq_kernels.quantizers.low_rank import quantize_corrected
from support.matrices import DEVICES, HALF_TYPES, randn


def hessian_of(columns, device="cpu"):
    """Of inputs with a few large directions, and columns of unequal size."""
    x = randn(2000, columns) + 3 * randn(2000, 8, seed=1) @ randn(8, columns, seed=2)
    x *= randn(columns, seed=3).exp()
    return (x.T @ x / len(x)).to(device)


def loss(matrix, weight, hessian):
    error = dequantize(matrix.to(dtype=torch.float32)) - weight
    return float((error @ hessian * error).sum())


def damped(hessian):
    return hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_codes_are_those_of_optimal_brain_quantization(symmetric):
    weight, hessian = randn(40, 150), hessian_of(150)
    fields = Feedback(hessian).quantize_rows(weight, Format(4, 32, symmetric), torch.float32)
    scale, zero = (each.double().repeat_interleave(32, 1) for each in (fields.scales, fields.zeros))
    left, inverse, codes = weight.double(), damped(hessian).inverse(), torch.zeros(40, 150)
    for j in hessian.diagonal().argsort(descending=True):
        codes[:, j] = ((left[:, j] / scale[:, j]).round() + zero[:, j]).clamp(0, 15)
        error = left[:, j] - (codes[:, j] - zero[:, j]) * scale[:, j]
        left = left - error[:, None] * inverse[j] / inverse[j, j]
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    assert torch.equal(fields.codes.flatten(1)[:, :150].float(), codes)


def test_solving_is_least_squares():
    hessian, moments = hessian_of(100), randn(7, 100)
    expected = torch.linalg.solve(damped(hessian), moments.double().T).T
    assert (Feedback(hessian).solve(moments) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [4, 8])
def test_it_halves_the_error_of_the_outputs(device, bits):
    weight, hessian = randn(64, 200).to(device), hessian_of(200, device)
    fitted = Feedback(hessian).quantize(weight, Format(bits, 32, False), torch.float32)
    plain = quantize(weight, bits, importance=hessian.diagonal())
    assert loss(fitted, weight, hessian) < 0.5 * loss(plain, weight, hessian)


@pytest.mark.parametrize("device", DEVICES)
def test_experts_together_get_what_each_gets_alone(device):
    weight, format = randn(3 * 20, 150).to(device), Format(4, 32, False)
    hessians = torch.stack([hessian_of(150, device).roll((n, n), (0, 1)) * 9**n for n in range(3)])
    together, alone = (
        Feedback(hessians),
        list(zip(map(Feedback, hessians), weight.chunk(3), strict=True)),
    )
    expected = torch.cat([feedback.solve(rows) for feedback, rows in alone])
    errors = (together.solve(weight) - expected).norm(dim=1)
    assert (errors < 1e-3 * expected.norm(dim=1)).all()
    codes = torch.cat([each.quantize(rows, format, torch.float32).codes for each, rows in alone])
    assert (together.quantize(weight, format, torch.float32).codes == codes).float().mean() > 0.97


def test_a_correction_follows_the_heads_real_inputs():
    weight, hessian, cpu = randn(500, 96), hessian_of(96), torch.device("cpu")
    guessed, fitted = (
        quantize_corrected(weight, Format(4, 32, True, rank=8), cpu, torch.float32, each)
        for each in (None, hessian)
    )
    assert loss(fitted, weight, hessian) < 0.1 * loss(guessed, weight, hessian)
    assert loss(fitted, weight, torch.eye(96)) < 2 * loss(guessed, weight, torch.eye(96))


def test_a_correction_may_take_all_of_the_inputs_directions():
    x, weight = randn(1, 96), randn(500, 96)
    format, cpu = Format(4, 32, True, rank=8), torch.device("cpu")
    matrix = quantize_corrected(weight, format, cpu, torch.float32, x.T @ x)
    assert (dequantize(matrix) - weight).norm() < 0.1 * weight.norm()


@given(
    st.integers(1, 70),
    st.sampled_from(WIDTHS),
    st.booleans(),
    st.sampled_from(HALF_TYPES),
    st.sampled_from([0, 1e-7, 1, 1e4]),
    st.sampled_from([0, 1e-30, 1, 1e30]),
)
def test_any_size_of_weights_and_inputs_stays_finite(columns, bits, symmetric, dtype, size, power):
    weight = (randn(5, columns) * size).to(dtype)
    weight[1], weight[2, :16] = 0, 0
    feedback = Feedback(hessian_of(columns) * power)
    rounded = dequantize(feedback.quantize(weight, Format(bits, 16, symmetric), dtype))
    assert rounded.isfinite().all()
    assert not rounded[1].any()


def test_inputs_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="NaN or infinite"):
        Feedback(torch.full((4, 4), torch.inf))
