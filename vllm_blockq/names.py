"""From vLLM's layers back to the module names of the checkpoint, which patterns refer to."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from vllm.transformers_utils.config import get_safetensors_params_metadata

HEAD = "lm_head"
EMBEDDING = "model.embed_tokens"
_HEAD_ENDINGS = (HEAD, "embed_out", "output", "output_layer")


class CheckpointNames:
    """Without a list of the stored tensors, every module goes by vLLM's name for it."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.modules = {tensor.rpartition(".")[0] for tensor in shapes}
        self.matrices = {
            tensor.removesuffix(".weight"): tuple(shape)
            for tensor, shape in shapes.items()
            if tensor.endswith(".weight") and len(shape) == 2
        }
        self._stored = {module: module for module in self.modules}

    @classmethod
    def read(cls, model: str, revision: str | None) -> Self:
        """Read the safetensors headers, and no weight."""
        tensors = get_safetensors_params_metadata(model, revision=revision)
        return cls({name: tensor["shape"] for name, tensor in tensors.items() if "shape" in tensor})

    def add_renaming(self, mapper: Any) -> None:
        for module in self.modules:
            if renamed := mapper.map_name(f"{module}.weight"):
                self._stored[renamed.removesuffix(".weight")] = module

    def of_module(self, prefix: str) -> str:
        # A checkpoint saved from the base model, as GPT-2's is, lacks the first component.
        return self._stored.get(prefix) or self._stored.get(prefix.partition(".")[2], prefix)

    def of_linear(self, prefix: str, fusions: Mapping[str, Sequence[str]]) -> list[str]:
        """The modules whose rows make up a layer, in order."""
        if self.of_module(prefix) in self.modules:
            return [self.of_module(prefix)]
        parent, dot, leaf = prefix.rpartition(".")
        return [self.of_module(parent + dot + part) for part in fusions.get(leaf, [leaf])]

    def of_table(self, prefix: str, shape: tuple[int, int], is_head: bool) -> str:
        """Many models give their tables no prefix, so those are recognised by shape."""
        if prefix:
            return self.of_module(prefix.lstrip("."))
        for module, stored_shape in self.matrices.items():
            if stored_shape == shape and module.endswith(_HEAD_ENDINGS) == is_head:
                return module
        return HEAD if is_head else EMBEDDING
