"""gpt-oss's MXFP4: stacks of experts, as `fp4.py` has them, beside attention and tables in float.

    experts.PROJECTION_blocks  [experts, N, K / 32, 16]
    experts.PROJECTION_scales  [experts, N, K / 32]

Gate and up rows alternate in `gate_up_proj`, and stay so in each expert's module.
"""

import re
from collections import defaultdict

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.foreign import CodeFormat
from vllm_blockq.checkpoint.formats.fp4 import Fp4
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.settings import Settings

_TENSOR = re.compile(r"(?P<stack>.+\.experts\.(gate_up|down)_proj)_(?P<suffix>blocks|scales)")


class Mxfp4(CodeFormat):
    SUFFIXES = ("blocks", "scales")
    floats_follow_recipe = True  # the format has no codes for them

    def __init__(self, settings: Settings) -> None:
        """Its one setting lists the modules in float, which the tensors show too."""

    def modules(self, folder: Folder) -> dict[str, Parts]:
        stacks: dict[str, dict[str, str]] = defaultdict(dict)
        for match in filter(None, map(_TENSOR.fullmatch, folder.headers)):
            stacks[match["stack"]][match["suffix"]] = match[0]
        modules = {}
        for stack, tensors in stacks.items():
            parts, (layer, _, projection) = Parts(folder, stack, tensors), stack.rpartition(".")
            experts, rows = parts.stack_sides()
            for expert in range(experts):
                modules[f"{layer}.{expert}.{projection}"] = parts.of_expert(expert, slice(0, rows))
        return modules

    def reader(self, parts: Parts) -> Fp4:
        return Fp4(*self.SUFFIXES)
