"""A `Format` validates itself, and what holds one survives the trip through a custom op."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given

from blockq_kernels import pack, quantize
from blockq_kernels.epilogue import GATED_SILU, Epilogue
from blockq_kernels.experts import ExpertsLayout
from blockq_kernels.format import Format
from blockq_kernels.layout import Layout
from blockq_kernels.ops.linear import plan_for
from blockq_kernels.quantizers.matrix import quantize_to
from support.matrices import DEVICES, matrices, randn


@given(matrices())
def test_a_layout_comes_back_from_its_key(matrix):
    layout = pack(matrix).layout
    assert Layout.from_key(layout.key) == layout
    assert layout.format == matrix.format


@pytest.mark.parametrize("limit", [None, 0.1, torch.inf])
def test_a_layer_of_experts_comes_back_from_its_key(limit):
    up = Layout(64, 48, Format(4, 32, False), torch.float16)
    down = Layout(48, 32, Format(8, 16, True), torch.float16)
    layout = ExpertsLayout(up, down, Epilogue("silu", limit=limit, alpha=1.702), 3, True, True)
    assert ExpertsLayout.from_key(layout.key) == layout
    assert ExpertsLayout.from_key(replace(layout, top_k=2).key).top_k == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 7}, "bits must be one of"),
        ({"block_size": 48}, "block_size must be one of"),
        ({"symmetric": 1}, "symmetric must be a bool"),
        ({"rank": 8, "reordered": True}, "both a correction and a column_order"),
    ],
)
def test_a_bad_format_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(Format(4, 32, True), **change)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "format", [Format(2, 16, False), Format(4, 64, True, 3), Format(4, 32, False, 8)], ids=str
)
def test_a_weight_gets_the_format_device_and_type_that_are_asked_for(device, format):
    matrix = quantize_to(randn(50, 70), format, device=device, dtype=torch.float16)
    assert matrix.format == format
    assert (matrix.device.type, matrix.scales.dtype) == (device, torch.float16)


def test_runs_of_rows_give_the_bytes_of_the_whole_weight():
    weight = randn(2100, 512)
    runs, whole = (
        quantize_to(weight, Format(4, 32, False), dtype=torch.float16),
        quantize(weight.half()),
    )
    assert torch.equal(runs.codes, whole.codes)
    assert torch.equal(runs.scales, whole.scales)


def test_a_format_that_cannot_be_made_or_gated_is_refused():
    with pytest.raises(ValueError, match="no column order"):
        quantize_to(randn(4, 32), Format(4, 32, True, reordered=True))
    odd = Layout(48, 64, Format(4, 32, True), torch.float16)
    with pytest.raises(ValueError, match="a gated epilogue needs"):
        plan_for(odd.key, GATED_SILU.key, torch.float16, 0)
