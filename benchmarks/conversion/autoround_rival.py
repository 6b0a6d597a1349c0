"""Make an AutoRound checkpoint to compare with: 4 bits in blocks of 32, with zero points.

This needs auto-round 0.16, and not blockq. The head and the embedding stay in float.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer


def read_samples(path: Path, tokenizer: Any, count: int, tokens: int) -> torch.Tensor:
    """Cut samples from the start of a text, or of a tensor of tokens that `torch.save` wrote."""
    if path.suffix == ".pt":
        ids = torch.load(path, map_location="cpu").flatten().long()
    else:
        ids = torch.tensor(tokenizer(path.read_text("utf-8"), verbose=False).input_ids)
    if len(ids) < count * tokens:
        raise SystemExit(f"{path} has {len(ids):,} tokens, and {count * tokens:,} are needed.")
    return ids[: count * tokens].view(count, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("data", type=Path, help="a text file, or a .pt file of tokens")
    parser.add_argument("--steps", type=int, default=200, help="for each layer")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=512, help="of a sample")
    # GPTQ's layout stores a zero point less one, and so cannot hold 0.
    parser.add_argument("--format", choices=["auto_awq", "auto_gptq"], default="auto_awq")
    parser.add_argument("--compile", action="store_true", help="quicker steps, after a slow start")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples = read_samples(options.data, tokenizer, options.samples, options.tokens)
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
        nsamples=options.samples,
        seqlen=options.tokens,
        device_map=device,
        enable_torch_compile=options.compile,
    )
    _, folders = rounder.quantize_and_save(options.out, format=options.format)
    print(
        f"AutoRound took {time.perf_counter() - start:.1f} s on {device}, with {options.steps} "
        f"steps on {options.samples} samples of {options.tokens} tokens, and wrote {folders}."
    )


if __name__ == "__main__":
    main()
