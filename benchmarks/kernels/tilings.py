"""Time every candidate tiling of a layer, and show how far the chosen one is from the best."""

import argparse
import statistics
from functools import partial

import torch

from benchmarks.common.harness import microseconds, packed_copies, print_header, print_row
from blockq_kernels import PackedMatrix
from blockq_kernels.format import Format
from blockq_kernels.heuristics.linear import choose_tiling, mma_candidates, wgmma_candidates
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.layout import Layout
from blockq_kernels.ops.launch import gemm_variant
from blockq_kernels.ops.linear import Plan
from blockq_kernels.ops.quantize_tokens import quantize_tokens, quantize_tokens_variant
from blockq_kernels.runtime import jit
from blockq_kernels.runtime.device import describe

# Layers of Qwen3-4B and SmolLM2-135M, whose widths had no part in fitting the choice.
UNSEEN_SHAPES = ["6144x2560", "19456x2560", "576x1536"]


def chosen_tiling(layout: Layout, tokens: int) -> Tiling:
    return choose_tiling(layout, tokens, describe(0), activation_bits=layout.activation_bits)


def candidates(layout: Layout, tokens: int) -> list[Tiling]:
    gpu, bits = describe(0), layout.activation_bits
    tilings = {chosen_tiling(layout, tokens)}
    if tokens <= 64 or not gpu.has_wgmma:
        tilings.update(*mma_candidates(layout, tokens, gpu, activation_bits=bits))
    if tokens > 16 and gpu.has_wgmma:
        tilings.update(wgmma_candidates(layout, tokens, gpu, activation_bits=bits))
    return list(tilings)


def time_candidates(copies: list[PackedMatrix], tokens: int) -> dict[Tiling, float]:
    layout, tilings = copies[0].layout, candidates(copies[0].layout, tokens)
    variants = [gemm_variant("linear", layout, tiling, layout.scale_dtype) for tiling in tilings]
    kernels = jit.load(variants, 0)
    x = torch.randn(tokens, layout.columns, dtype=layout.scale_dtype, device="cuda")
    y, scales = x.new_empty(tokens, layout.rows), None
    if layout.activation_bits == 8:
        x, scales = quantize_tokens(x, *jit.load([quantize_tokens_variant(layout, x.dtype)], 0))
    times = {}
    for tiling, kernel in zip(tilings, kernels, strict=True):
        plan = Plan(layout, layout.rows, ((tokens, tiling, kernel),), None, None, None)
        calls = [partial(plan.multiply, y, x, w.data, None, None, scales) for w in copies]
        times[tiling] = microseconds(calls, 3)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="NxK", default=UNSEEN_SHAPES)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256])
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--activation-bits", type=int, default=16, help="8 needs 32 tokens or more")
    options = parser.parse_args()

    print(f"{torch.cuda.get_device_name()}, BF16, block 32, zero points. Microseconds a call:\n")
    print_header("Layer", "Tokens", "Chosen", "Best", "Best tiling")
    losses = []
    for shape in options.shapes:
        rows, columns = map(int, shape.split("x"))
        format = Format(options.bits, 32, False)
        layout = Layout(rows, columns, format, torch.bfloat16, options.activation_bits)
        copies = packed_copies(layout)
        for tokens in options.tokens:
            times = time_candidates(copies, tokens)
            chosen = times[chosen_tiling(layout, tokens)]
            best = min(times, key=times.__getitem__)
            losses.append(chosen / times[best])
            print_row(shape, tokens, f"{chosen:.1f}", f"{times[best]:.1f}", best)
    mean = statistics.geometric_mean(losses)
    print(f"\nChosen over best: {mean:.3f} as a geometric mean, {max(losses):.3f} at worst.")


if __name__ == "__main__":
    main()
