"""Plain rounding to FP4, for the random weights of a dummy load or a benchmark."""

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels import e2m1
from blockq_kernels.format import Fields, Format
from blockq_kernels.quantizers.search import check_finite


def round_rows(weight: Tensor, format: Format, dtype: torch.dtype) -> Fields:
    """Each block's scale just spans it. NVFP4 gets a global scale for each row."""
    padded = F.pad(weight.float(), (0, -weight.shape[1] % format.block_size))
    blocks, magnitudes = padded.unflatten(1, (-1, format.block_size)), e2m1.MAGNITUDES
    spanning = (blocks.abs().amax(-1) / magnitudes[-1]).clamp_(min=2**-100)
    check_finite(spanning)
    if format.kind == "mxfp4":
        scales, global_scales = spanning.log2().ceil().exp2().to(dtype), None
    else:
        stored = e2m1.SCALE_TYPES[format.kind]
        global_scales = spanning.amax(1) / torch.finfo(stored).max
        scales = (spanning / global_scales[:, None]).to(stored).to(dtype)
        blocks = blocks / global_scales[:, None, None]
    halfway = blocks.new_tensor(magnitudes).unfold(0, 2, 1).mean(1)
    steps = (blocks.abs() / scales[..., None]).nan_to_num_(0).contiguous()
    codes = (torch.bucketize(steps, halfway) + e2m1.SIGN * (blocks < 0)).byte()
    return Fields(codes, scales, torch.zeros_like(scales, dtype=torch.uint8), global_scales)
