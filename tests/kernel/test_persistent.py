"""The persistent GEMM against the one that takes a tile a CTA, on the emulator and on a GPU."""

from dataclasses import replace

import pytest
import torch

from blockq_kernels import pack
from blockq_kernels.epilogue import GATED_SILU, IDENTITY
from blockq_kernels.heuristics import linear as heuristics
from blockq_kernels.heuristics.persistent import MOST_TOKENS, persistent_tiling, token_tiles
from blockq_kernels.heuristics.tiling import TOKEN_UNIT, Tiling
from blockq_kernels.ops import linear
from emulator import emulated, needs_compiler
from support.matrices import CARDS, randn, random_codes, random_matrix

SMALL_CARD = replace(CARDS["sm_90a"], multiprocessors=4)  # each of whose CTAs takes several tiles


def product(tiling, matrix, tokens, epilogue, bits):
    weight, like = pack(matrix, activation_bits=bits), {"device": matrix.device}
    x = randn(tokens, matrix.columns, dtype=matrix.scales.dtype, **like)
    bias = randn(matrix.rows, dtype=x.dtype, **like)
    keys = weight.layout.key, epilogue.key
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heuristics, "choose_tiling", lambda *_: tiling(weight.layout))
        linear.plan_for.cache_clear()
        y = torch.ops.blockq.linear(x, weight.data, bias, *keys, bits)
    linear.plan_for.cache_clear()
    return y


def check_same_bits(matrix, tokens, epilogue, bits):
    """Both add along K in one order."""

    def persistent(layout):
        return persistent_tiling(layout, MOST_TOKENS, SMALL_CARD, bits)

    def plain(_):
        return Tiling(128, 1, 8, 1, 4, wgmma=True, activation_bits=bits)

    got, want = (product(each, matrix, tokens, epilogue, bits) for each in (persistent, plain))
    assert want.isfinite().all()
    assert torch.equal(got, want)


@needs_compiler
@pytest.mark.parametrize(
    ("matrix", "tokens", "epilogue", "bits"),
    [
        ((600, 391), 300, IDENTITY, 8),
        ((352, 203, 8, 16, True, torch.float16), 531, GATED_SILU, 8),
        ((288, 203, 2, 128), 277, GATED_SILU, 16),
    ],
    ids=["plain", "gated", "16 bits"],
)
def test_it_gives_the_same_bits(matrix, tokens, epilogue, bits):
    with emulated(SMALL_CARD) as launched:
        check_same_bits(random_matrix(*matrix), tokens, epilogue, bits)
    assert {"persistent_gemm", "linear"} <= {variant.name for variant in launched}


@pytest.mark.parametrize(
    ("codes", "epilogue", "bits"),
    [
        *((3, GATED_SILU, 8), (5, GATED_SILU, 16), (6, IDENTITY, 8)),
        *(("mxfp4", IDENTITY, 16), ("nvfp4", GATED_SILU, 8)),
    ],
)
def test_it_does_for_other_codes(hopper, codes, epilogue, bits):
    check_same_bits(random_codes(288, 203, codes, device=hopper), 277, epilogue, bits)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(
    ("rows", "columns", "epilogue"),
    [(12344, 1000, IDENTITY), (12384, 1101, GATED_SILU), (40000, 40, IDENTITY)],
)
def test_it_does_on_a_gpu_at_every_height(rows, columns, epilogue, bits):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an SM90 GPU")
    matrix = random_matrix(rows, columns, device="cuda")
    for tokens in (*range(129, 257, TOKEN_UNIT), 300, 1000, 4200):
        check_same_bits(matrix, tokens, epilogue, bits)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("row_tiles", [1, 12, 24, 501])
def test_no_tile_is_empty_or_too_high(row_tiles, bits):
    for tokens in range(129, 9000, 7):
        count = token_tiles(tokens, row_tiles, 132, bits)
        assert tokens / MOST_TOKENS <= count <= tokens / TOKEN_UNIT
