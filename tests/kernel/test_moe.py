"""The mixture of experts, against float64 on the dequantized weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from blockq_kernels import PackedMatrix, reference, unpack
from blockq_kernels.epilogue import Epilogue
from blockq_kernels.experts import PackedExperts
from blockq_kernels.heuristics.moe import group_size, group_sizes, most_groups, runs_direct
from blockq_kernels.ops.moe import _SCRATCH_BYTES, moe, prepare_experts
from blockq_kernels.runtime import jit
from support.matrices import CARDS, DEVICES, exact_weights, randn
from support.mixtures import random_experts, random_routes

on_each_device = pytest.mark.parametrize("device", DEVICES)
# For 16 experts at top-2, these reach every kernel.
TOKENS = (1, 2, 9, 40, 90, 300, 500, 700, 900, 1700)
EACH_WAY_IN = (1, 9, 300, 1700)  # on SM90: direct, gathered, scattered, and persistent
GROUP_SIZES = group_sizes(CARDS["sm_90a"])


def swiglu(gate, up):
    return F.silu(gate) * up


def exact(x, ids, weights, experts, formula):
    """The result, and for each element the sum of the magnitudes that make it up."""
    layout, x = experts.layout, x.cpu().double()
    y, magnitude, ids, weights = x * 0, x * 0, ids.cpu(), weights.cpu().double()
    for expert in ids[ids >= 0].unique().tolist():
        up, down = (
            exact_weights(unpack(PackedMatrix(data[expert].cpu(), matrix)))
            for data, matrix in ((experts.up, layout.up), (experts.down, layout.down))
        )
        if experts.input_orders is not None:
            up[:, experts.input_orders[expert].cpu()] = up.clone()
        up_bias, down_bias = (
            x.new_zeros(()) if bias is None else bias[expert].cpu()
            for bias in (experts.up_bias, experts.down_bias)
        )
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None]
        before, after = (weight, 1) if layout.weigh_input else (1, weight)
        sums = x[tokens] * before @ up.T + up_bias
        hidden = formula(sums[:, ::2], sums[:, 1::2]) if layout.epilogue.gated else formula(sums)
        y.index_add_(0, tokens, (hidden @ down.T + down_bias) * after)
        magnitude.index_add_(0, tokens, (hidden.abs() @ down.abs().T + down_bias.abs()) * after)
    return y, magnitude


def assert_is_mixture(y, x, ids, weights, experts, formula=swiglu):
    """Two roundings are allowed: of the activation, and of the result."""
    want, magnitude = exact(x, ids, weights, experts, formula)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    error, limits = (y.cpu() - want).abs(), torch.finfo(y.dtype)
    assert (error <= limits.eps / 2 * (magnitude + want.abs() + limits.smallest_normal)).all()
    assert error.norm() <= limits.eps / 2 * want.norm()


def check(experts, token_counts=TOKENS, formula=swiglu):
    for tokens in token_counts:
        x, ids, weights = random_routes(tokens, experts)
        assert_is_mixture(moe(x, ids, weights, experts), x, ids, weights, experts, formula)


def test_the_token_counts_reach_every_kernel():
    sizes = {1 if runs_direct(n, 2, 16) else group_size(2 * n, 16, GROUP_SIZES) for n in TOKENS}
    assert sizes == {1, *GROUP_SIZES}


def test_an_expert_just_past_the_largest_group_gets_two_smaller_ones():
    assert [group_size(mean * 8, 8, GROUP_SIZES) for mean in (192, 256, 384)] == [256, 160, 256]


@pytest.mark.parametrize("size", GROUP_SIZES)
def test_no_routing_needs_more_groups_than_are_launched(size):
    generator = torch.Generator().manual_seed(0)
    for counts in torch.randint(0, 3, (200, 7), generator=generator) * size + 1:
        assert (counts / size).ceil().sum() == most_groups(int(counts.sum()), 7, size)


@on_each_device
@pytest.mark.parametrize(
    ("hidden", "width", "bits", "block_size", "symmetric", "dtype"),
    [
        (203, 77, 4, 32, False, torch.bfloat16),
        (1100, 96, 4, 128, True, torch.float16),
        (330, 136, 2, 16, False, torch.float16),
        (64, 1033, 2, 64, True, torch.bfloat16),
        (1031, 32, 8, 16, False, torch.bfloat16),
        (576, 200, 8, 256, True, torch.float16),
        (330, 136, 3, 32, False, torch.bfloat16),
        (203, 77, 5, 16, False, torch.float16),
        (1100, 96, 6, 64, True, torch.bfloat16),
        (330, 136, "mxfp4", 32, False, torch.bfloat16),
        (203, 77, "nvfp4", 16, True, torch.float16),
    ],
    ids=str,
)
def test_formats_on_odd_shapes(device, hidden, width, bits, block_size, symmetric, dtype):
    format = {"bits": bits, "block_size": block_size, "symmetric": symmetric, "dtype": dtype}
    check(random_experts(16, 2, hidden, width, device, bias=not symmetric, **format))


@on_each_device
@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (Epilogue("gelu"), lambda gate, up: F.gelu(gate) * up),
        (Epilogue("gelu_tanh"), lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        (Epilogue("squared_relu", gated=False), lambda up: up.relu() ** 2),
        (
            Epilogue("silu", limit=0.5, alpha=1.702, beta=1.0),
            lambda gate, up: (
                F.silu(1.702 * gate.clamp(max=0.5)) / 1.702 * (up.clamp(-0.5, 0.5) + 1)
            ),
        ),
        (
            Epilogue("limited_silu", limit=0.5),
            lambda gate, up: F.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5),
        ),
    ],
    ids=lambda value: getattr(value, "function", ""),
)
def test_activations(device, activation, formula):
    experts = random_experts(16, 2, 128, 56, device, epilogue=activation, dtype=torch.float16)
    check(experts, EACH_WAY_IN, formula)


@on_each_device
@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (5, 3), (70, 10), (20, 16), (40, 22)])
def test_any_count_of_experts_and_routes(device, count, top_k):
    check(random_experts(count, top_k, 128, 56, device), (1, 3, 30))


@on_each_device
@pytest.mark.parametrize("hidden", [203, 1152])
def test_each_expert_may_have_its_own_column_order(device, hidden):
    plain = random_experts(16, 2, hidden, 56, device)
    orders = randn(16, hidden, device=device).argsort().int()
    experts = replace(plain, layout=replace(plain.layout, reordered=True), input_orders=orders)
    prepare_experts(experts)
    for tokens in EACH_WAY_IN:
        x, ids, weights = random_routes(tokens, experts)
        ids[0, 0] = -1
        assert_is_mixture(moe(x, ids, weights, experts), x, ids, weights, experts)


@on_each_device
def test_weights_on_the_input(device):
    check(random_experts(16, 2, 128, 56, device, bias=True, weigh_input=True), EACH_WAY_IN)


@on_each_device
@pytest.mark.parametrize("tokens", [2, 3400, *EACH_WAY_IN])
def test_padding_strays_and_experts_of_other_devices_add_nothing(device, tokens):
    experts = random_experts(16, 2, 128, 56, device, bias=True)
    x, ids, weights = random_routes(tokens, experts)
    for stray in (-1, 16, 1 << 32):
        padded, nan = ids.long(), weights.clone()
        padded[::3, 0], nan[::3, 0] = stray, torch.nan
        known = padded.where(padded != stray, -1)
        assert_is_mixture(moe(x, padded, nan, experts), x, known, weights, experts)
    assert not moe(x, torch.full_like(ids, -1), weights, experts).any()
    assert not moe(x, ids, weights, experts, expert_map=ids.new_empty(0)).any()

    expert_map = torch.full((32,), -1, dtype=torch.int32, device=device)
    expert_map[::2] = torch.arange(16).flip(0)
    ids = ids + torch.tensor([0, 15], dtype=torch.int32, device=device)
    y = moe(x, ids, weights, experts, expert_map)
    assert_is_mixture(y, x, expert_map[ids], weights, experts)


@on_each_device
@pytest.mark.parametrize("tokens", [70, 900, 1700])
def test_no_tokens_and_all_tokens_on_one_expert(device, tokens):
    experts = random_experts(16, 2, 128, 56, device)
    assert moe(*random_routes(0, experts), experts).shape == (0, 128)
    x, ids, weights = random_routes(tokens, experts)
    ids[:] = 15
    assert_is_mixture(moe(x, ids, weights, experts), x, ids, weights, experts)


@on_each_device
def test_strided_inputs_and_a_traced_call(device):
    experts = random_experts(16, 2, 128, 56, device)
    inputs = random_routes(9, experts)
    strided = [tensor.T.contiguous().T for tensor in inputs]
    traced = torch.compile(lambda *a: moe(*a, experts), backend="aot_eager", fullgraph=True)
    assert torch.equal(traced(*strided), moe(*inputs, experts))


def test_bad_arguments_are_refused_by_name():
    experts = random_experts(4, 2, 64, 16, "cpu")
    x, ids, weights = random_routes(3, experts)
    for call, message in (
        (lambda: moe(x[:, 1:], ids, weights, experts), "x must have shape"),
        (lambda: moe(x, ids[:, :1], weights, experts), r"ids must have shape \[3, 2\]"),
        (lambda: moe(x, ids, ids, experts), "weights must be torch.float32"),
        (lambda: replace(experts, down=experts.down[1:]), "down must have shape"),
        (lambda: replace(experts.layout, down=experts.layout.up), "up must be"),
        (lambda: Epilogue("tanh"), "function must be one of"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.usefixtures("as_small_sm80")
def test_the_sm80_code():
    check(random_experts(16, 2, 203, 77, "cuda", bias=True))


@pytest.mark.gpu
@pytest.mark.usefixtures("as_unknown_card")
def test_a_card_that_nvrtc_does_not_know():
    check(random_experts(16, 2, 203, 77, "cuda", bias=True))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1024, 4096])
def test_gpt_oss_shape_fills_the_card(tokens):
    experts = random_experts(32, 4, 2880, 2880, "cuda", bias=True, bits="mxfp4")
    inputs = random_routes(tokens, experts)
    y, want = moe(*inputs, experts), reference.moe(*inputs, experts, None).float()
    # Both round at the same two places, so only a near tie falls the other way.
    assert (y - want).norm(dim=1).max() <= torch.finfo(y.dtype).eps / 2 * want.norm(dim=1).mean()
    assert torch.equal(y, moe(*inputs, experts))


@pytest.mark.gpu
def test_a_hidden_size_that_takes_the_wider_split():
    check(random_experts(16, 2, 4100, 40, "cuda"), (1, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", EACH_WAY_IN)
def test_replays_and_repeats_give_the_same_bits_and_load_nothing(monkeypatch, tokens):
    experts = random_experts(16, 2, 1024, 512, "cuda", symmetric=True)
    monkeypatch.setattr(jit, "load", lambda *_: pytest.fail("loaded a kernel in a call"))
    x, ids, weights = random_routes(tokens, experts)

    def two_layers():
        return moe(moe(x, ids, weights, experts).tanh(), ids.flip(0), weights, experts)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = two_layers()
    for seed in range(10):
        for old, new in zip((x, ids, weights), random_routes(tokens, experts, seed), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(y, two_layers())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8192, 65537])
def test_a_large_batch_equals_its_small_chunks_in_bounded_scratch(tokens):
    experts = random_experts(8, 8, 4096, 32, "cuda")
    inputs = random_routes(tokens, experts)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    y = moe(*inputs, experts)
    scratch = torch.cuda.max_memory_allocated() - held - y.nbytes
    # No less either, or a profile of this batch would miss what a smaller one needs.
    assert _SCRATCH_BYTES <= scratch <= 1.05 * _SCRATCH_BYTES
    chunks = zip(*(tensor.split(500) for tensor in inputs), strict=True)
    in_chunks = torch.cat([moe(*chunk, experts) for chunk in chunks])
    assert (y - in_chunks).abs().max() <= torch.finfo(y.dtype).eps * y.abs().max()
    assert_is_mixture(y[-5:], *(tensor[-5:] for tensor in inputs), experts)


@pytest.mark.gpu
def test_the_last_expert_of_a_tensor_over_2_gib():
    one = random_experts(1, 1, 4096, 1024, "cuda")
    up, down = (data.new_zeros(900, *data.shape[1:]) for data in (one.up, one.down))
    up[-1], down[-1] = one.up[0], one.down[0]
    experts = PackedExperts(up, down, None, None, one.layout)
    prepare_experts(experts)
    assert min(up.nbytes, down.nbytes) > 1 << 31
    for tokens in (1, 9):
        x, ids, weights = random_routes(tokens, one)
        assert_is_mixture(moe(x, ids + 899, weights, experts), x, ids, weights, one)
