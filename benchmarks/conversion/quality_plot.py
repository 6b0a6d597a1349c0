"""Draw docs/plots/quality.png from the measured points in quality.csv beside it."""

import csv
from pathlib import Path

from benchmarks.common import plots

POINTS = Path(__file__).parents[2] / "docs" / "plots" / "quality.csv"
SETUP = "SmolLM2-135M-Instruct on WikiText-2. A hollow point loses to a smaller one of its method."


def main() -> None:
    points = list(csv.DictReader(POINTS.read_text().splitlines()))
    plots.quality(points, SETUP).savefig(POINTS.with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    main()
