"""`blockq eval`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from vllm_blockq.cli.devices import DeviceName


def evaluate(
    path: Annotated[str, Argument(help="A blockq checkpoint: a folder, or a name on the hub.")],
    against: Annotated[str, Option(metavar="MODEL", help="The model that it was made of.")],
    text: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help='UTF-8 text, or JSON Lines of {"messages": ...} or {"text": ...}.  '
            "[default: a short built-in text]",
        ),
    ] = None,
    windows: Annotated[int, Option(min=1, help="Score at most this many times 512 tokens.")] = 8,
    activation_bits: Annotated[
        int, Option(metavar="8|16", help="With 8, measure a busy server that has that option.")
    ] = 16,
    max_kl: Annotated[
        float | None, Option(metavar="X", help="Exit with status 1 if the mean KL is over X.")
    ] = None,
    breakdown: Annotated[
        bool, Option("--breakdown", help="Measure what each layer, and each kind, loses.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the breakdown: .png, .svg or .pdf.")
    ] = None,
    revision: Annotated[str | None, Option(help="PATH's branch, tag or commit.")] = None,
    against_revision: Annotated[str | None, Option(help="MODEL's branch, tag or commit.")] = None,
    device: DeviceName = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own Python code, if it has to.")
    ] = False,
) -> None:
    """Measure KL divergence, top-1 agreement and perplexity against the float model."""
    flags = dict(locals())  # by their names in `EvalFlags`
    del flags["path"], flags["against"], flags["as_json"]

    from vllm_blockq.api.evaluating import run_evaluation
    from vllm_blockq.api.flags import EvalFlags, parse_flags

    show = _print_json if as_json else _print_words
    run_evaluation(path, against, parse_flags(EvalFlags, flags), on_report=show)


def _print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2))


def _print_words(report: Mapping[str, Any]) -> None:
    interval = "none, as it takes two or more {interval_over}"
    if report["kl_divergence_interval"]:
        interval = (
            "{kl_divergence_interval[0]:.4f} to {kl_divergence_interval[1]:.4f}, "
            "over {interval_count:,} {interval_over}"
        )
    lines = (
        "KL divergence    {kl_divergence:z.4f}",
        "95% interval     " + interval,
        "Worst tokens     {kl_divergence_p99:.4f} at the 99th percentile, "
        "{kl_divergence_max:.4f} at most",
        "Top-1 agreement  {top1_agreement:.1%}",
        "Perplexity       {perplexity:.2f}, against {float_perplexity:.2f} in float",
        "Scored           {scored}",
        "Tokens           {tokens:,}, in {dtype} on {device}"
        + ", with 8-bit activations" * (report["activation_bits"] == 8),
    )
    print("\n".join(lines).format_map(report))
    for part in ("kind", "layer"):
        if losses := report.get(f"kl_divergence_by_{part}"):
            print(f"\nKL divergence with only this {part} quantized")
            width = max(map(len, losses))
            for name, loss in losses.items():
                print(f"  {name:{width}}  {loss:z.5f}")
