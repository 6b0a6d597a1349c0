"""Starting a small engine on a folder, through generate.py."""

import json

import torch

from engine.checks import ROOT, assert_compiled_and_captured_on_a_gpu, run_python
from plugin.checkpoints import VOCABULARY

# A CPU engine is traced like a GPU's, but spared the minutes that generating code would take.
TRACED = {"mode": 2, "backend": "eager"}
CAPTURED = {"cudagraph_capture_sizes": [1, 4, 32]}


def generate(folder, prompts, tokens, top=0, **arguments):
    engine = {
        "model": str(folder),
        "quantization": "blockq",
        "skip_tokenizer_init": True,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_logprobs": top,
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 1 << 28,
        "gpu_memory_utilization": 0.05,
        "compilation_config": CAPTURED if torch.cuda.is_available() else TRACED,
    }
    job, result = folder / "job", folder / "result"
    request = {"prompts": prompts, "tokens": tokens, "top": top}
    job.write_text(json.dumps({"engine": engine | arguments, **request}))
    log = run_python(ROOT / "tests/engine/generate.py", job, result)
    if not arguments.get("enforce_eager"):
        assert_compiled_and_captured_on_a_gpu(log)
    return json.loads(result.read_text()) | {"log": log}


def random_prompts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in (3, 20, 150)]
