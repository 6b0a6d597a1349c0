"""Time blockq's linear layer beside vLLM's, in CUDA graphs and past the L2 cache."""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from blockq_kernels import linear
from harness import SHAPES, copies_past_l2, microseconds, packed_copies, print_header, print_row

Layer = Callable[[torch.Tensor], torch.Tensor]
Times = dict[int, dict[str, float]]  # tokens, then method, to microseconds
OURS = {"blockq": True, "blockq, zero points": False}  # to `symmetric`


def build_layers(shape: str, options: argparse.Namespace) -> dict[str, list[Layer]]:
    from vllm_layers import random_layer

    (rows, columns), dtype = SHAPES[shape], getattr(torch, options.dtype)
    layers: dict[str, list[Layer]] = {}
    for kernel in ("float", *options.rivals):
        count = copies_past_l2(rows * columns * (16 if kernel == "float" else 4) // 8)
        built = [random_layer(kernel, rows, columns, options.block_size) for _ in range(count)]
        layers[kernel] = [partial(layer.quant_method.apply, layer) for layer in built]
    for name, symmetric in OURS.items():
        copies = packed_copies(rows, columns, options.block_size, symmetric, dtype)
        layers[name] = [partial(linear, weight=weight) for weight in copies]
    return layers


def time_shape(shape: str, options: argparse.Namespace, all_built: Any, gpu: Any) -> Times:
    """Shapes compile side by side, each in its own process, and then take turns on the GPU."""
    try:
        from vllm_layers import one_gpu_engine_state

        with one_gpu_engine_state(getattr(torch, options.dtype)):
            layers = build_layers(shape, options)
            inputs = [torch.randn(tokens, SHAPES[shape][1]) for tokens in options.tokens]
            for x in inputs:
                for copies in layers.values():
                    copies[0](x)
            torch.cuda.synchronize()
            all_built.wait()
            with gpu:
                return {len(x): time_methods(layers, x) for x in inputs}
    except BaseException:
        all_built.abort()  # or the other processes would wait for ever
        raise


def time_methods(layers: dict[str, list[Layer]], x: torch.Tensor) -> dict[str, float]:
    return {name: microseconds([partial(f, x) for f in copies]) for name, copies in layers.items()}


def print_tables(results: dict[str, Times], options: argparse.Namespace) -> None:
    methods = ["float", *options.rivals, *OURS]
    print_header("Tokens", "Layer", *methods, "blockq, TB/s")
    for tokens in options.tokens:
        for shape, times in results.items():
            rows, columns = SHAPES[shape]
            weight_bytes = rows * columns * (4 + 16 / options.block_size) / 8
            rate = weight_bytes / times[tokens]["blockq"] / 1e6
            print_row(tokens, shape, *(f"{times[tokens][m]:.1f}" for m in methods), f"{rate:.2f}")

    print(f"\nSpeed-up over the fastest of {options.rivals} for each shape, geometric mean:\n")
    print_header("Tokens", *options.tokens)
    for method in OURS:
        cases = ([times[tokens] for times in results.values()] for tokens in options.tokens)
        ratios = ([min(t[r] for r in options.rivals) / t[method] for t in case] for case in cases)
        print_row(method, *(f"{statistics.geometric_mean(r):.2f}x" for r in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--rivals", nargs="+", default=["marlin", "humming"], help="or machete")
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--json", type=Path, help="also write the microseconds to this file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

    spawn, count = multiprocessing.get_context("spawn"), len(options.shapes)
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        turns = (manager.Barrier(count), manager.Lock())
        jobs = {shape: pool.submit(time_shape, shape, options, *turns) for shape in options.shapes}
        if errors := [error for job in jobs.values() if (error := job.exception())]:
            raise BaseExceptionGroup("some shapes could not be timed", errors)
    results = {shape: job.result() for shape, job in jobs.items()}

    setup = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {options.dtype}"
    print(f"{setup}, block {options.block_size}. Microseconds a call:\n")
    print_tables(results, options)
    if options.json:
        options.json.write_text(json.dumps({"setup": setup, "microseconds": results}, indent=1))


if __name__ == "__main__":
    main()
