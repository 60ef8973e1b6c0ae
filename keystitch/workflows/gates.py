"""Whether a challenger may replace the champion."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.config.workflow import Gate, RetrainSettings
from keystitch.errors import UsageError, suggestion

#: By held-out set, then by model, then by metric.
Scores = Mapping[str, Mapping[str, Mapping[str, float]]]
#: Below this, a bootstrap's interval is itself too narrow to trust.
_FEW_ROWS = 30


class Evidence(NamedTuple):
    """Of one held-out set, on which both models were scored."""

    rows: int
    intervals: Mapping[str, Sequence[float]]
    """By metric: 95% of the paired bootstrap's changes."""


def of(recipe: Recipe, known: Sequence[str]) -> tuple[Gate, ...]:
    """The recipe's gates, checked against the metrics that its task has."""
    if recipe.retrain.gates is None:
        quality = TASKS[recipe.task].gate_metric
        return Gate(metric="satisfaction", min_change=0), Gate(metric=quality, min_change=-0.5)
    for gate in recipe.retrain.gates:
        if gate.metric not in known:
            raise UsageError(
                f"retrain.gates: {recipe.task} has no metric {gate.metric!r}. {suggestion(gate.metric, known)}"
            )
    return recipe.retrain.gates


def _verdict(gate: Gate, new: float | None, old: float | None, *, has_champion: bool) -> tuple[bool, str]:
    if new is None or (old is None and has_champion):
        return False, "could not be measured"
    change = None if old is None else new - old
    limits = [
        (new, gate.at_least, 1, "at least"),
        (new, gate.at_most, -1, "at most"),
        (change, gate.min_change, 1, "a change of at least"),
        (change, gate.max_change, -1, "a change of at most"),
    ]
    stated = [
        (sign * (value - limit) >= -1e-9, f"{words} {limit:g}")
        for value, limit, sign, words in limits
        if value is not None and limit is not None
    ]
    against = "" if old is None else f" against the champion's {old:.2f}"
    needs = f"; needs {' and '.join(words for _, words in stated)}" if stated else "; no champion to compare with"
    return all(holds for holds, _ in stated), f"is {new:.2f}{against}{needs}"


def _with_evidence(outcome: dict[str, Any], gate: Gate, name: str, evidence: Evidence) -> dict[str, Any]:
    """It never changes the verdict."""
    limits = [limit for limit in (gate.min_change, gate.max_change) if limit is not None]
    if not limits:
        return outcome
    outcome, is_unsure = outcome | {"rows": evidence.rows}, evidence.rows < _FEW_ROWS
    if interval := evidence.intervals.get(gate.metric):
        low, high = outcome["interval"] = list(interval)
        outcome["reason"] += f"; the change's 95% interval on {evidence.rows} rows is [{low:.2f}, {high:.2f}]"
        is_unsure = is_unsure or any(low < limit < high for limit in limits)
    if is_unsure:
        outcome["warning"] = f"the {name} set's {evidence.rows} rows are too few to tell whether {gate.metric} passes"
    return outcome


def enough_rows(settings: RetrainSettings, evidence: Mapping[str, Evidence]) -> list[dict[str, Any]]:
    """A further outcome, if there is a champion and the recipe sets a least number of rows."""
    rows, least = sum(one.rows for one in evidence.values()), min(settings.min_rows, settings.held_out_rows)
    reason = f"{rows} rows are held out; needs at least {least} (retrain.min_rows)"
    return [{"passed": rows >= least, "reason": reason}] if evidence and least else []


def apply(
    gates: Sequence[Gate], scores: Scores, evidence: Mapping[str, Evidence] | None = None
) -> list[dict[str, Any]]:
    """Each gate's outcome on each held-out set that it names and that has rows."""
    outcomes = []
    for gate in gates:
        for name, models in scores.items():
            if gate.held_out in (name, "both"):
                new, old = (models.get(model, {}).get(gate.metric) for model in ("challenger", "champion"))
                passed, why = _verdict(gate, new, old, has_champion="champion" in models)
                outcome = {"passed": passed, "reason": f"{gate.metric} on the {name} set {why}"}
                outcomes.append(_with_evidence(outcome, gate, name, evidence[name]) if evidence else outcome)
    return outcomes
