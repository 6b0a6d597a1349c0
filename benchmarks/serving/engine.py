"""Time the whole vLLM engine, compiled and in CUDA graphs, on real shapes with random weights."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.common.harness import (
    peak_terabytes_a_second,
    print_header,
    print_row,
    setup_line,
)
from benchmarks.common.models import HYBRIDS, MODELS, W4A8
from benchmarks.common.parallel_builds import Timer, build_together_and_time_in_turn

SHAPES = MODELS | HYBRIDS
BATCHES = (1, 16, 64, 256)
_STEPS = 32
_PROMPT_TOKENS = 4000
_REQUESTS, _TOKENS_IN, _TOKENS_OUT = 256, 200, 100  # that saturate an engine
_HOST_GAP_NS = 10_000  # a longer pause between kernels is spent waiting for the host

# The fastest 4-bit set-up of vLLM's own: its default kernels, and a head quantized while loading.
_WEIGHTS = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
_STORED_4_BITS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": _WEIGHTS}},
    "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*in_proj_[ab]$"],
}
_4_BIT_HEAD = {"targets": {"lm_head": {"weight": "int4_per_group_32_asym"}}}

# For each method, its checkpoint's `quantization_config` and its engine's arguments.
METHODS: dict[str, tuple[dict[str, Any] | None, dict[str, Any]]] = {
    "bf16": (None, {}),
    "vllm-4bit": (_STORED_4_BITS, {"quantization_config": _4_BIT_HEAD}),
    "blockq": (None, {"quantization": "blockq"}),
    "vllm-fp8": (None, {"quantization": "fp8_per_channel"}),
    "vllm-w4a8": (W4A8, {}),
    "blockq-int8": (
        None,
        {"quantization": "blockq", "hf_overrides": {"blockq": {"activation_bits": 8}}},
    ),
}


def batches_of(model: str) -> tuple[int, ...]:
    """The states of 256 requests would take 17 GiB in each of a hybrid's engines."""
    return BATCHES[:-1] if model in HYBRIDS else BATCHES


def start_engine(model: str, method: str, saturated: bool) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the profiler sees the kernels
    from vllm import LLM

    stored, arguments = METHODS[method]
    config = SHAPES[model] | ({"quantization_config": stored} if stored else {})
    if model in HYBRIDS:
        arguments = arguments | {"gdn_prefill_backend": "triton"}  # which needs no FlashInfer
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=4096,
            max_num_seqs=max(batches_of(model)),
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            compilation_config={"cudagraph_capture_sizes": list(batches_of(model))},
            # Several engines share the card, so none may size its cache by what is free.
            kv_cache_memory_bytes=(10 if saturated else 5) << 30,
            gpu_memory_utilization=0.05,
            **arguments,
        )


def wall_ms(work: Callable[[], None]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return 1000 * statistics.median(once() for _ in range(3))


def gpu_ms(work: Callable[[], None]) -> float:
    """From the first kernel to the last, less the time that the GPU waited for the host."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    kernels = sorted((e.start_ns(), e.end_ns()) for e in events if e.device_type().name == "CUDA")
    waited, reached = 0, kernels[0][0]
    for start, end in kernels:
        if start - reached >= _HOST_GAP_NS:
            waited += start - reached
        reached = max(reached, end)
    return (reached - kernels[0][0] - waited) / 1e6


def weight_gib(model: torch.nn.Module) -> float:
    storages = (weight.untyped_storage() for weight in model.parameters())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 2**30


def bytes_read(shape: dict[str, Any], model: torch.nn.Module) -> float:
    """Of the weights, by one token's step: no lookup table, and only its own experts."""
    own_experts = shape.get("num_experts_per_tok", 1) / shape.get("num_experts", 1)
    read = {
        weight.data_ptr(): weight.nbytes * (own_experts if "routed_experts" in name else 1)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if "embed_tokens" not in name
    }
    return sum(read.values())


def fill_codes(model: torch.nn.Module) -> None:
    """The dummy loader leaves vLLM's codes empty, and zeros draw less power than real weights."""
    for name, weight in model.named_parameters():
        if weight.dtype == torch.int32 and weight.numel() > 1 << 18 and "scale" not in name:
            weight.data.random_(-(2**31), 2**31)


def build_case(model: str, method: str, saturated: bool) -> Timer:
    engine = start_engine(model, method, saturated)
    engine.apply_model(fill_codes)
    batches = batches_of(model)
    from vllm import SamplingParams

    def generate(batch: int, prompt_tokens: int, new_tokens: int) -> None:
        prompts = torch.randint(1000, 30000, (batch, prompt_tokens)).tolist()
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)

    def step(clock: Callable[..., float], batch: int) -> float:
        short, long = (clock(partial(generate, batch, 4, 2 + more)) for more in (0, _STEPS))
        return (long - short) / _STEPS

    def time_all() -> dict[str, Any]:
        figures = {
            "weights_gib": engine.apply_model(weight_gib)[0],
            "wall_ms": {batch: step(wall_ms, batch) for batch in batches},
            "prompt_ms": wall_ms(partial(generate, 1, _PROMPT_TOKENS, 1)),
        }
        if saturated:
            seconds = wall_ms(partial(generate, _REQUESTS, _TOKENS_IN, _TOKENS_OUT)) / 1000
            figures["tokens_a_second"] = _REQUESTS * _TOKENS_OUT / seconds
        gpu_ms(partial(generate, 1, 4, 2))  # the profiler comes last, as it slows the host
        steps = {batch: step(gpu_ms, batch) for batch in batches}
        rate = engine.apply_model(partial(bytes_read, SHAPES[model]))[0] / steps[1] / 1e9
        return figures | {"gpu_ms": steps, "bandwidth_share": rate / peak_terabytes_a_second()}

    for batch in batches:
        generate(batch, 4, 4)
    generate(1, _PROMPT_TOKENS, 1)
    return time_all


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:3])
    parser.add_argument("--saturated", action="store_true", help="also time a full engine")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")

    results = {}
    for model in options.models:
        # In BF16 the mixture of experts would not fit an 80 GB card beside the others.
        methods = [m for m in options.methods if m != "bf16" or "num_experts" not in SHAPES[model]]
        builders = {m: partial(build_case, model, m, options.saturated) for m in methods}
        results[model] = build_together_and_time_in_turn(builders)
    if options.json:
        options.json.write_text(json.dumps({"setup": setup_line(), "engines": results}, indent=1))

    print(f"{setup_line()}. Milliseconds for a decode step at batch {BATCHES}, and for a prompt:\n")
    rate = ["Saturated, tokens a second"] * options.saturated
    times = "GPU time", "Wall time", "Bandwidth at batch 1", "Prompt"
    print_header("Model", "Method", "Weights, GiB", *times, *rate)
    for model, by_method in results.items():
        for method, r in by_method.items():
            steps = (" / ".join(f"{ms:.2f}" for ms in r[c].values()) for c in ("gpu_ms", "wall_ms"))
            rate = [f"{r['tokens_a_second']:.0f}"] if options.saturated else []
            weights, prompt = f"{r['weights_gib']:.2f}", f"{r['prompt_ms']:.1f}"
            print_row(model, method, weights, *steps, f"{r['bandwidth_share']:.0%}", prompt, *rate)


if __name__ == "__main__":
    main()
