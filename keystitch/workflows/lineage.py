"""From an output row back to its model's version, training run, data set and corpus files, as MLflow has them."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from keystitch import storage
from keystitch.config.workflow import TrackingSettings
from keystitch.errors import UsageError, first_line
from keystitch.evaluation.systems import Output
from keystitch.files import dataset, summaries
from keystitch.models import bundle, registry
from keystitch.runtime import credentials, mlflow_client, tracking

#: As the `model` column of an output names a local model.
_NAMED = re.compile(r"(?P<reference>.*)#(?P<fingerprint>[0-9a-f]{16})")


class Lineage(TypedDict):
    """What `keystitch lineage --json` prints for a registered version."""

    model: str
    version: str
    aliases: list[str]
    logged_model: str | None
    training_run: str
    started_from: str | None
    data_digest: str
    data_folder: str | None
    corpus: list[dataset.CorpusFile] | None
    """None if the data set's manifest lists no files, as those of earlier releases do not."""
    corpus_setting: str | None
    """The recipe's `corpus`, where the files are not known."""


def _models_in(target: str) -> list[str]:
    """Return the names of the models that wrote an output. After an update there may be several."""
    if target.startswith("models:/") or not storage.exists(path := storage.absolute(target)):
        if not target.startswith("models:/") and not _NAMED.fullmatch(target):
            raise UsageError(
                f"{target}: no such output or model, and it is not a `model` cell such as NAME#FINGERPRINT"
            )
        return [target]
    if storage.is_folder(path) and storage.exists(storage.join(path, bundle.FILE)):
        return [f"{storage.name(path)}#{bundle.read_description(path).get('fingerprint')}"]
    names = dict.fromkeys(str(name) for row in Output.open(target).rows() if (name := row.cells.get("model")))
    if not names and (summary := summaries.read_summary(path)):
        return [f"{summary['model']}#{summary['job'].get('model')}"]
    if not names:
        raise UsageError(f"{target}: no row names its model")
    return list(names)


def _store_uri(settings: TrackingSettings, target: str) -> str:
    """Return the configured store, or else the one that `run` or `train` left in a folder around `target`."""
    if uri := tracking.configured_uri(settings):
        mlflow_client.check_exists(uri, target)
        return uri
    path = Path(storage.absolute(target))
    for folder in (path, *path.parents) if storage.is_local(target) else ():
        if (folder / tracking.DATABASE).is_file():
            return f"sqlite:///{folder / tracking.DATABASE}"
    raise UsageError(f"{target}: set MLFLOW_TRACKING_URI to its store, such as sqlite:///runs/demo/mlflow.db")


def _versions(store: Any, model: str) -> list[Any]:
    named = _NAMED.fullmatch(model)
    reference, fingerprint = named.groups() if named else (model, None)
    if reference.startswith("models:/"):
        found = [registry.version_at(store, reference)]
    else:
        matches = store.search_model_versions(f"tags.fingerprint = '{fingerprint}'") if fingerprint else []
        found = [store.get_model_version(one.name, one.version) for one in matches]  # a search leaves aliases out
    # Another store may have other weights under the same name and number.
    return [one for one in found if "fingerprint" in one.tags and fingerprint in (None, one.tags["fingerprint"])]


def _manifest(store: Any, run_id: str) -> dict[str, Any]:
    if dataset.MANIFEST not in (file.path for file in store.list_artifacts(run_id)):
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        return dict(storage.read_json(store.download_artifacts(run_id, dataset.MANIFEST, scratch)))


def _trace(store: Any, model: str, version: Any) -> Lineage:
    run, digest = store.get_run(version.run_id), version.tags["data_fingerprint"]
    sources = [one.dataset.source for one in run.inputs.dataset_inputs if one.dataset.digest == digest]
    corpus = _manifest(store, version.run_id).get("inputs", {}).get("corpus")
    prepared = f"params.data_fingerprint = '{digest}' AND run_name = 'prepare'"
    runs = [] if corpus else store.search_runs([run.info.experiment_id], prepared, max_results=1)
    start = run.data.params.get("started_from", run.data.params.get("model.pretrained"))
    return {
        "model": model,
        "version": f"models:/{version.name}/{version.version}",
        "aliases": list(version.aliases),
        "logged_model": version.tags.get(registry.MODEL_ID_TAG),
        "training_run": version.run_id,
        "started_from": None if start == "None" else start,
        "data_digest": digest,
        "data_folder": json.loads(sources[0])["uri"] if sources else None,
        "corpus": corpus or None,
        "corpus_setting": runs[0].data.params.get("corpus") if runs else None,
    }


def trace(target: str, settings: TrackingSettings) -> tuple[list[Lineage], list[str]]:
    """Return the lineage of an output, a model folder or a `model` cell, and the models that the store lacks."""
    models, uri = _models_in(target), _store_uri(settings, target)
    store = mlflow_client.client(uri)
    from mlflow.exceptions import MlflowException

    try:
        versions = {model: _versions(store, model) for model in models}
        found = [_trace(store, model, version) for model in models for version in versions[model]]
    except (MlflowException, OSError) as error:
        raise UsageError(credentials.hidden(f"{uri}: {first_line(error)}")) from error
    if not found:
        raise UsageError(f"{credentials.hidden(uri)}: has no registered version of {', '.join(models)}")
    return found, [model for model in models if not versions[model]]


def describe(lineage: Lineage) -> list[str]:
    aliases = "".join(f" @{alias}" for alias in lineage["aliases"])
    facts = [
        ("model", lineage["model"]),
        ("version", lineage["version"] + aliases),
        ("logged model", lineage["logged_model"]),
        ("training run", lineage["training_run"]),
        ("started from", lineage["started_from"]),
        ("data set", f"{lineage['data_digest']}  {lineage['data_folder'] or ''}".strip()),
        *(("corpus file", f"{file['digest']}  {file['path']}") for file in lineage["corpus"] or ()),
        ("corpus", lineage["corpus_setting"]),
    ]
    return [f"{label:<14}{value}" for label, value in facts if value]
