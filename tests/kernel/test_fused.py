"""The gated GEMMs and the norms that the plugin's fusions put in, against float64."""

import pytest
import torch
import torch.nn.functional as F

from blockq_kernels import dequantize, linear, pack, reference
from blockq_kernels.epilogue import GATED_SILU, IDENTITY, Epilogue
from blockq_kernels.ops.add_norm import add_norm
from blockq_kernels.ops.linear_norm_linear import linear_norm_linear
from support.matrices import (
    DEVICES,
    HALF_TYPES,
    MANY_TOKENS,
    TOKENS,
    assert_rounded_once,
    exact_weights,
    randn,
    random_codes,
    random_matrix,
)


def gated_linear(x, weight, bias=None, epilogue=GATED_SILU):
    return torch.ops.blockq.linear(x, weight.data, bias, weight.layout.key, epilogue.key, 16)


@pytest.mark.parametrize(
    ("device", "rows", "columns", "bits", "dtype"),
    [
        ("cpu", 96, 203, 4, torch.bfloat16),
        *(
            pytest.param("cuda", *case, marks=pytest.mark.gpu)
            for case in [
                (32, 63, 8, torch.float16),
                (352, 1111, 2, torch.bfloat16),
                (3072, 576, 4, torch.float16),
                (28672, 1024, 4, torch.bfloat16),
                (6144, 1024, 5, torch.bfloat16),
                (6144, 1024, "nvfp4", torch.bfloat16),
            ]
        ),
    ],
    ids=str,
)
def test_a_gated_linear(device, rows, columns, bits, dtype):
    matrix = random_codes(rows, columns, bits, dtype, device)
    weight, exact = pack(matrix), exact_weights(matrix)
    bias = randn(rows, dtype=dtype, device=device)
    for tokens in TOKENS + MANY_TOKENS:
        x = randn(tokens, columns, dtype=dtype, device=device)
        gate, up = (x.double() @ exact.T + bias).chunk(2, -1)
        gate_size, up_size = (x.double().abs() @ exact.abs().T + bias.abs()).chunk(2, -1)
        slack = 2**-20 * (gate_size * up.abs() + up_size * gate.abs())
        assert_rounded_once(gated_linear(x, weight, bias), F.silu(gate) * up, slack)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("epilogue", "formula"),
    [
        (Epilogue("gelu_tanh"), lambda y: F.gelu(y[:, :48], approximate="tanh") * y[:, 48:]),
        (
            Epilogue("identity", limit=0.5, beta=1.0),
            lambda y: y[:, :48].clamp(max=0.5) * (y[:, 48:].clamp(-0.5, 0.5) + 1),
        ),
        (Epilogue("squared_relu", gated=False), lambda y: y.relu() ** 2),
    ],
)
def test_a_linear_takes_the_epilogues_of_experts(device, epilogue, formula):
    matrix = random_matrix(96, 203, device=device)
    weight, exact = pack(matrix), dequantize(matrix).double()
    for tokens in (1, 40, 400):
        x = randn(tokens, 203, dtype=torch.bfloat16, device=device)
        y, size = x.double() @ exact.T, (x.double().abs() @ exact.abs().T).max()
        slack = 2**-19 * size * (y.abs().max() + 1)
        assert_rounded_once(gated_linear(x, weight, None, epilogue), formula(y), slack)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("shape", [(0, 8), (1, 8), (1, 5, 576), (3, 4096), (70, 7176)], ids=str)
@pytest.mark.parametrize("zero_centered", [False, True])
def test_the_sum_and_its_norm(device, dtype, shape, zero_centered):
    x, residual = (300 * randn(*shape, dtype=dtype, device=device, seed=n) for n in range(2))
    gain = randn(shape[-1], dtype=dtype, device=device, seed=2)
    y, total = add_norm(x, residual, gain, 0.5, zero_centered)
    exact = F.rms_norm(x.double() + residual, gain.shape, gain.double() + zero_centered, 0.5)
    assert torch.equal(total, x + residual)
    assert_rounded_once(y, exact, 2**-20 * exact.abs())


def joined(x, first, residual, gain, second, epilogue, biases=(None, None)):
    before, after = (
        (w.data, b, w.layout.key) for w, b in zip((first, second), biases, strict=True)
    )
    return linear_norm_linear(x, *before, residual, gain, 0.5, *after, epilogue.key)


@pytest.mark.parametrize(
    ("columns", "width", "rows", "bits", "epilogue"),
    [(203, 96, 37, 4, IDENTITY), (64, 544, 96, 2, GATED_SILU), (203, 96, 96, "nvfp4", GATED_SILU)],
)
@pytest.mark.parametrize("tokens", [1, 3, 8])
def test_two_gemms_share_a_norm(hopper, columns, width, rows, bits, epilogue, tokens):
    like = {"dtype": torch.bfloat16, "device": hopper}
    shapes = (width, columns), (rows, width)
    first, second = (random_codes(*shape, bits, device=hopper) for shape in shapes)
    x, residual = randn(tokens, columns, **like), 30 * randn(1, tokens, width, seed=1, **like)
    residual[0, 0] *= 1e6  # which must leave the other tokens alone
    gain, *biases = (randn(n, seed=2 + i, **like) for i, n in enumerate((width, width, rows)))
    y, total = joined(x, pack(first), residual, gain, pack(second), epilogue, biases)

    added = linear(x, pack(first), biases[0])
    assert torch.equal(total, added + residual)
    normed = F.rms_norm(added.double() + residual, gain.shape, gain.double(), 0.5)
    exact = dequantize(second).double()
    product = normed @ exact.T + biases[1]
    expected = reference.apply_epilogue(epilogue, *product.chunk(epilogue.branches, -1))
    # Each input of the second GEMM is rounded once, as a norm of its own would round it.
    assert y.shape == expected.shape
    assert ((y - expected).norm(dim=-1) < 2**-7 * expected.norm(dim=-1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("columns", "width", "rows", "epilogue"),
    [(4096, 4096, 28672, GATED_SILU), (8192, 2048, 3072, IDENTITY), (1536, 576, 960, IDENTITY)],
)
def test_real_layers_share_a_norm_as_well_as_they_run_in_steps(columns, width, rows, epilogue):
    like = {"dtype": torch.bfloat16, "device": "cuda"}
    first, second = (
        pack(random_matrix(*shape, device="cuda")) for shape in [(width, columns), (rows, width)]
    )
    gain = randn(width, seed=2, **like)
    for tokens in (0, 1, 2, 7, 8, 9, 200):
        x, residual = randn(tokens, columns, **like), randn(tokens, width, seed=1, **like)
        y, total = joined(x, first, residual, gain, second, epilogue)
        normed, expected_total = add_norm(linear(x, first), residual, gain, 0.5)
        expected = gated_linear(normed, second, None, epilogue).float()
        assert torch.equal(total, expected_total)
        assert ((y - expected).norm(dim=-1) <= (tokens <= 8) * 2**-7 * expected.norm(dim=-1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 16, 64, 400])
def test_a_chain_of_layers_in_a_graph_equals_one_kernel_at_a_time(tokens):
    """These kernels start early, so one that read or wrote before its turn would show."""
    up, down = (
        pack(random_matrix(*shape, device="cuda")) for shape in [(8192, 1024), (1024, 4096)]
    )
    start, gain = (
        randn(*s, dtype=torch.bfloat16, device="cuda") for s in [(tokens, 1024), (1024,)]
    )

    def model(after_each):
        x = residual = start
        for _ in range(6):
            x, residual = after_each(add_norm(x, residual, gain, 1e-5))
            hidden = after_each(gated_linear(x, up))
            hidden, residual = after_each(joined(hidden, down, residual, gain, up, GATED_SILU))
            x = after_each(linear(hidden, down))
        return x

    def settled(result):
        torch.cuda.synchronize()
        return result

    model(settled)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(lambda result: result)
    for seed in range(10):
        start.copy_(randn(tokens, 1024, seed=seed))
        graph.replay()
        assert torch.equal(y, model(settled))
        assert y.isfinite().all()
