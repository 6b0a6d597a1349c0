"""A float model to the tensors of a calibrated checkpoint."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from math import isfinite
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from vllm_blockq.calibration.budget import Budget
from vllm_blockq.calibration.clock import say
from vllm_blockq.calibration.fitting import float32_products
from vllm_blockq.calibration.journal import Journal, journal_of
from vllm_blockq.calibration.samples import LEAST_VARIETY, cut_samples, read_data, require_variety
from vllm_blockq.calibration.schedule import BATCH, CALIBRATING, CHOOSING, Schedule, Stage
from vllm_blockq.calibration.steps import Steps
from vllm_blockq.calibration.student import Student, Values
from vllm_blockq.calibration.writing import Author
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.origin import CalibrationRecord
from vllm_blockq.convert.architecture import is_causal
from vllm_blockq.convert.calibrated import Calibrated
from vllm_blockq.convert.checkpoint_source import CheckpointSource
from vllm_blockq.convert.driver import plan_conversion, quantize_checkpoint
from vllm_blockq.evaluation.loading import (
    load_model,
    load_tokenizer,
    without_bars,
    without_warnings,
)
from vllm_blockq.evaluation.texts import Text
from vllm_blockq.evaluation.windows import WINDOW_TOKENS, require_known, within_context
from vllm_blockq.modules import Role
from vllm_blockq.plan import Plan
from vllm_blockq.recipe import Recipe


@dataclass(frozen=True)
class Settings:
    data: Path | None  # None is text that the model writes
    samples: int
    seed: int
    size: int | None = None  # in bytes, to choose the formats for


class Calibration:
    """Making one checks the model, the options and the data, and does no work yet."""

    def __init__(
        self,
        model: str,
        recipe: Recipe,
        settings: Settings,
        device: torch.device,
        revision: str | None = None,
        trust_remote_code: bool = False,
        open_folder: Callable[[str, str | None], Folder] = Folder,
    ) -> None:
        text = read_data(settings.data) if settings.data else None  # before a download
        checkpoint = open_checkpoint(open_folder(model, revision))
        self.source = source = CheckpointSource(checkpoint, trust_remote_code)
        _require_float_language_model(source)
        formats = {name: each for name, each in plan_conversion(source, recipe).items() if each}
        if not (widths := {format.bits for format in formats.values()}):
            raise ValueError("The options leave every matrix in float, so none can be calibrated.")
        self._budget = None if settings.size is None else Budget(source, recipe, settings.size)
        self._samples, count, tokens = _samples_for(source, text, settings, trust_remote_code)
        has_experts = any(
            w.role == Role.EXPERT_UP and w.name in formats for w in source.weights.values()
        )
        self._schedule = Schedule(count // BATCH, tokens, settings.seed, text is None, has_experts)
        self._recipe, self._size, self._device = recipe, settings.size, device
        if settings.size:
            widths = {8 * settings.size // source.model.num_parameters()}
        dtype = _dtype_for(source, device, max(widths))
        self._load = partial(load_model, type(source.model), dtype=dtype)
        self._quantize = partial(
            quantize_checkpoint,
            model,
            recipe=recipe,
            revision=revision,
            device=device,
            trust_remote_code=trust_remote_code,
        )

    def choose_formats(self) -> Plan | None:
        """Give the formats that `running` would choose for the size, and stop there."""
        schedule = replace(self._schedule, stages=CHOOSING)
        with self._journal_for(schedule) as journal, _working():
            return self._begin(schedule, journal)[-1]

    @contextmanager
    def running(self) -> Iterator[Calibrated]:
        """Calibrate. Store the result within this, after which its journal is deleted."""
        schedule = replace(self._schedule, stages=tuple(Stage) if self._budget else CALIBRATING)
        with self._journal_for(schedule) as journal:
            with _working():
                steps, batches, plain, formats = self._begin(schedule, journal)
                if formats:
                    del plain
                    resized = steps.quantize(
                        partial(self._quantize, formats=formats), Stage.RESIZING
                    )
                    plain = steps.student.take(resized)
                values, record = _calibrate(steps, schedule, plain, batches)
            yield Calibrated(values, record.model_copy(update={"target_size": self._size}), formats)

    def _journal_for(self, schedule: Schedule) -> AbstractContextManager[Journal]:
        if isinstance(samples := self._samples, Author):
            content = repr(vars(samples))
        else:
            content = hashlib.sha256(samples.numpy().tobytes()).hexdigest()
        folder, given = self.source.checkpoint.folder, sorted(self._recipe.model_fields_set)
        inputs = _digests_of(folder), folder.config, self._recipe, content, schedule
        budget = self._size and (self._size, given)
        return journal_of(
            *inputs, budget, self._device.type, version("vllm-blockq"), torch.__version__
        )

    def _begin(
        self, schedule: Schedule, journal: Journal
    ) -> tuple[Steps, Sequence[torch.Tensor], Values, Plan | None]:
        """Give the batches, the values under the recipe, and the formats that a budget chooses."""
        original = self.source.checkpoint
        steps = Steps(Student(self._load(original), self._device), schedule, journal)
        plain = steps.quantize(self._quantize)
        values = steps.student.take(plain)
        if isinstance(samples := self._samples, Author):
            samples = steps.write(samples, self._load, original, plain)
            require_variety(samples, f"What {original.folder.name} wrote")
        batches = samples.split(BATCH)[: schedule.batches]
        formats = steps.choose_formats(self._budget, batches) if self._budget else None
        return steps, batches, values, formats


def _samples_for(
    source: CheckpointSource, text: Text | None, settings: Settings, trust_remote_code: bool
) -> tuple[torch.Tensor | Author, int, int]:
    """Give the samples or their author, how many they are, and the tokens of each."""
    folder, config = source.checkpoint.folder, source.model.config.get_text_config()
    tokenizer = load_tokenizer(folder, trust_remote_code)
    tokens = within_context(WINDOW_TOKENS, config)
    # transformers makes one up for a folder that has none.
    if len(tokenizer) - len(tokenizer.get_added_vocab()) < LEAST_VARIETY:
        raise ValueError(
            f"{folder.name} has no tokenizer, and calibration needs one. Add its files, or give "
            "quantize_model the `tokenizer` of a model in memory."
        )
    if text is None:
        author = Author(tokenizer, config.vocab_size)
        require_known(max(author.given_tokens(), default=0), tokenizer, config)
        return author, settings.samples, tokens
    samples = cut_samples(text, tokenizer, settings.samples, tokens, settings.seed)
    require_known(int(samples.max()), tokenizer, config)
    require_variety(samples, str(text.path))
    return samples, len(samples), tokens


def _calibrate(
    steps: Steps, schedule: Schedule, plain: Values, batches: Sequence[torch.Tensor]
) -> tuple[Values, CalibrationRecord]:
    examples = steps.run_in_float(batches)
    taught, held_out = examples[: schedule.taught], examples[schedule.taught :]
    fitted, rare = steps.fit(plain, taught[: schedule.fitted])
    distilled = steps.distil(fitted, rare, taught)
    without, *losses = steps.check([plain, fitted, distilled], held_out)
    say(
        f"Held-out KL divergence: {without:.4f} without calibration, {losses[0]:.4f} once fitted, "
        f"and {losses[1]:.4f} once distilled."
    )
    finite = (pair for pair in zip(losses, (fitted, distilled), strict=True) if isfinite(pair[0]))
    loss, best = min(finite, key=itemgetter(0), default=(without, plain))
    if not (kept := loss < without):
        say("Calibration won nothing, so the weights are stored without it.")
    record = CalibrationRecord(
        data="self-written" if schedule.is_written else "user",
        samples=schedule.samples,
        sample_tokens=schedule.tokens,
        seed=schedule.seed,
        kl_without=without,
        kl_with=loss,
        kept=kept,
    )
    return best if kept else plain, record


def _require_float_language_model(source: CheckpointSource) -> None:
    name, model = source.checkpoint.folder.name, source.model
    if source.is_quantized:
        raise ValueError(
            f"{name} is already quantized, and calibration needs the float or FP8 original."
        )
    if not is_causal(model):
        raise ValueError(
            f"Calibration is for causal language models, and {name} is a {type(model).__name__}."
        )


def _digests_of(folder: Folder) -> list[str]:
    """Hash every weight, since work on a model that has changed in one row is of no use."""
    digests = []
    for path in sorted(folder.weight_files):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, xxh3_128).hexdigest())
    return digests


def _dtype_for(source: CheckpointSource, device: torch.device, bits: int) -> torch.dtype:
    """Float16's gradients would vanish. Bfloat16 stands in where codes round far more than it."""
    stored = max(source.checkpoint.floats.values(), key=lambda header: header.nbytes).dtype
    if device.type == "cuda":
        suits = stored == torch.bfloat16 or (stored == torch.float16 and bits <= 4)
        return torch.bfloat16 if suits else torch.float32
    is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if stored == torch.bfloat16 and is_fast else torch.float32


@contextmanager
def _working() -> Iterator[None]:
    with _reproducibly(), without_warnings(), without_bars():
        yield


@contextmanager
def _reproducibly() -> Iterator[None]:
    """PyTorch's strict mode would refuse some scans that are reproducible at our shapes."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or it warns of every product
    memory: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("warn")
    memory.fill_uninitialized_memory = False
    try:
        with torch.inference_mode(False), torch.no_grad(), float32_products(exact=True):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        memory.fill_uninitialized_memory = fills
