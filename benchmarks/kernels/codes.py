"""Time blockq's linear layer at each width and in FP4, beside its own 4 bits."""

import argparse
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks.common.harness import (
    CODES,
    SHAPES,
    format_of,
    layer_microseconds,
    packed_copies,
    print_header,
    print_row,
    setup_line,
)
from benchmarks.common.parallel_builds import Timer, build_together_and_time_in_turn
from blockq_kernels import linear
from blockq_kernels.layout import Layout

_BASE = "4"
Times = dict[int, dict[str, float]]  # tokens, then codes, to microseconds


def layout_of(shape: str, codes: str, options: argparse.Namespace) -> Layout:
    format = format_of(codes, options.block_size, symmetric=False)
    return Layout(*SHAPES[shape], format, getattr(torch, options.dtype))


def build_shape(shape: str, options: argparse.Namespace) -> Timer:
    layouts = {codes: layout_of(shape, codes, options) for codes in (_BASE, *options.codes)}
    copies = {codes: packed_copies(layout) for codes, layout in layouts.items()}

    def time_each(tokens: int) -> dict[str, float]:
        x = torch.randn(tokens, SHAPES[shape][1], dtype=layouts[_BASE].scale_dtype, device="cuda")
        return {
            codes: layer_microseconds([partial(linear, x, weight) for weight in own], tokens)
            for codes, own in copies.items()
        }

    return lambda: {tokens: time_each(tokens) for tokens in sorted(options.tokens)}


def print_table(results: dict[str, Times], options: argparse.Namespace) -> None:
    def size(shape: str, codes: str) -> int:
        return layout_of(shape, codes, options).shape[1]

    def cell(ratios: list[float]) -> str:
        return f"{geometric_mean(ratios):.2f} ({max(ratios):.2f})"

    first = options.tokens[0]
    print("Time over that of 4 bits, as a geometric mean over the shapes (and at worst):\n")
    print_header("Codes", f"For each byte, at {first}", *options.tokens)
    for codes in options.codes:
        ratios = {
            tokens: [times[tokens][codes] / times[tokens][_BASE] for times in results.values()]
            for tokens in options.tokens
        }
        shares = (size(shape, codes) / size(shape, _BASE) for shape in results)
        by_byte = [ratio / share for ratio, share in zip(ratios[first], shares, strict=True)]
        print_row(codes, cell(by_byte), *map(cell, ratios.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    others = [codes for codes in CODES if codes != _BASE]
    parser.add_argument("--codes", nargs="+", choices=others, default=others)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--block-size", type=int, default=32, help="of the integers")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")

    builders = {shape: partial(build_shape, shape, options) for shape in options.shapes}
    results = build_together_and_time_in_turn(builders)
    print(f"{setup_line()}, {options.dtype}, block {options.block_size}, zero points")
    print_table(results, options)


if __name__ == "__main__":
    main()
