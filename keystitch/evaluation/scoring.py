"""Every metric for every system, with intervals from a paired bootstrap."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.box import SIMPLE_HEAD
from rich.table import Table

from keystitch.config.tasks import DEFAULT_TASK, TASKS
from keystitch.config.workflow import EvaluateSettings
from keystitch.evaluation import judges, metrics, relation_metrics
from keystitch.evaluation.metrics import Measure, Skipped
from keystitch.evaluation.systems import Answer, System
from keystitch.runtime import console

FORMAT_VERSION = 1
#: A gate's interval is wider than the usual 95%, because a bootstrap understates rare events, such as failed rows.
GATE_CONFIDENCE = 98
_GATE_SAMPLES, _JACKKNIFE_GROUPS = 1000, 20
Compute = Callable[[Sequence[Answer]], Measure | float]


class Metric(NamedTuple):
    label: str
    implementation: str
    compute: Compute
    needs_references: bool = False


_COMMON = {
    "satisfaction": Metric("Satisfied %", "rows that keep the guarantee", metrics.satisfaction),
    "keyword_coverage": Metric("Keywords %", "keywords met", metrics.keyword_coverage),
    "mean_words": Metric("Mean words", "by whitespace", metrics.mean_words),
    "entropy_4": Metric("Entropy-4", "whitespace, nats", metrics.entropy),
    "nist_2": Metric("NIST-2", "NLTK, 13a tokens", functools.partial(metrics.nist, order=2), True),
    "nist_4": Metric("NIST-4", "NLTK, 13a tokens", functools.partial(metrics.nist, order=4), True),
    "bleu_2": Metric("BLEU-2", "sacreBLEU, 13a", functools.partial(metrics.bleu, order=2), True),
    "bleu_4": Metric("BLEU-4", "sacreBLEU, 13a", functools.partial(metrics.bleu, order=4), True),
    "meteor": Metric("METEOR", "NLTK, 13a tokens", metrics.meteor, True),
    "self_bleu": Metric("Self-BLEU", "sacreBLEU, among a row's candidates", metrics.self_bleu),
    "repetition": Metric("Repeats %", "texts with a 4-gram twice", metrics.repetition),
    "well_formed": Metric("Well formed %", "start and end as a sentence", metrics.well_formed),
}


#: Each one's label, and the digits that are shown after the point.
_SPEEDS = {
    "seconds": ("Seconds", 1),
    "cpu_seconds": ("CPU seconds", 1),
    "words_per_second": ("Words a second", 1),
    "cpu_seconds_per_row": ("CPU seconds a row", 3),
    "calls_per_row": ("Server calls a row", 2),
    "prompt_tokens_per_row": ("Tokens in, a row", 0),
    "completion_tokens_per_row": ("Tokens out, a row", 0),
}


def _once(load: Callable[[], Any]) -> Callable[[], Any]:
    """A model that is loaded on first use, and not tried again if it is missing."""

    @functools.cache
    def attempt() -> Any:
        try:
            return load()
        except Skipped as reason:
            return reason

    def get() -> Any:
        if isinstance(attempt(), Skipped):
            raise attempt()
        return attempt()

    return get


def _language_model(name: str | None) -> Compute:
    if name is None:
        raise Skipped("no language model is chosen")
    from keystitch.evaluation.perplexity import Judge

    return Judge(name)


def metrics_of(task: str, settings: EvaluateSettings) -> dict[str, Metric]:
    partial, own = functools.partial, relation_metrics
    fluency = _once(lambda: _language_model(settings.language_model))
    parse = _once(lambda: functools.cache(judges.load(settings.judge)))
    judge = "Stanza" if (settings.judge or "").startswith("stanza:") else "spaCy"
    rouge = "rouge-score, F1, stemmed" + (f", {settings.rouge_bytes} bytes" if settings.rouge_bytes else "")
    known = _COMMON | {
        "perplexity": Metric("Perplexity", settings.language_model or "", lambda rows: fluency()(rows)),
        "uc": Metric("UC %", f"{judge}, any label", lambda rows: own.coverage(rows, parse(), labelled=False)),
        "lc": Metric("LC %", judge, lambda rows: own.coverage(rows, parse(), labelled=True)),
        "relations_met": Metric("Relations met %", "the model's own identifier", own.relations_met),
        "entities_kept": Metric("Entities kept %", "in any letter case", own.entities_kept),
        "bleu_seen": Metric("BLEU-4, seen", "sacreBLEU, 13a", partial(own.bleu_by_category, seen=True), True),
        "bleu_unseen": Metric("BLEU-4, unseen", "sacreBLEU, 13a", partial(own.bleu_by_category, seen=False), True),
        "entity_precision": Metric("Entity precision", "", partial(own.entity_agreement, of_reference=False), True),
        "entity_recall": Metric("Entity recall", "", partial(own.entity_agreement, of_reference=True), True),
        "sari": Metric("SARI", "13a tokens, lower case", own.sari, True),
    }
    for kind in "12L":
        compute = partial(own.rouge, kind=f"rouge{kind}", limit=settings.rouge_bytes)
        known[f"rouge_{kind.lower()}"] = Metric(f"ROUGE-{kind}", rouge, compute, True)
    if TASKS[task].has_relations:
        known["keyword_coverage"] = Metric("Words %", "required words met", metrics.keyword_coverage)
    return {key: known[key] for key in ("satisfaction", *TASKS[task].metrics.split())}


def resample(measure: Measure, samples: int) -> metrics.Statistics:
    """The score on resampled rows. The draws depend only on the number of rows, which pairs them across systems."""
    draws, count = np.random.default_rng(0), len(measure.rows)
    weights = (np.bincount(draws.integers(count, size=count), minlength=count) for _ in range(samples))
    return np.array([measure.score(weight @ measure.rows) for weight in weights])


def interval(samples: metrics.Statistics, confidence: float = 95) -> list[float]:
    """Return the bounds of the middle `confidence` percent."""
    return [float(bound) for bound in np.percentile(samples, [50 - confidence / 2, 50 + confidence / 2])]


def jackknife(compute: Compute, answers: Sequence[Answer], samples: int) -> metrics.Statistics:
    """Stand in for `resample` where a score does not add up over rows, and is too slow to compute a thousand times.

    The score is computed without each of a few groups of rows in turn. Random multiples of those scores' deviations
    then have the jackknife's variance, are distributed as Student's t, and are paired across systems.
    """
    draws, groups = np.random.default_rng(0), min(len(answers), _JACKKNIFE_GROUPS)
    subsets = ([one for row, one in enumerate(answers) if row % groups != group] for group in range(groups))
    scores = np.array([compute(subset) for subset in subsets], float)
    deviations = (scores - scores.mean()) * np.sqrt((groups - 1) / groups)
    tails = np.sqrt((groups - 1) / draws.chisquare(groups - 1, samples))
    return np.array(compute(answers) + draws.standard_normal((samples, groups)) @ deviations * tails)


def _samples(metric: Metric, measure: Measure | float, answers: Sequence[Answer], count: int) -> metrics.Statistics:
    if isinstance(measure, Measure):
        return resample(measure, count)
    return jackknife(metric.compute, answers, count) if len(answers) > 1 else np.full(count, measure)


def _speed(system: System) -> dict[str, float]:
    if not system.summary:
        return {}
    seconds = max(system.summary["seconds"], 1e-9)
    rates = {"rows_per_second": system.summary["rows"] / seconds, "words_per_second": system.summary["words"] / seconds}
    # A server's processor time is not known here.
    costs: Mapping[str, float] = system.summary.get("usage") or {"cpu_seconds": system.summary["cpu_seconds"]}
    rates |= {f"{name}_per_row": cost / system.summary["rows"] for name, cost in costs.items()}
    return {"seconds": seconds, "cpu_seconds": system.summary["cpu_seconds"], **rates}


def evaluate(
    systems: Sequence[System],
    settings: EvaluateSettings,
    task: str | None = None,
    only: Collection[str] | None = None,
    gated: Collection[str] = (),
) -> dict[str, Any]:
    """Scores of `systems` and of their references. Several get 95% intervals, and differences from the first.

    The metrics in `gated` always get those, at `GATE_CONFIDENCE`.
    """
    task = task or systems[0].task
    chosen, references, trivial = metrics_of(task, settings), systems[0].references(), systems[0].trivial(task)
    chosen = {key: metric for key, metric in chosen.items() if only is None or key in only}
    scored = [*systems, *(system for system in (trivial, references) if system and system.answers)]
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
        for number, (key, metric) in enumerate(chosen.items()):
            advance(number / len(chosen), metric.label)
            first, count, confidence = None, settings.bootstrap_samples, 95
            if key in gated:
                count, confidence = max(count, _GATE_SAMPLES), GATE_CONFIDENCE
            for system, result in zip(scored, results, strict=True):
                if system is references and metric.needs_references:
                    continue
                try:
                    measure = metric.compute(system.answers)
                except Skipped as reason:
                    result["skipped"] |= {key: str(reason)} if str(reason) else {}
                    continue
                result["metrics"][key] = measure.value() if isinstance(measure, Measure) else measure
                is_compared = len(systems) > 1 and isinstance(measure, Measure)
                if (is_compared or key in gated) and system is not references:
                    samples = _samples(metric, measure, system.answers, count)
                    result["intervals"][key] = interval(samples, confidence)
                    if system is systems[0]:
                        first = samples
                    elif first is not None and [answer.id for answer in system.answers] == ids[0]:
                        result["differences"][key] = interval(samples - first, confidence)
    return {
        "format_version": FORMAT_VERSION,
        "systems": results[: len(systems)],
        "trivial": results[len(systems)] if trivial and trivial.answers else None,
        "references": results[-1] if references.answers else None,
        "task": task,
        "implementations": {key: metric.implementation or None for key, metric in chosen.items()},
    }


def cell(result: dict[str, Any], key: str) -> str:
    if key not in result["metrics"]:
        return "skipped" if key in result["skipped"] else ""
    text = f"{result['metrics'][key]:.2f}"
    low, high = result["intervals"].get(key, (0, 0))
    least, most = result["differences"].get(key, (0, 0))
    return text + (f" ±{(high - low) / 2:.2f}" if high > low else "") + ("*" if least > 0 or most < 0 else "")


def _labels(evaluation: dict[str, Any]) -> dict[str, str]:
    chosen = metrics_of(evaluation.get("task", DEFAULT_TASK), EvaluateSettings())
    return {key: metric.label for key, metric in chosen.items()}


def notes(evaluation: dict[str, Any]) -> list[str]:
    systems, labels = evaluation["systems"], _labels(evaluation)
    lines = [f"{labels[key]} skipped: {why}" for system in systems for key, why in system["skipped"].items()]
    if len(systems) > 1:
        lines.append(
            f"± is half a 95% bootstrap interval. * differs from {systems[0]['name']} in the paired bootstrap."
        )
    return list(dict.fromkeys([*lines, *evaluation.get("notes", ())]))


def grid(evaluation: dict[str, Any]) -> list[list[str]]:
    """The paper's tables 2 and 5 as one, with a column per system."""
    results = [*evaluation["systems"], *filter(None, [evaluation.get("trivial"), evaluation["references"]])]
    rows = [["", *(result["name"] for result in results), "Measured by"]]
    rows.append(["Rows (failed)", *(f"{result['rows']} ({result['failed']})" for result in results), ""])
    for key, label in _labels(evaluation).items():
        if any(cells := [cell(result, key) for result in results]):
            rows.append([label, *cells, evaluation["implementations"][key] or ""])
    for key, (label, digits) in _SPEEDS.items():
        if any(key in result["speed"] for result in results):
            speeds = (f"{result['speed'][key]:.{digits}f}" if key in result["speed"] else "" for result in results)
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
