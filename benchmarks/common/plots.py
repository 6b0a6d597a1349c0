"""Draw the benchmarks' results."""

from itertools import cycle
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.common.harness import weight_megabytes

Report = dict[str, Any]
RIVALS = ("marlin", "humming")


def speed_up(linear: Report, moe: Report) -> Figure:
    figure, axes = _new_figure("Speed-up over the faster of Marlin and Humming", linear)
    layers = [by_bits["4"] for by_bits in linear["microseconds"].values()]
    curves = {f"linear layers, mean of {len(layers)} shapes": layers}
    curves |= {f"experts of {model}": [times] for model, times in moe["microseconds"].items()}
    for label, shapes in curves.items():
        ratios = [geometric_mean(_lead(times[n]) for times in shapes) for n in shapes[0]]
        axes.plot([int(tokens) for tokens in shapes[0]], ratios, "o-", label=label)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks([1, 4, 16, 64, 256, 1024, 4096])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="Tokens", ylim=(0, None))
    axes.legend()
    return figure


def bandwidth(linear: Report) -> Figure:
    figure, axes = _new_figure("Weights read at one token", linear)
    sizes = {s: weight_megabytes(s, 4, linear["block_size"]) for s in linear["microseconds"]}
    shapes = sorted(sizes, key=sizes.__getitem__)
    rates = {
        method: [sizes[s] / linear["microseconds"][s]["4"]["1"][method] for s in shapes]
        for method in ("blockq", *RIVALS)
    }
    _grouped_bars(axes, [f"{shape}\n{sizes[shape]:.0f} MB" for shape in shapes], rates)
    limit = linear["peak_terabytes_a_second"]
    axes.axhline(limit, color="black", linewidth=1, label="the card's limit")
    axes.set(ylabel="TB/s", ylim=(0, 1.2 * limit))
    axes.legend(ncols=4, loc="upper center")
    return figure


def engine(report: Report) -> Figure:
    figure, axes = _new_figure("GPU time for a decode step of the whole engine", report)
    engines = report["engines"]
    cases = [(model, batch) for model in engines for batch in engines[model]["blockq"]["gpu_ms"]]
    times = {
        method: [engines[m][method]["gpu_ms"][b] if method in engines[m] else 0 for m, b in cases]
        for method in ("blockq", "vllm-4bit", "bf16")
        if any(method in methods for methods in engines.values())
    }
    _grouped_bars(axes, [f"{model}\nbatch {batch}" for model, batch in cases], times)
    axes.tick_params("x", labelsize=7, rotation=45)
    axes.set(ylabel="Milliseconds")
    axes.legend()
    return figure


def quality(points: list[dict[str, str]], setup: str) -> Figure:
    figure, axes = _new_figure("KL divergence against size", {"setup": setup})
    methods = dict.fromkeys(point["method"] for point in points)
    for method, marker in zip(methods, cycle("osD^vPX")):
        series = sorted((float(p["MB"]), float(p["KL"])) for p in points if p["method"] == method)
        sizes, losses = zip(*series, strict=True)
        # Nobody would choose a point that a smaller one beats, so the line passes it by.
        best = [(size, kl) for n, (size, kl) in enumerate(series) if kl == min(losses[: n + 1])]
        (line,) = axes.plot(*zip(*best, strict=True), marker=marker, markersize=5, label=method)
        axes.plot(sizes, losses, marker, markersize=5, color=line.get_color(), fillstyle="none")
    axes.set(xlabel="MB of tensors", ylabel="KL, in nats a token", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(ncols=2, fontsize=8)
    return figure


def _lead(times: dict[str, float]) -> float:
    return min(times[rival] for rival in RIVALS) / times["blockq"]


def _new_figure(title: str, report: Report) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    figure.suptitle(title)
    axes = figure.add_subplot(axisbelow=True)
    axes.set_title(report["setup"], fontsize=8)
    axes.grid(axis="y", alpha=0.3)
    return figure, axes


def _grouped_bars(axes: Axes, groups: list[str], heights: dict[str, list[float]]) -> None:
    width = 0.8 / len(heights)
    for index, (label, row) in enumerate(heights.items()):
        places = [group - 0.4 + (index + 0.5) * width for group in range(len(groups))]
        axes.bar(places, row, width, label=label)
    axes.set_xticks(range(len(groups)), groups)
