"""Save samples that a model writes as it does for `--calibrate`, for the rivals to read."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_blockq.api.flags import choose_device
from vllm_blockq.calibration.writing import Author
from vllm_blockq.evaluation.windows import WINDOW_TOKENS


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", help="gets a tensor of [sample, token]")
    parser.add_argument("--samples", type=int, default=128)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model).to(choose_device(None))
    author = Author(AutoTokenizer.from_pretrained(options.model), model.config.vocab_size)
    torch.save(author.write(model, range(options.samples), WINDOW_TOKENS, seed=0), options.out)


if __name__ == "__main__":
    main()
