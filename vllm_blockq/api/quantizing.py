"""`quantize_model`: from flags to a conversion, with its progress bar."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from vllm_blockq.api.flags import MEGABYTE, SAMPLES, QuantizeFlags, choose_device, parse_flags
from vllm_blockq.api.loaded import IN_MEMORY, as_folder, is_named
from vllm_blockq.api.progress import progress_bar
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.report import Report
from vllm_blockq.checkpoint.unfetched import open_lazily
from vllm_blockq.convert.calibrated import Calibrated
from vllm_blockq.convert.checkpoint_source import CheckpointSource
from vllm_blockq.convert.driver import (
    plan_conversion,
    quantize_checkpoint,
    recorded_options,
    require_usable,
)
from vllm_blockq.convert.forecast import Forecast
from vllm_blockq.convert.output.companions import has_tokenizer
from vllm_blockq.convert.output.staging import output_folder, require_free

if TYPE_CHECKING:
    from vllm_blockq.calibration.driver import Calibration

logger = logging.getLogger(__name__)


def quantize_model(
    model: Any, out_dir: str | Path, *, tokenizer: Any = None, **flags: Any
) -> Path | Report:
    """Write a checkpoint as `blockq quantize` does, with its flags, and return the folder.

    With `dry_run` it returns what `blockq inspect --json` would print of that checkpoint.

    `model` is a folder, a name on the hub, or a loaded transformers model, which is left as it is
    and may come with its `tokenizer`.
    """
    parsed = parse_flags(QuantizeFlags, flags)
    for name, value in (("MODEL", model), ("--base", parsed.base)):
        if value == "":  # as from a variable that is not set
            raise ValueError(f"{name} is an empty string. Name a folder, or a model on the hub.")
    device = choose_device(parsed.device)
    if not is_named(model) and not parsed.dry_run:
        require_free(output_folder(out_dir), parsed.overwrite)  # before it is saved
    with as_folder(model, tokenizer, parsed.revision) as source:
        _check_base(source, parsed.base)
        try:
            if parsed.dry_run:
                return _dry_run(source, parsed, device)
            out = _quantize(source, out_dir, parsed, device)
        except torch.OutOfMemoryError:
            raise ValueError(f"{device} has run out of memory. Pass --device cpu.") from None
    if not has_tokenizer(out):
        name = model if is_named(model) else IN_MEMORY
        logger.warning("blockq: %s has no tokenizer, so serve the result with --tokenizer.", name)
    return out


def _quantize(source: str, out_dir: str | Path, flags: QuantizeFlags, device: torch.device) -> Path:
    with (
        _calibrating(source, out_dir, flags, device) as calibrated,
        progress_bar(f"Quantizing on {device}") as advance,
    ):
        return quantize_checkpoint(
            source,
            out_dir,
            flags.recipe,
            base=flags.base,
            revision=flags.revision,
            device=device,
            shard_bytes=flags.shard_size * MEGABYTE,
            overwrite=flags.overwrite,
            trust_remote_code=flags.trust_remote_code,
            formats=calibrated.formats if calibrated else None,
            calibrated=calibrated,
            on_progress=advance,
        )


def _dry_run(model: str, flags: QuantizeFlags, device: torch.device) -> Report:
    if flags.base:
        raise ValueError("--dry-run reads the headers of safetensors, which an ONNX model lacks.")
    formats = None
    if not _calibrates(flags):
        checkpoint = open_checkpoint(open_lazily(model, flags.revision))
        source = CheckpointSource(checkpoint, flags.trust_remote_code)
    elif flags.target_size is None:
        source = _calibration(model, flags, device, open_lazily).source  # for its checks
    else:
        calibration = _calibration(model, flags, device)
        source, formats = calibration.source, calibration.choose_formats()
    options = recorded_options(source, flags.recipe, formats)
    return Forecast(source).report(formats or plan_conversion(source, flags.recipe), options)


def _calibrating(
    source: str, out_dir: str | Path, flags: QuantizeFlags, device: torch.device
) -> AbstractContextManager[Calibrated | None]:
    if not _calibrates(flags):
        return nullcontext()
    require_usable(source, out := output_folder(out_dir), flags.overwrite)  # before hours of work
    if not os.access(home := next(filter(Path.exists, (out, *out.parents))), os.W_OK):
        raise ValueError(f"{home} cannot be written to.")
    return _calibration(source, flags, device).running()


def _calibrates(flags: QuantizeFlags) -> bool:
    if not flags.calibrate and flags.calibration_data is None and flags.target_size is None:
        if flags.calibration_samples is not None or flags.seed is not None:
            raise ValueError("--calibration-samples and --seed go with --calibrate.")
        return False
    if flags.base:
        raise ValueError("An ONNX model is already quantized. Calibrate its float original.")
    return True


def _calibration(
    model: str,
    flags: QuantizeFlags,
    device: torch.device,
    open_folder: Callable[[str, str | None], Folder] = Folder,
) -> "Calibration":
    from vllm_blockq.calibration.driver import Calibration, Settings

    samples, seed = flags.calibration_samples or SAMPLES, flags.seed or 0
    settings = Settings(flags.calibration_data, samples, seed, flags.target_size)
    return Calibration(
        model, flags.recipe, settings, device, flags.revision, flags.trust_remote_code, open_folder
    )


def _check_base(model: str, base: str | None) -> None:
    """Require `--base` for an ONNX model, and refuse it for any other."""
    folder = Path(model)
    if folder.suffix == ".onnx" and folder.is_file():
        raise ValueError(f"{model} is a file. Name the model's folder.")
    has_graph = any(folder.glob("*.onnx"))
    if base is None:
        if has_graph and not any(folder.glob("model*.safetensors")):
            raise ValueError(
                f"{model} holds an ONNX model. Pass --base with the model that it was exported "
                "from, or with a folder that holds that model's config.json."
            )
    elif not has_graph:
        raise ValueError(f"--base goes with an ONNX model, and {model} is no folder with one.")
    elif find_spec("onnx") is None:
        raise ValueError("Reading ONNX needs an extra: pip install 'vllm-blockq[onnx]'.")
