"""The router's kernel. `serve/test_fused_ops.py` sets it beside vLLM's routers."""

import pytest
import torch

from blockq_kernels import reference
from blockq_kernels.ops.router import route
from blockq_kernels.router import Router
from support.matrices import randn
from support.mixtures import exact_router_inputs

CASES = {
    "a few experts": (Router(6, 128, 2, True, True), torch.bfloat16),
    "many": (Router(130, 160, 10, True, False, rounds_logits=False), torch.float16),
    "a long K": (Router(520, 32 * 29, 3, False, True, True, scale=2.5), torch.bfloat16),
    "groups": (Router(72, 64, 6, False, True, True, 8, 3, 1.5), torch.bfloat16),
    "groups without a bias": (Router(40, 64, 5, True, False, False, 4, 2), torch.float16),
}


@pytest.mark.parametrize("case", CASES)
def test_the_best_experts_and_of_equals_the_first(hopper, case):
    router, dtype = CASES[case]
    x, weight, bias = exact_router_inputs(router, 11, dtype, hopper)
    weights, ids = route(router, x, weight, bias)
    expected_weights, expected_ids = reference.route(router, x, weight, bias)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=0)


def test_padding_has_no_experts_and_a_broken_token_spoils_no_other(hopper):
    router, dtype = CASES["groups"]
    x, weight, bias = exact_router_inputs(router, 5, dtype, hopper)
    expected_weights, expected_ids = route(router, x, weight, bias)
    x[1], x[2, 0], x[3] = torch.nan, torch.inf, torch.nan
    is_padding = torch.tensor([False, False, False, True, False], device=hopper)
    weights, ids = route(router, x, weight, bias, is_padding)
    assert torch.equal(ids[::4], expected_ids[::4])
    assert torch.equal(weights[::4], expected_weights[::4])
    assert (ids[3].tolist(), weights[3].tolist()) == ([-1] * 6, [0] * 6)
    assert all(len(set(row) & set(range(72))) == 6 for row in ids[1:3].tolist())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20])
def test_a_graph_replays_on_new_tokens(tokens):
    router, like = Router(128, 2048, 8, True, True), {"dtype": torch.bfloat16, "device": "cuda"}
    x, weight = randn(tokens, 2048, **like), randn(128, 2048, seed=1, **like) / 45
    route(router, x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = route(router, x * 2, weight)
    for seed in range(5):
        x.copy_(randn(tokens, 2048, seed=seed, **like))
        graph.replay()
        assert all(map(torch.equal, replayed, route(router, x * 2, weight)))
