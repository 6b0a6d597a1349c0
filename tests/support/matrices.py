"""Seeded matrices, and the error that a product of them may have."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from blockq_kernels import Correction, QuantizedMatrix, dequantize, embedding, linear, pack
from blockq_kernels.e2m1 import BLOCK_SIZES as FP4_BLOCK_SIZES
from blockq_kernels.format import BLOCK_SIZES, WIDTHS, Format, ceil_div
from blockq_kernels.runtime.device import Gpu

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HALF_TYPES = [torch.bfloat16, torch.float16]
CARDS = {
    "sm_80": Gpu((8, 0), 108, 163 << 10),
    "sm_86": Gpu((8, 6), 82, 99 << 10),
    "sm_89": Gpu((8, 9), 58, 99 << 10),
    "sm_90a": Gpu((9, 0), 132, 227 << 10),
    "sm_100": Gpu((10, 0), 148, 227 << 10),
    "sm_120": Gpu((12, 0), 170, 99 << 10),
}
ODD_WIDTHS = (3, 5, 6)
# The odd widths share their scales' and zero points' code with the others, so a third will do.
FORMATS = [
    *itertools.product(sorted({*WIDTHS} - {*ODD_WIDTHS}), HALF_TYPES, [False, True], BLOCK_SIZES),
    *[*itertools.product(ODD_WIDTHS, HALF_TYPES, [False, True], BLOCK_SIZES)][1::3],
]
RARER_CODES = (*ODD_WIDTHS, *FP4_BLOCK_SIZES)
TOKENS = (1, 3, 8, 9, 16, 17, 33, 64, 90, 100, 129, 256, 300, 400)
MANY_TOKENS = (600, 1000, 1500, 2100, 4200)  # with those, they reach every kernel


def randn(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def assert_rounded_once(got, exact, slack):
    """`slack` is what float32 arithmetic may add."""
    limits = torch.finfo(got.dtype)
    assert got.shape == exact.shape
    half_a_place = limits.eps / 2 * exact.abs().clamp(min=limits.smallest_normal)
    assert ((got - exact).abs() <= half_a_place + slack).all()


def random_matrix(
    rows,
    columns,
    bits=4,
    block_size=32,
    symmetric=False,
    dtype=torch.bfloat16,
    device="cpu",
    rank=0,
    reordered=False,
):
    """Every byte is random, spare ones included, and scales have both signs."""
    generator = torch.Generator(device).manual_seed(rows * 100_003 + columns)

    def random_bytes(*shape):
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=device)

    def factor(*shape):
        return (torch.randn(shape, generator=generator, device=device) / 8).to(dtype)

    def order():
        return torch.randperm(columns, generator=generator, device=device).int()

    blocks = ceil_div(columns, block_size)
    return QuantizedMatrix(
        random_bytes(rows, blocks, block_size * bits // 8),
        (torch.randn(rows, blocks, generator=generator, device=device) / 2**bits / 4).to(dtype),
        None if symmetric else random_bytes(rows, ceil_div(blocks * bits, 8)),
        columns=columns,
        bits=bits,
        block_size=block_size,
        correction=Correction(factor(rows, rank), factor(rank, columns), factor(columns))
        if rank
        else None,
        column_order=order() if reordered else None,
    )


def random_fp4(rows, columns, kind, dtype=torch.bfloat16, device="cpu", block_size=None):
    """Every code is random. NVFP4's scales take all values, and MXFP4's 12 powers of two."""
    block_size = block_size or FP4_BLOCK_SIZES[kind]
    plain = random_matrix(rows, columns, 4, block_size, True, dtype, device)
    picks, global_scales = plain.codes[..., 0].flip(0), None
    if kind == "mxfp4":
        scales = (picks % 12 - 16.0).exp2()
    else:
        scales = (picks % 127).view(torch.float8_e4m3fn)
        global_scales = (1 + randn(rows, device=device).abs()) / 2**13
    return replace(plain, scales=scales.to(dtype), kind=kind, global_scales=global_scales)


def random_codes(rows, columns, codes, dtype=torch.bfloat16, device="cpu"):
    """`codes` is a width, or a kind of FP4."""
    if codes in FP4_BLOCK_SIZES:
        return random_fp4(rows, columns, codes, dtype, device)
    return random_matrix(rows, columns, codes, dtype=dtype, device=device)


def format_of(codes, block_size=32, symmetric=False):
    if codes in FP4_BLOCK_SIZES:
        return Format.fp4(codes)
    return Format(codes, block_size, symmetric)


def matrices(dtypes=(*HALF_TYPES, torch.float32), widths=WIDTHS):
    return st.builds(
        random_matrix,
        rows=st.integers(1, 70),
        columns=st.integers(1, 600),
        bits=st.sampled_from(widths),
        block_size=st.sampled_from(BLOCK_SIZES),
        symmetric=st.booleans(),
        dtype=st.sampled_from(dtypes),
    )


def exact_weights(matrix):
    """Those that a GEMM multiplies by, which in FP4 are never rounded."""
    return dequantize(matrix.to(dtype=torch.float32) if matrix.format.is_fp4 else matrix).double()


def assert_is_product(y, x, matrix, bias=None):
    """`y` is the exact product, off only by float32 sums and one rounding to its own type."""
    weight, x = exact_weights(replace(matrix, correction=None)), x.double()
    exact, magnitude = x @ weight.T, x.abs() @ weight.abs().T
    if matrix.correction:
        left, right, mean = (factor.double() for factor in vars(matrix.correction).values())
        exact = exact + x @ (left @ right + mean).T
        magnitude = magnitude + x.abs() @ (left.abs() @ right.abs() + mean.abs()).T
    if bias is not None:
        exact, magnitude = exact + bias, magnitude + bias.abs()
    assert (y.shape, y.dtype) == (exact.shape, matrix.scales.dtype)

    error, limits = (y - exact).abs(), torch.finfo(y.dtype)
    half_a_place = limits.eps / 2 * exact.abs().clamp(min=limits.smallest_normal)
    worst = (error - half_a_place - 2**-20 * magnitude).max()
    assert worst <= 0, f"an element is {worst:.3g} beyond its bound"
    rounding = (exact.to(y.dtype) - exact).norm()
    assert error.norm() <= 1.1 * rounding + 2**-22 * magnitude.norm()


def check_both_operators(matrix):
    token_counts = TOKENS + MANY_TOKENS * (matrix.device.type == "cuda")
    weight, like = pack(matrix), {"dtype": matrix.scales.dtype, "device": matrix.device}
    for tokens in token_counts:
        x = randn(tokens, matrix.columns, **like, seed=tokens)
        for bias in (None, randn(matrix.rows, **like)):
            assert_is_product(linear(x, weight, bias), x, matrix, bias)
    ids = torch.arange(matrix.rows, device=matrix.device).flip(0)
    assert torch.equal(embedding(ids, weight), dequantize(matrix).flip(0))
