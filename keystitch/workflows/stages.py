"""The stages, each logged as an MLflow run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keystitch import storage
from keystitch.config.methods import pair_format_of
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.errors import UsageError
from keystitch.files import dataset, summaries
from keystitch.files.dataset import Dataset
from keystitch.files.requests import Columns
from keystitch.models import bundle, loading, registry
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import mlflow_client
from keystitch.runtime.tracking import DatasetInput, Run, params_of
from keystitch.workflows import resources

if TYPE_CHECKING:
    from keystitch.pipelines.job import Inputs
    from keystitch.pipelines.splits import Ledger

#: Of a corpus, as MLflow data sets.
_LISTED_FILES = 100


def _picked(record: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: record[key] for key in keys if key in record}


def _data_input(data: Dataset, context: str) -> DatasetInput:
    manifest = data.manifest
    name = "{task}-{method}".format_map(manifest["settings"])
    profile = {"num_rows": manifest["kept"], "splits": manifest["splits"]}
    return DatasetInput(name, manifest["fingerprint"], data.folder, context, profile)


def _log_sources(run: Run, data: Dataset, context: str) -> None:
    """Log a data set and its corpus. The manifest lists every file, however many there are."""
    files = data.manifest["inputs"].get("corpus", [])[:_LISTED_FILES]
    corpus = [DatasetInput(storage.name(file["path"]), file["digest"], file["path"], "corpus") for file in files]
    run.log_inputs([_data_input(data, context), *corpus])
    run.log_file(storage.join(data.folder, dataset.MANIFEST))


def _log_model_input(run: Run, reference: str, fingerprint: str) -> None:
    """Link the run to the logged model that it used, if the store has that."""
    tracker = run.tracker

    def log() -> None:
        from mlflow.entities import LoggedModelInput

        if fingerprint not in tracker.model_ids:
            found = registry.logged_model_id(tracker.store, tracker.experiment, reference, fingerprint)
            tracker.model_ids[fingerprint] = found
        if model_id := tracker.model_ids[fingerprint]:
            tracker.store.log_inputs(run.id, models=[LoggedModelInput(model_id)])

    tracker.send(log)


def _log_data(run: Run, recipe: Recipe, data: Dataset) -> None:
    manifest = data.manifest
    run.log_settings({**manifest["settings"], "corpus": recipe.corpus, "data_fingerprint": manifest["fingerprint"]})
    run.log_metrics(_picked(manifest, "read", "kept", "dropped", "splits"))
    _log_sources(run, data, "prepared")


def prepare(parent: Run, recipe: Recipe, out: str, *, beam_options: Sequence[str] = (), overwrite: bool) -> Dataset:
    from keystitch.pipelines import job

    with parent.child("prepare") as run:
        data = job.prepare(recipe, out, beam_options=beam_options, overwrite=overwrite)
        _log_data(run, recipe, data)
    return data


def prepare_by_file(
    parent: Run, recipe: Recipe, inputs: "Inputs", out: str, ledger: "Ledger", beam_options: Sequence[str]
) -> tuple[Dataset, list[str]]:
    from keystitch.pipelines import job

    with parent.child("prepare") as run:
        data, prepared = job.prepare_by_file(recipe, inputs, out, ledger, beam_options)
        _log_data(run, recipe, data)
    return data, prepared


def _register(run: Run, folder: str, name: str, params: Mapping[str, Any]) -> None:
    def log() -> None:
        store, settings, model = run.tracker.store, run.tracker.settings, loading.resolve(folder)
        version = registry.register(
            store, run.id, model, name, settings.alias, inputs=settings.input_signature, params=params_of(params)
        )
        store.set_tag(run.id, "keystitch.model", reference := f"models:/{name}/{version}")
        found = registry.logged_model_id(store, run.tracker.experiment, reference, model.fingerprint)
        run.tracker.model_ids[model.fingerprint] = found

    run.tracker.send(log)


def starting_model(recipe: Recipe) -> bundle.Bundle | None:
    """To be asked before training, which may move an alias."""
    with mlflow_client.using(recipe.tracking.uri):
        return loading.resolve(recipe.model.pretrained) if recipe.model.pretrained else None


def train(
    parent: Run, recipe: Recipe, data: Dataset, out: str, name: str, *, overwrite: bool
) -> bundle.ModelDescription:
    """Train, and register the model as `name`."""
    from keystitch.training import job

    if parent.tracker.uri:
        registry.check_alias(recipe.tracking.alias)
    with parent.child("train") as run:
        shown = {
            "method",
            "seed",
            "model",
            "train",
            *(("identifier", "predictor") if TASKS[data.task].has_relations else ()),
            *["classifier"] * pair_format_of(data.manifest["settings"]["method"]).has_classifier,
        }
        settings = job.for_data(recipe, data).model_dump(mode="json", include=shown)
        run.log_settings({**settings, "data_fingerprint": data.manifest["fingerprint"]})
        _log_sources(run, data, "training")
        parent.log_inputs([_data_input(data, "training")])  # MLflow's table of runs shows only the parents at first
        if start := starting_model(recipe):
            run.log_settings({"started_from": f"{start.reference}#{start.fingerprint}"})
            _log_model_input(run, start.reference, start.fingerprint)

        def on_point(point: dict[str, float]) -> None:
            run.log_metrics({key: value for key, value in point.items() if key != "step"}, int(point["step"]))

        with mlflow_client.using(recipe.tracking.uri):
            if overwrite and not job.is_finished(recipe, data, out):
                resources.check_can_train(job.for_data(recipe, data))
            description = job.train(recipe, data, out, overwrite=overwrite, on_point=on_point)
        run.log_file(storage.join(storage.absolute(out), bundle.FILE))
        _register(run, out, name, settings)
        results, steps = description["training"] | description.get("companions", {}), description["training"]["steps"]
        run.log_metrics(results, steps, model=description.get("fingerprint"), data=_data_input(data, "training"))
    return description


def generate(
    parent: Run,
    recipe: Recipe,
    requests: Sequence[str],
    out: str,
    decoding: GenerationConfig,
    *,
    columns: Columns | None = None,
    overwrite: bool,
    retry_failed: bool = False,
) -> summaries.Summary:
    from keystitch.inference.bulk import job as bulk

    if overwrite:
        resources.check_can_generate(recipe)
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
        log_output(run, recipe, requests, out, summary, decoding)
    return summary


def _requests_input(summary: summaries.Summary, location: str = "") -> DatasetInput:
    return DatasetInput("requests", summary["job"]["requests"], location, "requests", {"num_rows": summary["rows"]})


def log_output(
    run: Run, recipe: Recipe, requests: Sequence[str], out: str, summary: summaries.Summary, decoding: GenerationConfig
) -> None:
    """Log a finished bulk job. An update's counts say what it kept and what it wrote again."""
    lineage = {"model_reference": summary["model"], "data_fingerprint": summary["data_fingerprint"]}
    run.log_settings({**summary["job"], **lineage, "generate": recipe.generate.model_dump(mode="json")})
    first = next((storage.absolute(path) for path in requests if path != "-"), "standard input")
    written = DatasetInput(storage.name(out), summary["fingerprint"], storage.absolute(out), "output")
    run.log_inputs([_requests_input(summary, first), written])
    if decoding.bundle.description:  # keystitch trained it
        _log_model_input(run, decoding.bundle.reference, decoding.bundle.fingerprint)
    rates = {
        f"{key}_per_second": count / max(summary["seconds"], 1e-9)
        for key, count in _picked(summary, "rows", "words").items()
    }
    counts = _picked(summary, "rows", "failed", "errors", "seconds", "update", "near_duplicates", "warnings")
    run.log_metrics(counts | rates | summary.get("usage", {}))
    run.log_file(storage.join(summaries.job_folder(storage.absolute(out)), summaries.SUMMARY))


def log_scores(run: Run, metrics: Mapping[str, Any], summary: summaries.Summary | None) -> None:
    """Log an output's scores, as those of its logged model on its requests where there is such a model."""
    if not summary or not summary["data_fingerprint"]:
        run.log_metrics(metrics)
        return
    _log_model_input(run, summary["model"], summary["job"]["model"])
    run.log_metrics(metrics, model=summary["job"]["model"], data=_requests_input(summary))


def log_evaluation(
    run: Run, recipe: Recipe, result: dict[str, Any], files: Sequence[str], summary: summaries.Summary | None = None
) -> None:
    run.log_settings(recipe.evaluate.model_dump(mode="json") | _picked(summary or {}, "data_fingerprint"))
    log_scores(run, result["metrics"], summary)
    for path in files:
        run.log_file(path)


def check_corpus(recipe: Recipe, out: str) -> None:
    from keystitch.pipelines.corpus import find_files

    if inside := storage.inside(find_files(recipe.corpus), [out]):
        raise UsageError(f"{inside[0]}: the corpus takes in the output folder. Keep the two apart.")
