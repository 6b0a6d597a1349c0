"""What a tool stores for quantized activations. The scales of an FP8 KV cache are kept."""

import math
import re

from vllm_blockq.checkpoint.folder import Folder

_OF_ACTIVATIONS = re.compile(
    r"\.([qkv]|kv|prob|prob_output|output)_(scale|zero_point)$"
    r"|[._](input_(scale|zero_point|global_scale|scale_ub)|activation_scale)$"
    r"|\.(act_scales|w_bf16_to_fp8_scale)$"  # AutoRound's, whose `scales` include the second
)
# The tools hang them on the attention, or on one of its projections.
_OF_CACHE = (
    re.compile(r"(?P<attention>.+?)(\.[qkv]+_proj)?\.(?P<kinds>[qkv]|kv)_scale"),
    re.compile(r"(?P<attention>.+)\.(?P<kinds>[qkv])_proj\.output_scale"),
)


class ActivationScales:
    def __init__(self, folder: Folder, has_fp8_cache: bool) -> None:
        self.tensors = list(filter(_OF_ACTIVATIONS.search, folder.headers))
        self.of_cache: dict[str, float] = {}  # by compressed-tensors' names, which vLLM maps
        self.dropped: list[str] = []
        for tensor in self.tensors:
            match = next(filter(None, (each.fullmatch(tensor) for each in _OF_CACHE)), None)
            if match and has_fp8_cache:
                names = (f"{match['attention']}.{kind}_scale" for kind in match["kinds"])
                self.of_cache |= dict.fromkeys(names, _one_scale(folder, tensor))
            else:
                self.dropped.append(tensor)


def _one_scale(folder: Folder, tensor: str) -> float:
    """Take the largest of the heads' scales, which clips none of them."""
    scale = max(folder.read(tensor).float().flatten().tolist(), default=0.0)
    if not 0 < scale < math.inf:
        raise ValueError(f"its {tensor} is {scale}, and must be positive and finite")
    return float(scale)
