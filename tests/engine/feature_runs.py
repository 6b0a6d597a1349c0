"""Engines for the feature and fusion tests, in their own process: feature_runs.py FOLDER RUN.

Each result is written as soon as it is known, so that a late failure does not hide the others.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from vllm import LLM, PoolingParams, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.sampling_params import StructuredOutputsParams

TOKENS = 48


@contextmanager
def engine(job, model, **arguments):
    # vLLM would start an interpreter to inspect each architecture, at half a minute a time.
    with patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        llm = LLM(**job["engine"] | {"model": model, "disable_log_stats": False} | arguments)
    yield llm
    llm.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()
    torch.compiler.reset()


def continued(llm, prompts, adapters=None, prompt_logprobs=0):
    sampling = SamplingParams(
        temperature=0,
        max_tokens=TOKENS,
        ignore_eos=True,
        logprobs=1,
        prompt_logprobs=prompt_logprobs,
    )
    prompts = [{"prompt_token_ids": ids} for ids in prompts]
    replies = llm.generate(prompts, sampling, lora_request=adapters, use_tqdm=False)
    return [described(reply) for reply in replies]


def described(reply):
    (output,) = reply.outputs
    ids = [*reply.prompt_token_ids, *output.token_ids]
    scores = [*(reply.prompt_logprobs or [])[1:], *output.logprobs]
    logprobs = [s[i].logprob for i, s in zip(ids[-len(scores) :], scores, strict=True)]
    best = [max(each.logprob for each in score.values()) for score in output.logprobs]
    return {"ids": ids, "logprobs": logprobs, "best": best, "cached": reply.num_cached_tokens}


def draft_counts(llm):
    counters = {metric.name: metric for metric in llm.get_metrics()}
    kinds = "draft", "accepted"
    return {kind: counters[f"vllm:spec_decode_num_{kind}_tokens"].value for kind in kinds}


def everything(job):
    """One engine with all the features that go together."""
    prompts = job["prompts"]
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    settings = {
        "enable_lora": True,
        "max_loras": 3,  # on a CPU, a request with no adapter gets the last, which must be empty
        "max_lora_rank": 8,
        # With the head among its targets, vLLM cannot score a prompt, in float either.
        "lora_target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
        "speculative_config": ngram | {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": 64,
        "enable_sleep_mode": torch.cuda.is_available(),
        "skip_tokenizer_init": False,
    }
    with engine(job, "model", **settings) as llm:
        yield "plain", continued(llm, prompts)
        yield "ngram", draft_counts(llm)
        yield "cached", continued(llm, prompts, prompt_logprobs=None)

        names = "first", "second", "on_table"
        first, second, on_table = (LoRARequest(n, i, n) for i, n in enumerate(names, 1))
        try:
            llm.llm_engine.add_lora(on_table)
        except ValueError as error:
            yield "refusal", str(error)
        mixed = continued(llm, [p for p in prompts for _ in range(3)], [first, second, None] * 3)
        yield "adapters", {"first": mixed[0::3], "second": mixed[1::3], "none": mixed[2::3]}

        pattern = StructuredOutputsParams(regex=job["pattern"])
        sampling = SamplingParams(seed=0, max_tokens=TOKENS, structured_outputs=pattern)
        replies = llm.generate(["a", "The code is", "10 20 30"], sampling, use_tqdm=False)
        yield "structured", [reply.outputs[0].text for reply in replies]

        llm.sleep(level=1)  # which a CPU ignores
        llm.wake_up()
        yield "woken", continued(llm, prompts)

        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights", kwargs={"weights_path": "trained"})
        llm.wake_up(tags=["kv_cache"])
        yield "reloaded", continued(llm, prompts)


def int8(job):
    settings = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "dtype": "float16"}
    settings["lora_target_modules"] = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    options = {"blockq": {"activation_bits": 8}}
    with engine(job, job["dense"], hf_overrides=options, **settings) as llm:
        yield "dense", continued(llm, job["long_prompts"])
        yield "adapter", continued(llm, job["long_prompts"], LoRARequest("first", 1, "first"))
    with engine(job, job["experts"], hf_overrides=options, dtype="float16") as llm:
        yield "experts", continued(llm, job["long_prompts"])


def stored_reloads(job):
    with engine(job, job["old"], enable_sleep_mode=torch.cuda.is_available()) as llm:
        try:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": job["damaged"]})
        except ValueError as error:
            yield "refusal", str(error)
        yield "old", continued(llm, job["prompts"])

        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights", kwargs={"weights_path": job["new"]})
        llm.wake_up(tags=["kv_cache"])
        yield "new", continued(llm, job["prompts"])


def drafts(job):
    for kind, draft in job["drafts"].items():
        speculation = {"method": "draft_model", "num_speculative_tokens": 3} | draft
        with engine(job, "model", speculative_config=speculation) as llm:
            yield kind, {"replies": continued(llm, job["prompts"])} | draft_counts(llm)


def fusions(job):
    for fusion in (True, False):
        settings = {"hf_overrides": {"blockq": {"fusion": fusion}}} | job["settings"]
        with engine(job, job["model"], **settings) as llm:
            yield f"first {fusion}", continued(llm, job["requests"])
            yield f"again {fusion}", continued(llm, job["requests"], prompt_logprobs=None)


def pooling(job):
    for name, task in job["poolers"].items():
        with engine(job, name, runner="pooling", skip_tokenizer_init=False) as llm:
            prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
            raw = PoolingParams(use_activation=False)
            replies = llm.encode(prompts, raw, pooling_task=task, use_tqdm=False)
            yield name, [reply.outputs.data.tolist() for reply in replies]


def main(folder, run):
    os.chdir(folder)
    job, results = json.loads(Path("job.json").read_text()), {}
    for name, result in globals()[run](job):
        results[name] = result
        Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
