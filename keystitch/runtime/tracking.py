"""MLflow runs. Once work has begun, a store that is down costs a warning and never the work."""

import contextlib
import itertools
import json
import logging
import os
import shlex
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from keystitch import __version__, storage
from keystitch.config.workflow import TrackingSettings
from keystitch.errors import KeystitchError, UsageError, first_line
from keystitch.runtime import console, credentials, mlflow_client
from keystitch.storage import cache, threads

_RETRY_SECONDS = 30
_ANSWER_SECONDS = 15
_PAUSE_SECONDS = 3
#: Not 404, which a proxy gives while its server restarts.
_REFUSED_FOR_GOOD = (400, 403, 409, 413)
DATABASE = "mlflow.db"
#: Without this, MLflow's pages take the experiment for an agent's, and open on its traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class DatasetInput(NamedTuple):
    """Data that a run read or wrote, as MLflow lists it."""

    name: str
    digest: str
    location: str
    context: str
    """What the data is to the run, such as `training`."""
    profile: Mapping[str, Any] | None = None

    def entity(self) -> Any:
        from mlflow import entities

        kind = "local" if storage.is_local(self.location) else self.location.partition("://")[0]
        source, profile = json.dumps({"uri": credentials.hidden(self.location)}), json.dumps(self.profile)
        dataset = entities.Dataset(self.name, self.digest, kind, source, profile=profile if self.profile else None)
        return entities.DatasetInput(dataset, [entities.InputTag("mlflow.data.context", self.context)])


class RunAddress(NamedTuple):
    """What another machine needs to add to a run."""

    settings: TrackingSettings
    id: str


_current = ContextVar["Run | None"]("run", default=None)


def flatten(content: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def params_of(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: credentials.hidden_value(key, str(value))[:500] for key, value in flatten(settings).items()}


def configured_uri(settings: TrackingSettings) -> str | None:
    return settings.uri or os.environ.get("MLFLOW_TRACKING_URI")


def _deliver(call: Callable[[], object]) -> None:
    """A call that the store will always refuse is dropped, or it would hold up all that follow it."""
    from mlflow.exceptions import MlflowException

    try:
        call()
    except MlflowException as error:
        if error.get_http_status_code() not in _REFUSED_FOR_GOOD:
            raise
        console.warn(f"MLflow refused a record ({credentials.hidden(first_line(error))[:200]}); the rest go on")


class Tracker:
    """Sends calls to the store in order, and keeps those that fail for later. Without a store it drops them."""

    def __init__(self, settings: TrackingSettings, folder: str | None) -> None:
        """`folder` gets the SQLite store, unless a URI is configured. With neither, nothing is tracked."""
        self.settings, self.uri = settings, configured_uri(settings) if settings.enabled else None
        self._waiting: deque[Callable[[], object]] = deque()
        self._retry_at, self._sending = 0.0, threading.Lock()
        self.model_ids: dict[str, str | None] = {}
        """The logged models that this command has met, by their fingerprints."""
        artifacts = None
        if settings.enabled and not self.uri and folder:
            # SQLite cannot live on an object store.
            local = Path(folder) if storage.is_local(folder) else cache.cache_folder() / storage.fingerprint(folder)
            local.mkdir(parents=True, exist_ok=True)
            self.uri, artifacts = f"sqlite:///{local}/{DATABASE}", (local / "mlflow-artifacts").as_uri()
        if not self.uri:
            return
        try:
            self.store = mlflow_client.client(self.uri)
            if self.uri.startswith("http"):
                threads.within(_ANSWER_SECONDS, lambda: self.store.get_experiment_by_name(settings.experiment))
            self.experiment = self._experiment(artifacts)
        except Exception as error:  # each kind of store raises its own
            cause = credentials.hidden(first_line(error))[:300]
            raise UsageError(f"{self.shown_uri}: MLflow cannot be used there ({cause})") from error

    def _experiment(self, artifacts: str | None) -> str:
        name = self.settings.experiment
        if found := self.store.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return str(self.store.create_experiment(name, artifacts, _EXPERIMENT_TAGS))
        except Exception:
            if found := self.store.get_experiment_by_name(name):  # another job was first
                return str(found.experiment_id)
            raise

    @property
    def shown_uri(self) -> str:
        return credentials.hidden(self.uri or "")

    def viewer_command(self) -> str:
        if self.shown_uri.startswith("http"):
            return self.shown_uri
        program = Path(sys.executable).with_name("mlflow")
        quiet = "MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI="
        command = [str(program) if program.exists() else "mlflow", "ui", "--backend-store-uri", self.shown_uri]
        return f"{quiet} {shlex.join(command)}"

    def send(self, call: Callable[[], object]) -> None:
        if self.uri:
            self._waiting.append(call)
            if time.monotonic() >= self._retry_at:
                self._flush()

    def _flush(self) -> None:
        try:
            with self._sending:
                while self._waiting:
                    _deliver(self._waiting[0])
                    self._waiting.popleft()
        except Exception as error:
            logging.getLogger(__name__).warning("MLflow call failed", exc_info=True)
            if not self._retry_at:
                console.warn(f"MLflow failed ({credentials.hidden(first_line(error))[:200]}); the work goes on")
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _wait(self, reason: str) -> None:
        if self._waiting and self.settings.wait_minutes:
            console.say(f"waiting up to {self.settings.wait_minutes:g} minutes for MLflow, {reason}")
            deadline = time.monotonic() + 60 * self.settings.wait_minutes
            while self._waiting and time.monotonic() < deadline:
                time.sleep(_PAUSE_SECONDS)
                self._flush()

    def catch_up(self) -> None:
        """For what cannot go on without the store."""
        self._waiting.append(lambda: self.store.get_experiment(self.experiment))
        self._flush()
        self._wait("which the next step needs")
        if self._waiting:
            raise KeystitchError(f"{self.shown_uri}: MLflow is down. The same command goes on from here.")

    def close(self, *, patiently: bool) -> None:
        self._flush()
        if patiently:
            self._wait("to take the record of the finished work")
        if self._waiting:
            console.warn("MLflow did not get everything. The same command logs it again, and skips finished work.")


class Run:
    def __init__(self, tracker: Tracker, run_id: str = "") -> None:
        self.tracker, self.id = tracker, run_id
        self._exits = contextlib.ExitStack()

    @classmethod
    def start(cls, tracker: Tracker, name: str, parent: "Run | None" = None) -> "Run":
        run = cls(tracker)

        def create() -> None:
            from mlflow.tracking.context.default_context import DefaultRunContext

            tags = DefaultRunContext().tags() | {"keystitch.version": __version__}
            tags |= {"mlflow.parentRunId": parent.id} if parent else {}
            run.id = tracker.store.create_run(tracker.experiment, tags=tags, run_name=name).info.run_id

        tracker.send(create)
        return run

    def __enter__(self) -> "Run":
        self._exits.callback(_current.set, _current.get())
        _current.set(self)
        self._exits.enter_context(self.system_metrics())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._exits.close()
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        self.tracker.send(lambda: self.tracker.store.set_terminated(self.id, status))

    def system_metrics(self, prefix: str = "system/") -> contextlib.AbstractContextManager[None]:
        """Sample this machine with MLflow's monitors. Its own thread would end for good at the first outage."""
        if not self.tracker.uri or os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() in ("false", "0"):
            return contextlib.nullcontext()
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        logging.getLogger(SystemMetricsMonitor.__module__).setLevel(logging.WARNING)  # it remarks on having no GPU
        sampler, steps = SystemMetricsMonitor(self.id, tracking_uri=self.tracker.uri), itertools.count()

        def sample() -> None:
            sampler.collect_metrics()
            if step := next(steps):  # a processor's load is measured from one sample to the next
                self.log_metrics({prefix + name: value for name, value in sampler.aggregate_metrics().items()}, step)
            for monitor in sampler.monitors:
                monitor.clear_metrics()

        return threads.in_background(sample, sampler.sampling_interval, at_end=False)

    def child(self, name: str) -> "Run":
        return Run.start(self.tracker, name, self)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        def log() -> None:
            from mlflow.entities import Param

            self.tracker.store.log_batch(self.id, params=[Param(*param) for param in params_of(settings).items()])

        self.tracker.send(log)

    def log_metrics(
        self, values: Mapping[str, Any], step: int = 0, *, model: str | None = None, data: DatasetInput | None = None
    ) -> None:
        """Log those of `values` that are numbers. They may be the scores on `data` of the model of a fingerprint."""
        now = int(1000 * time.time())

        def log() -> None:
            from mlflow.entities import Metric

            owner = {"model_id": self.tracker.model_ids.get(model or "")}
            owner |= {"dataset_name": data.name, "dataset_digest": data.digest} if data else {}
            numbers = {key: value for key, value in flatten(values).items() if isinstance(value, int | float)}
            self.tracker.store.log_batch(self.id, [Metric(*number, now, step, **owner) for number in numbers.items()])

        self.tracker.send(log)

    def log_inputs(self, datasets: Sequence[DatasetInput]) -> None:
        self.tracker.send(lambda: self.tracker.store.log_inputs(self.id, [one.entity() for one in datasets]))

    def log_file(self, path: str) -> None:
        if self.tracker.uri:
            text = storage.read_bytes(path).decode()
            self.tracker.send(lambda: self.tracker.store.log_text(self.id, text, storage.name(path)))


@contextlib.contextmanager
def parent_run(settings: TrackingSettings, name: str, folder: str | None) -> Iterator[Run]:
    tracker = Tracker(settings, folder)
    try:
        with Run.start(tracker, name) as run:
            yield run
    finally:
        tracker.close(patiently=sys.exception() is None)


def current_address() -> RunAddress | None:
    """Return the address of the innermost open run, if that is on a server."""
    run = _current.get()
    if not run or not run.id or not (run.tracker.uri or "").startswith("http"):
        return None
    return RunAddress(run.tracker.settings.model_copy(update={"uri": run.tracker.uri}), run.id)


@contextlib.contextmanager
def watching_node(address: RunAddress | None, node: str) -> Iterator[None]:
    """Add this machine's system metrics to a run of another one. If it cannot reach the server, it adds none."""
    with contextlib.ExitStack() as stack:
        if address:
            with contextlib.suppress(UsageError):
                stack.enter_context(Run(Tracker(address.settings, None), address.id).system_metrics(f"system/{node}/"))
        yield
