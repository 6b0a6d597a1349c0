"""`blockq quantize`."""

import json
from collections import Counter
from typing import Annotated, Any

from typer import Argument, Option

from vllm_blockq.cli.devices import DeviceName


def quantize(
    model: Annotated[str, Argument(help="A model: a folder, or a name on the hub.")],
    out_dir: Annotated[str, Argument(help="The folder to write the checkpoint to.")],
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="For an ONNX model: the model whose config.json it has."),
    ] = None,
    bits: Annotated[int | None, Option(help="2, 3, 4, 5, 6 or 8.  [default: 4]")] = None,
    block_size: Annotated[
        int | None, Option(help="Weights that share a scale: 16 to 256.  [default: 32]")
    ] = None,
    symmetric: Annotated[bool, Option(help="Store no zero points.")] = False,
    embedding_bits: Annotated[
        int | None,
        Option(help="For the embedding and the head; 16 is float.  [default: bits, at least 4]"),
    ] = None,
    embedding_rank: Annotated[
        int | None, Option(help="Of a head's or tied table's correction; 0 is none.  [default: 8]")
    ] = None,
    skip: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Modules to leave in float. Repeatable.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option(metavar="JSON", help='Such as \'{"*.down_proj": {"bits": 8}}\'. Repeatable.'),
    ] = None,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Lose far less, by fitting to text that the model writes.")
    ] = False,
    calibration_data: Annotated[
        str | None, Option(metavar="FILE", help="Calibrate on this text, or JSON Lines of chats.")
    ] = None,
    calibration_samples: Annotated[
        int | None, Option(metavar="N", help="Of 512 tokens each: 16 to 16,384.  [default: 512]")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For the samples.  [default: 0]")] = None,
    target_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Such as 18GB: choose each module's format, and calibrate."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the formats and their bytes, and write nothing.")
    ] = False,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    device: DeviceName = None,
    shard_size: Annotated[int, Option(min=1, metavar="MB", help="Of each output file.")] = 500,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a blockq checkpoint in OUT_DIR.")
    ] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own Python code, if it has to.")
    ] = False,
) -> None:
    """Quantize a float model, or convert another tool's, into a checkpoint."""
    flags = dict(locals())  # by their names in `quantize_model`
    flags["overrides"] = _merged(overrides or [])

    from vllm_blockq.api.quantizing import quantize_model
    from vllm_blockq.checkpoint.formats import open_checkpoint
    from vllm_blockq.checkpoint.report import describe
    from vllm_blockq.cli.inspect import print_report, summary_of

    if isinstance(result := quantize_model(**flags), dict):
        print_report(result)
    else:
        print(f"Wrote {result}. {summary_of(describe(open_checkpoint(result)))}")


def _merged(overrides: list[str]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for text in overrides:
        try:
            patterns = json.loads(text, object_pairs_hook=_unrepeated)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"--overrides {text!r} is not valid JSON: {error}.") from None
        if not isinstance(patterns, dict):
            raise ValueError(f"--overrides {text!r} is not a JSON object of patterns.")
        merged = _unrepeated([*merged.items(), *patterns.items()])
    return merged


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key: JSON would keep the last, and order must never matter."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"--overrides gives {key!r} twice.")
    return dict(pairs)
