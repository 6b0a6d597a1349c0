import pytest
import torch

from blockq_kernels import dequantize, quantize
from blockq_kernels.format import BLOCK_SIZES, WIDTHS
from support.matrices import DEVICES, HALF_TYPES, randn

every_rule = pytest.mark.parametrize("symmetric", [False, True])


def plain_rule(blocks, bits, symmetric):
    """Round to the grid that just spans each block."""
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    if symmetric:
        scale, zero = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -middle, middle
    else:
        low = blocks.amin(-1, keepdim=True).clamp(max=0)
        scale = (blocks.amax(-1, keepdim=True).clamp(min=0) - low) / top
        zero = (-low / scale).round()
    return (((blocks / scale).round() + zero).clamp(0, top) - zero) * scale


@every_rule
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_the_search_never_loses_to_the_plain_rule(device, bits, block_size, symmetric):
    blocks = randn(512, block_size, device=device)
    searched = dequantize(quantize(blocks, bits, block_size, symmetric))
    error = (searched - blocks).square().sum(-1)
    plain_error = (plain_rule(blocks, bits, symmetric) - blocks).square().sum(-1)
    assert (error <= plain_error + 1e-6 * blocks.square().sum(-1)).all()
    # From 6 bits a step is so fine that there is little left to win.
    assert error.sum() < (0.95 if bits < 6 else 1) * plain_error.sum()


@every_rule
def test_weights_on_a_grid_come_back_exactly(symmetric):
    weight = (torch.arange(64).reshape(2, 32) % 16 - 8) * torch.tensor([[0.25], [-3.0]])
    assert torch.equal(dequantize(quantize(weight, symmetric=symmetric)), weight)


@every_rule
def test_rows_do_not_depend_on_their_chunk(symmetric):
    weight = randn(1200, 1001, dtype=torch.bfloat16)
    whole = dequantize(quantize(weight, symmetric=symmetric))
    assert torch.equal(whole[500:560], dequantize(quantize(weight[500:560], symmetric=symmetric)))


def test_strided_weights_and_parameters_are_read_like_any_other():
    weight = torch.nn.Parameter(randn(512, 400))
    assert torch.equal(quantize(weight.T).codes, quantize(weight.detach().T.contiguous()).codes)
    assert torch.equal(quantize(weight.T).scales, quantize(weight.T.contiguous()).scales)
    assert not quantize(weight).scales.requires_grad


@every_rule
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_ends_of_the_float_range_stay_finite_and_close(device, dtype, bits, symmetric):
    limits, ramp = torch.finfo(dtype), torch.linspace(-1, 1, 32)
    rows = [ramp * limits.max, ramp * 0 + limits.max, ramp * limits.smallest_normal * 256, ramp * 0]
    weight = torch.stack(rows).to(device, dtype)
    error = dequantize(quantize(weight, bits, 32, symmetric)).double() - weight.double()
    step = 2 * weight.double().abs().amax(-1) / (2**bits - 1)
    assert (error.abs().amax(-1) <= 2 * step).all()


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_refused(bad):
    weight = randn(4, 40)
    weight[3, 39] = bad
    with pytest.raises(ValueError, match="NaN or infinite"):
        quantize(weight)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(8), "non-empty matrix"),
        (torch.ones(0, 8), "non-empty matrix"),
        (torch.ones(2, 8, dtype=torch.int32), "got torch.int32"),
    ],
)
def test_only_float_matrices_are_taken(weight, message):
    with pytest.raises(ValueError, match=message):
        quantize(weight)


@every_rule
@pytest.mark.parametrize("device", DEVICES)
def test_importance_lowers_the_error_that_it_weighs(device, symmetric):
    weight, importance = (
        randn(256, 100, device=device),
        randn(100, device=device, seed=1).exp() ** 2,
    )

    def weighted_error(**options):
        error = dequantize(quantize(weight, symmetric=symmetric, **options)) - weight
        return (error.square() @ importance).sum()

    assert weighted_error(importance=importance) < 0.7 * weighted_error()


@pytest.mark.parametrize("level", [0.0, 1e-40, 3.0, 1e38])
def test_equal_importance_changes_nothing(level):
    weight = randn(64, 96, dtype=torch.bfloat16)
    weighted = quantize(weight, importance=torch.full((96,), level))
    assert torch.equal(dequantize(weighted), dequantize(quantize(weight)))


def test_columns_of_no_importance_are_still_kept():
    weight, importance = randn(64, 32), torch.eye(32)[0]
    weight[:, 0] = 0
    error = dequantize(quantize(weight, importance=importance)) - weight
    assert error.norm() < 0.1 * weight.norm()


@pytest.mark.parametrize(
    ("importance", "message"),
    [
        (torch.ones(7), r"shape \[8\]"),
        (-torch.ones(8), "not negative"),
        (torch.full((8,), torch.nan), "finite"),
    ],
)
def test_bad_importance_is_refused(importance, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(2, 8), importance=importance)
