"""Every metric for every system, with intervals from a paired bootstrap."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.box import SIMPLE_HEAD
from rich.table import Table

from keystitch import console
from keystitch.evaluation import metrics
from keystitch.evaluation.metrics import Measure, Skipped
from keystitch.evaluation.systems import Answer, System
from keystitch.settings import EvaluateSettings

FORMAT_VERSION = 1
Compute = Callable[[Sequence[Answer]], Measure | float]


class Metric(NamedTuple):
    label: str
    implementation: str
    compute: Compute | None
    needs_references: bool = False


METRICS = {
    "satisfaction": Metric("Satisfied %", "rows that keep the guarantee", metrics.satisfaction),
    "keyword_coverage": Metric("Keywords %", "keywords met", metrics.keyword_coverage),
    "mean_words": Metric("Mean words", "by whitespace", metrics.mean_words),
    "entropy_4": Metric("Entropy-4", "whitespace, nats", metrics.entropy),
    "nist_2": Metric("NIST-2", "NLTK, 13a tokens", functools.partial(metrics.nist, order=2), True),
    "nist_4": Metric("NIST-4", "NLTK, 13a tokens", functools.partial(metrics.nist, order=4), True),
    "bleu_2": Metric("BLEU-2", "sacreBLEU, 13a", functools.partial(metrics.bleu, order=2), True),
    "bleu_4": Metric("BLEU-4", "sacreBLEU, 13a", functools.partial(metrics.bleu, order=4), True),
    "meteor": Metric("METEOR", "NLTK, 13a tokens", metrics.meteor, True),
    "perplexity": Metric("Perplexity", "", None),
    "repetition": Metric("Repeats %", "texts with a 4-gram twice", metrics.repetition),
    "well_formed": Metric("Well formed %", "start and end as a sentence", metrics.well_formed),
}


def _perplexity(name: str | None) -> Compute:
    try:
        if name is None:
            raise Skipped("no language model is chosen")
        from keystitch.evaluation.perplexity import Judge

        return Judge(name)
    except Skipped as error:
        reason = str(error)

    def skip(answers: Sequence[Answer]) -> float:
        raise Skipped(reason)

    return skip


def resample(measure: Measure, samples: int) -> metrics.Statistics:
    """The score on resampled rows. The draws depend only on the number of rows, which pairs them across systems."""
    draws, count = np.random.default_rng(0), len(measure.rows)
    weights = (np.bincount(draws.integers(count, size=count), minlength=count) for _ in range(samples))
    return np.array([measure.score(weight @ measure.rows) for weight in weights])


def _interval(samples: metrics.Statistics) -> list[float]:
    return [float(bound) for bound in np.percentile(samples, [2.5, 97.5])]


def _speed(system: System) -> dict[str, float]:
    if not system.summary:
        return {}
    seconds = max(system.summary["seconds"], 1e-9)
    rates = {f"{name}_per_second": system.summary[name] / seconds for name in ("rows", "words")}
    return {"seconds": seconds, "cpu_seconds": system.summary["cpu_seconds"], **rates}


def evaluate(systems: Sequence[System], settings: EvaluateSettings) -> dict[str, Any]:
    """Scores of `systems` and of their references. Several get 95% intervals, and differences from the first."""
    references = systems[0].references()
    scored = [*systems, references] if references.answers else list(systems)
    ids = [[answer.id for answer in system.answers] for system in systems]
    if unpaired := [system.name for system, own in zip(systems, ids, strict=True) if own != ids[0]]:
        console.warn(f"{unpaired[0]} answers other requests than {systems[0].name}, so no difference is tested")
    results: list[dict[str, Any]] = [
        {
            "name": system.name,
            "rows": len(system.answers),
            "failed": sum(answer.text is None for answer in system.answers),
            **{part: {} for part in ("metrics", "skipped", "intervals", "differences")},
            "speed": _speed(system),
        }
        for system in scored
    ]
    with console.progress("evaluate") as advance:
        for number, (key, metric) in enumerate(METRICS.items()):
            advance(number / len(METRICS), metric.label)
            compute, first = metric.compute or _perplexity(settings.language_model), None
            for system, result in zip(scored, results, strict=True):
                if system is references and metric.needs_references:
                    continue
                try:
                    measure = compute(system.answers)
                except Skipped as reason:
                    result["skipped"][key] = str(reason)
                    continue
                result["metrics"][key] = measure.value() if isinstance(measure, Measure) else measure
                if len(systems) > 1 and isinstance(measure, Measure) and system is not references:
                    samples = resample(measure, settings.bootstrap_samples)
                    result["intervals"][key] = _interval(samples)
                    if system is systems[0]:
                        first = samples
                    elif first is not None and system.name not in unpaired:
                        result["differences"][key] = _interval(samples - first)
    implementations = {key: metric.implementation or settings.language_model for key, metric in METRICS.items()}
    return {
        "format_version": FORMAT_VERSION,
        "systems": results[: len(systems)],
        "references": results[-1] if references.answers else None,
        "implementations": implementations,
    }


def cell(result: dict[str, Any], key: str) -> str:
    if key not in result["metrics"]:
        return "skipped" if key in result["skipped"] else ""
    text = f"{result['metrics'][key]:.2f}"
    low, high = result["intervals"].get(key, (0, 0))
    least, most = result["differences"].get(key, (0, 0))
    return text + (f" ±{(high - low) / 2:.2f}" if high > low else "") + ("*" if least > 0 or most < 0 else "")


def notes(evaluation: dict[str, Any]) -> list[str]:
    systems = evaluation["systems"]
    lines = [f"{METRICS[key].label} skipped: {why}" for system in systems for key, why in system["skipped"].items()]
    if len(systems) > 1:
        lines.append(
            f"± is half a 95% bootstrap interval. * differs from {systems[0]['name']} in the paired bootstrap."
        )
    return list(dict.fromkeys(lines))


def grid(evaluation: dict[str, Any]) -> list[list[str]]:
    """The paper's tables 2 and 5 as one, with a column per system."""
    results = [*evaluation["systems"], *filter(None, [evaluation["references"]])]
    rows = [["", *(result["name"] for result in results), "Measured by"]]
    rows.append(["Rows (failed)", *(f"{result['rows']} ({result['failed']})" for result in results), ""])
    for key, metric in METRICS.items():
        rows.append(
            [metric.label, *(cell(result, key) for result in results), evaluation["implementations"][key] or ""]
        )
    for key, label in (("seconds", "Seconds"), ("cpu_seconds", "CPU seconds"), ("words_per_second", "Words a second")):
        if any(result["speed"] for result in results):
            speeds = (f"{result['speed'][key]:.1f}" if result["speed"] else "" for result in results)
            rows.append([label, *speeds, "generating, less start-up"])
    return rows


def show(evaluation: dict[str, Any]) -> None:
    header, *rows = grid(evaluation)
    table = Table(box=SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        is_last = index == len(header) - 1
        table.add_column(
            name,
            justify="right" if index and not is_last else "left",
            style="dim" if is_last else None,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*row)
    console.results().print(table)
    for note in notes(evaluation):
        console.results().print(note, soft_wrap=True)
