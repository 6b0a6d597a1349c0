"""Time each stage of `blockq quantize --calibrate` on a few random layers of a real shape.

The last column is extrapolated to the real model, and is no measurement.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import ceil
from pathlib import Path
from statistics import linear_regression
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.models import MODELS
from vllm_blockq.api import quantizing
from vllm_blockq.api.flags import SAMPLES, choose_device
from vllm_blockq.calibration import driver, steps
from vllm_blockq.calibration.distilling import Distiller
from vllm_blockq.calibration.layered import memory_of
from vllm_blockq.calibration.schedule import BATCH, Schedule
from vllm_blockq.calibration.writing import Author, samples_at_once
from vllm_blockq.evaluation.windows import WINDOW_TOKENS, within_context

# Each stage's function, and the count that its time is taken to grow with.
STAGES = {
    "Loading": (driver, "load_model", None),
    "Quantizing without calibration": (steps.Steps, "quantize", None),
    "Writing samples": (Author, "write", "rounds"),
    "Running the float model": (steps.Steps, "run_in_float", "batches"),
    "Fitting the head": (steps, "fit_head", None),
    "Weighing tokens": (steps, "sensitivities", "fitted batches"),
    "Fitting layers": (steps.Steps, "fit", "fitted batches"),
    "Distilling": (Distiller, "step", "steps"),
    "Setting up and saving the distiller": (steps.Steps, "distil", None),
    "Checking": (steps, "mean_divergence", "held-out batches"),
    "Storing": (quantizing, "quantize_checkpoint", None),
    "All else": (quantizing, "quantize_model", None),
}
# A first calibration of this shape loads the libraries, which would count against one run alone.
WARM_UP = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
WARM_UP |= {"num_hidden_layers": 1, "max_position_embeddings": 16}


class Meter:
    """Counts each stage's seconds and GPU memory, without those of the stages within it."""

    def __init__(self, device: torch.device) -> None:
        self.seconds, self.peaks = defaultdict(float), defaultdict(float)
        self.rounds = 0
        self._device, self._open, self._since = device, ["Before"], time.perf_counter()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as patches:
            for stage, (owner, name, _) in STAGES.items():
                timed = self._timed(stage, getattr(owner, name))
                patches.enter_context(patch.object(owner, name, timed))
            yield

    def _timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            self._charge()
            self._open.append(stage)
            self.rounds += STAGES[stage][2] == "rounds"
            result = function(*arguments, **keywords)
            self._charge()
            self._open.pop()
            return result

        return timed

    def _charge(self) -> None:
        stage = self._open[-1]
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            peak = torch.cuda.max_memory_allocated(self._device) / 1e9
            self.peaks[stage] = max(self.peaks[stage], peak)
            torch.cuda.reset_peak_memory_stats(self._device)
        now = time.perf_counter()
        self.seconds[stage] += now - self._since
        self._since = now


def random_model(shape: dict[str, Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16)


def measure(shape: dict[str, Any], tokenizer: Any, samples: int, device: torch.device) -> Meter:
    meter = Meter(device)
    with TemporaryDirectory() as scratch, patch.dict("os.environ", BLOCKQ_CACHE_DIR=scratch):
        source, out = Path(scratch, "float"), Path(scratch, "out")
        random_model(shape, device).save_pretrained(source)
        tokenizer.save_pretrained(source)
        with meter.watching():
            quantizing.quantize_model(
                source, out, calibrate=True, calibration_samples=samples, device=device
            )
    return meter


def counts_of(shape: dict[str, Any], samples: int, rounds: int) -> dict[str | None, int]:
    schedule = Schedule(
        samples // BATCH, WINDOW_TOKENS, 0, True, has_experts="num_experts" in shape
    )
    return {
        None: 1,
        "rounds": rounds,
        "batches": schedule.batches,
        "fitted batches": schedule.fitted,
        "steps": schedule.distilling_steps,
        "held-out batches": schedule.batches - schedule.taught,
    }


def extrapolate(values: dict[int, float], layers: int) -> float:
    """Follow the line through several counts of layers. With one, all is charged to its layers."""
    slope, base = linear_regression(
        [0, *values] if len(values) == 1 else [*values],
        [0, *values.values()] if len(values) == 1 else [*values.values()],
    )
    return max(base + slope * layers, *values.values())


def report(
    meters: dict[int, Meter], shape: dict[str, Any], samples: int, device: torch.device
) -> None:
    whole, layers = random_model(shape, torch.device("meta")), shape["num_hidden_layers"]
    tokens = within_context(WINDOW_TOKENS, whole.config)
    real = counts_of(
        shape, SAMPLES, ceil(SAMPLES / samples_at_once(whole, tokens, memory_of(device)))
    )
    heads = [f"{count} layers, {samples} samples" for count in meters]
    print("| Stage |", " | ".join(heads), f"| Scaled by | {layers} layers, {SAMPLES} samples |")
    print("|---|" + "--:|" * len(meters) + "---|--:|")

    def cell(seconds: float, peak: float) -> str:
        return f"{seconds:.2f} s" + (f", {peak:.1f} GB" if device.type == "cuda" else "")

    rows = []
    for stage, (*_, unit) in STAGES.items():
        each = {
            n: m.seconds[stage] / counts_of(shape, samples, m.rounds)[unit]
            for n, m in meters.items()
        }
        peaks = {n: meter.peaks[stage] for n, meter in meters.items()}
        row = [(meter.seconds[stage], meter.peaks[stage]) for meter in meters.values()]
        row.append((extrapolate(each, layers) * real[unit], extrapolate(peaks, layers)))
        *measured, scaled = (cell(*pair) for pair in row)
        factor = f"layers, and {real[unit]} {unit}" if unit else "layers"
        print("|", " | ".join([stage, *measured, factor, scaled]), "|")
        rows.append(row)
    columns = (zip(*column, strict=True) for column in zip(*rows, strict=True))
    *measured, scaled = (cell(sum(seconds), max(peaks)) for seconds, peaks in columns)
    print("|", " | ".join(["Total, and peak", *measured, "", scaled]), "|")
    print(
        "\nThe last column is a straight line in the layers, and its seconds are in proportion to "
        "the count named. A round of writing is taken to last as long whatever its size. Memory is "
        "what PyTorch has allocated, and is scaled by layers alone."
    )
    if len(meters) == 1:
        print("From one count of layers it is too high, as the tables' share is scaled too.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tokenizer", required=True, help="with no more tokens than the model")
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 3])
    parser.add_argument(
        "--samples", type=int, default=68, help="68 are the fewest that fit on as many as 512 do"
    )
    parser.add_argument("--config", type=json.loads, default={}, help="JSON that changes the shape")
    parser.add_argument("--device")
    options = parser.parse_args()
    device, shape = choose_device(options.device), MODELS[options.model] | options.config
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)

    measure(shape | WARM_UP | {"vocab_size": len(tokenizer)}, tokenizer, 16, device)
    meters = {}
    for count in options.layers:
        meter = measure(shape | {"num_hidden_layers": count}, tokenizer, options.samples, device)
        seconds = {stage: round(meter.seconds[stage], 2) for stage in STAGES}
        print(f"{count} layers: {seconds}", flush=True)  # in case the next run is cut short
        meters[count] = meter
    report(meters, shape, options.samples, device)


if __name__ == "__main__":
    main()
