"""How much each stage of a calibration does, and about how long that takes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch

from blockq_kernels.format import Format, row_chunks
from blockq_kernels.quantizers.matrix import quantize_to
from vllm_blockq.calibration.layered import SHELL
from vllm_blockq.calibration.student import Student

BATCH = 4  # samples
ROUND = 16  # batches that pass through each layer together
# Batches to fit on. More win a dense model almost nothing, but an expert sees only a share.
_FITTED, _FITTED_FOR_EXPERTS = 16, 40
_MEASURED = 8  # batches that tell what each format would lose
_EPOCHS = 2
_HELD_OUT = 16  # one batch in so many


class Stage(StrEnum):
    QUANTIZING = "Quantizing without calibration"
    WRITING = "Writing samples"
    MEASURING = "Measuring what each format loses"
    RESIZING = "Quantizing to the chosen formats"
    READING = "Running the float model"
    WEIGHING = "Weighing tokens"
    FITTING = "Fitting layers"
    DISTILLING = "Distilling"
    CHECKING = "Checking"


CHOOSING = (Stage.QUANTIZING, Stage.WRITING, Stage.MEASURING)
CALIBRATING = tuple(stage for stage in Stage if stage not in (Stage.MEASURING, Stage.RESIZING))


@dataclass(frozen=True)
class Schedule:
    batches: int
    tokens: int  # of a sample
    seed: int
    is_written: bool  # by the model
    has_experts: bool
    stages: tuple[Stage, ...] = CALIBRATING

    @property
    def samples(self) -> int:
        return self.batches * BATCH

    @property
    def taught(self) -> int:
        """Count the batches that are not held out."""
        return self.batches - max(self.batches // _HELD_OUT, 1)

    @property
    def fitted(self) -> int:
        return min(self.taught, _FITTED_FOR_EXPERTS if self.has_experts else _FITTED)

    @property
    def measured(self) -> int:
        return min(self.taught, _MEASURED)

    @property
    def distilling_steps(self) -> int:
        return _EPOCHS * self.taught

    def estimates(self, student: Student) -> dict[str, float]:
        """Give each stage's seconds, as multiples of a timed layer, head and search for scales."""
        model, device = student.model, student.model.device
        ids = torch.arange(BATCH * self.tokens).view(BATCH, -1) % student.vocabulary
        shell, middle = model.floats(SHELL), len(model.layers) // 2
        batch, layer = model.begin(shell, ids), model.floats(middle)
        weight = torch.ones(row_chunks(1 << 16, 1024, device)[0].stop, 1024, device=device)
        layers = len(model.layers) * _seconds(lambda: model.advance(middle, layer, batch), device)
        head = BATCH * _seconds(lambda: model.logits(shell, batch.hidden.narrow(-3, 0, 1)), device)
        uploads = len(model.layers) * _seconds(lambda: model.floats(middle), device)
        search = _seconds(lambda: quantize_to(weight, Format(4, 32, False)), device)
        search *= student.weights / weight.numel()
        seconds = {
            Stage.QUANTIZING: 1.5 * search,
            Stage.WRITING: 3 * layers * self.batches * self.is_written,
            Stage.MEASURING: (6 * layers + 7 * head) * self.measured + 2 * search,
            Stage.RESIZING: 1.5 * search,
            Stage.READING: layers * self.batches,
            Stage.WEIGHING: (3 * layers + 6 * head) * self.fitted + 2 * uploads,
            Stage.FITTING: 2 * search + 9 * layers * self.fitted,
            Stage.DISTILLING: (4.5 * layers + 6 * head) * self.distilling_steps,
            Stage.CHECKING: 3 * (layers + 3 * head) * (self.batches - self.taught),
        }
        return {stage: seconds[stage] for stage in self.stages}


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time the second of two runs."""
    for _ in range(2):
        start = time.perf_counter()
        work()
        torch.zeros(1, device=device).item()  # which waits for the device
    return time.perf_counter() - start
