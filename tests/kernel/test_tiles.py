import itertools
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from blockq_kernels.epilogue import GATED_SILU, IDENTITY
from blockq_kernels.format import BLOCK_SIZES, WIDTHS, Format
from blockq_kernels.heuristics.linear import MMA_BUCKETS, WGMMA_BUCKETS, choose_tilings, uses_cublas
from blockq_kernels.heuristics.moe import (
    direct_down_tiling,
    direct_up_tiling,
    group_sizes,
    grouped_tiling,
)
from blockq_kernels.layout import Layout
from support.matrices import CARDS, MANY_TOKENS, TOKENS

layouts = st.builds(
    Layout,
    rows=st.integers(1, 300_000),
    columns=st.integers(1, 60_000),
    format=st.builds(Format, st.sampled_from(WIDTHS), st.sampled_from(BLOCK_SIZES), st.booleans()),
    scale_dtype=st.just(torch.bfloat16),
)
cards = st.sampled_from(list(CARDS.values()))


def assert_can_run(tiling, layout, gpu):
    assert tiling.shared_bytes(layout) <= gpu.shared_bytes
    assert tiling.wgmma or layout.strips % tiling.warp_strips == 0
    assert tiling.slices * tiling.slice_warps * 32 % tiling.rows == 0
    assert tiling.slice_warps == 1 or tiling.slices < 16
    assert gpu.has_wgmma or not tiling.wgmma


@given(layouts, cards)
def test_every_tiling_meets_what_the_kernel_and_the_card_require(layout, gpu):
    for tiling in choose_tilings(layout, gpu).values():
        assert_can_run(tiling, layout, gpu)
    for tiling in choose_tilings(layout, gpu, GATED_SILU).values() if layout.rows % 32 == 0 else ():
        assert_can_run(tiling, layout, gpu)
        assert tiling.rows % 32 == 0


@given(layouts, cards)
def test_every_int8_tiling_does_too_and_small_batches_keep_their_own(layout, gpu):
    both = replace(layout, activation_bits=8)
    for epilogue in (IDENTITY, GATED_SILU) if layout.rows % 32 == 0 else (IDENTITY,):
        plain = choose_tilings(layout, gpu, epilogue)
        for tokens, tiling in choose_tilings(both, gpu, epilogue, 8).items():
            assert_can_run(tiling, both, gpu)
            assert tiling.activation_bits == (8 if tokens > 64 else 16)
            assert tokens > 64 or tiling == plain.get(tokens, tiling)
    for size, gathers in itertools.product(group_sizes(gpu, 8), (False, True)):
        assert_can_run(grouped_tiling(both, size, gpu, gathers, 8), both, gpu)


def test_a_narrow_layer_still_fills_the_card():
    layout = Layout(2048, 8192, Format(4, 32, False), torch.bfloat16)
    for tokens, tiling in choose_tilings(layout, CARDS["sm_90a"]).items():
        assert tiling.output_tiles(2048, tokens) * tiling.cluster >= 0.7 * 132


@given(layouts, cards)
def test_only_a_card_without_wgmma_hands_a_plain_layer_to_cublas(layout, gpu):
    assert uses_cublas(layout, gpu, IDENTITY) == (gpu.capability != (9, 0))
    assert not uses_cublas(layout, gpu, GATED_SILU)


def test_blocks_that_start_early_cannot_crowd_a_multiprocessor():
    layout, gpu = Layout(28672, 4096, Format(4, 32, False), torch.bfloat16), CARDS["sm_90a"]
    shared_bytes = choose_tilings(layout, gpu)[16].shared_bytes(layout)
    assert gpu.shared_bytes_for(5) < shared_bytes <= gpu.shared_bytes_for(4)


def test_the_token_counts_of_the_tests_reach_every_bucket_and_beyond():
    for buckets in (MMA_BUCKETS, WGMMA_BUCKETS):
        reached = {
            next((most for most in buckets if n <= most), None) for n in TOKENS + MANY_TOKENS
        }
        assert reached == {*buckets, None}


@given(layouts, st.integers(1, 16), cards)
def test_every_tiling_of_experts_fits_every_card(layout, top_k, gpu):
    tilings = [direct_up_tiling(layout), direct_down_tiling(layout, top_k)]
    for tiling in tilings + [
        grouped_tiling(layout, size, gpu, gathers)
        for size in group_sizes(gpu)
        for gathers in (False, True)
    ]:
        assert_can_run(tiling, layout, gpu)
