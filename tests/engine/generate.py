"""Run an engine on token ids, in a process of its own: generate.py JOB.json RESULT.json."""

import json
import logging
import os
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from vllm import LLM, SamplingParams


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def note_peak_while_loading(result):
    """vLLM resets the peak once the model is loaded, so read it as blockq logs its summary."""

    def note(record):
        result["peak_bytes_while_loading"] = torch.cuda.max_memory_allocated()
        return True

    logging.getLogger("vllm.blockq").addFilter(note)


def main(job_path, result_path):
    job, result = json.loads(Path(job_path).read_text()), {}
    note_peak_while_loading(result)
    llm = LLM(**job["engine"])
    sampling = SamplingParams(
        temperature=0,
        max_tokens=job["tokens"],
        ignore_eos=True,
        logprobs=job["top"],
        prompt_logprobs=job["top"],
    )
    result |= {"weight_bytes": llm.apply_model(weight_bytes)[0], "sequences": [], "logprobs": []}
    result["top"] = []  # for each scored token, the log-probabilities of the likeliest by id
    prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
    for reply in llm.generate(prompts, sampling, use_tqdm=False):
        ids = [*reply.prompt_token_ids, *reply.outputs[0].token_ids]
        scores = [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        result["sequences"].append(ids)
        result["logprobs"].append([s[i].logprob for i, s in zip(ids[1:], scores, strict=True)])
        result["top"] += [[s[i].logprob for i in sorted(s)] for s in scores]
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
