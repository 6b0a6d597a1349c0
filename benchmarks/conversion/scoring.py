"""The measure that the quality benchmarks share: that of `blockq eval`, in float32 on a CPU."""

from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from vllm_blockq.evaluation.scores import log_probabilities, score
from vllm_blockq.evaluation.windows import cut_windows, read_text

_WINDOWS = 8


class Original:
    """A float model, and its predictions on a text."""

    def __init__(self, name: str, text: Path) -> None:
        logging.disable_progress_bar()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self._windows = cut_windows(
            read_text(text, _WINDOWS), self.tokenizer, self.model.config, _WINDOWS
        )
        self._expected = [log_probabilities(self.model, window) for window in self._windows]

    def cells_for(self, quantized: nn.Module) -> str:
        """KL, top-1, perplexity and perplexity in float, as the cells of a table's row."""
        found = (log_probabilities(quantized, window) for window in self._windows)
        scores = score(zip(self._windows, self._expected, found, strict=True))
        return (
            f"{scores.kl_divergence:.4f} | {scores.top1_agreement:.1%} "
            f"| {scores.perplexity:.2f} | {scores.float_perplexity:.2f}"
        )
