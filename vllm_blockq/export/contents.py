"""A blockq checkpoint, matched with its model, for an export to read."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from blockq_kernels import QuantizedMatrix
from vllm_blockq import audit
from vllm_blockq.checkpoint.formats.blockq import BlockqCheckpoint
from vllm_blockq.checkpoint.places import Place, Places, is_constant
from vllm_blockq.convert.architecture import build_model
from vllm_blockq.hf.placement import require_shape
from vllm_blockq.modules import EXPERT


class Contents:
    """Making one reads no weight, and refuses a checkpoint that does not fit its config."""

    def __init__(
        self,
        checkpoint: BlockqCheckpoint,
        trust_remote_code: bool,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.folder.name
        self.config = {k: v for k, v in checkpoint.config.items() if k != "transformers_weights"}
        tensors = checkpoint.float_headers()
        self.model = build_model(checkpoint.folder, self.config, tensors, trust_remote_code)
        locator = Places(self.model)
        found = {name: locator.place_of(name) for name in checkpoint.floats}
        found |= {name: locator.place_of_module(name) for name in checkpoint.modules}
        # Both go by the name of a quantized module or of a float tensor. A draft's have no place.
        self.places: dict[str, Place] = {name: place for name, place in found.items() if place}
        self.sizes = {name: header.nbytes for name, header in checkpoint.floats.items()} | {
            name: sum(header.nbytes for header in checkpoint.headers(name))
            for name in checkpoint.modules
        }
        self._require_fit(locator)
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

    def _require_fit(self, locator: Places) -> None:
        checkpoint, experts = self.checkpoint, defaultdict(set)
        shapes = {name: header.shape for name, header in checkpoint.floats.items()}
        shapes |= {name: (m.rows, m.columns) for name, m in checkpoint.modules.items()}
        for name, shape in shapes.items():
            tensor = f"{name}.weight" if name in checkpoint.modules else name
            expert = EXPERT.fullmatch(tensor.removesuffix(".weight"))
            if (place := self.places.get(name)) is None:
                if not (locator.is_spare(tensor) or is_constant(tensor)):
                    audit.refuse_extra(name)
            elif expert and len(place.shape) == 3:
                experts[expert["layer"], place.shape[0]].add(int(expert["number"]))
            elif not place.is_converted:
                is_turned = name in checkpoint.modules and isinstance(place.layer, Conv1D)
                require_shape(name, shape[::-1] if is_turned else shape, place.shape)
        for (layer, count), numbers in experts.items():
            if numbers != set(range(count)):
                raise ValueError(
                    f"{layer} has {len(numbers)} experts, and config.json gives {count}."
                )
        if missing := locator.unfilled(self.places.values()):
            audit.refuse_missing(missing[0])

    def _note_read(self, name: str) -> None:
        self._bytes_read += self._unread.pop(name, 0)
        self._on_progress(self._bytes_read, self.total_bytes)
