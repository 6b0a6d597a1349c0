"""From a shape and a GPU to the tilings of a linear layer, by pure functions.

The constants are fitted to sweeps on an H100.
`benchmarks/kernels/tilings.py` shows how close they come. Those of INT8 on `mma` are
estimates from instruction counts.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from blockq_kernels.epilogue import IDENTITY, Epilogue
from blockq_kernels.format import ceil_div
from blockq_kernels.heuristics.persistent import MOST_TOKENS, persistent_tiling, suits_linear
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.layout import Layout
from blockq_kernels.runtime.device import Gpu

# Past the last of these, dequantizing once for cuBLAS is faster than `mma`.
MMA_BUCKETS = (8, 16, 32, 64, 128, 192, 256, 384)
# The last of these serves any more tokens too. INT8 on `mma` has them as well.
WGMMA_BUCKETS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)

# Up to here memory and decoding set the time, and INT8 would only add a pass over x.
MOST_16_BIT_TOKENS = 64

_FEW_OUTPUTS = 1200  # for each SM

# On `mma`:
_TILE_SHAPES = [  # (tokens, strips)
    *((8, strips) for strips in (1, 2)),
    *((16, strips) for strips in (1, 2, 4)),
    *((32, strips) for strips in (2, 4, 8)),
    *((64, strips) for strips in (4, 8)),
]
_INT8_TILE_SHAPES = [(32, 4), (64, 4), (64, 8), (128, 8)]
_DECODE_DEPTHS = ((16, 4), (16, 3), (8, 4), (8, 3), (4, 4), (4, 3))  # (warps, stages)
_PREFILL_DEPTHS = ((8, 3), (4, 3))
_BUSY_WARPS = 24  # on one SM; more only lengthen the split-K reduction
_MOST_TILES_IN_FLIGHT = 96  # for one CTA; more leave no room for the next kernel's early start

# On `wgmma`:
_TILE_TOKENS = (32, 64, 96, 128, 192, 256)
_CONSUMERS = ((1, 4), (2, 4), (1, 8), (2, 8))  # (strips of a warp, warps)
_MOST_ACCUMULATORS = 128  # of a thread
# What a thread may use when two CTAs share an SM, by their consumer warps.
_REGISTERS_IF_TWO = {4: 208, 8: 80}
_FEWEST_STAGES, _MOST_STAGES = 4, 8
_MOST_SLICES = 4
# By the activations' bits. Cycles that decoding adds to a strip's step, and a strip's registers
# for a packed step and two operands.
_DECODING_CYCLES = {16: 50, 8: 150}
_STRIP_REGISTERS = {16: 16, 8: 32}


def multiplies_in_int8(tokens: int) -> bool:
    """Whether a call that allows 8-bit activations uses them. It is the same on every device."""
    return tokens > MOST_16_BIT_TOKENS


def uses_cublas(layout: Layout, gpu: Gpu, epilogue: Epilogue) -> bool:
    """Whether cuBLAS takes over past the last bucket. It has no correction and no epilogue."""
    return not gpu.has_wgmma and not layout.format.rank and epilogue == IDENTITY


def choose_tilings(
    layout: Layout, gpu: Gpu, epilogue: Epilogue = IDENTITY, activation_bits: int = 16
) -> dict[int, Tiling]:
    """A tiling for each bucket of token counts, under the most tokens that it is meant for."""
    buckets = WGMMA_BUCKETS if gpu.has_wgmma or activation_bits == 8 else MMA_BUCKETS
    bits = {tokens: activation_bits if multiplies_in_int8(tokens) else 16 for tokens in buckets}
    return {tokens: choose_tiling(layout, tokens, gpu, epilogue, bits[tokens]) for tokens in bits}


def choose_tiling(
    layout: Layout, tokens: int, gpu: Gpu, epilogue: Epilogue = IDENTITY, activation_bits: int = 16
) -> Tiling:
    if suits_linear(layout, tokens, gpu):
        return persistent_tiling(layout, MOST_TOKENS, gpu, activation_bits)
    # Where tokens or outputs are few, `mma` has the finer grain to spread them over the card.
    outputs = layout.rows * tokens / gpu.multiprocessors
    few = _FEW_OUTPUTS if tokens > 32 else 3 * _FEW_OUTPUTS
    if gpu.has_wgmma and tokens > 16 and outputs > few:
        options = wgmma_candidates(layout, tokens, gpu, activation_bits)
        return min(options, key=lambda tiling: _wgmma_cycles(tiling, layout, tokens, gpu))
    return _mma_tiling(layout, tokens, gpu, epilogue.gated, activation_bits)


def _mma_tiling(layout: Layout, tokens: int, gpu: Gpu, gated: bool, activation_bits: int) -> Tiling:
    """The tile shape that leaves the busiest SM with the least work."""

    def load(tiling: Tiling) -> int:
        return ceil_div(tiling.output_tiles(layout.rows, tokens), gpu.multiprocessors)

    def runs_in_one_wave(tiling: Tiling) -> bool:
        return tiling.shared_bytes(layout) <= gpu.shared_bytes_for(load(tiling))

    def deepest(options: list[Tiling]) -> Tiling:
        roomy = (t for t in options if runs_in_one_wave(t) and load(t) * t.warps <= _BUSY_WARPS)
        # The shallowest pipeline pays only if it saves a second wave.
        is_crowded = tokens <= 8 and not runs_in_one_wave(options[-1])
        return next(roomy, replace(options[-1], stages=4) if is_crowded else options[-1])

    def work(tiling: Tiling) -> float:
        # Decoding a strip costs as much as multiplying it by 16 tokens, or 56 in INT8, and copying
        # a token as much as multiplying it by one strip. A last, thin wave adds a little.
        decoding = 16 if activation_bits == 16 else 56
        cta = tiling.strips * (decoding + tiling.tokens) + tiling.tokens
        return load(tiling) * cta * (1 if runs_in_one_wave(tiling) else 1.05)

    best = min(map(deepest, mma_candidates(layout, tokens, gpu, gated, activation_bits)), key=work)
    if best.slice_warps == 1 or not gpu.has_pdl:
        return best
    # Under PDL, CTAs crowd wherever room comes free first. A fifth on one SM costs up to 20%.
    unit = 128 * best.slices
    return replace(best, least_bytes=(gpu.shared_bytes_for(5) // unit + 1) * unit)


def mma_candidates(
    layout: Layout, tokens: int, gpu: Gpu, gated: bool = False, activation_bits: int = 16
) -> Iterator[list[Tiling]]:
    """For each tile shape, its tilings from the most loads in flight to the fewest."""
    for tile_tokens, strips in _TILE_SHAPES if activation_bits == 16 else _INT8_TILE_SHAPES:
        warp_strips = math.gcd(2, strips, layout.strips)
        if gated and strips == 1:
            continue
        slice_warps = strips // warp_strips
        options = [
            Tiling(tile_tokens, warp_strips, slice_warps, warps // slice_warps, stages)
            for warps, stages in (_DECODE_DEPTHS if tile_tokens <= 16 else _PREFILL_DEPTHS)
            if warps >= slice_warps and warps * warp_strips * stages <= _MOST_TILES_IN_FLIGHT
        ]
        options = [replace(t, activation_bits=activation_bits) for t in options]
        options = [t for t in options if t.slices <= t.steps(layout) or t is options[-1]]
        options = [t for t in options if t.shared_bytes(layout) <= gpu.shared_bytes]
        if options and tile_tokens <= max(tokens, 8):
            yield options


def wgmma_candidates(
    layout: Layout, tokens: int, gpu: Gpu, activation_bits: int = 16
) -> Iterator[Tiling]:
    for tile_tokens in _TILE_TOKENS:
        for warp_strips, warps in _CONSUMERS:
            if tile_tokens * warp_strips // 2 > _MOST_ACCUMULATORS:
                continue
            cta = fitted_wgmma(tile_tokens, warp_strips, warps, layout, gpu, activation_bits)
            for slices in range(1, min(_MOST_SLICES, cta.steps(layout)) + 1):
                ctas = cta.output_tiles(layout.rows, tokens) * slices
                if ctas <= gpu.multiprocessors:
                    # Under PDL, CTAs start wherever the last kernel first leaves room, so they
                    # would pair up and leave other SMs idle: up to 1.6 times the time.
                    yield replace(cta, slices=slices, least_bytes=gpu.shared_bytes_for(2) + 128)
                elif slices == 1 or ctas <= 2 * gpu.multiprocessors:
                    yield replace(cta, slices=slices)
        if tile_tokens >= tokens:
            return


def fitted_wgmma(
    tokens: int, warp_strips: int, warps: int, layout: Layout, gpu: Gpu, activation_bits: int = 16
) -> Tiling:
    """The deepest pipeline that lets two CTAs share an SM, or else one."""
    shape = Tiling(
        tokens, warp_strips, warps, 1, _MOST_STAGES, True, activation_bits=activation_bits
    )
    registers = warp_strips * (tokens // 2 + _STRIP_REGISTERS[activation_bits]) + 16  # for the loop
    has_registers_for_two = registers <= _REGISTERS_IF_TWO[warps]
    options = (
        replace(shape, stages=stages, ctas_per_sm=ctas_per_sm)
        for ctas_per_sm in ((2, 1) if has_registers_for_two else (1,))
        for stages in range(_MOST_STAGES, _FEWEST_STAGES - 1, -1)
    )
    return next(t for t in options if t.shared_bytes(layout) <= gpu.shared_bytes_for(t.ctas_per_sm))


def _wgmma_cycles(tiling: Tiling, layout: Layout, tokens: int, gpu: Gpu) -> float:
    """An estimate of the time that the busiest SM takes."""
    # A cluster stays within one group of SMs, so larger ones leave some of them idle.
    usable = gpu.multiprocessors * (1 if tiling.slices <= 2 else 0.9)
    ctas = math.ceil(tiling.output_tiles(layout.rows, tokens) * tiling.slices / usable)
    waves = ceil_div(ctas, tiling.ctas_per_sm)

    decoding = _DECODING_CYCLES[tiling.activation_bits]
    busy = tiling.strips * (tiling.tokens / 2 + decoding) + 0.7 * tiling.tokens
    step = max(ctas * busy, waves * (busy + 40))  # CTAs side by side hide each other's waits
    accumulators = tiling.tokens * tiling.rows
    ends = waves * (3900 + 0.11 * accumulators + 260 * (tiling.slices - 1))
    exchange = ctas * 0.24 * accumulators if tiling.slices > 1 else 0
    return ceil_div(tiling.steps(layout), tiling.slices) * step + ends + exchange
