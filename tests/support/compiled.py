"""Compile a model as on Hopper, but for the CPU: compiled.py FOLDER IMPLEMENTATION [BITS TYPE].

This has a process to itself, as the Transformers backend alters transformers' classes to do so.
"""

import json
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}

import torch
from vllm import EngineArgs
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

sys.path.append(str(Path(__file__).parents[1]))
from support.hopper import as_on_hopper, run_prompt


def configure(folder, implementation, activation_bits, dtype):
    arguments = {"quantization": "blockq", "skip_tokenizer_init": True, "max_model_len": 64}
    arguments |= {"model_impl": implementation, "dtype": dtype}
    arguments["hf_overrides"] = {"blockq": {"activation_bits": activation_bits}}
    with patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        config = EngineArgs(folder, **arguments).create_engine_config()
    # The CPU platform turns these off.
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    config.compilation_config.ir_enable_torch_wrap = True
    config.compilation_config.compile_sizes = []
    config.compilation_config.set_splitting_ops_for_v1(config.parallel_config.all2all_backend)
    return config


@torch.inference_mode()
@patch.object(FixFunctionalizationPass, "__call__", lambda *_: None)  # it looks up CUDA operators
def main(folder, implementation, activation_bits=16, dtype="float16"):
    config = configure(folder, implementation, int(activation_bits), dtype)
    with set_current_vllm_config(config), as_on_hopper():
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend="gloo")
        initialize_model_parallel()
        run = partial(run_prompt, get_model(vllm_config=config), config)
        run(32)
        with torch.profiler.profile() as profile:
            compiled = [run(tokens) for tokens in (1, 7)]
        eager = [run(tokens, skip_compiled=True) for tokens in (1, 7)]
    result = {"compiled": torch.cat(compiled).tolist(), "eager": torch.cat(eager).tolist()}
    result["calls"] = Counter(event.name for event in profile.events())
    Path(folder, "result").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
