"""Finding weights that are missing, not finite, or too large for their type.

vLLM does not look for missing weights in a quantized model. So each float weight starts out
filled with a NaN of our own, and wherever that survives loading, the checkpoint gave nothing.
"""

import math
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix, dequantize
from blockq_kernels.slicing import take_rows

_MARK = -3  # as the bits of any float type, a NaN that no arithmetic produces
_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Where infinity means something: an additive mask, or an open bound of Gemma 4's clipped layers.
_OPEN_BELOW = re.compile(r"([._]|^)(mask|masked_bias|min)$")
_OPEN_ABOVE = re.compile(r"([._]|^)max$")


def is_auditable(weight: Tensor) -> bool:
    """Scalars are left out: they have defaults, and a clipping bound may be infinite."""
    is_float = weight.is_floating_point() and weight.element_size() in _INTEGER_OF_SIZE
    return is_float and weight.numel() > 1 and not weight.is_meta


def mark_unloaded(weight: Tensor) -> None:
    """Only the first call on a weight has an effect."""
    if is_auditable(weight) and not was_marked(weight):
        _bits(weight).fill_(_MARK)
        vars(weight)["blockq_marked"] = True


def marking_first(weight_loader: Callable[..., Any]) -> Callable[..., Any]:
    """For a weight that has no memory to mark until vLLM is about to load it."""

    @wraps(weight_loader)
    def mark_then_load(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        mark_unloaded(param)
        return weight_loader(param, *args, **kwargs)

    return mark_then_load


def was_marked(weight: Tensor) -> bool:
    return "blockq_marked" in vars(weight)


def is_finite(weight: Tensor) -> bool:
    # The extremes show any NaN or infinity, with no scratch tensor of the weight's size.
    return bool(torch.stack(weight.detach().aminmax()).isfinite().all())


def require_loaded(name: str, weight: Tensor) -> None:
    if is_finite(weight):
        return
    unloaded = _bits(weight) == _MARK
    if unloaded.any():
        refuse_missing(name if unloaded.all() else f"part of {name}")
    _refuse_values(f"blockq found NaN or infinity in {name}", weight.dtype)


def require_finite(name: str, tensor: Tensor) -> None:
    """For a tensor that is stored as it is, which may be no weight."""
    if not tensor.is_floating_point() or not tensor.numel():
        return
    if tensor.itemsize == 1:  # PyTorch cannot compare 8-bit floats
        tensor = tensor.bfloat16()
    least, most = map(float, tensor.detach().aminmax())  # which need no copy, and pass a NaN on
    if (
        math.isnan(least)
        or (least == -math.inf and not _OPEN_BELOW.search(name))
        or (most == math.inf and not _OPEN_ABOVE.search(name))
    ):
        _refuse_values(f"{name} holds NaN or infinite values", tensor.dtype)


def require_in_range(name: str, matrix: QuantizedMatrix) -> None:
    """For a matrix that has been cast to the type which it will be decoded to."""
    dtype = matrix.scales.dtype
    for factor, values in vars(matrix.correction).items() if matrix.correction else ():
        require_loaded(f"{name}.correction_{factor}", values)
    # No step, of integers or of FP4, is over 2**bits.
    safe_scale = torch.finfo(dtype).max / 2**matrix.bits
    peaks = matrix.scales.abs().amax(1).float()
    if matrix.global_scales is not None:
        require_loaded(f"{name}.global_scale", matrix.global_scales)
        peaks *= matrix.global_scales
    if peaks.max() <= safe_scale:
        return
    require_loaded(f"{name}.scales", matrix.scales)
    suspects = (peaks > safe_scale).nonzero().flatten()
    if not all(is_finite(dequantize(take_rows(matrix, rows))) for rows in suspects.split(1024)):
        _refuse_values(f"{name}.scales gives infinite weights", dtype)


def _refuse_values(finding: str, dtype: torch.dtype) -> NoReturn:
    advice = "Repair the checkpoint or download it again"
    if dtype == torch.float16:
        advice += "; if its values are beyond float16's range, pass --dtype bfloat16"
    raise ValueError(f"{finding}. {advice}.")


def refuse_missing(name: str) -> NoReturn:
    raise ValueError(
        f"The checkpoint is missing {name}. Check that all its files are present and match "
        "config.json, or download it again."
    )


def refuse_extra(tensor: str) -> NoReturn:
    raise ValueError(
        f"The checkpoint stores {tensor}, and the model has no place for it. Check that "
        "config.json matches the weights."
    )


def _bits(weight: Tensor) -> Tensor:
    return weight.detach().view(_INTEGER_OF_SIZE[weight.element_size()])
