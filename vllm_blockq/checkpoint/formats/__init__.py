"""One reader for every checkpoint: `open_checkpoint`. docs/formats.md lists what it accepts."""

from pathlib import Path
from typing import Any

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats import (
    autoround,
    awq,
    blockq,
    compressed_tensors,
    gptq,
    modelopt,
    mxfp4,
    olive,
    plain_fp8,
)
from vllm_blockq.checkpoint.formats.base import Checkpoint, SourceFormat
from vllm_blockq.checkpoint.formats.settings import carrying_over, method_of, settings_in
from vllm_blockq.checkpoint.manifest import METHOD

# Other tools' formats, by their `quant_method`.
SOURCE_FORMATS: dict[str, type[SourceFormat]] = {
    "gptq": gptq.Gptq,
    "awq": awq.Awq,
    "auto-round": autoround.AutoRound,
    "intel/auto-round": autoround.AutoRound,
    "compressed-tensors": compressed_tensors.CompressedTensors,
    "olive": olive.Olive,
    "fp8": plain_fp8.PlainFp8,
    "fbgemm_fp8": plain_fp8.PlainFp8,
    "mxfp8": plain_fp8.PlainFp8,
    "modelopt": modelopt.ModelOpt,
    "mxfp4": mxfp4.Mxfp4,
}
_USE_ORIGINAL = "Use the float or FP8 original."
_ADVICE = {
    "bitsandbytes": (
        "Its NF4 and outlier columns are no blocks of integers. Use the model that it was made "
        "from, or save it from transformers after model.dequantize()."
    ),
}


def open_checkpoint(model: Folder | str | Path) -> Checkpoint:
    """Open a float, blockq or foreign checkpoint, and check its headers against its settings."""
    folder = model if isinstance(model, Folder) else Folder(model)
    if (settings := settings_in(folder)) is None:
        return Checkpoint(folder)
    if (method := method_of(settings)) == METHOD:
        return blockq.BlockqCheckpoint(folder)
    return source_format(settings).open(folder, method)


def source_format(settings: Any) -> SourceFormat:
    """Parse another tool's `quantization_config`, and refuse what does not carry over."""
    method = method_of(settings)
    if method not in SOURCE_FORMATS:
        raise ValueError(
            f"The checkpoint is already quantized with {method or 'another method'}, and blockq "
            f"takes over only {', '.join(SOURCE_FORMATS)}. {_ADVICE.get(method, _USE_ORIGINAL)}"
        )
    with carrying_over(f"this {method} checkpoint"):
        try:
            return SOURCE_FORMATS[method](settings)
        except KeyError as error:
            raise ValueError(f"its quantization_config lacks {error}") from None
