import torch
from hypothesis import given
from hypothesis import strategies as st

from blockq_kernels.expert_tiles import (
    GROUP_SIZES,
    direct_down_tiling,
    direct_up_tiling,
    grouped_tiling,
)
from blockq_kernels.format import BLOCK_SIZES, WIDTHS
from blockq_kernels.layout import Layout
from blockq_kernels.tiles import TOKEN_BUCKETS, choose_tiling, choose_tilings
from matrices import CARDS, TOKENS

layouts = st.builds(
    Layout,
    rows=st.integers(1, 300_000),
    columns=st.integers(1, 60_000),
    bits=st.sampled_from(WIDTHS),
    block_size=st.sampled_from(BLOCK_SIZES),
    symmetric=st.booleans(),
    dtype=st.just(torch.bfloat16),
)


@given(layouts, st.sampled_from(list(CARDS.values())))
def test_every_tiling_meets_what_the_kernel_and_the_card_require(layout, gpu):
    for tiling in choose_tilings(layout, gpu).values():
        assert tiling.shared_bytes(layout) <= gpu.shared_bytes
        assert layout.shape[0] % tiling.warp_strips == 0
        assert tiling.warps * 32 % tiling.rows == 0
        assert tiling.team_warps == 1 or tiling.teams < 16


def test_a_narrow_layer_still_fills_the_card():
    layout = Layout(2048, 8192, 4, 32, False, torch.bfloat16)
    for tokens in TOKEN_BUCKETS:
        assert choose_tiling(layout, tokens, CARDS["sm_90"]).blocks(2048, tokens) >= 0.9 * 132


def test_the_token_counts_of_the_tests_reach_every_bucket_and_beyond():
    reached = {next((most for most in TOKEN_BUCKETS if n <= most), None) for n in TOKENS}
    assert reached == {*TOKEN_BUCKETS, None}


@given(layouts, st.integers(1, 16))
def test_every_tiling_of_experts_fits_every_card(layout, top_k):
    tilings = [direct_up_tiling(layout), direct_down_tiling(layout, top_k)]
    for tiling in tilings + [grouped_tiling(layout, size) for size in GROUP_SIZES]:
        assert tiling.shared_bytes(layout) <= min(gpu.shared_bytes for gpu in CARDS.values())
        assert layout.shape[0] % tiling.warp_strips == 0
