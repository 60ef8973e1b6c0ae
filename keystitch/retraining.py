"""Retraining in rounds: a challenger is trained whenever the corpus has changed, and may replace the champion."""

import contextlib
import datetime
import heapq
import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from keystitch import bundle, claims, cluster, gates, registry, storage, tracking, workflow
from keystitch.dataset import Dataset
from keystitch.decoding import Decoding
from keystitch.errors import UsageError
from keystitch.evaluation import scoring
from keystitch.evaluation.systems import read_system
from keystitch.files import spool
from keystitch.lease import Lease, holding
from keystitch.pipelines.job import Inputs
from keystitch.settings import Gate, Recipe
from keystitch.tracking import Run

FORMAT_VERSION = 1
CHAMPION, CHALLENGER = "champion", "challenger"
DECISION, FROZEN = "decision.json", "frozen.jsonl"
_ROUNDS, _HELD_OUT = "rounds", "held-out.json"
#: Tags of a model version.
_ROUND, _REPLACED, _VERDICT = "keystitch.round", "keystitch.replaced", "keystitch.verdict"

Decision = dict[str, Any]


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def _requests(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with a name that depends on its content alone."""
    for row in spool.read(path):
        content = [row["reference"], row.get("source"), None if "keywords" in row else row.get("relations")]
        yield storage.fingerprint(content), row


def _write_sample(path: str, data: Dataset, count: int, without: Container[str] = ()) -> bool:
    fresh = (
        (name, json.dumps(row | {"id": name})) for name, row in _requests(data.requests("test")) if name not in without
    )
    if lines := dict(heapq.nsmallest(count, fresh)):
        storage.write_bytes(path, "".join(f"{line}\n" for line in lines.values()).encode())
    return bool(lines)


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
        share = recipe.retrain.held_out_share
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
        workflow.check_corpus(self.recipe, self.folder)

    def last_decision(self) -> Decision | None:
        numbers = sorted((int(name) for name in storage.children(self.path(_ROUNDS)) if name.isdecimal()), reverse=True)
        paths = (self.round_path(number, DECISION) for number in numbers)
        return next((storage.read_versioned(path, FORMAT_VERSION) for path in paths if storage.exists(path)), None)

    def claim(self) -> None:
        """What decides a sentence's split may never change, or a champion would have trained on held-out text."""
        recipe = self.recipe
        fixed = recipe.model_dump(include={"name": True, "task": True, "seed": True, "retrain": {"held_out_share"}})
        fixed["prepare"] = recipe.prepare.model_dump(include={"unit", "language", "detokenize"})
        job = {"stage": "retrain", **fixed}
        if storage.exists(self.path(FROZEN)) and (changes := claims.differences(self.folder, job)):
            raise UsageError(
                f"{self.folder}: {changes[0]}. That would undo the held-out sets, so choose another folder."
            )
        claims.claim(self.folder, job, overwrite=False, owned=())

    def exclusively(self) -> contextlib.AbstractContextManager[Lease]:
        return holding(self.path("lease"), self.recipe.retrain.lease_seconds)

    @contextlib.contextmanager
    def tracked(self, name: str) -> Iterator[Run]:
        with tracking.parent_run(self.recipe.tracking, name, self.folder) as run, registry.using(run.tracker.uri):
            yield run

    def held_out_sets(self, number: int, data: Dataset, champion: Any) -> dict[str, str]:
        """The set that the first round froze, and what has been held out since the champion's round."""
        rows, sets = self.recipe.retrain.held_out_rows, {"frozen": self.path(FROZEN)}
        if not storage.exists(self.path(FROZEN)) and not _write_sample(self.path(FROZEN), data, rows):
            raise UsageError(
                f"none of the {data.manifest['kept']} sentences is held out. Raise retrain.held_out_share."
            )
        names = [name for name, _ in _requests(data.requests("test"))]
        storage.write_json(self.round_path(number, _HELD_OUT), {"format_version": FORMAT_VERSION, "requests": names})
        if champion is None:
            return sets
        known = {name for name, _ in _requests(self.path(FROZEN))}
        if storage.exists(earlier := self.round_path(int(champion.tags.get(_ROUND, 0)), _HELD_OUT)):
            known.update(storage.read_versioned(earlier, FORMAT_VERSION)["requests"])
        new = self.round_path(number, "new.jsonl")
        return sets | ({"new": new} if _write_sample(new, data, rows, known) else {})

    def score(self, run: Run, number: int, name: str, requests: str, models: dict[str, str]) -> dict[str, Any]:
        """Each model decodes with its own settings, as it does for whoever loads it."""
        systems = []
        for role, model in models.items():
            out = self.round_path(number, f"{role}-{name}")
            workflow.generate(run, self.recipe, [requests], out, Decoding.choose(model, None, {}), overwrite=True)
            systems.append(read_system(out, role))
        scores = {one["name"]: one["metrics"] for one in scoring.evaluate(systems, self.recipe.evaluate)["systems"]}
        run.log_metrics({name: scores})
        return scores

    def carry_out(self, store: Any, lease: Lease, decision: Decision) -> Decision:
        """The decision is stored before the alias moves, so a crash in between is made good by the next call."""
        name, version, old = self.recipe.name, decision[CHALLENGER], decision[CHAMPION]
        lease.check()
        current = registry.aliased(store, name, CHAMPION)
        if decision["outcome"] == "promoted" and (current and str(current.version)) not in (old, version):
            moved = {"passed": False, "reason": "the champion was changed during the round"}
            decision = decision | {"outcome": "rejected", "gates": [*decision["gates"], moved]}
        verdict = "; ".join([decision["outcome"], *(gate["reason"] for gate in decision["gates"])])
        tags = {_ROUND: decision["round"], _VERDICT: verdict[:5000]}
        tags |= {_REPLACED: old} if decision["outcome"] == "promoted" and old not in (None, version) else {}
        for key, value in tags.items():
            store.set_model_version_tag(name, version, key, str(value))
        if decision["outcome"] == "promoted":
            lease.check()
            store.set_registered_model_alias(name, CHAMPION, version)
        storage.write_json(self.round_path(decision["round"], DECISION), decision := decision | {"carried_out": True})
        return decision


def _fingerprint(recipe: Recipe, inputs: Inputs) -> str:
    """Of the corpus, and of the settings that the recipe states for the model."""
    stated = {"method", "prepare", "model", "train", "identifier", "predictor", "decode", "by_method"}
    return storage.fingerprint(
        [inputs.fingerprint, recipe.model_dump(mode="json", include=stated, exclude_defaults=True)]
    )


def _compete(series: Series, run: Run, number: int, inputs: Inputs, beam_options: Sequence[str]) -> Decision:
    recipe, store = series.recipe, run.tracker.store
    champion = registry.aliased(store, recipe.name, CHAMPION)
    models = {CHAMPION: f"models:/{recipe.name}/{champion.version}"} if champion else {}
    data, prepared = workflow.prepare_by_file(run, recipe, inputs, series.path("data"), beam_options)
    sets = series.held_out_sets(number, data, champion)
    if champion and recipe.retrain.start == "champion":
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"pretrained": models[CHAMPION]})})
    models[CHALLENGER] = series.round_path(number, "model")
    workflow.train(run, recipe, data, models[CHALLENGER], recipe.name, overwrite=True)
    scores = {name: series.score(run, number, name, requests, models) for name, requests in sets.items()}
    outcomes = gates.apply(series.rules(), scores)
    run.tracker.catch_up()
    version = registry.register(store, run.id, bundle.resolve(models[CHALLENGER]), recipe.name, CHALLENGER)
    return {
        "outcome": "promoted" if all(outcome["passed"] for outcome in outcomes) else "rejected",
        CHALLENGER: version,
        CHAMPION: champion and str(champion.version),
        "gates": outcomes,
        "scores": scores,
        "files": len(inputs.digests),
        "prepared_files": list(map(storage.name, prepared)),
        "data_fingerprint": data.manifest["fingerprint"],
    }


def retrain(series: Series, beam_options: Sequence[str] = (), *, force: bool = False) -> Decision:
    """One round, or none if nothing has changed since the last. Raises `Busy` while another call is at work."""
    recipe = series.recipe
    series.check()
    with series.exclusively() as lease:
        series.claim()
        inputs, last = Inputs.of(recipe, series.folder), series.last_decision()
        if inputs.splits:
            raise UsageError(
                f"{min(inputs.splits)}: is named as held-out data. Retraining holds out its own; leave it out."
            )
        if last and not last["carried_out"]:
            with series.tracked(f"{recipe.name} round {last['round']}, completed") as run:
                last = series.carry_out(run.tracker.store, lease, last)
        fingerprint = _fingerprint(recipe, inputs)
        if last and last["fingerprint"] == fingerprint and not force:
            return {"outcome": "unchanged", "round": last["round"]}
        number = last["round"] + 1 if last else 1
        with series.tracked(f"{recipe.name} round {number}") as run, cluster.session():
            run.log_settings(recipe.model_dump(mode="json", exclude={"tracking"}))
            cluster.check_shared(recipe.ray_address, series.folder)
            decision = {"format_version": FORMAT_VERSION, "round": number, "fingerprint": fingerprint}
            decision |= _compete(series, run, number, inputs, beam_options) | {"time": _now(), "carried_out": False}
            lease.check()
            storage.write_json(series.round_path(number, DECISION), decision)
            decision = series.carry_out(run.tracker.store, lease, decision)
            run.log_file(series.round_path(number, DECISION))
        for name in ("checkpoints", "training"):
            storage.remove(series.round_path(number, "model", name))
        return decision


def rollback(series: Series, version: str | None) -> tuple[str, str]:
    """Give the alias back to the version that the champion replaced, or to `version`. Returns the old and the new."""
    name = series.recipe.name
    if not claims.recorded(series.folder):
        raise UsageError(f"{series.folder}: nothing has been retrained there")
    with series.exclusively() as lease, series.tracked(f"{name} rollback") as run:
        store = run.tracker.store
        if (champion := registry.aliased(store, name, CHAMPION)) is None:
            raise UsageError(f"{name} has no champion")
        if (version := version or champion.tags.get(_REPLACED)) is None:
            raise UsageError(f"version {champion.version} of {name} replaced no other. Name one with --to.")
        if version not in (
            known := sorted((str(one.version) for one in store.search_model_versions(f"name = '{name}'")), key=int)
        ):
            raise UsageError(f"{name} has no version {version} (it has {', '.join(known)})")
        lease.check()
        store.set_model_version_tag(name, champion.version, "keystitch.rolled_back", f"to {version}, at {_now()}")
        store.set_registered_model_alias(name, CHAMPION, version)
        run.log_settings({"from": champion.version, "to": version})
    return str(champion.version), version
