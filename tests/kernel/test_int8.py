"""The INT8 kernels against the reference, on the emulator and on a GPU."""

from dataclasses import replace

import pytest
import torch

from blockq_kernels import PackedMatrix, linear, pack, quantize, reference
from blockq_kernels.epilogue import GATED_SILU, IDENTITY
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.ops.add_norm import add_norm
from blockq_kernels.ops.moe import moe
from blockq_kernels.ops.norm_linear import norm_linear
from emulator import emulated, needs_compiler
from support.matrices import (
    CARDS,
    FORMATS,
    FP4_BLOCK_SIZES,
    HALF_TYPES,
    MANY_TOKENS,
    randn,
    random_fp4,
    random_matrix,
)
from support.mixtures import random_experts, random_routes

MANY = 131  # enough for INT8, and for the persistent kernel
gpu = pytest.mark.gpu


@pytest.fixture(
    params=[
        *(pytest.param(card, marks=needs_compiler) for card in ("sm_86", "sm_90a")),
        *(pytest.param(card, marks=gpu) for card in ("cuda", "as_small_sm80")),
    ]
)
def device(request):
    if request.param in CARDS:
        # With two multiprocessors, a small layer gets the tilings of a large one.
        with emulated(replace(CARDS[request.param], multiprocessors=2)):
            yield "cpu"
    else:
        if request.param != "cuda":
            request.getfixturevalue(request.param)
        yield "cuda"


def on_cpu(weight):
    return PackedMatrix(weight.data.cpu(), weight.layout)


def check_exact(matrix, tokens):
    """Integer sums are exact, so without split-K or a bias no bit may differ."""
    weight = pack(matrix, activation_bits=8)
    x = randn(tokens, matrix.columns, dtype=matrix.scales.dtype)
    y = linear(x.to(matrix.device), weight, activation_bits=8).cpu()
    assert torch.equal(y, reference.linear(x, on_cpu(weight), None, int8=True))


def assert_rounds(y, wide):
    """`y` is one rounding of `wide`, but for the order of a few float32 sums."""
    limits = torch.finfo(y.dtype)
    half_a_place = limits.eps / 2 * wide.abs().clamp(min=limits.smallest_normal)
    assert ((y.cpu() - wide).abs() <= half_a_place + 2**-20 * wide.abs().amax(-1, True)).all()


def check_linear(matrix, tokens, epilogue=IDENTITY):
    weight, dtype = pack(matrix, activation_bits=8), matrix.scales.dtype
    x, bias = randn(tokens, matrix.columns, dtype=dtype), randn(matrix.rows, dtype=dtype)
    inputs = x.to(matrix.device), weight.data, bias.to(matrix.device)
    y = torch.ops.blockq.linear(*inputs, weight.layout.key, epilogue.key, 8)
    assert_rounds(y, reference.linear(x.float(), on_cpu(weight), bias, epilogue, int8=True))


@needs_compiler
@pytest.mark.parametrize(
    ("bits", "dtype", "symmetric", "block_size"),
    [pytest.param(*f, marks=[pytest.mark.slow] * bool(i % 7)) for i, f in enumerate(FORMATS)],
)
@pytest.mark.parametrize(
    "tiling", [Tiling(64, 2, 2, 1, 3), Tiling(80, 1, 4, 1, 4, wgmma=True)], ids=["mma", "wgmma"]
)
def test_every_format_gives_the_references_bits(tiling, bits, dtype, symmetric, block_size):
    with emulated(CARDS["sm_90a"], tiling) as launched:
        check_exact(random_matrix(27, 391, bits, block_size, symmetric, dtype), MANY)
    assert [variant.name for variant in launched] == ["quantize_tokens", "linear"]


@needs_compiler
@pytest.mark.parametrize(
    "tiling",
    [Tiling(32, 2, 2, 3, 3), Tiling(48, 2, 8, 3, 4, wgmma=True)],
    ids=["among warps", "in a cluster"],
)
@pytest.mark.parametrize(("columns", "block_size"), [(1111, 32), (1201, 256)])
def test_split_k(tiling, columns, block_size):
    with emulated(CARDS["sm_90a"], tiling):
        check_linear(random_matrix(27, columns, block_size=block_size), MANY)


@gpu
@pytest.mark.parametrize(("bits", "dtype", "symmetric", "block_size"), FORMATS)
def test_every_format_on_a_gpu(bits, dtype, symmetric, block_size):
    check_linear(random_matrix(3001, 1101, bits, block_size, symmetric, dtype, "cuda"), 300)


@pytest.mark.parametrize(("kind", "dtype"), [*zip(FP4_BLOCK_SIZES, HALF_TYPES, strict=True)])
def test_fp4(device, kind, dtype):
    matrix = random_fp4(96, 391, kind, dtype, device)
    check_linear(matrix, MANY)
    x, weight = randn(MANY, 391, dtype=dtype, device=device), pack(matrix, activation_bits=8)
    y, at_16 = (linear(x, weight, activation_bits=bits).float() for bits in (8, 16))
    assert (y - at_16).norm() < 0.025 * at_16.norm()


@gpu
@pytest.mark.parametrize("device", ["cuda", "as_small_sm80"], indirect=True)
@pytest.mark.parametrize(("rows", "columns"), [(2048, 8192), (6144, 2560), (12345, 1000)])
def test_the_tilings_of_real_layers(device, rows, columns):
    matrix = random_matrix(rows, columns, device=device)
    for tokens in (65, 100, MANY, 256, 300, 400, *MANY_TOKENS):
        check_linear(matrix, tokens)


@pytest.mark.parametrize(
    ("format", "epilogue"),
    [
        ({}, IDENTITY),
        ({}, GATED_SILU),
        ({"reordered": True}, IDENTITY),
        ({"rank": 3, "symmetric": True}, IDENTITY),
    ],
    ids=["plain", "gated", "reordered", "corrected"],
)
def test_a_linear_layer(device, format, epilogue):
    check_linear(random_matrix(96, 203, device=device, **format), MANY, epilogue)


def test_a_bad_token_touches_no_other(device):
    weight = pack(random_matrix(96, 203, device=device), activation_bits=8)
    x = randn(MANY, 203, dtype=torch.bfloat16, device=device)
    clean = linear(x, weight, activation_bits=8)
    x[0], x[1, 5], x[2, 202], x[3, 0], x[4] = 0, torch.nan, torch.inf, 1e30, x[4] * 2**-80
    y = linear(x, weight, activation_bits=8)
    assert torch.equal(y[5:], clean[5:])
    assert not y[0].any()
    assert not y[1:3].isfinite().any()
    assert y[3].isfinite().all()
    assert torch.equal(y[4], clean[4] * 2**-80)


def test_rows_and_blocks_of_zeros_and_of_any_size(device):
    floats = randn(96, 203) * torch.logspace(-25, 25, 96)[:, None]
    floats[7], floats[:, 32:64] = 0, 0
    matrix = quantize(floats.to(device, torch.bfloat16))
    matrix.scales[:, 1] = 1e30  # of a block of zeros, which another tool may leave at any value
    weight, x = pack(matrix, activation_bits=8), randn(MANY, 203, dtype=torch.bfloat16, seed=1)
    y = linear(x.to(device), weight, activation_bits=8).cpu().double()
    exact = reference.linear(x.float(), on_cpu(weight), None).double()
    assert ((y - exact).norm(dim=0) <= 0.015 * exact.norm(dim=0)).all()


@pytest.mark.parametrize(("tokens", "columns", "block_size"), [(3, 200, 32), (MANY, 4200, 16)])
def test_a_norm_that_writes_codes_gives_the_bits_of_two_steps(device, tokens, columns, block_size):
    matrix = random_matrix(32, columns, block_size=block_size, device=device)
    weight, like = pack(matrix, activation_bits=8), {"dtype": torch.bfloat16, "device": device}
    x, residual, gain = (randn(tokens, columns, **like, seed=seed) for seed in range(3))
    keys = weight.layout.key, IDENTITY.key
    y, total = norm_linear(x, residual, gain[0], 1e-5, weight.data, None, *keys)
    normed, want = add_norm(x, residual, gain[0], 1e-5)
    assert torch.equal(total, want)
    assert torch.equal(y, linear(normed, weight, activation_bits=8))


@pytest.mark.parametrize(
    "case",
    [
        *("bias", "weighed inputs", "smaller groups", "larger groups"),
        *("mapped", "reordered", "chunks", "FP4"),
    ],
)
def test_experts(device, case, monkeypatch):
    options = {"bias": {"bias": True}, "weighed inputs": {"weigh_input": True, "block_size": 16}}
    options["FP4"] = {"bias": True, "bits": "mxfp4"}
    experts = random_experts(3, 2, 203, 77, device, activation_bits=8, **options.get(case, {}))
    tokens = {"smaller groups": 40, "larger groups": 450}.get(case, MANY)
    x, ids, weights = random_routes(tokens, experts)
    ids[1::9, 0], x[2, 3] = -1, torch.nan
    places = (
        torch.tensor([2, -1, 0], dtype=torch.int32, device=device) if case == "mapped" else None
    )
    if case == "reordered":
        orders = randn(3, 203, device=device).argsort().int()
        layout = replace(experts.layout, reordered=True)
        experts = replace(experts, layout=layout, input_orders=orders)
    if case == "chunks":
        monkeypatch.setattr("blockq_kernels.ops.moe._SCRATCH_BYTES", 1 << 17)
    inputs = x, ids, weights, experts, places
    y = moe(*inputs).float()
    want, at_16 = (reference.moe(*inputs, int8).float() for int8 in (True, False))
    others = torch.arange(len(x)) != 2
    assert y[2].isnan().all()
    # Only a near tie falls the other way, in a hidden value or in its code.
    assert (y - want)[others].norm() < 0.1 * (at_16 - want)[others].norm()
    assert (y - at_16)[others].norm() < 0.025 * at_16[others].norm()


@gpu
@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "width"), [(64, 8, 2048, 768), (8, 2, 1100, 3000)]
)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_experts_that_fill_the_card(count, top_k, hidden, width, dtype):
    experts = random_experts(count, top_k, hidden, width, "cuda", dtype=dtype, activation_bits=8)
    for tokens in (300, 700, 3000):
        inputs = *random_routes(tokens, experts), experts, None
        y = moe(*inputs).float()
        want, at_16 = (reference.moe(*inputs, int8).float() for int8 in (True, False))
        assert (y - want).norm() < 0.1 * (at_16 - want).norm()
        assert torch.equal(y, moe(*inputs).float())


@gpu
def test_a_graph_replays_on_new_tokens():
    weight = pack(random_matrix(3001, 1101, device="cuda"), activation_bits=8)
    x = torch.zeros(300, 1101, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = linear(x, weight, activation_bits=8)
    x.normal_()
    graph.replay()
    assert torch.equal(y, linear(x, weight, activation_bits=8))
