"""Time blockq's linear layer beside vLLM's, in CUDA graphs and past the L2 cache."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks.common.harness import (
    SHAPES,
    copies_past_l2,
    layer_microseconds,
    packed_copies,
    peak_terabytes_a_second,
    print_header,
    print_row,
    setup_line,
    weight_megabytes,
)
from benchmarks.common.parallel_builds import Timer, build_together_and_time_in_turn
from blockq_kernels import linear
from blockq_kernels.format import Format
from blockq_kernels.layout import Layout

Layer = Callable[[torch.Tensor], torch.Tensor]
Times = dict[int, dict[str, float]]  # tokens, then method, to microseconds
OURS = {"blockq": True, "blockq, zero points": False}  # to `symmetric`


def rivals_at(bits: int, options: argparse.Namespace) -> list[str]:
    """Marlin and Machete have no 2-bit kernels, so there blockq is timed alone."""
    return options.rivals if bits > 2 else []


def with_format(layout: Layout, **changes: int) -> Layout:
    return replace(layout, format=replace(layout.format, **changes))


def build_layers(layout: Layout, rivals: list[str]) -> dict[str, list[Layer]]:
    layers = {kernel: vllm_copies(kernel, layout) for kernel in rivals}
    for name, symmetric in OURS.items():
        copies = packed_copies(with_format(layout, symmetric=symmetric))
        layers[name] = [partial(linear, weight=weight) for weight in copies]
    return layers


def vllm_copies(kernel: str, layout: Layout) -> list[Layer]:
    from benchmarks.common.vllm_layers import random_layer

    bits = 16 if kernel == "float" else layout.format.bits
    count = copies_past_l2(layout.rows * layout.columns * bits // 8)
    built = [random_layer(kernel, layout) for _ in range(count)]
    return [partial(layer.quant_method.apply, layer) for layer in built]


def build_shape(shape: str, options: argparse.Namespace) -> Timer:
    layout = Layout(
        *SHAPES[shape], Format(4, options.block_size, True), getattr(torch, options.dtype)
    )
    floats = {"float": vllm_copies("float", layout)}
    layers = {
        bits: floats | build_layers(with_format(layout, bits=bits), rivals_at(bits, options))
        for bits in options.bits
    }
    cases = []
    for tokens in sorted(options.tokens):  # large products come last, as they slow the clock
        x = torch.randn(tokens, layout.columns)
        for bits in options.bits:
            for name, copies in layers[bits].items():
                copies[0](x)
                cases.append((bits, tokens, name, [partial(layer, x) for layer in copies]))

    def time_all() -> dict[int, Times]:
        times: dict[int, Times] = {bits: {n: {} for n in options.tokens} for bits in options.bits}
        for bits, tokens, name, calls in cases:
            times[bits][tokens][name] = layer_microseconds(calls, tokens)
        return times

    return time_all


def print_tables(results: dict[str, Times], bits: int, options: argparse.Namespace) -> None:
    rivals = rivals_at(bits, options)
    methods = ["float", *rivals, *OURS]
    print(f"\n{bits} bits, microseconds a call:\n")
    print_header("Tokens", "Layer", *methods, "blockq, TB/s")
    for tokens in options.tokens:
        for shape, times in results.items():
            rate = weight_megabytes(shape, bits, options.block_size) / times[tokens]["blockq"]
            print_row(tokens, shape, *(f"{times[tokens][m]:.1f}" for m in methods), f"{rate:.2f}")

    against = rivals or ["float"]
    print(f"\nSpeed-up over the fastest of {against} for each shape, geometric mean:\n")
    print_header("Tokens", *options.tokens)
    for method in OURS:
        cases = ([times[tokens] for times in results.values()] for tokens in options.tokens)
        ratios = ([min(t[r] for r in against) / t[method] for t in case] for case in cases)
        print_row(method, *(f"{geometric_mean(r):.2f}x" for r in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--tokens", nargs="+", type=int, default=[1, 16, 32, 64, 128, 256, 1024, 4096]
    )
    parser.add_argument("--rivals", nargs="*", default=["marlin", "humming"], help="or machete")
    parser.add_argument("--bits", nargs="+", type=int, default=[4])
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--json", type=Path, help="also write the microseconds to this file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")

    builders = {shape: partial(build_shape, shape, options) for shape in options.shapes}
    results = build_together_and_time_in_turn(builders, getattr(torch, options.dtype))
    setup = f"{setup_line()}, {options.dtype}, block {options.block_size}"
    if options.json:
        report = {"setup": setup, "block_size": options.block_size, "microseconds": results}
        report["peak_terabytes_a_second"] = peak_terabytes_a_second()
        options.json.write_text(json.dumps(report, indent=1))
    print(setup)
    for bits in options.bits:
        print_tables({shape: times[bits] for shape, times in results.items()}, bits, options)


if __name__ == "__main__":
    main()
