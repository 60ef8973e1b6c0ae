"""`--dry-run`: the checks of a run, and an estimate of its size and time."""

import math
import tempfile
from collections.abc import Sequence

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.files import notices
from keystitch.runtime import cluster, console, mlflow_client
from keystitch.runtime.cluster import Resources
from keystitch.workflows import preflight
from keystitch.workflows.estimates import Estimate, estimate_from_sample
from keystitch.workflows.series import Series


def dry_run(
    recipe: Recipe, stage: str, out: str | None, beam_options: Sequence[str] = (), on: Resources | None = None
) -> Estimate:
    """Check a `run` or a `retrain`, and estimate it as if none of its work were done. Nothing stays on disk."""
    recipe.check_no_server(stage)
    if stage == "retrain":
        series = Series.of(recipe, out)
        series.check()
        recipe, out = series.recipe, series.folder
    assert out is not None
    with cluster.session():
        checked = preflight.check(recipe, stage, storage.absolute(out), beam_options, weights=False, on=on)
    with (
        tempfile.TemporaryDirectory() as folder,
        mlflow_client.using(recipe.tracking.uri),
        notices.sent_to(console.warn),
    ):
        return estimate_from_sample(recipe, stage, checked, folder)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def describe(found: Estimate) -> str:
    known = {stage: seconds for stage, seconds in found.seconds.items() if seconds is not None}
    stages = ", ".join(
        f"{stage} {console.duration(known[stage]) if stage in known else 'not timed'}" for stage in found.seconds
    )
    bound = "" if len(known) == len(found.seconds) else "more than "
    lines = {
        "Rows": "{read:,} read, {train:,} to train on, {validation:,} to validate, {test:,} to test".format_map(
            found.rows
        ),
        "Training": f"{found.tokens:,} tokens in {found.steps:,} steps",
        "Requests": f"{found.rows['requests']:,}",
        "Memory": f"{_size(found.memory_bytes)} for each training worker",
        "Disk": _size(found.disk_bytes),
        "Time": f"{bound}{console.duration(sum(known.values()))} ({stages})",
    }
    title = "All checks passed. These are estimates from a sample, for a run from the start."
    return "\n".join([title, *(f"{label + ':':<10}{text}" for label, text in lines.items()), *found.notes])
