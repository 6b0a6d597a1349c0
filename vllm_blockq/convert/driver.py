"""Any source to a blockq checkpoint, a tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from blockq_kernels.format import Format
from blockq_kernels.quantizers.matrix import quantize_to
from vllm_blockq.audit import require_finite
from vllm_blockq.checkpoint.folder import CONFIG, INDEX, WEIGHTS, Folder, require_target
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.shard_writer import SHARD_BYTES
from vllm_blockq.checkpoint.writer import Writer
from vllm_blockq.convert.calibrated import Calibrated, Replacements
from vllm_blockq.convert.checkpoint_source import CheckpointSource
from vllm_blockq.convert.output.card import Card
from vllm_blockq.convert.output.staging import output_folder, require_apart, require_free, staged
from vllm_blockq.convert.provenance import origin_of
from vllm_blockq.convert.source import Source, Weight
from vllm_blockq.plan import Plan, check_options, check_patterns, plan
from vllm_blockq.recipe import Recipe


def quantize_checkpoint(
    model: str | Path,
    out: str | Path,
    recipe: Recipe | None = None,
    *,
    base: str | Path | None = None,
    revision: str | None = None,
    device: torch.device | str = "cpu",
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    formats: Plan | None = None,
    calibrated: Calibrated | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Path:
    """Write `model` as a blockq checkpoint, and return `out`.

    An ONNX model needs the `base` that it was exported from, and `revision` is then the base's.
    `formats` replaces the recipe's plan, and what `calibrated` holds is stored as it is. Progress
    counts the source's bytes.
    """
    out, recipe = output_folder(out), recipe or Recipe()
    require_usable(model, out, overwrite)  # before a download
    source = _open_source(model, base, revision, trust_remote_code)
    options = recorded_options(source, recipe, formats)
    formats = formats or plan_conversion(source, recipe)
    quantized = {t: (w, format) for t, w in source.weights.items() if (format := formats[w.name])}
    companions = source.companions()
    for folder in source.folders:
        require_apart(out, folder.path, companions.files.values())

    card = Card()

    def furnish(folder: Path) -> None:
        companions.copy_to(folder)
        card.reserve(folder)

    with staged(out, overwrite, furnish) as new:
        writer, given = Writer(new, shard_bytes), Replacements(calibrated)
        for name, value in source.tensors(last=quantized):
            on_progress(*source.progress)
            if isinstance(value, QuantizedMatrix):
                writer.add_matrix(name.removesuffix(".weight"), value)
            elif name in quantized:
                _add_quantized(writer, source, given, name, value, *quantized[name], device)
            else:
                value = given.tensor(name, value)
                require_finite(name, value)
                writer.add_float(name, value)
            del value  # before the next is read
        given.require_all_used()
        for name in sorted(source.placeholders):
            writer.add_placeholder(name)
        # Only now, as the files that it samples are in the system's cache.
        origin = origin_of(source, calibrated.record if calibrated else None)
        card.write(new, origin, writer.modules)
        writer.finish(source.config, source.tied_table, options, origin, source.cache_scales)
        open_checkpoint(new)  # never publish what we could not open
    on_progress(*source.progress)
    source.report()
    companions.report()
    return out


def require_usable(model: str | Path, out: Path, overwrite: bool) -> None:
    """Refuse a pair of folders that could not be converted, one to the other."""
    if Path(model).is_dir():
        require_apart(out, Path(model))
        for name in (CONFIG, WEIGHTS, INDEX):
            require_target(Path(model, name))
    require_free(out, overwrite)


def plan_conversion(source: Source, recipe: Recipe) -> Plan:
    """Plan a source's float matrices, and refuse options that cannot hold."""
    modules = sorted(source.weights.values(), key=lambda w: w.name != source.tied_table)
    formats = plan(modules, recipe, tied=source.config_ties, has_head=source.has_head)
    if source.is_quantized:
        check_options(recipe, formats)
    check_patterns(recipe, formats, source.modules)
    for weight in source.weights.values():
        if formats[weight.name] and not weight.is_storable:
            raise ValueError(
                f"blockq cannot store the experts in {weight.name}, which are interleaved, have "
                "biases or lie in a way of their own. Leave them in float with --skip."
            )
    return formats


def recorded_options(source: Source, recipe: Recipe, formats: Plan | None) -> dict[str, Any]:
    """Record a recipe only if it tells all the formats."""
    return {} if source.is_quantized or formats else recipe.model_dump()


def _open_source(
    model: str | Path, base: str | Path | None, revision: str | None, trust_remote_code: bool
) -> Source:
    if base is None:
        return CheckpointSource(open_checkpoint(Folder(model, revision)), trust_remote_code)
    from vllm_blockq.convert.onnx.source import OnnxSource  # which needs an extra

    return OnnxSource(model, base, revision, trust_remote_code)


def _add_quantized(
    writer: Writer,
    source: Source,
    given: Replacements,
    tensor: str,
    value: Tensor,
    weight: Weight,
    format: Format,
    device: torch.device | str,
) -> None:
    for name, floats in weight.matrices(value).items():
        if (matrix := given.matrix(name, floats, format)) is None:
            importance = source.importance(name, floats)  # whose errors are about other tensors
            try:
                matrix = quantize_to(floats, format, importance=importance, device=device)
            except ValueError as error:
                raise ValueError(f"{tensor} cannot be quantized: {error}.") from None
        writer.add_matrix(name, matrix)
    if weight.stacked:
        writer.add_placeholder(tensor)
