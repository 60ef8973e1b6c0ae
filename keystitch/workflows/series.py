"""The folder that holds all rounds of one recipe's retraining."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.config.workflow import Gate
from keystitch.errors import UsageError
from keystitch.evaluation import scoring
from keystitch.pipelines.splits import LEAST_SHARE
from keystitch.runtime import console, mlflow_client, tracking
from keystitch.runtime.tracking import Run
from keystitch.storage import claims
from keystitch.storage.lease import Lease, holding
from keystitch.workflows import gates, stages

FORMAT_VERSION = 1
CHAMPION, CHALLENGER = "champion", "challenger"
DECISION, FROZEN, DATA, LEDGER = "decision.json", "frozen.jsonl", "data", "splits.parquet"
REPORT, _ROUNDS = "report.html", "rounds"
#: The outcome of a round whose challenger has passed the gates, until a person promotes it.
WAITING = "waiting"
#: Tags of a model version.
ROUND_TAG, REPLACED_TAG, VERDICT_TAG = "keystitch.round", "keystitch.replaced", "keystitch.verdict"
Decision = dict[str, Any]


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Series:
    """All rounds of one recipe, in one folder."""

    recipe: Recipe
    folder: str

    @classmethod
    def of(cls, recipe: Recipe, out: str | None) -> "Series":
        folder = storage.absolute(out or recipe.retrain.folder or f"runs/{recipe.name}-retrain")
        if not recipe.tracking.enabled:
            raise UsageError(
                "tracking.enabled: retraining keeps its champion in MLflow's registry, so it needs tracking"
            )
        if not storage.is_local(folder) and not tracking.configured_uri(recipe.tracking):
            raise UsageError(
                f"{folder}: an object store cannot hold the registry. Set tracking.uri to an MLflow server."
            )
        share = recipe.retrain.held_out_share or LEAST_SHARE
        splits = recipe.prepare.model_copy(update={"test": share, "validation": share, "train": None})
        return cls(recipe.model_copy(update={"prepare": splits}), folder)

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def round_path(self, number: int, *names: str) -> str:
        return self.path(_ROUNDS, f"{number:05}", *names)

    def rules(self) -> Sequence[Gate]:
        return gates.of(self.recipe, list(scoring.metrics_of(self.recipe.task, self.recipe.evaluate)))

    def check(self) -> None:
        """What can be found wrong in a moment."""
        self.rules()
        if (alias := self.recipe.tracking.alias) in (CHAMPION, *[CHALLENGER] * self.recipe.retrain.approval):
            raise UsageError(f"tracking.alias: every model would get {alias!r} before any gate. Choose another alias.")
        stages.check_corpus(self.recipe, self.folder)

    def decisions(self) -> Iterator[Decision]:
        """Yield the rounds' decisions, newest first."""
        numbers = sorted((int(name) for name in storage.children(self.path(_ROUNDS)) if name.isdecimal()), reverse=True)
        paths = (self.round_path(number, DECISION) for number in numbers)
        return (storage.read_versioned(path, FORMAT_VERSION) for path in paths if storage.exists(path))

    def last_decision(self) -> Decision | None:
        return next(self.decisions(), None)

    def claim(self) -> None:
        """Once a model has been trained, nothing may change by which a held-out text is recognised.

        Until then, a change of those settings or of the held-out sizes starts the series again.
        """
        recipe, has_model = self.recipe, self.last_decision() is not None
        fixed = recipe.model_dump(include={"name", "task", "seed"})
        fixed["prepare"] = recipe.prepare.model_dump(include={"unit", "language", "detokenize"})
        if has_model and (changes := claims.differences(self.folder, {"stage": "retrain", **fixed})):
            raise UsageError(
                f"{self.folder}: {changes[0]}. That would undo the held-out sets, so choose another folder."
            )
        job = {
            "stage": "retrain",
            **fixed,
            "sizes": recipe.retrain.model_dump(include={"held_out_share", "held_out_rows"}),
        }
        claims.claim(self.folder, job, overwrite=True, owned=() if has_model else (_ROUNDS, FROZEN, DATA, LEDGER))
        claims.record(self.folder, job)

    def exclusively(self) -> contextlib.AbstractContextManager[Lease]:
        return holding(self.path("lease"), self.recipe.retrain.lease_seconds, console.say)

    @contextlib.contextmanager
    def tracked(self, name: str) -> Iterator[Run]:
        with tracking.parent_run(self.recipe.tracking, name, self.folder) as run, mlflow_client.using(run.tracker.uri):
            yield run
