"""A checkpoint and its float original, loaded side by side in transformers."""

from functools import cache
from typing import Any

import torch

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.convert.architecture import build_model, is_causal
from vllm_blockq.evaluation.deferred import read_for_each_call
from vllm_blockq.evaluation.loading import load_model, load_tokenizer


def open_original(folder: Folder) -> Checkpoint:
    original = open_checkpoint(folder)
    if not original.is_original:
        raise ValueError(
            f"--against takes the float, FP8 or FP4 original, and {folder.name} is quantized."
        )
    # FP4 codes are read once, to be compared and then decoded for each window.
    vars(original)["matrix"] = cache(original.matrix)
    return original


class Pair:
    """Making one checks that the two belong together, and reads no weight."""

    def __init__(
        self, checkpoint: Checkpoint, original: Checkpoint, trust_remote_code: bool
    ) -> None:
        self._trusts_code = trust_remote_code
        self._checkpoints = checkpoint, original
        ours, theirs = (
            build_model(each.folder, each.config, each.float_headers(), trust_remote_code)
            for each in self._checkpoints
        )
        if difference := _difference(ours, theirs):
            raise ValueError(
                f"{checkpoint.folder.name} was not made from {original.folder.name}: {difference}."
            )
        if not is_causal(ours):
            raise ValueError(
                f"blockq eval measures causal language models, and {original.folder.name} is a "
                f"{type(ours).__name__}."
            )
        self._classes = type(ours), type(theirs)
        self.config = ours.config.get_text_config()
        self._is_float16 = torch.float16 in (ours.config.dtype, self.config.dtype)

    def tokenizer(self, folder: Folder) -> Any:
        return load_tokenizer(folder, self._trusts_code)

    def load(self, device: torch.device) -> tuple[Any, Any]:
        """Load the quantized and the float model to the host, in the type that `device` runs.

        The GPU kernels take only 16-bit activations.
        """
        dtype = torch.float32
        if device.type == "cuda":
            dtype = torch.float16 if self._is_float16 else torch.bfloat16
        quantized, original = (
            load_model(kind, checkpoint, dtype)
            for kind, checkpoint in zip(self._classes, self._checkpoints, strict=True)
        )
        read_for_each_call(original)
        return quantized, original


def _difference(*models: Any) -> str | None:
    ours, theirs = (
        {"model_type": model.config.model_type}
        | {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        for model in models
    )
    for key in ours | theirs:
        if (own := ours.get(key, "absent")) != (other := theirs.get(key, "absent")):
            return f"their {key} is {own} and {other}"
    return None
