"""MLflow's model registry: putting a bundle in, and getting one out."""

import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from keystitch import __version__, storage
from keystitch.config.tasks import TASKS
from keystitch.errors import UsageError, first_line
from keystitch.files.cells import split_triple
from keystitch.models import bundle
from keystitch.requests.request import FIELDS
from keystitch.runtime.mlflow_client import client
from keystitch.storage import cache

_DATA = "bundle"


def check_alias(alias: str) -> None:
    """Apply MLflow's rules for an alias now. MLflow would apply them only after training."""
    if not re.fullmatch(r"[\w-]{1,255}", alias) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
        raise UsageError(
            f"tracking.alias: MLflow refuses {alias!r}. An alias has letters, digits, - and _, and is neither `latest` "
            "nor like `v2`."
        )


def _registered(store: Any, name: str) -> Any:
    """Return the registered model, or None. It is fetched by name, since Unity Catalog cannot filter a search."""
    from mlflow.exceptions import MlflowException

    try:
        return store.get_registered_model(name)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            return None
        raise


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


def register(store: Any, run_id: str, model: bundle.Bundle, name: str, alias: str, *, inputs: bool = False) -> str:
    """Register `model` as a pyfunc, unless it is there already, and point `alias` at it. Returns its version.

    With `inputs`, its signature declares the request's fields, and MLflow then drops every other column.
    """
    import mlflow.pyfunc

    if not _registered(store, name):
        store.create_registered_model(name)
    decode = storage.fingerprint(model.description["decode"])
    if not (version := _same_version(store, name, model.fingerprint, decode)):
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
            )
            store.log_artifacts(run_id, f"{scratch}/model", "model")
        tags = {
            "fingerprint": model.fingerprint,
            "data_fingerprint": model.description["data_fingerprint"],
            "method": model.method,
        }
        source = f"{store.get_run(run_id).info.artifact_uri}/model"
        version = store.create_model_version(name, source, run_id, tags | {"decode": decode})
    store.set_registered_model_alias(name, alias, version.version)
    return str(version.version)


def download_version(reference: str) -> tuple[str, Path]:
    """Download a registered model. Return its reference as `models:/name/version`, and its folder."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("MLFLOW_REGISTRY_URI")
    if not uri:
        raise UsageError(f"{reference}: set MLFLOW_TRACKING_URI to its store, such as sqlite:///runs/demo/mlflow.db")
    if uri.startswith("sqlite:///") and not os.path.exists(uri.removeprefix("sqlite:///")):
        raise UsageError(f"{reference}: MLFLOW_TRACKING_URI is {uri}, and there is no such file")
    store = client(uri)
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    name, at, alias = reference.removeprefix("models:/").partition("@")
    if not at and "/" not in name:
        raise UsageError(f"{reference}: add an alias or a version, such as {reference}@latest-run")
    try:
        version = store.get_model_version_by_alias(name, alias) if at else store.get_model_version(*name.split("/", 1))
        folder = cache.cache_folder() / "models" / storage.fingerprint([version.source, version.creation_timestamp])
        with cache.caching(folder) as partial:
            if partial:
                fetched = download_artifacts(f"{version.source}/data/{_DATA}", dst_path=str(partial), tracking_uri=uri)
                for entry in list(Path(fetched).iterdir()) if Path(fetched) != partial else []:
                    shutil.move(entry, partial)
    except (MlflowException, OSError) as error:
        raise UsageError(f"{reference}: {first_line(error)}") from error
    return f"models:/{version.name}/{version.version}", folder
