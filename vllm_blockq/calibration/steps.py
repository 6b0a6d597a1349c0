"""The stages of one calibration, in order. Each takes up what the journal has of it."""

import gc
import time
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_blockq.calibration.budget import Budget
from vllm_blockq.calibration.clock import Clock, say
from vllm_blockq.calibration.distilling import Distiller, Example, mean_divergence
from vllm_blockq.calibration.fitting import LayerFit, fit_head
from vllm_blockq.calibration.harm import HarmMeter
from vllm_blockq.calibration.journal import Journal
from vllm_blockq.calibration.layered import SHELL, memory_of
from vllm_blockq.calibration.samples import openings_in
from vllm_blockq.calibration.schedule import ROUND, Schedule, Stage
from vllm_blockq.calibration.sensitivity import sensitivities
from vllm_blockq.calibration.student import Student, Values
from vllm_blockq.calibration.writing import Author, samples_at_once
from vllm_blockq.checkpoint.folder import CONFIG
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.plan import Plan

# Shares of a GPU's memory: for a float model that writes, and for what distilling keeps there.
_WRITER_SHARE, _RESIDENT_SHARE = 0.7, 0.4
_WEIGHING_SHARE = 0.125  # for the inputs of all layers, which wait for their gradients
_MEASURING_SHARE = 0.25  # likewise
_SAVE_SECONDS = 120


class Steps:
    def __init__(self, student: Student, schedule: Schedule, journal: Journal) -> None:
        self.student, self._model = student, student.model
        self._schedule, self._journal = schedule, journal
        self._model.require_faithful(torch.arange(16).view(2, 8) % student.vocabulary)
        self._clock = Clock(schedule.estimates(student))
        text = "that the model writes" if schedule.is_written else "of your data"
        work = ["chooses each module's format"] * (Stage.MEASURING in schedule.stages)
        if Stage.FITTING in schedule.stages:
            layers = len(self._model.layers)
            work.append(f"fits {layers} layers in turn, distils their scales and checks the result")
        say(
            f"Calibrating on {self._model.device}, with {schedule.samples:,} samples of "
            f"{schedule.tokens} tokens {text}. It {', '.join(work)}, in about "
            f"{self._clock.left()}. After a stop, the same command goes on from {journal.path}."
        )

    def quantize(
        self, write_to: Callable[[Path], object], stage: Stage = Stage.QUANTIZING
    ) -> Checkpoint:
        """Store the model without calibration. That gives the formats, and the result to beat."""
        folder = self._journal.path / ("plain" if stage is Stage.QUANTIZING else "resized")
        for _ in self._clock.count(stage, 1, (folder / CONFIG).exists()):
            write_to(folder)
        return open_checkpoint(folder)

    def write(
        self,
        author: Author,
        load: Callable[[Checkpoint], Any],
        original: Checkpoint,
        packed: Checkpoint,
    ) -> Tensor:
        """Writing needs all layers for every token, so a model that does not fit writes packed.

        So does one in FP8, which would be decoded for each token.
        """
        schedule, journal, memory = self._schedule, self._journal, memory_of(self._model.device)
        fits = self.student.weights * self.student.dtype.itemsize < _WRITER_SHARE * memory
        source = original if fits and not original.folder.decoders else packed
        writer = cache(lambda: load(source).to(self._model.device))
        size = journal.once("round", lambda: samples_at_once(writer(), schedule.tokens, memory))
        rounds = torch.arange(schedule.samples).split(size)
        chance = torch.Generator().manual_seed(schedule.seed)
        seeds = torch.randint(1 << 62, (len(rounds),), generator=chance).tolist()

        def write(number: int) -> Tensor:
            return author.write(writer(), rounds[number].tolist(), schedule.tokens, seeds[number])

        samples = torch.cat(self._in_rounds(Stage.WRITING, len(rounds), write))
        writer.cache_clear()
        gc.collect()  # or a cycle of references could keep the writer on the device
        return samples

    def choose_formats(self, budget: Budget, ids: Sequence[Tensor]) -> Plan:
        """Measure on as many batches as leave room on the device, for every layer's inputs."""
        model = self._model
        each = model.begin(model.floats(SHELL), ids[0]).hidden.nbytes * (len(model.layers) + 2)
        count = min(self._schedule.measured, _MEASURING_SHARE * memory_of(model.device) / each)
        meter, measured = HarmMeter(self.student, budget.candidates), ids[: max(int(count), 1)]
        (harms,) = self._in_rounds(Stage.MEASURING, 1, lambda _: meter.measure(measured))
        return budget.spend(harms)

    def run_in_float(self, ids: Sequence[Tensor]) -> list[Example]:
        rounds = [ids[start : start + ROUND] for start in range(0, len(ids), ROUND)]
        run = partial(self._model.last_hidden, self._model.floats)
        results = self._in_rounds(Stage.READING, len(rounds), lambda number: run(rounds[number]))
        return list(map(Example, ids, (hidden for result in results for hidden in result)))

    def fit(self, plain: Values, examples: Sequence[Example]) -> tuple[Values, list[str]]:
        """Fit the head, and then the layers in order. Also gives the modules of rare experts."""
        student, model, journal, rare = self.student, self._model, self._journal, list[str]()
        targets = [example.target for example in examples]
        values = {**plain, **journal.once("head", partial(fit_head, student, plain, targets))}
        ids = [example.ids for example in examples]
        ids += openings_in(ids)
        weights = self._weigh(ids, batch_bytes=targets[0].nbytes)
        quantized, original = (
            [model.begin(shell, each) for each in ids]
            for shell in (student.tensors(SHELL, values), model.floats(SHELL))
        )

        def advance(number: int) -> None:
            fitted, seldom_used = journal.read(steps[number])
            values.update(fitted)
            rare.extend(seldom_used)
            ours, theirs = student.tensors(number, values), model.floats(number)
            quantized[:] = [model.advance(number, ours, batch) for batch in quantized]
            original[:] = [model.advance(number, theirs, batch) for batch in original]

        steps = [f"layer-{number}" for number in range(len(model.layers))]
        for number in range(done := sum(map(journal.has, steps))):
            advance(number)
        for number in self._clock.count(Stage.FITTING, len(steps), done):
            layer = LayerFit(student, number, quantized, original)
            journal.write(steps[number], (layer.run(plain, weights), layer.rare))
            advance(number)
        return values, rare

    def distil(self, values: Values, rare: Collection[str], examples: Sequence[Example]) -> Values:
        """Rare experts and an untied embedding stay: most of their gradients would be noise."""
        journal, device, total = self._journal, self._model.device, self._schedule.distilling_steps
        is_resident = Distiller.bytes_for(values) < _RESIDENT_SHARE * memory_of(device)
        home = device if is_resident else torch.device("cpu")
        distiller = Distiller(self.student, values, {*rare, *self.student.lookups()}, home)
        done, saved = 0, time.monotonic()
        if journal.has("distiller"):
            done, state = journal.read("distiller")
            distiller.restore(state)
        for step in self._clock.count(Stage.DISTILLING, total, done):
            # Backward, so that it starts on samples that the fit has not seen.
            distiller.step(examples[-1 - step % len(examples)], progress=(step + 0.5) / total)
            if time.monotonic() - saved > _SAVE_SECONDS or step + 1 == total:
                journal.write("distiller", (step + 1, distiller.state()))
                saved = time.monotonic()
        return distiller.values()

    def check(self, candidates: Sequence[Values], examples: Sequence[Example]) -> list[float]:
        numbers = self._clock.count(Stage.CHECKING, len(candidates))
        return [mean_divergence(self.student, candidates[number], examples) for number in numbers]

    def _weigh(self, ids: Sequence[Tensor], batch_bytes: int) -> list[dict[str, Tensor]]:
        """On a GPU, batches share each layer's uploads. No result depends on how many do."""
        model, at_once, ready = self._model, 1, dict[int, dict[str, Tensor]]()
        if model.device.type != "cpu":
            each = batch_bytes * (len(model.layers) + 2)
            at_once = max(int(_WEIGHING_SHARE * memory_of(model.device) / each), 1)

        def weigh(number: int) -> dict[str, Tensor]:
            if number not in ready:
                numbers = range(len(ids))[number : number + at_once]
                found = sensitivities(self.student, [ids[n] for n in numbers], numbers)
                ready.update(zip(numbers, found, strict=True))
            return ready.pop(number)

        return self._in_rounds(Stage.WEIGHING, len(ids), weigh)

    def _in_rounds(self, stage: Stage, count: int, run: Callable[[int], Any]) -> list[Any]:
        steps = [f"{stage.name.lower()}-{number}" for number in range(count)]
        for number in self._clock.count(stage, count, sum(map(self._journal.has, steps))):
            self._journal.write(steps[number], run(number))
        return [self._journal.read(step) for step in steps]
