"""The stages, each logged as an MLflow run, and the chain of all four."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from keystitch import bundle, claims, cluster, console, dataset, registry, storage
from keystitch.dataset import Dataset
from keystitch.decoding import Decoding
from keystitch.errors import UsageError
from keystitch.files import outputs
from keystitch.files.requests import Columns, find_requests
from keystitch.settings import Method, Recipe, trained_as
from keystitch.tracking import Run, parent_run

if TYPE_CHECKING:
    from keystitch.pipelines.job import Inputs

METRICS, REPORT, JUDGE = "metrics.json", "report.html", "judge"


def _log_data(run: Run, recipe: Recipe, data: Dataset) -> None:
    manifest = data.manifest
    run.log_settings({**manifest["settings"], "corpus": recipe.corpus, "data_fingerprint": manifest["fingerprint"]})
    run.log_metrics({key: manifest[key] for key in ("read", "kept", "dropped", "splits")})
    run.log_file(storage.join(data.folder, dataset.MANIFEST))


def prepare(parent: Run, recipe: Recipe, out: str, *, beam_options: Sequence[str] = (), overwrite: bool) -> Dataset:
    from keystitch.pipelines import job

    with parent.child("prepare") as run:
        data = job.prepare(recipe, out, beam_options=beam_options, overwrite=overwrite)
        _log_data(run, recipe, data)
    return data


def prepare_by_file(
    parent: Run, recipe: Recipe, inputs: "Inputs", out: str, beam_options: Sequence[str]
) -> tuple[Dataset, list[str]]:
    from keystitch.pipelines import job

    with parent.child("prepare") as run:
        data, prepared = job.prepare_by_file(recipe, inputs, out, beam_options)
        _log_data(run, recipe, data)
    return data, prepared


def train(parent: Run, recipe: Recipe, data: Dataset, out: str, name: str, *, overwrite: bool) -> dict[str, Any]:
    """Train, and register the model as `name`."""
    from keystitch.training import job

    with parent.child("train") as run:
        shown = {"method", "seed", "model", "train", *(("identifier", "predictor") if data.task != "keywords" else ())}
        settings = job.for_data(recipe, data).model_dump(mode="json", include=shown)
        run.log_settings({**settings, "data_fingerprint": data.manifest["fingerprint"]})

        def on_point(point: dict[str, float]) -> None:
            run.log_metrics({key: value for key, value in point.items() if key != "step"}, int(point["step"]))

        with registry.using(recipe.tracking.uri):
            description = job.train(recipe, data, out, overwrite=overwrite, on_point=on_point)
        run.log_metrics(description["training"] | description.get("companions", {}), description["training"]["steps"])
        run.log_file(storage.join(storage.absolute(out), bundle.FILE))
        run.register(out, name)
    return description


def generate(
    parent: Run,
    recipe: Recipe,
    requests: Sequence[str],
    out: str,
    decoding: Decoding,
    *,
    columns: Columns | None = None,
    overwrite: bool,
    retry_failed: bool = False,
) -> dict[str, Any]:
    from keystitch.inference import bulk

    with parent.child("generate") as run:
        summary = bulk.generate(
            requests,
            out,
            decoding,
            recipe.generate,
            columns=columns,
            ray_address=recipe.ray_address,
            overwrite=overwrite,
            retry_failed=retry_failed,
        )
        lineage = {"model_reference": summary["model"], "data_fingerprint": summary["data_fingerprint"]}
        run.log_settings({**summary["job"], **lineage, "generate": recipe.generate.model_dump(mode="json")})
        rates = {f"{key}_per_second": summary[key] / max(summary["seconds"], 1e-9) for key in ("rows", "words")}
        run.log_metrics({key: summary[key] for key in ("rows", "failed", "errors", "seconds")} | rates)
        run.log_file(storage.join(outputs.job_folder(storage.absolute(out)), outputs.SUMMARY))
    return summary


def log_evaluation(run: Run, recipe: Recipe, result: dict[str, Any], files: Sequence[str], lineage: Any = None) -> None:
    run.log_settings({**recipe.evaluate.model_dump(mode="json"), "data_fingerprint": lineage})
    run.log_metrics(result["metrics"])
    for path in files:
        run.log_file(path)


def _with_judge(parent: Run, recipe: Recipe, data: Dataset, out: str) -> Recipe:
    """Dependency placement is judged by another library's parser, which learns from the same treebank."""
    if recipe.task != "dependency-placement" or recipe.evaluate.judge:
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


def _evaluate(recipe: Recipe, out: str, folders: dict[Method, str], summaries: Sequence[Any]) -> dict[str, Any]:
    from keystitch.evaluation import report, scoring
    from keystitch.evaluation.systems import read_system

    path = storage.join(out, METRICS)
    settings = recipe.evaluate.model_dump()
    if recipe.task == "keywords":
        settings = {key: settings[key] for key in ("language_model", "bootstrap_samples")}
    stamp = storage.fingerprint([[summary["fingerprint"] for summary in summaries], settings])
    if storage.exists(path) and (kept := storage.read_versioned(path, scoring.FORMAT_VERSION))["fingerprint"] == stamp:
        console.skipped("evaluate")
        return kept
    systems = [read_system(folder, method) for method, folder in folders.items()]
    evaluation = scoring.evaluate(systems, recipe.evaluate) | {"fingerprint": stamp}
    report.write_report(storage.join(out, REPORT), systems, evaluation)
    storage.write_json(path, evaluation)
    return evaluation


@dataclass(frozen=True)
class Outcome:
    outputs: dict[Method, str]
    summaries: list[dict[str, Any]]
    evaluation: dict[str, Any]
    model: str
    viewer: str | None


def check_corpus(recipe: Recipe, out: str) -> None:
    from keystitch.pipelines.corpus import find_files

    if inside := [path for path in find_files(recipe.corpus) if path.startswith(f"{out}/")]:
        raise UsageError(f"{inside[0]}: the corpus takes in the output folder. Keep the two apart.")


def _check_inputs(recipe: Recipe, out: str) -> None:
    """What can be found wrong in a moment, before hours are spent."""
    from keystitch.training.parts import borrowed

    check_corpus(recipe, out)
    find_requests(recipe.generate.requests)
    if not recipe.generate.requests and not recipe.prepare.test:
        raise UsageError("prepare.test is 0, so there is nothing to generate. Raise it, or set generate.requests.")
    with registry.using(recipe.tracking.uri):
        borrowed(recipe)
        if recipe.model.pretrained:
            bundle.resolve(recipe.model.pretrained)
    claims.claim(out, {"stage": "run"}, overwrite=False, owned=())


def run(recipe: Recipe, out: str, beam_options: Sequence[str] = ()) -> Outcome:
    """Every stage. One whose inputs and settings are unchanged is skipped, and any other is replaced."""
    out = storage.absolute(out)
    _check_inputs(recipe, out)
    methods = list(dict.fromkeys([recipe.method, *recipe.compare]))
    compares = len(methods) > 1
    folders, summaries, models, siblings = {}, [], {}, {}
    with parent_run(recipe.tracking, recipe.name, out) as parent, cluster.session(), contextlib.ExitStack() as runs:
        parent.log_settings(recipe.model_dump(mode="json", exclude={"tracking"}))
        cluster.check_shared(recipe.ray_address, out)

        def make_model(branch: Run, own: Recipe, base: str, name: str) -> tuple[Dataset, str]:
            data = prepare(branch, own, storage.join(base, "data"), beam_options=beam_options, overwrite=True)
            train(branch, own, data, storage.join(base, "model"), name, overwrite=True)
            return data, storage.join(base, "model")

        # A relation task's methods are all ways of decoding one model.
        common = make_model(parent, recipe, out, recipe.name) if not compares or recipe.task != "keywords" else None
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
            decoding = Decoding.choose(models[method], method, recipe.decode_changes(method), inherit=False)
            requests = recipe.generate.requests or [data.requests("test")]
            summaries.append(generate(branch, own, requests, folders[method], decoding, overwrite=True))
        recipe = _with_judge(parent, recipe, data, out)
        evaluation = _evaluate(recipe, out, folders, summaries)
        files = [storage.join(out, METRICS), storage.join(out, REPORT)]
        for branch, result, summary in zip(siblings.values(), evaluation["systems"], summaries, strict=True):
            with branch.child("evaluate") as stage:
                log_evaluation(stage, recipe, result, files, summary["data_fingerprint"])
            branch.log_metrics(result["metrics"])
    viewer = parent.tracker.viewer_command() if parent.tracker.uri else None
    return Outcome(folders, summaries, evaluation, models[recipe.method], viewer)
