"""ONNX Runtime, given our bytes unchanged, gives our answers."""

import pytest
import torch
from hypothesis import given

from blockq_kernels import embedding, linear, pack, quantize
from blockq_kernels.ort.checks import WIDTHS
from support.matrices import DEVICES, matrices, randn
from support.ort_runner import run_operator


def ort_linear(x, q, bias):
    inputs = {"a": x, "b": q.codes, "scales": q.scales, "zeros": q.zero_points}
    inputs |= {"g_idx": None, "bias": bias}
    sizes = {"K": q.columns, "N": q.rows, "bits": q.bits, "block_size": q.block_size}
    return run_operator("MatMulNBits", inputs, **sizes)


def ort_embedding(ids, q):
    inputs = {"data": q.codes.flatten(1), "ids": ids, "scales": q.scales, "zeros": q.zero_points}
    rows = run_operator("GatherBlockQuantized", inputs, bits=q.bits, block_size=q.block_size)
    return rows[..., : q.columns]


@given(matrices(dtypes=[torch.float32], widths=WIDTHS))
def test_linear_is_matmul_nbits(matrix):
    x, bias = randn(2, 3, matrix.columns), randn(matrix.rows, seed=1)
    expected = ort_linear(x, matrix, bias)
    assert (linear(x, pack(matrix), bias) - expected).abs().max() <= 1e-5 * expected.abs().max()


@given(matrices(dtypes=[torch.float32, torch.float16], widths=WIDTHS))
def test_embedding_is_gather_block_quantized(matrix):
    ids = torch.arange(-matrix.rows, matrix.rows).view(2, -1)
    assert torch.equal(embedding(ids, pack(matrix)), ort_embedding(ids, matrix))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("symmetric", [False, True])
def test_one_quantized_table_serves_both_operators(device, symmetric):
    matrix = quantize(randn(300, 576, dtype=torch.float16, device=device), symmetric=symmetric)
    table, ids = pack(matrix), torch.tensor([0, 17, 299], device=device)
    hidden = embedding(ids, table)
    assert torch.equal(hidden.cpu(), ort_embedding(ids, matrix))
    expected = ort_linear(hidden, matrix, None)
    assert (linear(hidden, table).cpu() - expected).abs().max() <= 2e-3 * expected.abs().max()
