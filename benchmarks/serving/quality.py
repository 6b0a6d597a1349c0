"""Measure the KL divergence of a checkpoint in vLLM's engine, as `blockq eval` does outside it."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_blockq.api.flags import choose_device
from vllm_blockq.evaluation.scores import log_probabilities, normalized, score
from vllm_blockq.evaluation.windows import SAMPLE, WINDOW_TOKENS, Window, cut_windows, read_text


def start_engine(checkpoint: str, activation_bits: int) -> Any:
    # In this process, so that all the logits can be read: the API would make an object of each.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM

    return LLM(
        checkpoint,
        hf_overrides={"blockq": {"activation_bits": activation_bits}},
        max_model_len=2 * WINDOW_TOKENS,
        max_num_seqs=1,
        compilation_config={"cudagraph_capture_sizes": [1, WINDOW_TOKENS]},
        enforce_eager=not torch.cuda.is_available(),
        kv_cache_memory_bytes=1 << 29,
        gpu_memory_utilization=0.05,
    )


def served_logits(engine: Any, windows: list[Window]) -> Iterator[Tensor]:
    from vllm import SamplingParams

    seen: list[Tensor] = []

    def watch(model: Any) -> None:
        model.logits_processor.register_forward_hook(lambda *call: seen.append(call[-1].clone()))

    engine.apply_model(watch)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)
    for window in windows:
        seen.clear()
        engine.generate({"prompt_token_ids": window.ids.tolist()}, sampling, use_tqdm=False)
        last, *others = sorted(seen, key=lambda logits: len(logits) > 1)  # which is sampled from
        yield torch.cat([torch.cat(others)[: len(window.ids) - 1], last])[window.scored]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--against", required=True, help="the float model, which runs in float32")
    parser.add_argument("--text", type=Path, default=SAMPLE, help="plain text")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--activation-bits", type=int, default=16)
    options = parser.parse_args()

    engine = start_engine(options.checkpoint, options.activation_bits)
    original = AutoModelForCausalLM.from_pretrained(options.against, dtype=torch.float32)
    original.to(choose_device(None))
    text = read_text(options.text, options.windows)
    tokenizer = AutoTokenizer.from_pretrained(options.against)
    windows = cut_windows(text, tokenizer, original.config, options.windows)
    predictions = (
        (window, log_probabilities(original, window), normalized(logits))
        for window, logits in zip(windows, served_logits(engine, windows), strict=True)
    )
    print(score(predictions, by_window=True))


if __name__ == "__main__":
    main()
