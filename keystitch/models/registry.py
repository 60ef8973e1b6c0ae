"""MLflow's model registry: putting a bundle in, and getting one out."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keystitch import __version__, storage
from keystitch.config.tasks import TASKS
from keystitch.errors import UsageError, first_line
from keystitch.files.cells import split_triple
from keystitch.models import bundle
from keystitch.requests.request import FIELDS
from keystitch.runtime.mlflow_client import check_exists, client
from keystitch.storage import cache

_DATA = "bundle"
#: A version's tag that names its logged model, which MLflow's own registry does not keep. Earlier releases logged none.
MODEL_ID_TAG = "model_id"


def check_alias(alias: str) -> None:
    """Apply MLflow's rules for an alias now. MLflow would apply them only after training."""
    if not re.fullmatch(r"[\w-]{1,255}", alias) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
        raise UsageError(
            f"tracking.alias: MLflow refuses {alias!r}. An alias has letters, digits, - and _, and is neither `latest` "
            "nor like `v2`."
        )


def _if_present(fetch: Callable[..., Any], *arguments: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return fetch(*arguments)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            return None
        raise


def _registered(store: Any, name: str) -> Any:
    """Return the registered model, or None. It is fetched by name, since Unity Catalog cannot filter a search."""
    return _if_present(store.get_registered_model, name)


def aliased(store: Any, name: str, alias: str) -> Any:
    """Return the version that has the alias, or None."""
    model = _registered(store, name)
    return store.get_model_version_by_alias(name, alias) if model and alias in model.aliases else None


def _same_version(store: Any, name: str, fingerprint: str, decode: str) -> Any:
    """Return the version with these weights and settings, or None. Unity Catalog's searches leave the tags out."""
    for found in store.search_model_versions(f"name = '{name}'"):
        tags = store.get_model_version(name, found.version).tags
        if (tags.get("fingerprint"), tags.get("decode", decode)) == (fingerprint, decode):
            return found
    return None


def _signature(*, with_inputs: bool) -> Any:
    """MLflow enforces declared inputs. Each is of any type, or one bad cell would fail its whole batch."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, Array, ColSpec, Schema

    outputs = {"id": "string", "text": "string", "spans": Array(Array("long")), "score": "double"}
    outputs |= dict.fromkeys(("error", "error_code", "rejected_text", "method", "model"), "string")
    return ModelSignature(
        Schema([ColSpec(AnyType(), name, required=False) for name in FIELDS]) if with_inputs else None,
        Schema([ColSpec(kind, name, required=False) for name, kind in outputs.items()]),
    )


def _example(model: bundle.Bundle) -> Any:
    """Return the task's example for the command line, as a row."""
    import pandas

    words = shlex.split(TASKS[model.task].example)
    options = list(zip(words[::2], words[1::2], strict=True))
    fields = {
        "keywords": [value for flag, value in options if flag == "-k"],
        "relations": [split_triple(value) for flag, value in options if flag == "-r"],
        "source": dict(options).get("--source"),
    }
    return pandas.DataFrame([{name: value for name, value in fields.items() if value}])


def _log_model(
    store: Any, run_id: str, model: bundle.Bundle, name: str, tags: Mapping[str, Any], params: Any, *, inputs: bool
) -> Any:
    """Store `model` as a logged model, which is the run's output."""
    import mlflow.pyfunc
    from mlflow.entities import LoggedModelOutput

    experiment, shown = store.get_run(run_id).info.experiment_id, re.sub(r"[/:.%\"']", "-", name)
    logged = store.create_logged_model(experiment, shown, run_id, tags, params)
    with tempfile.TemporaryDirectory() as scratch:
        for part in model.names():
            storage.copy(str(model.folder / part), f"{scratch}/{_DATA}/{part}")
        # A loader module, so that nothing is pickled.
        mlflow.pyfunc.save_model(
            f"{scratch}/model",
            loader_module="keystitch.pyfunc",
            data_path=f"{scratch}/{_DATA}",
            signature=_signature(with_inputs=inputs),
            input_example=_example(model),
            pip_requirements=[f"keystitch=={__version__}"],
            mlflow_model=mlflow.models.Model(logged.artifact_location, run_id, model_id=logged.model_id),
        )
        store.log_model_artifacts(logged.model_id, f"{scratch}/model")
    store.log_outputs(
        run_id, [LoggedModelOutput(logged.model_id, model.description.get("training", {}).get("steps", 0))]
    )
    return store.finalize_logged_model(logged.model_id, "READY")


def register(
    store: Any,
    run_id: str,
    model: bundle.Bundle,
    name: str,
    alias: str,
    *,
    inputs: bool = False,
    params: Mapping[str, str] | None = None,
) -> str:
    """Log and register `model` as a pyfunc, unless it is there already, and point `alias` at it. Returns its version.

    With `inputs`, its signature declares the request's fields, and MLflow then drops every other column.
    """
    if not _registered(store, name):
        store.create_registered_model(name)
    decode = storage.fingerprint(model.description["decode"])
    if not (version := _same_version(store, name, model.fingerprint, decode)):
        tags = {"fingerprint": model.fingerprint, "data_fingerprint": model.description["data_fingerprint"]}
        tags |= {"method": str(model.method), "decode": decode}
        logged = _log_model(store, run_id, model, name, tags, params, inputs=inputs)
        tags[MODEL_ID_TAG] = logged.model_id
        version = store.create_model_version(name, logged.artifact_location, run_id, tags, model_id=logged.model_id)
        link = json.dumps([{"name": name, "version": version.version}])  # as `mlflow.register_model` leaves it
        store.set_logged_model_tags(logged.model_id, {"mlflow.modelVersions": link})
    store.set_registered_model_alias(name, alias, version.version)
    return str(version.version)


def version_at(store: Any, reference: str) -> Any:
    """Return the version that `models:/name/version` or `models:/name@alias` names."""
    name, at, alias = reference.removeprefix("models:/").partition("@")
    if not at and "/" not in name:
        raise UsageError(f"{reference}: add an alias or a version, such as {reference}@latest-run")
    return store.get_model_version_by_alias(name, alias) if at else store.get_model_version(*name.split("/", 1))


def logged_model_id(store: Any, experiment: str, reference: str, fingerprint: str) -> str | None:
    """Return the logged model with these weights: a registered version's, or else the experiment's newest.

    An output may come from another store, and a logged model may have been deleted.
    """
    if reference.startswith("models:/"):
        version = _if_present(version_at, store, reference)
        model_id = version and version.tags.get("fingerprint") == fingerprint and version.tags.get(MODEL_ID_TAG)
        return model_id if model_id and _if_present(store.get_logged_model, model_id) else None
    found = store.search_logged_models([experiment], f"tags.fingerprint = '{fingerprint}' AND status = 'READY'")
    return found[0].model_id if found else None


def download_version(reference: str) -> tuple[str, Path]:
    """Download a registered model. Return its reference as `models:/name/version`, and its folder."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("MLFLOW_REGISTRY_URI")
    if not uri:
        raise UsageError(f"{reference}: set MLFLOW_TRACKING_URI to its store, such as sqlite:///runs/demo/mlflow.db")
    check_exists(uri, reference)
    store = client(uri)
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    try:
        version = version_at(store, reference)
        folder = cache.cache_folder() / "models" / storage.fingerprint([version.source, version.creation_timestamp])
        with cache.caching(folder) as partial:
            if partial:
                fetched = download_artifacts(f"{version.source}/data/{_DATA}", dst_path=str(partial), tracking_uri=uri)
                for entry in list(Path(fetched).iterdir()) if Path(fetched) != partial else []:
                    shutil.move(entry, partial)
    except (MlflowException, OSError) as error:
        raise UsageError(f"{reference}: {first_line(error)}") from error
    return f"models:/{version.name}/{version.version}", folder
