"""Time blockq's layer of experts beside vLLM's, routing included, in CUDA graphs."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks.common.harness import (
    CODES,
    format_of,
    microseconds,
    print_header,
    print_row,
    setup_line,
)
from benchmarks.common.parallel_builds import Timer, build_together_and_time_in_turn

SHAPES = {  # experts, top k, hidden size, width of an expert
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "mixtral-8x7b": (8, 2, 4096, 14336),
    "gpt-oss-20b": (32, 4, 2880, 2880),
}
OURS = {  # to `symmetric`, and the activations' bits
    "blockq": (True, 16),
    "blockq, zero points": (False, 16),
    "blockq, zero points, INT8": (False, 8),
}
OURS_IN_FP4 = {"blockq": (True, 16), "blockq, INT8": (True, 8)}
Times = dict[int, dict[str, float]]  # tokens, then method, to microseconds


def ours(options: argparse.Namespace) -> dict[str, tuple[bool, int]]:
    return OURS if options.bits.isdigit() else OURS_IN_FP4


def routings_and_replays(tokens: int) -> tuple[int, int]:
    """A few tokens need many routings to get past the L2 cache. Many read every expert anyway."""
    return (16, 15) if tokens < 1024 else (4, 5)


def build_case(shape: str, method: str, options: argparse.Namespace) -> Timer:
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    from benchmarks.common.vllm_layers import random_mixture

    symmetric, activation_bits = ours(options).get(method, OURS["blockq"])
    kernel = "blockq" if method in ours(options) else method
    format = format_of(options.bits, options.block_size, symmetric)
    layer = random_mixture(kernel, SHAPES[shape], format, activation_bits)
    forward_pass = partial(set_forward_context, None, get_current_vllm_config())
    experts, _, hidden, _ = SHAPES[shape]
    cases: dict[int, list[Callable[[], object]]] = {}
    for tokens in sorted(options.tokens, reverse=True):  # so that vLLM's workspaces never regrow
        torch.manual_seed(tokens)  # every method gets the same routes
        x = torch.randn(tokens, hidden)
        routings = torch.randn(routings_and_replays(tokens)[0], tokens, experts)
        cases[tokens] = [partial(layer, x, logits) for logits in routings]
        with forward_pass(num_tokens=tokens):
            cases[tokens][0]()

    def time_all() -> dict[int, float]:
        times = {}
        for tokens, calls in sorted(cases.items()):  # large products slow the clock
            with forward_pass(num_tokens=tokens):
                replays = options.replays or routings_and_replays(tokens)[1]
                times[tokens] = microseconds(calls, replays)
        return times

    return time_all


def print_tables(results: dict[str, Times], options: argparse.Namespace) -> None:
    methods = [*options.rivals, *ours(options)]
    print("\nMicroseconds a call:\n")
    print_header("Model", "Tokens", *methods)
    for shape, times in results.items():
        for tokens in options.tokens:
            print_row(shape, tokens, *(f"{times[tokens][method]:.1f}" for method in methods))
    if not options.rivals:
        return

    print(f"\nSpeed-up over the fastest of {options.rivals}:\n")
    print_header("Method", "Model", *options.tokens)
    for method in ours(options):
        ratios = {
            shape: [min(t[rival] for rival in options.rivals) / t[method] for t in times.values()]
            for shape, times in results.items()
        }
        ratios["geometric mean"] = [geometric_mean(r) for r in zip(*ratios.values(), strict=True)]
        for shape, row in ratios.items():
            print_row(method, shape, *(f"{ratio:.2f}x" for ratio in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument(
        "--rivals",
        nargs="*",
        default=["marlin", "humming"],
        help="or float; for MXFP4, also triton",
    )
    codes = [each for each in CODES if each != "nvfp4"]  # for which no rival is built
    parser.add_argument("--bits", choices=codes, default="4", help="mxfp4 builds gpt-oss's layer")
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--replays", type=int, help="more of them slow the largest cases")
    parser.add_argument("--json", type=Path, help="also write the microseconds to this file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")

    methods = [*options.rivals, *ours(options)]
    builders = {
        f"{shape} {method}": partial(build_case, shape, method, options)
        for shape in options.shapes
        for method in methods
    }
    timed = build_together_and_time_in_turn(builders, getattr(torch, options.dtype))
    results = {
        shape: {n: {m: timed[f"{shape} {m}"][n] for m in methods} for n in options.tokens}
        for shape in options.shapes
    }
    setup = f"{setup_line()}, {options.dtype}"
    setup += f", {format_of(options.bits, options.block_size, True)}"
    if options.json:
        options.json.write_text(json.dumps({"setup": setup, "microseconds": results}, indent=1))
    print(setup)
    print_tables(results, options)


if __name__ == "__main__":
    main()
