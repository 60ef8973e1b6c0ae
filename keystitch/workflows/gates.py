"""Whether a challenger may replace the champion. It must be shown to pass, so noise promotes nobody."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.config.workflow import Gate, RetrainSettings
from keystitch.errors import UsageError, suggestion
from keystitch.evaluation.scoring import GATE_CONFIDENCE

#: The results of `scoring.evaluate`, by held-out set and then by model.
Results = Mapping[str, Mapping[str, Mapping[str, Any]]]
#: On fewer rows than this, a bootstrap's interval is itself too narrow to trust.
_LEAST_ROWS = 30
_ROUNDING = 1e-9


def of(recipe: Recipe, known: Sequence[str]) -> tuple[Gate, ...]:
    """Return the recipe's gates, checked against the metrics that its task has."""
    if recipe.retrain.gates is None:
        quality = TASKS[recipe.task].gate_metric
        return Gate(metric="satisfaction", min_change=-1), Gate(metric=quality, min_change=-0.5)
    for gate in recipe.retrain.gates:
        if gate.metric not in known:
            raise UsageError(
                f"retrain.gates: {recipe.task} has no metric {gate.metric!r}. {suggestion(gate.metric, known)}"
            )
    return recipe.retrain.gates


def too_few_rows(gates: Sequence[Gate], rows: Mapping[str, int], settings: RetrainSettings) -> str | None:
    """Say why held-out sets of these sizes cannot decide between two models, if they cannot."""
    needed = max(min(settings.min_rows, settings.held_out_rows), _LEAST_ROWS)
    sizes = {**rows, "both": max(rows.values())}
    found = min((sizes[gate.held_out] for gate in gates if gate.held_out in sizes), default=sizes["both"])
    if found >= needed:
        return None
    cure = (
        "Raise retrain.held_out_rows."
        if settings.held_out_rows < needed
        else "Add text, or raise retrain.held_out_share, which applies to text that no model has been trained on."
    )
    lower = f" Or lower retrain.min_rows to {found}." if found >= _LEAST_ROWS else ""
    return f"only {found} rows are held out, and comparing two models takes {needed}. {cure}{lower}"


def _limits(least: float | None, most: float | None) -> tuple[float, float]:
    return -math.inf if least is None else least - _ROUNDING, math.inf if most is None else most + _ROUNDING


def _outcome(gate: Gate, name: str, models: Mapping[str, Mapping[str, Any]], *, decides: bool) -> dict[str, Any]:
    """Where a set `decides`, each whole interval must keep its limits. Any other set can only show a failure."""
    metric, challenger, champion = gate.metric, models["challenger"], models.get("champion")
    reason, score_interval = f"{metric} on the {name} set", challenger["intervals"].get(metric)
    change = challenger["differences"].get(metric)
    if score_interval is None or (champion and change is None):
        return {"passed": False, "reason": f"{reason} could not be measured"}
    score, rows = challenger["metrics"][metric], challenger["rows"]
    reason += f" is {score:.2f}" + (f" against the champion's {champion['metrics'][metric]:.2f}" if champion else "")
    limits = {"at least": gate.at_least, "at most": gate.at_most}
    least, most = _limits(gate.at_least, gate.at_most)
    low, high = score_interval if decides else (score, score)
    passed, whose = least <= low and high <= most, "its"
    if champion and (gate.min_change, gate.max_change) != (None, None):
        limits |= {"a change of at least": gate.min_change, "a change of at most": gate.max_change}
        (least, most), (low, high), whose = _limits(gate.min_change, gate.max_change), change, "the change's"
        passed &= (least <= low and high <= most) if decides else (least <= high and low <= most)
    if not (needs := " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)):
        return {"passed": True, "reason": f"{reason}; no champion to compare with"}
    low, high = interval = score_interval if whose == "its" else change
    reason += f"; needs {needs}; {whose} {GATE_CONFIDENCE}% interval on {rows} rows is [{low:.2f}, {high:.2f}]"
    reason += "" if decides else "; this smaller set can only show a failure"
    return {"passed": passed, "reason": reason, "rows": rows, "interval": interval}


def apply(gates: Sequence[Gate], results: Results) -> list[dict[str, Any]]:
    """Return each gate's outcome on each held-out set that it names. Of two sets, the larger decides."""
    rows = {name: models["challenger"]["rows"] for name, models in results.items()}
    return [
        _outcome(gate, name, models, decides=gate.held_out == name or rows[name] == max(rows.values()))
        for gate in gates
        for name, models in results.items()
        if gate.held_out in (name, "both")
    ]
