"""FP4 codes, and how a packed matrix holds their scales. `cuda/e2m1.cuh` decodes both.

A code is a sign and three bits of magnitude. MXFP4's scales are powers of two. NVFP4's are E4M3,
under a global scale that each row has a copy of, so that any rows can be stacked.

Packed, both are one byte: bits 7 to 14 of a float16, under a float32 scale for the row. That has
no sign and needs no subnormals, so a shift and a mask make it a 16-bit float of either type.
"""

import torch
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SIGN = 8
BLOCK_SIZES = {"mxfp4": 32, "nvfp4": 16}  # as they are stored
SCALE_TYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}  # likewise

_SPARE_BITS = 7
_TOP = 2.0**15  # float16's last binade, where a row's largest scale goes
_E4M3_TOP = 2.0**8
_SHORTFALL = 2.0**-14  # of a code, which the kernels read as the smallest float16s
_LEAST = 2.0**-9  # below which a float16 weight is no longer exact


def values_of(codes: Tensor) -> Tensor:
    """As float32."""
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


def narrow_scales(scales: Tensor, global_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each block's byte, and each row's scale.

    A byte is 0 where the scale is under 2**-24 of its row's largest, which no float32 sum would
    show. The caller makes those blocks' codes 0.
    """
    wide = scales.float()
    if global_scales is None:
        peaks = wide.amax(1).clamp_(min=torch.finfo(torch.float32).tiny * 2)
        exact = torch.frexp(wide).mantissa % 0.5 == 0
    else:
        peaks = torch.full_like(global_scales, _E4M3_TOP)
        exact = wide.to(SCALE_TYPES["nvfp4"]).float() == wide
    if not (exact & (wide >= 0)).all():
        raise ValueError("FP4 scales must be powers of two, or E4M3 for NVFP4, and not negative")
    lifted = (wide / peaks[:, None]).mul_(_TOP)
    narrow = (lifted.where(lifted >= _LEAST, 0).half().view(torch.int16) >> _SPARE_BITS).byte()
    return narrow, (peaks if global_scales is None else peaks * global_scales) / (_TOP * _SHORTFALL)


def widen_scales(narrow: Tensor, row_scales: Tensor, kind: str) -> tuple[Tensor, Tensor | None]:
    """The inverse of `narrow_scales`, in float32."""
    shares = (narrow.short() << _SPARE_BITS).view(torch.float16).float().div_(_TOP)
    peaks = row_scales * (_TOP * _SHORTFALL)
    if kind == "mxfp4":
        return shares.mul_(peaks[:, None]), None
    return shares.mul_(_E4M3_TOP), peaks.div_(_E4M3_TOP)
