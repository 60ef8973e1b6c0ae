"""`keystitch run`: the four stages in a chain, for one method or several."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keystitch import storage
from keystitch.config.methods import Method, trained_as
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.evaluation import scoring
from keystitch.evaluation.comparison import Comparison
from keystitch.evaluation.systems import read_system
from keystitch.files.dataset import Dataset
from keystitch.files.summaries import Summary
from keystitch.models.bundle import Bundle
from keystitch.models.decoding import GenerationConfig
from keystitch.pipelines import losses
from keystitch.runtime import cluster, console
from keystitch.runtime.tracking import Run, parent_run
from keystitch.storage import claims
from keystitch.workflows import before_after, preflight
from keystitch.workflows.stages import generate, log_evaluation, prepare, train

METRICS, REPORT, JUDGE = "metrics.json", "report.html", "judge"


def _with_judge(parent: Run, recipe: Recipe, data: Dataset, out: str) -> Recipe:
    """Dependency placement is judged by another library's parser, which learns from the same treebank."""
    if not TASKS[recipe.task].has_judge or recipe.evaluate.judge:
        return recipe
    from keystitch.evaluation import judges
    from keystitch.evaluation.metrics import Skipped

    folder = storage.join(out, JUDGE)
    with parent.child(JUDGE) as run:
        try:
            run.log_metrics(judges.train(data, folder, recipe.evaluate.judge_epochs))
        except Skipped as reason:
            console.warn(f"UC and LC have no judge: {reason}")
            return recipe
    return recipe.model_copy(update={"evaluate": recipe.evaluate.model_copy(update={"judge": folder})})


def _evaluate(
    recipe: Recipe,
    out: str,
    folders: dict[Method, str],
    summaries: Sequence[Summary],
    change: Comparison | None,
    data: Dataset,
) -> dict[str, Any]:
    from keystitch.evaluation import report

    path = storage.join(out, METRICS)
    settings = recipe.evaluate.model_dump(exclude={"before_after_rows"})
    if not TASKS[recipe.task].has_relations:
        settings = {key: settings[key] for key in ("language_model", "bootstrap_samples")}
    compared = [system.summary for system in change.systems if system.summary] if change else []
    stamp = storage.fingerprint([[summary["fingerprint"] for summary in (*summaries, *compared)], settings])
    if storage.exists(path) and (kept := storage.read_versioned(path, scoring.FORMAT_VERSION))["fingerprint"] == stamp:
        console.skipped("evaluate")
        return kept
    systems = [read_system(folder, method) for method, folder in folders.items()]
    evaluation = scoring.evaluate(systems, recipe.evaluate) | {
        "fingerprint": stamp,
        "notes": losses.notes(data.manifest),
    }
    evaluation |= {"before_after": change.evaluation} if change else {}
    report.write_report(storage.join(out, REPORT), systems, evaluation, change)
    storage.write_json(path, evaluation)
    return evaluation


@dataclass(frozen=True)
class Outcome:
    outputs: dict[Method, str]
    summaries: list[Summary]
    evaluation: dict[str, Any]
    model: str
    viewer: str | None
    before_after: Comparison | None


def run(recipe: Recipe, out: str, beam_options: Sequence[str] = ()) -> Outcome:
    """Every stage. One whose inputs and settings are unchanged is skipped, and any other is replaced."""
    out = storage.absolute(out)
    with cluster.session():
        start = preflight.check(recipe, "run", out, beam_options).start
        with claims.exclusively(out, console.say):
            claims.claim(out, {"stage": "run"}, overwrite=False, owned=())
            return _run(recipe, out, start, beam_options)


def _run(recipe: Recipe, out: str, start: Bundle | None, beam_options: Sequence[str]) -> Outcome:
    methods = recipe.methods
    compares = len(methods) > 1
    folders, summaries, models, siblings = {}, [], {}, {}
    with parent_run(recipe.tracking, recipe.name, out) as parent, contextlib.ExitStack() as runs:
        parent.log_settings(recipe.model_dump(mode="json", exclude={"tracking"}))

        def make_model(branch: Run, own: Recipe, base: str, name: str) -> tuple[Dataset, str]:
            data = prepare(branch, own, storage.join(base, "data"), beam_options=beam_options, overwrite=True)
            train(branch, own, data, storage.join(base, "model"), name, overwrite=True)
            return data, storage.join(base, "model")

        common = make_model(parent, recipe, out, recipe.name) if recipe.has_one_model else None
        for method in methods:
            own = recipe.model_copy(update={"method": method})
            siblings[method] = branch = runs.enter_context(parent.child(method)) if compares else parent
            if compares:
                console.say(method, "bold")
            shared = trained_as(method)  # `dba` decodes the model of `k2s`
            data, models[method] = common or make_model(
                branch, own, storage.join(out, shared), f"{recipe.name}-{shared}"
            )
            folders[method] = storage.join(out, method, "output") if compares else storage.join(out, "output")
            changes = recipe.decode_changes(method) | {"vllm": recipe.vllm}
            decoding = GenerationConfig.choose(models[method], method, changes, inherit=False)
            requests = recipe.generate.requests or [data.requests("test")]
            summaries.append(generate(branch, own, requests, folders[method], decoding, overwrite=True))
            if method == recipe.method:
                tested = read_system(folders[method]) if start and not recipe.generate.requests else None
                folder = storage.join(out, before_after.FOLDER)
                change = before_after.compare(branch, own, data, start, decoding, folder, tested)
        recipe = _with_judge(parent, recipe, data, out)
        evaluation = _evaluate(recipe, out, folders, summaries, change, data)
        files = [storage.join(out, METRICS), storage.join(out, REPORT)]
        for branch, result, summary in zip(siblings.values(), evaluation["systems"], summaries, strict=True):
            with branch.child("evaluate") as stage:
                log_evaluation(stage, recipe, result, files, summary=summary)
            branch.log_metrics(result["metrics"])
    viewer = parent.tracker.viewer_command() if parent.tracker.uri else None
    return Outcome(folders, summaries, evaluation, models[recipe.method], viewer, change)
