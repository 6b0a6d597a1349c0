"""Whether a checkpoint was made of these very weights, and not of another fine-tune's."""

import re
from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix, dequantize
from blockq_kernels.bitstream import split_bytes
from blockq_kernels.slicing import take_rows
from vllm_blockq.checkpoint.fingerprint import fingerprint_of, have_same_layout, have_same_values
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.formats.blockq import BlockqCheckpoint

_ROUNDING = 2**-8  # of bfloat16, the coarsest type that a copy of the weights may have
_IN_A_LAYER = re.compile(r"\.\d+\.")
_ROWS = 256  # that are compared of a matrix
_MOST_ASTRAY = 0.001
_SETTINGS = ("hidden_act", "hidden_activation", "activation_function", "rope_theta", "rms_norm_eps")


def require_made_from(checkpoint: BlockqCheckpoint, original: Checkpoint) -> None:
    """Compare the configs, each tensor that both hold, whatever its prefix, and the fingerprint."""
    origin = checkpoint.manifest.origin
    named = f", {origin.source_in_words()}" if origin and origin.source else ""
    differences = _differences(checkpoint, original.folder), _in_fp4(checkpoint, original)
    for difference in chain(*differences):
        raise ValueError(
            f"{checkpoint.folder.name} was not made from {original.folder.name}: {difference}. "
            f"Give --against the model that was quantized{named}."
        )


def _in_fp4(checkpoint: BlockqCheckpoint, original: Checkpoint) -> Iterator[str]:
    """Compare the codes that carry over from FP4, which no fingerprint covers."""
    for name in filter(checkpoint.modules.__contains__, original.modules):
        if not checkpoint.holds(name, original.matrix(name)):
            yield f"their {name} differs"


def _differences(checkpoint: Checkpoint, original: Folder) -> Iterator[str]:
    differs = "their {} differs, as in another fine-tune or revision".format
    origin, configs = checkpoint.manifest.origin, (checkpoint.folder.config, original.config)
    for key in _SETTINGS:
        if len({str(config[key]) for config in configs if key in config}) > 1:
            yield differs(key)
    # Calibration tunes floats and does not take the nearest code, so its tensors prove nothing.
    if not (origin and origin.calibration):
        yield from map(differs, _differing_tensors(checkpoint, original))
    if origin and origin.fingerprint:
        found = fingerprint_of(original)
        if have_same_values(origin.fingerprint, found):
            return
        if have_same_layout(origin.fingerprint, found):
            yield differs("fingerprint")
        elif origin.calibration:
            yield "their fingerprint differs, and so do the names, shapes or types of their tensors"


def _differing_tensors(checkpoint: Checkpoint, original: Folder) -> Iterator[str]:
    # Another tool's conversion records no options. Such tools move scales between a layer's norms
    # and matrices, round norms with 1 added, and do not take the nearest code.
    is_ours = bool(checkpoint.manifest.options)
    floor = torch.finfo(torch.float16).tiny if is_ours else 1
    original = original.renamed(_spelled_as_in(checkpoint))
    for name, header in checkpoint.floats.items():
        other = original.headers.get(name)
        if other and other.shape == header.shape and (is_ours or not _IN_A_LAYER.search(name)):
            ours, theirs = (_sample(each.read(name)) for each in (checkpoint.folder, original))
            is_copy = not is_ours or other.dtype != header.dtype
            if ((ours - theirs).abs() > is_copy * _ROUNDING * (theirs.abs() + floor)).any():
                yield name
    if is_ours:
        yield from _differing_matrices(checkpoint, original)


def _spelled_as_in(checkpoint: Checkpoint) -> Callable[[str], str]:
    names = {*checkpoint.floats, *(f"{module}.weight" for module in checkpoint.manifest.modules)}
    by_tail = {name.partition(".")[2]: name for name in names}

    def spelled(name: str) -> str:
        tail = name.partition(".")[2]
        return name if name in names else tail if tail in names else by_tail.get(name, name)

    return spelled


def _differing_matrices(checkpoint: Checkpoint, original: Folder) -> Iterator[str]:
    """Check the codes too, since a merged adapter changes no float tensor."""
    plain = {
        name: each for name, each in checkpoint.manifest.modules.items() if not each.format.rank
    }
    for name in plain:
        header = original.headers.get(f"{name}.weight")
        shape = plain[name].rows, plain[name].columns
        if header and header.shape in (shape, shape[::-1]):  # GPT-2's are stored transposed
            matrix, weight = checkpoint.matrix(name), original.read(f"{name}.weight")
            if not any(w.shape == shape and _is_rounding_of(matrix, w) for w in (weight, weight.T)):
                yield f"{name}.weight"


def _sample(tensor: Tensor) -> Tensor:
    return (tensor[:_ROWS] if tensor.ndim > 1 else tensor).float()


def _is_rounding_of(matrix: QuantizedMatrix, weight: Tensor) -> bool:
    """Tell whether each weight lies within half a step of its code's value, unless clipped."""
    is_copy = weight.dtype != matrix.scales.dtype
    weight = _sample(weight)
    matrix = take_rows(matrix, torch.arange(len(weight))).to(dtype=torch.float32)
    codes = split_bytes(matrix.codes.flatten(1), matrix.bits)[:, : matrix.columns]
    steps = matrix.scales.abs().repeat_interleave(matrix.block_size, 1)[:, : matrix.columns]
    allowed = 0.501 * steps + is_copy * _ROUNDING * weight.abs()
    is_inside = (codes > 0) & (codes < (1 << matrix.bits) - 1) & (steps > 0)
    astray = is_inside & ((dequantize(matrix) - weight).abs() > allowed)
    return bool(astray.float().mean() <= _MOST_ASTRAY)
