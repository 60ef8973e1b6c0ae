"""MLflow's client, set to send no telemetry and to give up in seconds."""

import contextlib
import os
from typing import Any

from keystitch.errors import UsageError
from keystitch.runtime import machine

_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # it would print a password that the URI has
}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


def client(uri: str) -> Any:
    for name, value in (_QUIET | _IMPATIENT).items():
        os.environ.setdefault(name, value)
    import mlflow

    return mlflow.MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def check_exists(uri: str, wanted: str) -> None:
    """To read from a mistyped SQLite path would create an empty store there."""
    if uri.startswith("sqlite:///") and not os.path.exists(uri.removeprefix("sqlite:///")):
        raise UsageError(f"{wanted}: MLFLOW_TRACKING_URI is {uri}, and there is no such file")


def be_patient() -> None:
    """Keep MLflow's own default for retries, which goes on trying for about four minutes."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "7")


def using(uri: str | None) -> contextlib.AbstractContextManager[None]:
    """Inside the block, `models:/` references are looked up in this store, by workers too."""
    return machine.environment(**({"MLFLOW_TRACKING_URI": uri} if uri else {}))
