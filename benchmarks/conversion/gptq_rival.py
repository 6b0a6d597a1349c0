"""Make a GPTQ checkpoint to compare with: pass MODEL, OUT_DIR and a file from own_samples.py.

This needs llmcompressor, and not blockq. The head and the embedding stay in float.
"""

import sys
import time

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}


def main(name: str, out: str, samples_path: str) -> None:
    samples = torch.load(samples_path)
    rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples]
    model = AutoModelForCausalLM.from_pretrained(name)
    scheme = {"targets": ["Linear"], "weights": WEIGHTS}

    start = time.perf_counter()
    oneshot(
        model=model,
        dataset=DataLoader(rows),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(samples),
    )
    model.save_pretrained(out, save_compressed=True)
    AutoTokenizer.from_pretrained(name).save_pretrained(out)
    print(f"GPTQ took {time.perf_counter() - start:.1f} s, on samples of {list(samples.shape)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
