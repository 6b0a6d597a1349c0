"""A float model to the tensors of a calibrated checkpoint."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from math import isfinite
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from vllm_blockq.calibration.clock import say
from vllm_blockq.calibration.fitting import float32_products
from vllm_blockq.calibration.journal import journal_of
from vllm_blockq.calibration.samples import LEAST_VARIETY, cut_samples, read_data, require_variety
from vllm_blockq.calibration.schedule import BATCH, Schedule
from vllm_blockq.calibration.steps import Steps
from vllm_blockq.calibration.student import Student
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
from vllm_blockq.evaluation.windows import WINDOW_TOKENS, require_known, within_context
from vllm_blockq.modules import Role
from vllm_blockq.recipe import Recipe


@dataclass(frozen=True)
class Settings:
    data: Path | None  # None is text that the model writes
    samples: int
    seed: int


@contextmanager
def calibrating(
    model: str | Path,
    recipe: Recipe,
    settings: Settings,
    device: torch.device,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Iterator[Calibrated]:
    """Calibrate a model. Store the result within this, after which its journal is deleted."""
    text = read_data(settings.data) if settings.data else None  # before a download
    source = CheckpointSource(open_checkpoint(folder := Folder(model, revision)), trust_remote_code)
    _require_float_language_model(source)
    formats = {name: each for name, each in plan_conversion(source, recipe).items() if each}
    if not (widths := {format.bits for format in formats.values()}):
        raise ValueError("The options leave every matrix in float, so none can be calibrated.")
    tokenizer = load_tokenizer(folder, trust_remote_code)
    if (
        len(tokenizer) - len(tokenizer.get_added_vocab()) < LEAST_VARIETY
    ):  # transformers makes one up
        raise ValueError(
            f"{folder.name} has no tokenizer, and calibration needs one. Add its files, or give "
            "quantize_model the `tokenizer` of a model in memory."
        )
    config, count = source.model.config.get_text_config(), settings.samples
    tokens = within_context(WINDOW_TOKENS, config)
    samples: torch.Tensor | Author
    if text:
        samples = cut_samples(text, tokenizer, count, tokens, settings.seed)
        require_known(int(samples.max()), tokenizer, config)
        require_variety(samples, str(text.path))
        count, content = len(samples), hashlib.sha256(samples.numpy().tobytes()).hexdigest()
    else:
        samples = Author(tokenizer, config.vocab_size)
        require_known(max(samples.given_tokens(), default=0), tokenizer, config)
        content = repr(vars(samples))
    has_experts = any(
        w.role == Role.EXPERT_UP and w.name in formats for w in source.weights.values()
    )
    schedule = Schedule(count // BATCH, tokens, settings.seed, text is None, has_experts)

    load = partial(load_model, type(source.model), dtype=_dtype_for(source, device, max(widths)))
    quantize = partial(quantize_checkpoint, model, recipe=recipe, revision=revision, device=device)
    inputs = _digests_of(folder), folder.config, recipe, content, schedule, device.type
    with journal_of(*inputs, version("vllm-blockq"), torch.__version__) as journal:
        with _reproducibly(), without_warnings(), without_bars():
            steps = Steps(Student(load(source.checkpoint), device), schedule, journal)
            plain = steps.quantize(partial(quantize, trust_remote_code=trust_remote_code))
            values = steps.student.take(plain)
            if isinstance(samples, Author):
                samples = steps.write(samples, load, source.checkpoint, plain)
                require_variety(samples, f"What {folder.name} wrote")
            calibrated = _calibrate(steps, schedule, values, samples)
        yield calibrated


def _calibrate(
    steps: Steps, schedule: Schedule, plain: dict[str, Any], samples: torch.Tensor
) -> Calibrated:
    examples = steps.run_in_float(samples.split(BATCH)[: schedule.batches])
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
    return Calibrated(best if kept else plain, record)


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
