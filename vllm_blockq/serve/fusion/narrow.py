"""The narrow projection of a linear attention layer runs beside the wide one, on another stream.

vLLM 0.36 has the means, and uses them only for a float layer, as some of its quantized GEMMs share
a workspace. Ours have none.
"""

import torch
from torch import nn
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.utils.torch_utils import aux_stream

from vllm_blockq.serve.layers.packed import PackedMethod, method_of

NAME = "narrow projections"


def candidates(model: nn.Module, engine: VllmConfig) -> list[nn.Module]:
    mixers = (module for module in model.modules() if hasattr(module, "_ba_stream"))
    return [each for each in mixers if isinstance(method_of(each.in_proj_ba), PackedMethod)]


def obstacle(engine: VllmConfig) -> str | None:
    if engine.compilation_config.mode != CompilationMode.NONE:
        return "under a compiler"
    if engine.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        return "without CUDA graphs"  # vLLM forks the stream only as it captures one
    return "with microbatches" if engine.parallel_config.use_ubatching else None


def fuse(mixer: nn.Module, model: nn.Module, engine: VllmConfig) -> bool:
    vars(mixer).update(_ba_stream=aux_stream(), _ba_events=(torch.cuda.Event(), torch.cuda.Event()))
    return True
