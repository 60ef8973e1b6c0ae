"""BLEU against training time. It reads outputs of `keystitch generate` or `keystitch run`, which name their models."""

import argparse
from collections import defaultdict
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from keystitch.evaluation import metrics, scoring
from keystitch.evaluation.systems import read_system
from keystitch.models import bundle

_SAMPLES = 1000


class Point(NamedTuple):
    minutes: float
    sentences: int
    bleu: float
    margin: float
    """Half of a 95% bootstrap interval."""
    words: float


class Curve(NamedTuple):
    base: str
    has_datastore: bool


def measure(output: str, rows: int | None) -> tuple[Curve, Point]:
    system = read_system(output)
    assert system.summary, f"{output} is no folder of shards"
    model, answers = bundle.read_description(system.summary["model"]), system.answers[:rows]
    base = model["base"]["name"].rpartition("/")[2] if "base" in model else "All weights trained"
    curve = Curve(base, "datastore" in model and system.summary["job"]["decode"]["datastore_weight"] > 0)
    bleu = metrics.bleu(answers, 4)
    low, high = scoring.interval(scoring.resample(bleu, _SAMPLES))
    words = metrics.mean_words(answers).value()
    trained = model["training"]
    return curve, Point(trained["cpu_seconds"] / 60, trained["pairs"], bleu.value(), (high - low) / 2, words)


def plot(curves: dict[Curve, list[Point]], path: str) -> None:
    figure = Figure(figsize=(7, 4))
    axes, bases = figure.subplots(), sorted({curve.base for curve in curves})
    for (base, has_datastore), points in curves.items():
        minutes, _, bleus, margins, _ = zip(*points, strict=True)
        label, style = (f"{base}, with a datastore", "o-") if has_datastore else (base, "s--")
        axes.errorbar(minutes, bleus, margins, fmt=style, color=f"C{bases.index(base)}", label=label, elinewidth=0.5)
    axes.set(xscale="log", xlabel="CPU minutes of training", ylabel="BLEU-4")
    ticks = sorted({round(point.minutes) for points in curves.values() for point in points})
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, bbox_inches="tight", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outputs", nargs="+", help="folders of shards, for the same requests")
    parser.add_argument("--rows", type=int, help="score only the first so many")
    parser.add_argument("--plot", help="a picture to write, such as docs/learning-curve.png")
    options = parser.parse_args()
    curves: dict[Curve, list[Point]] = defaultdict(list)
    for curve, point in sorted(measure(output, options.rows) for output in options.outputs):
        curves[curve].append(point)
        print(
            f"{curve.base:<16}{'datastore' * curve.has_datastore:<11}{point.minutes:4.0f} min {point.sentences:7,} "
            f"sentences  BLEU-4 {point.bleu:.2f} ±{point.margin:.2f}  {point.words:.1f} words"
        )
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
