"""The kernel between the qkv GEMM and attention. `serve/test_fused_ops.py` sets it beside vLLM."""

import pytest
import torch

from blockq_kernels import reference
from blockq_kernels.ops.rope import rope
from blockq_kernels.rope import Angles, PagedCache, Rope
from support.matrices import assert_rounded_once, randn

BLOCKS, BLOCK_SIZE, FP8 = 5, 6, torch.float8_e4m3fn
SLOTS = [7, -1, 29, 0, 12, 11]  # and the last token has none
CASES = {
    "halves": (Rope(3, 1, 64, 64, False), torch.bfloat16),
    "normed": (Rope(4, 2, 128, 128, False, epsilon=0.5), torch.float16),
    "neighbours, in part": (Rope(2, 2, 80, 48, True, epsilon=1e-6), torch.bfloat16),
    "halves, in part": (Rope(2, 1, 256, 64, False, True), torch.float16),
    "neighbours with an angle each": (Rope(5, 3, 16, 16, True, True), torch.bfloat16),
}


def inputs(heads, dtype, device):
    like, tokens = {"dtype": dtype, "device": device}, len(SLOTS) + 1
    qkv = 3 * randn(tokens, sum(heads.heads) * heads.head_size, **like)
    gains = tuple(randn(heads.head_size, seed=n, **like) for n in (1, 2))
    if heads.angle_per_column:
        angles = Angles(*(randn(tokens, heads.rotated, seed=n, **like) for n in (3, 4)))
    else:
        positions = torch.tensor([0, 49, 3, 3, 20, 21, 1], device=device)
        angles = Angles(*randn(50, heads.rotated, seed=3, **like).chunk(2, -1), positions)
    return qkv, angles, gains if heads.epsilon else None


def empty_cache(heads, dtype, device, tokens_outside=False):
    sizes = (BLOCK_SIZE, heads.kv_heads) if tokens_outside else (heads.kv_heads, BLOCK_SIZE)
    pages = torch.zeros(BLOCKS, *sizes, 2 * heads.head_size, dtype=dtype, device=device)
    return pages.transpose(1, 2) if tokens_outside else pages, torch.tensor(SLOTS, device=device)


def by_slot(pages):
    return pages.transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("tokens_outside", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_head_is_rounded_once_and_only_real_slots_are_written(hopper, case, tokens_outside):
    heads, dtype = CASES[case]
    qkv, angles, gains = inputs(heads, dtype, hopper)
    pages, slots = empty_cache(heads, dtype, hopper, tokens_outside)
    queries = rope(heads, qkv, angles, PagedCache(pages, slots), gains)

    exact_queries, *keys_and_values = reference.rope(heads, qkv.float(), angles, gains)
    exact = torch.zeros_like(by_slot(pages), dtype=torch.float32)
    exact[slots[slots >= 0]] = torch.cat(keys_and_values, -1)[:-1][slots >= 0]
    assert_rounded_once(queries, exact_queries, 2**-16)
    assert_rounded_once(by_slot(pages), exact, 2**-16 * (exact != 0))


def test_without_slots_there_need_be_no_cache(hopper):
    heads, dtype = CASES["halves"]
    qkv, angles, _ = inputs(heads, dtype, hopper)
    cached = rope(heads, qkv, angles, PagedCache(*empty_cache(heads, dtype, hopper)))
    assert torch.equal(rope(heads, qkv, angles, PagedCache(torch.tensor([]), None)), cached)
    assert len(rope(heads, qkv[:0], angles, PagedCache(torch.tensor([]), None))) == 0


@pytest.mark.parametrize("case", ["halves", "normed"])
def test_fp8_is_the_16_bit_result_over_its_scale_and_saturates(hopper, case):
    heads, dtype = CASES[case]
    qkv, angles, gains = inputs(heads, dtype, hopper)
    (wide, slots), (narrow, _) = (empty_cache(heads, t, hopper) for t in (dtype, torch.uint8))
    scales = [torch.tensor(scale, device=hopper) for scale in (0.3, 0.011, 70.0)]
    queries = rope(heads, qkv, angles, PagedCache(wide, slots), gains)
    codes = rope(heads, qkv, angles, PagedCache(narrow, slots, *scales[1:]), gains, scales[0])
    pairs = zip((codes, *narrow.view(FP8).chunk(2, -1)), (queries, *wide.chunk(2, -1)), strict=True)
    for (got, values), scale in zip(pairs, scales, strict=True):
        assert torch.equal(got.float(), (values.float() / scale).clamp(-448, 448).to(FP8).float())
    assert narrow.view(FP8).float().abs().max() == 448
