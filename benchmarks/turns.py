"""Most of a benchmark's time goes on compiling the rivals, so its cases do that side by side."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

Timer = Callable[[], Any]


def build_together_and_time_in_turn(
    builders: dict[str, Callable[[], Timer]], dtype: torch.dtype
) -> dict[str, Any]:
    """Run each builder in its own process, and once all are done, their timers one by one."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    spawn, count = multiprocessing.get_context("spawn"), len(builders)
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        turns = (manager.Barrier(count), manager.Lock())
        jobs = {name: pool.submit(_work, build, dtype, *turns) for name, build in builders.items()}
        if errors := [error for job in jobs.values() if (error := job.exception())]:
            raise BaseExceptionGroup("some cases could not be timed", errors)
    return {name: job.result() for name, job in jobs.items()}


def _work(build: Callable[[], Timer], dtype: torch.dtype, all_built: Any, gpu: Any) -> Any:
    try:
        from vllm_layers import one_gpu_engine_state

        with one_gpu_engine_state(dtype):
            timer = build()
            torch.cuda.synchronize()
            all_built.wait()
            with gpu:
                return timer()
    except BaseException:
        all_built.abort()  # or the other processes would wait for ever
        raise
