"""`blockq inspect`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from vllm_blockq.checkpoint.origin import Origin

Report = dict[str, Any]
_UNWRAPPED = 1000  # columns, for output that goes to a file


def inspect(
    path: Annotated[str, Argument(help="A quantized model: a folder, or a name on the hub.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every module.")] = False,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
) -> None:
    """Show each module's format and bytes. Every tensor of a blockq checkpoint is verified."""
    from vllm_blockq.checkpoint.folder import Folder
    from vllm_blockq.checkpoint.formats import open_checkpoint
    from vllm_blockq.checkpoint.manifest import METHOD
    from vllm_blockq.checkpoint.report import describe

    checkpoint = open_checkpoint(Folder(path, revision))
    if checkpoint.method is None:
        raise ValueError(
            f"{path} is not a blockq checkpoint: its config.json has no quantization_config. "
            "Make one with `blockq quantize`."
        )
    if checkpoint.method == METHOD:  # no other format has checksums
        checkpoint.verify()
    report = describe(checkpoint)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)


def print_report(report: Report) -> None:
    from vllm_blockq.checkpoint.origin import Origin

    _print_table(report)
    if report["origin"]:
        print(_origin_in_words(Origin(**report["origin"])))
    if count := len(report["cache_scales"]):
        print(f"It has {count} scales for an FP8 KV cache.")
    print(summary_of(report))


def summary_of(report: Report) -> str:
    tie = "tied, and stored once" if report["tied"] else "not tied"
    return (
        f"{report['weights']:,} weights take {report['bytes'] / 1e6:.1f} MB, "
        f"{report['bits_per_weight']:.2f} bits a weight. The table is {tie}."
    )


def _origin_in_words(origin: "Origin") -> str:
    maker = f"blockq {origin.blockq_version or 'of an unknown version'}"
    weights = f", whose fingerprint is {origin.fingerprint}" if origin.fingerprint else ""
    calibration = origin.calibration.in_words() if origin.calibration else "none."
    return f"Made by {maker} from {origin.source_in_words()}{weights}.\nCalibration: {calibration}"


def _print_table(report: Report) -> None:
    """Print a row for each set of modules that differ only in their numbers."""
    from rich.console import Console
    from rich.table import Column, Table

    from vllm_blockq.checkpoint import ranges

    words = (Column(title, overflow="fold") for title in ("Module", "Shape", "Format"))
    numbers = (Column(title, justify="right") for title in ("Count", "Bytes each", "Bits"))
    table = Table(*words, *numbers, box=None, pad_edge=False)
    for entries in (report["modules"], report["floats"]):
        cells = {entry["name"]: _cells(entry) for entry in entries}
        for names, (shape, format, *size) in ranges.fold(cells).items():
            table.add_row(names, shape, format, str(ranges.count(names)), *size)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    console.print(table)


def _cells(entry: Report) -> tuple[str, ...]:
    format = entry["dtype"]
    if "bits" in entry:
        is_integer = entry["kind"] == "int"
        format = f"{entry['bits']} bits" if is_integer else entry["kind"].upper()
        format += f", block {entry['block_size']}"
        format += ", symmetric" if entry["symmetric"] and is_integer else ""
        format += f", rank {entry['rank']}" if entry["rank"] else ""
        format += ", reordered" if entry["column_order"] else ""
    shape = " x ".join(map(str, entry["shape"]))
    return shape, format, f"{entry['bytes']:,}", f"{entry['bits_per_weight']:.2f}"
