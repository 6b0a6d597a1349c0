"""Our fused kernels beside the CUDA operators of vLLM's that they stand in for."""

from types import SimpleNamespace

import pytest
import torch
from vllm import _custom_ops as theirs
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

from blockq_kernels.ops.add_norm import add_norm
from blockq_kernels.ops.rope import rope
from blockq_kernels.ops.router import route
from blockq_kernels.rope import Angles, PagedCache, Rope
from support.matrices import HALF_TYPES, randn
from support.mixtures import exact_router_inputs
from support.tiny_models import save_tiny
from vllm_blockq.serve.fusion.routers import describe

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_hopper():
    if torch.cuda.get_device_capability(0) != (9, 0):
        pytest.skip("needs an SM90 GPU")


def assert_close_by_row(got, expected, dtype, roundings):
    error, size = (
        (each.float().flatten(1).norm(dim=1)) for each in (got.float() - expected, expected)
    )
    assert (error <= roundings * torch.finfo(dtype).eps / 2 * size).all()


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_sum_and_its_norm(dtype):
    x, residual, gain = (
        randn(*shape, dtype=dtype, device="cuda", seed=seed)
        for seed, shape in enumerate([(9, 4096), (9, 4096), (4096,)])
    )
    y, total = add_norm(x, residual, gain, 1e-6)
    theirs.fused_add_rms_norm(x, residual, gain, 1e-6)
    assert torch.equal(total, residual)
    assert_close_by_row(y, x, dtype, 2)


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (Rope(32, 8, 128, 128, False), torch.bfloat16),
        (Rope(32, 4, 128, 128, False, epsilon=1e-6), torch.bfloat16),
        (Rope(9, 3, 64, 64, True), torch.float16),
        (Rope(16, 2, 128, 64, True, epsilon=1e-5), torch.float16),
        (Rope(8, 8, 96, 48, False), torch.bfloat16),
    ],
)
def test_norm_rope_and_cache_write(heads, dtype):
    like, tokens, size = {"dtype": dtype, "device": "cuda"}, 300, heads.head_size
    qkv = randn(tokens, sum(heads.heads) * size, **like)
    gains = tuple(randn(size, seed=n, **like) for n in (1, 2)) if heads.epsilon else None
    phases = 100 * randn(4096, heads.rotated // 2, device="cuda", seed=3)
    table = 1.2 * torch.cat([phases.cos(), phases.sin()], 1).to(dtype)  # as YaRN scales it
    order = torch.randperm(4096, generator=torch.Generator().manual_seed(0)).cuda()
    positions, slots = order[:tokens], order[-290:].clone()
    slots[::7] = -1
    scales = [torch.tensor(scale, device="cuda") for scale in (0.05, 0.02)]
    angles, shape = Angles(*table.chunk(2, 1), positions), (2, 256, heads.kv_heads, 16, 2 * size)
    ours, pages = torch.zeros(shape, **like)
    queries = rope(heads, qkv, angles, PagedCache(ours, slots), gains)

    q, k, v = (each.contiguous() for each in qkv.view(tokens, -1, size).split(heads.heads, 1))
    for x, gain in zip((q, k), gains or (), strict=False):
        theirs.rms_norm(x, x.clone(), gain, heads.epsilon)
    theirs.rotary_embedding(positions, q, k, size, table, not heads.interleaved)
    halves = pages.transpose(1, 2).split(size, -1)
    theirs.reshape_and_cache_flash(k, v, *halves, slots, "auto", *scales)

    assert_close_by_row(queries, q, dtype, 2)
    assert torch.equal(ours[..., size:], pages[..., size:])
    got, expected = (each[..., :size].transpose(1, 2).flatten(0, 1) for each in (ours, pages))
    assert_close_by_row(got, expected, dtype, 2)

    # A 16-bit rounding can tip a far larger one to FP8, so vLLM converts the keys that we made.
    ours_in_fp8, pages = torch.zeros(shape, dtype=torch.uint8, device="cuda")
    rope(heads, qkv, angles, PagedCache(ours_in_fp8, slots, *scales), gains)
    halves = pages.transpose(1, 2).split(size, -1)
    theirs.reshape_and_cache_flash(got[slots], v, *halves, slots, "fp8", *scales)
    assert torch.equal(ours_in_fp8, pages)


GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 4}
SIGMOID = {"scoring_func": "sigmoid"}


@pytest.mark.parametrize(
    ("experts", "columns", "top_k", "biased", "logits", "settings"),
    [
        (128, 2048, 8, False, None, {}),
        (8, 4096, 2, False, None, {"renormalize": False}),
        (60, 2048, 4, False, None, SIGMOID),
        (512, 2048, 10, False, torch.float32, {}),
        (64, 1024, 6, True, None, {"routed_scaling_factor": 2.0}),
        (256, 3072, 8, True, torch.float32, SIGMOID),
        (256, 7168, 8, True, None, SIGMOID | GROUPS | {"routed_scaling_factor": 2.5}),
        (128, 4096, 6, True, torch.float32, SIGMOID | GROUPS),
    ],
    ids=str,
)
def test_the_router_picks_vllms_experts_even_in_a_tie(
    as_worker, tmp_path, experts, columns, top_k, biased, logits, settings
):
    shape = SimpleNamespace(experts=experts, columns=columns, biased=biased)
    x, weight, bias = exact_router_inputs(shape, 64, torch.bfloat16, "cuda")
    with as_worker(save_tiny(tmp_path)), torch.device("cuda"):
        gate = GateLinear(columns, experts, out_dtype=logits, params_dtype=torch.bfloat16)
        gate.weight.copy_(weight)
        router = create_fused_moe_router(top_k, experts, e_score_correction_bias=bias, **settings)
        expected_weights, expected_ids = router.select_experts(x, gate(x)[0])
    weights, ids = route(describe(gate, router, torch.bfloat16), x, gate.weight, bias)
    (ids, order), (expected_ids, expected_order) = ids.sort(), expected_ids.sort()
    assert torch.equal(ids, expected_ids)
    pair = weights.gather(1, order), expected_weights.gather(1, expected_order)
    torch.testing.assert_close(*pair, rtol=1e-5, atol=0)
