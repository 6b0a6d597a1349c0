"""A blockq checkpoint to a folder that runs without blockq."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.blockq import BlockqCheckpoint
from vllm_blockq.convert.output.card import ExportCard
from vllm_blockq.convert.output.companions import Companions, has_tokenizer
from vllm_blockq.convert.output.exports import exported_files, record_export
from vllm_blockq.convert.output.staging import output_folder, require_apart, require_free, staged
from vllm_blockq.export.contents import Contents
from vllm_blockq.export.target import Target

logger = logging.getLogger(__name__)

# Each format has an extra of its own name, which installs these.
_PACKAGES = {
    "onnx": ("onnx", "onnx_ir", "onnxruntime_genai"),
    "compressed-tensors": ("compressed_tensors",),
}


@dataclass(frozen=True)
class Exported:
    folder: Path
    bytes_before: int  # of the checkpoint's tensors
    bytes_after: int
    growth: list[str]
    limits: list[str]


def export_checkpoint(
    path: str | Path,
    out: str | Path,
    format: str,
    *,
    cpu: bool = False,
    revision: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Exported:
    """Write the checkpoint at `path` in another format. Progress counts the checkpoint's bytes.

    With `cpu` the result must also run on a CPU, as one in ONNX always does.
    """
    if path == "":  # as from a variable that is not set
        raise ValueError("PATH is an empty string. Name a folder, or a checkpoint on the hub.")
    if not all(map(find_spec, _PACKAGES[format])):
        raise ValueError(f"--format {format} needs an extra: pip install 'vllm-blockq[{format}]'.")
    out = output_folder(out)
    if Path(path).is_dir():
        require_apart(out, Path(path))
    require_free(out, overwrite, exported_files)  # before a download
    checkpoint = BlockqCheckpoint(Folder(path, revision))
    contents = Contents(checkpoint, trust_remote_code, on_progress)
    target = _target(contents, format, cpu, trust_remote_code)
    companions, card = Companions.of(checkpoint), ExportCard()
    require_apart(out, checkpoint.folder.path, companions.files.values())

    def furnish(folder: Path) -> None:
        companions.copy_to(folder)
        card.reserve(folder)

    with staged(out, overwrite, furnish, exported_files) as new:
        size = target.write(new)
        card.write_for(new, checkpoint.manifest.origin, format, target.library, _sections(target))
        record_export(new)
    on_progress(contents.total_bytes, contents.total_bytes)
    companions.report()
    if not has_tokenizer(out):
        logger.warning("blockq: %s has no tokenizer, so the export has none either.", path)
    return Exported(out, contents.total_bytes, size, target.growth.lines(), target.limits)


def _target(contents: Contents, format: str, cpu: bool, trust_remote_code: bool) -> Target:
    if format == "onnx":
        from vllm_blockq.export.onnx.target import Onnx

        return Onnx(contents, trust_remote_code)
    from vllm_blockq.export.compressed.target import CompressedTensors

    return CompressedTensors(contents, cpu)


def _sections(target: Target) -> str:
    return "\n\n".join(("## Running", target.usage, *target.limits))
