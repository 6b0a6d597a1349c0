"""`evaluate`: from flags to a report."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from vllm_blockq.activations import describe_widths
from vllm_blockq.api.flags import EvalFlags, choose_device, parse_flags
from vllm_blockq.api.loaded import as_folder, is_named
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.blockq import BlockqCheckpoint
from vllm_blockq.convert.output.companions import has_tokenizer
from vllm_blockq.evaluation import chart
from vllm_blockq.evaluation.blame import divergence_with, packed_kinds, packed_layers
from vllm_blockq.evaluation.int8 import use_8_bit_activations
from vllm_blockq.evaluation.loading import without_bars, without_warnings
from vllm_blockq.evaluation.models import Pair, open_original
from vllm_blockq.evaluation.origin import require_made_from
from vllm_blockq.evaluation.scores import logits_of, score
from vllm_blockq.evaluation.texts import Text
from vllm_blockq.evaluation.turns import on_device, predictions
from vllm_blockq.evaluation.windows import (
    SAMPLE,
    Window,
    cut_windows,
    leading,
    read_text,
    what_is_scored,
)

Report = dict[str, Any]
Item = TypeVar("Item")
_BY_LAYER, _BY_KIND = "kl_divergence_by_layer", "kl_divergence_by_kind"


def evaluate(path: str | Path, against: Any, *, tokenizer: Any = None, **flags: Any) -> Report:
    """Measure a checkpoint as `blockq eval` does, with its flags, and return what `--json` prints.

    `against` is a folder, a name on the hub, or a loaded transformers model, which is left as it
    is and may come with its `tokenizer`. Past `max_kl`, the `ValueError` has the `report`.
    """
    return run_evaluation(path, against, parse_flags(EvalFlags, flags), tokenizer)


def run_evaluation(
    path: str | Path,
    against: Any,
    flags: EvalFlags,
    tokenizer: Any = None,
    on_report: Callable[[Report], None] = lambda report: None,
) -> Report:
    """`on_report` gets the report before the plot or the gate can fail."""
    if not is_named(path):
        raise ValueError(
            f"The checkpoint is a folder or a name on the hub, not a {type(path).__name__}."
        )
    if flags.plot:
        chart.check_destination(flags.plot)
    text = read_text(flags.text or SAMPLE, flags.windows)
    device = choose_device(flags.device)
    checkpoint = BlockqCheckpoint(Folder(path, flags.revision))
    if (flags.plot or flags.breakdown) and not checkpoint.manifest.modules:
        raise ValueError(f"{path} has no quantized layer to plot or to break the loss down by.")
    lacks_tokenizer = not is_named(against) and tokenizer is None
    with without_warnings(), as_folder(against, tokenizer, flags.against_revision) as name:
        source = open_original(Folder(name, flags.against_revision))
        pair = Pair(checkpoint, source, flags.trust_remote_code)
        require_made_from(checkpoint, source)
        if lacks_tokenizer and not has_tokenizer(checkpoint.folder.fetch(["*"])):
            raise ValueError(f"{path} has no tokenizer. Pass the loaded model's as tokenizer=.")
        reader = pair.tokenizer(checkpoint.folder if lacks_tokenizer else source.folder)
        windows = cut_windows(text, reader, pair.config, flags.windows)
        try:
            report = _measure(pair, text, windows, flags, device)
        except torch.OutOfMemoryError:
            raise ValueError(f"The model does not fit {device}. Pass --device cpu.") from None
    on_report(report)
    if flags.plot:
        title = f"What each layer of {Path(path).absolute().name} loses"
        chart.draw({"layer": report[_BY_LAYER], "kind": report[_BY_KIND]}, title, flags.plot)
    if flags.max_kl is not None and not report["kl_divergence"] <= flags.max_kl:
        raise TooMuchLoss(report, flags.max_kl)
    return report


class TooMuchLoss(ValueError):
    def __init__(self, report: Report, max_kl: float) -> None:
        super().__init__(report, max_kl)
        self.report, self.max_kl = report, max_kl

    def __str__(self) -> str:
        found = self.report["kl_divergence"]
        return f"The mean KL divergence is {found:.6g}, which is over --max-kl {self.max_kl:g}."


def _measure(
    pair: Pair, text: Text, windows: Sequence[Window], flags: EvalFlags, device: torch.device
) -> Report:
    with without_bars():  # not sooner, since downloads would lose theirs
        quantized, original = pair.load(device)
    if flags.activation_bits == 8:
        with on_device(quantized, device):
            print("blockq:", describe_widths(use_8_bit_activations(quantized)), file=sys.stderr)
    found = predictions(original, quantized, windows, device)
    scores = score(_tracked(found, len(windows), "Comparing"), by_window=text.is_plain)
    dtype = str(original.dtype).removeprefix("torch.")
    report = asdict(scores) | {"windows": len(windows), "device": device.type, "dtype": dtype}
    report |= {"activation_bits": flags.activation_bits} | what_is_scored(text, windows)
    if flags.plot or flags.breakdown:
        report |= _breakdown(quantized, original, leading(windows, pair.config), device)
    return report


def _breakdown(
    quantized: Any, original: Any, windows: Collection[Window], device: torch.device
) -> Report:
    groupings = {_BY_LAYER: packed_layers(quantized), _BY_KIND: packed_kinds(quantized)}
    with on_device(original, device):
        expected = [(window, logits_of(original, window).cpu()) for window in windows]
        return {
            key: {
                group: divergence_with(modules, quantized, original, expected, device)
                for group, modules in _tracked(groups.items(), len(groups), "Part by part")
            }
            for key, groups in groupings.items()
        }


def _tracked(items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    console = Console(stderr=True)
    hidden = not console.is_terminal
    return track(items, description, total, console=console, transient=True, disable=hidden)
