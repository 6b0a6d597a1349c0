"""Make an AutoRound checkpoint to compare with: 4 bits in blocks of 32, with zero points.

This needs auto-round 0.16, and not blockq. The head and the embedding stay in float.
"""

import argparse
import time
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("samples", type=Path, help="a file from own_samples.py")
    parser.add_argument("--steps", type=int, default=200, help="for each layer")
    # GPTQ's layout stores a zero point less one, and so cannot hold 0.
    parser.add_argument("--format", choices=["auto_awq", "auto_gptq"], default="auto_awq")
    parser.add_argument("--compile", action="store_true", help="quicker steps, after a slow start")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples = torch.load(options.samples)
    count, tokens = samples.shape
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")

    start = time.perf_counter()
    rounder = AutoRound(
        model,
        tokenizer=tokenizer,
        bits=4,
        group_size=32,
        sym=False,
        iters=options.steps,
        dataset=list(samples.split(1)),
        nsamples=count,
        seqlen=tokens,
        device_map=device,
        enable_torch_compile=options.compile,
    )
    _, folders = rounder.quantize_and_save(options.out, format=options.format)
    print(
        f"AutoRound took {time.perf_counter() - start:.1f} s on {device}, with {options.steps} "
        f"steps on {count} samples of {tokens} tokens, and wrote {folders}."
    )


if __name__ == "__main__":
    main()
