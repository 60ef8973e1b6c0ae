"""A function for each stage. The commands parse their options, call one of these, and print what it returns.

`recipe` is a shipped recipe's name or a YAML file. Further keyword arguments change its settings, section by section:
`train={"max_steps": 100}`. A bad setting or file raises `UsageError`. Calling a function again resumes its work.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.config.validation import merge, validate
from keystitch.constraints.base import Constraint
from keystitch.errors import UsageError
from keystitch.evaluation import scoring
from keystitch.evaluation.comparison import Comparison
from keystitch.evaluation.systems import read_system
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import load_recipe
from keystitch.files.requests import Columns
from keystitch.files.summaries import Summary
from keystitch.models.bundle import ModelDescription
from keystitch.runtime import tracking
from keystitch.storage.lease import Busy
from keystitch.workflows import before_after, generation, preflight, retraining, stages
from keystitch.workflows import run as all_stages
from keystitch.workflows.series import Decision, Series

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainedModel:
    folder: str
    description: ModelDescription
    """The content of the model's `keystitch.json`, with its steps and losses under `training`."""
    before_after: Comparison | None
    """The model against the one that it started from, if there was one."""
    viewer: str | None
    """The command that opens MLflow on this run."""


def _paths(paths: Path | Iterable[Path]) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def _with_text_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_text_paths(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_text_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _recipe(recipe: Recipe | Path | None, changes: Mapping[str, Any]) -> Recipe:
    changes = _with_text_paths(changes)
    if not isinstance(recipe, Recipe):
        return load_recipe(None if recipe is None else os.fspath(recipe), changes=changes)
    return validate(Recipe, merge(recipe.model_dump(mode="json", exclude_unset=True), changes), "settings")


def prepare(
    corpus: Path | Iterable[Path],
    out: Path,
    *,
    recipe: Recipe | Path | None = None,
    beam_options: Sequence[str] = (),
    overwrite: bool = False,
    **changes: Any,
) -> Dataset:
    """Turn files, folders or globs into training pairs. The result's `manifest` counts what was kept and dropped."""
    settings = _recipe(recipe, changes | {"corpus": _paths(corpus)})
    with tracking.parent_run(settings.tracking, settings.name, None) as parent:
        return stages.prepare(parent, settings, os.fspath(out), beam_options=beam_options, overwrite=overwrite)


def train(
    data: Dataset | Path, out: Path, *, recipe: Recipe | Path | None = None, overwrite: bool = False, **changes: Any
) -> TrainedModel:
    """Train a model on a prepared data set, for the method that it was prepared for."""
    settings, folder = _recipe(recipe, changes), storage.absolute(os.fspath(out))
    dataset = data if isinstance(data, Dataset) else Dataset.open(os.fspath(data))
    if overwrite:  # the old model stays if the new one cannot start
        preflight.check_model(settings)
    with tracking.parent_run(settings.tracking, settings.name, folder) as parent:
        start = stages.starting_model(settings)
        description = stages.train(parent, settings, dataset, folder, settings.name, overwrite=overwrite)
        comparison = before_after.report(parent, settings, dataset, start, folder)
    return TrainedModel(
        folder, description, comparison, parent.tracker.viewer_command() if parent.tracker.uri else None
    )


def generate(
    requests: Path | Iterable[Path],
    out: Path,
    *,
    model: Path | None = None,
    method: str | None = None,
    recipe: Recipe | Path | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    defaults: Mapping[str, Any] | None = None,
    constraints: Iterable[Constraint] = (),
    encoding: str | None = None,
    overwrite: bool = False,
    retry_failed: bool = False,
    update: bool = False,
    reviews: Path | Iterable[Path] = (),
    **changes: Any,
) -> Summary:
    """Write a row to `out` for each request in the files, and return the job's summary.

    `columns` says which column holds a field, as `--column` does. `defaults` are fields for the rows that leave them
    blank, and `constraints` are your own, beside those that the recipe names. `update` brings an existing `out` up to
    date, with the decisions in the files `reviews` as well as its own.
    """
    settings = _recipe(recipe, changes)
    assignments = [f"{field}={name}" for field, names in (columns or {}).items() for name in _paths(names)]
    reading = Columns.from_options(assignments, (), encoding=encoding, defaults=dict(defaults or {}))
    flags = {"constraints": (*settings.decode.constraints, *constraints)} if constraints else {}
    name = os.fspath(model) if model else None
    how: dict[str, Any] = {"overwrite": overwrite, "retry_failed": retry_failed, "update": update}
    how["reviews"] = _paths(reviews)
    return generation.generate_files(settings, _paths(requests), os.fspath(out), name, method, flags, reading, **how)


def evaluate(
    outputs: Path | Iterable[Path], *, recipe: Recipe | Path | None = None, report: Path | None = None, **changes: Any
) -> dict[str, Any]:
    """Score outputs of `generate`, and compare them with the first. `report` names an HTML page to write as well."""
    settings, names = _recipe(recipe, changes), _paths(outputs)
    pages = [storage.absolute(os.fspath(report))] if report else []
    if not names:
        raise UsageError("no output is named to evaluate")
    if report:
        from keystitch.evaluation.report import write_report  # matplotlib and NLTK are slow to import
        from keystitch.workflows import review

        review.check_page(os.fspath(report), names)
    systems = [read_system(name, decode=settings.decode.model_dump()) for name in names]
    task = settings.task if "task" in settings.model_fields_set else None
    with tracking.parent_run(settings.tracking, settings.name, None) as parent:
        evaluation = scoring.evaluate(systems, settings.evaluate, task)
        if pages:
            texts = review.read_review(names[0], decode=settings.decode.model_dump()) if len(names) == 1 else None
            write_report(pages[0], systems, evaluation, review=texts)
        for system, result in zip(systems, evaluation["systems"], strict=True):
            with parent.child(f"evaluate {storage.name(system.name)}") as child:
                stages.log_evaluation(child, settings, result, pages, summary=system.summary)
    return evaluation


def run(recipe: Recipe | Path, out: Path, *, beam_options: Sequence[str] = (), **changes: Any) -> all_stages.Outcome:
    """Prepare, train, generate and evaluate. A stage whose inputs or settings have changed is replaced."""
    settings = _recipe(recipe, changes)
    settings.check_no_server("run")
    return all_stages.run(settings, os.fspath(out), beam_options)


def retrain(
    recipe: Recipe | Path,
    out: Path | None = None,
    *,
    beam_options: Sequence[str] = (),
    force: bool = False,
    **changes: Any,
) -> Decision:
    """Train a challenger if the corpus has changed, and make it the champion if it passes the gates.

    The result's `outcome` is `promoted`, `waiting` (for a person's approval), `rejected`, `unchanged`, `postponed`
    (too few rows are held out) or `busy`.
    """
    settings = _recipe(recipe, changes)
    settings.check_no_server("retrain")
    try:
        return retraining.retrain(
            Series.of(settings, None if out is None else os.fspath(out)), beam_options, force=force
        )
    except Busy as busy:
        return {"outcome": "busy", "reason": str(busy)}
