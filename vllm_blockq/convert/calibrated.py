"""Tensors that calibration has made, which a conversion stores in place of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from blockq_kernels import QuantizedMatrix
from blockq_kernels.format import Format
from vllm_blockq.checkpoint.origin import CalibrationRecord
from vllm_blockq.plan import Plan


@dataclass(frozen=True)
class Calibrated:
    # Matrices by their stored module's name, and floats by their own. It may load them lazily.
    tensors: Mapping[str, Tensor | QuantizedMatrix]
    record: CalibrationRecord
    formats: Plan | None = None  # if a budget chose them, and not the recipe


class Replacements:
    """Looks each tensor up once. Calibration may change values, and never a shape or a format."""

    def __init__(self, calibrated: Calibrated | None) -> None:
        self._tensors = calibrated.tensors if calibrated else {}
        self._unused = set(self._tensors)

    def matrix(self, module: str, floats: Tensor, format: Format) -> QuantizedMatrix | None:
        if (given := self._take(module)) is None:
            return None
        expected = tuple(floats.shape), floats.dtype, format
        if not isinstance(given, QuantizedMatrix) or (
            ((given.rows, given.columns), given.scales.dtype, given.format) != expected
        ):
            raise ValueError(
                f"The calibrated {module} must be a matrix of shape {list(floats.shape)} at "
                f"{format}, with scales of {floats.dtype}."
            )
        return given

    def tensor(self, name: str, original: Tensor) -> Tensor:
        if (given := self._take(name)) is None:
            return original
        if not isinstance(given, Tensor) or (
            (given.shape, given.dtype) != (original.shape, original.dtype)
        ):
            raise ValueError(
                f"The calibrated {name} must be {original.dtype} of shape {list(original.shape)}."
            )
        return given.detach()

    def require_all_used(self) -> None:
        if self._unused:
            raise ValueError(
                f"The calibrated {min(self._unused)} is neither a quantized module nor a float "
                "tensor of the checkpoint."
            )

    def _take(self, name: str) -> Tensor | QuantizedMatrix | None:
        if name not in self._unused:
            return None
        self._unused.remove(name)
        return self._tensors[name]
