"""A blockq checkpoint, matched with its model, for an export to read."""

from collections.abc import Callable

from torch import Tensor

from blockq_kernels import QuantizedMatrix
from vllm_blockq import audit
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.places import Place, Places
from vllm_blockq.convert.architecture import build_model
from vllm_blockq.hf.placement import Placement


class Contents:
    """Making one reads no weight, and refuses a checkpoint that does not fit its config."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        trust_remote_code: bool,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.folder.name
        self.config = {k: v for k, v in checkpoint.config.items() if k != "transformers_weights"}
        tensors = checkpoint.float_headers()
        self.model = build_model(checkpoint.folder, self.config, tensors, trust_remote_code)
        Placement(self.model, checkpoint)  # for its refusals
        locator = Places(self.model)
        found = {name: locator.place_of(name) for name in checkpoint.floats}
        found |= {name: locator.place_of_module(name) for name in checkpoint.modules}
        # Both go by the name of a quantized module or of a float tensor. A draft's have no place.
        self.places: dict[str, Place] = {name: place for name, place in found.items() if place}
        self.sizes = {name: header.nbytes for name, header in checkpoint.floats.items()} | {
            name: sum(header.nbytes for header in checkpoint.headers(name))
            for name in checkpoint.modules
        }
        if missing := locator.unfilled(self.places.values()):
            audit.refuse_missing(missing[0])
        self.total_bytes = sum(self.sizes.values())
        self._unread, self._bytes_read, self._on_progress = dict(self.sizes), 0, on_progress

    def matrix(self, name: str) -> QuantizedMatrix:
        matrix = self.checkpoint.matrix(name)
        audit.require_in_range(name, matrix)
        self._note_read(name)
        return matrix

    def tensor(self, name: str) -> Tensor:
        tensor = self.checkpoint.tensor(name)
        audit.require_finite(name, tensor)
        self._note_read(name)
        return tensor

    def _note_read(self, name: str) -> None:
        self._bytes_read += self._unread.pop(name, 0)
        self._on_progress(self._bytes_read, self.total_bytes)
