"""Time 8-bit activations, their quantizing included, beside 16-bit ones, FP8 and W4A8."""

import argparse
import time
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks.common.harness import (
    SHAPES,
    copies_past_l2,
    microseconds,
    packed_copies,
    print_header,
    print_row,
    setup_line,
)
from benchmarks.common.parallel_builds import Timer, build_together_and_time_in_turn
from benchmarks.kernels.linear import Layer, Times
from blockq_kernels import linear
from blockq_kernels.format import Format
from blockq_kernels.layout import Layout

OURS = "blockq, INT8"
AGAINST = {"blockq at 16 bits": ["blockq"], "the faster of FP8 and W4A8": ["FP8", "W4A8"]}


def fp8_layer(layout: Layout) -> Layer:
    from vllm import _custom_ops as ops

    quantize = partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True)
    weight, row_scales = quantize(torch.randn(layout.rows, layout.columns))

    def layer(x: torch.Tensor) -> torch.Tensor:
        codes, token_scales = quantize(x)
        y: torch.Tensor = ops.cutlass_scaled_mm(codes, weight.T, token_scales, row_scales, x.dtype)
        return y

    return layer


def build_layers(layout: Layout) -> dict[str, list[Layer]]:
    from benchmarks.common.vllm_layers import random_w4a8_layer

    size = layout.rows * layout.columns
    w4a8 = (random_w4a8_layer(layout) for _ in range(copies_past_l2(size // 2)))
    layers: dict[str, list[Layer]] = {
        "FP8": [fp8_layer(layout) for _ in range(copies_past_l2(size))],
        "W4A8": [partial(layer.quant_method.apply, layer) for layer in w4a8],
    }
    for name, bits in {"blockq": 16, OURS: 8}.items():
        copies = packed_copies(replace(layout, activation_bits=bits))
        layers[name] = [partial(linear, weight=weight, activation_bits=bits) for weight in copies]
    return layers


def build_shape(shape: str, token_counts: list[int]) -> Timer:
    layout = Layout(*SHAPES[shape], Format(4, 32, False), torch.bfloat16)
    layers = build_layers(layout)
    inputs = {tokens: torch.randn(tokens, layout.columns) for tokens in sorted(token_counts)}

    def timed(copies: list[Layer], x: torch.Tensor) -> float:
        time.sleep(0.03)  # so that no method inherits the last one's heat
        return microseconds([partial(layer, x) for layer in copies[: 8 if len(x) > 512 else None]])

    def time_all() -> Times:
        return {n: {name: timed(layers[name], x) for name in layers} for n, x in inputs.items()}

    return time_all


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[64, 128, 256, 1024, 4096])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")

    builders = {shape: partial(build_shape, shape, options.tokens) for shape in options.shapes}
    results = build_together_and_time_in_turn(builders, torch.bfloat16)
    print(f"{setup_line()}. Microseconds a call:\n")
    methods = ["FP8", "W4A8", "blockq", OURS]
    print_header("Tokens", "Layer", *methods)
    for tokens in options.tokens:
        for shape, times in results.items():
            print_row(tokens, shape, *(f"{times[tokens][method]:.1f}" for method in methods))

    print("\nSpeed-up as a geometric mean, over:\n")
    print_header("Tokens", *options.tokens)
    for name, rivals in AGAINST.items():
        cases = ([times[tokens] for times in results.values()] for tokens in options.tokens)
        ratios = ([min(t[r] for r in rivals) / t[OURS] for t in case] for case in cases)
        print_row(name, *(f"{geometric_mean(r):.2f}x" for r in ratios))


if __name__ == "__main__":
    main()
