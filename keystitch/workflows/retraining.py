"""Retraining in rounds: a challenger is trained whenever the corpus has changed, and may replace the champion."""

from collections.abc import Sequence

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.errors import UsageError
from keystitch.evaluation import scoring
from keystitch.evaluation.comparison import Comparison
from keystitch.evaluation.systems import read_system
from keystitch.files import spool
from keystitch.models import loading, registry
from keystitch.models.decoding import GenerationConfig
from keystitch.pipelines.corpus import file_name
from keystitch.pipelines.job import Inputs
from keystitch.runtime import cluster, console
from keystitch.runtime.tracking import Run
from keystitch.workflows import gates, preflight, stages
from keystitch.workflows.held_out import held_out_sets, ledger_of
from keystitch.workflows.promotion import carry_out
from keystitch.workflows.series import (
    CHALLENGER,
    CHAMPION,
    DATA,
    DECISION,
    FORMAT_VERSION,
    REPORT,
    WAITING,
    Decision,
    Series,
    now,
)


def _fingerprint(recipe: Recipe, inputs: Inputs) -> str:
    """Of the corpus, and of the settings that the recipe states for the model."""
    stated = {"method", "prepare", "model", "train", "identifier", "predictor", "classifier", "decode", "by_method"}
    settings = recipe.model_dump(mode="json", include=stated, exclude_defaults=True)
    return storage.fingerprint([inputs.fingerprint, settings])


def _compete(series: Series, run: Run, number: int, inputs: Inputs, beam_options: Sequence[str]) -> Decision:
    recipe, store = series.recipe, run.tracker.store
    champion = registry.aliased(store, recipe.name, CHAMPION)
    models = {CHAMPION: f"models:/{recipe.name}/{champion.version}"} if champion else {}
    data, prepared = stages.prepare_by_file(run, recipe, inputs, series.path(DATA), ledger_of(series), beam_options)
    sets = held_out_sets(series, number, data, champion)
    sizes = {name: sum(1 for _ in spool.read(path)) for name, path in sets.items()}
    if shortage := gates.too_few_rows(series.rules(), sizes, recipe.retrain):
        if champion:
            return {"outcome": "postponed", "round": number, "reason": shortage}
        console.warn(f"{shortage} Until then, nothing can replace the model that this round trains.")
    if champion and recipe.retrain.start == "champion":
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"pretrained": models[CHAMPION]})})
    models[CHALLENGER] = series.round_path(number, "model")
    run.tracker.catch_up()
    stages.train(run, recipe, data, models[CHALLENGER], recipe.name, overwrite=True)
    compared = {name: compare(series, run, number, name, requests, models) for name, requests in sets.items()}
    results = {name: {one["name"]: one for one in both.evaluation["systems"]} for name, both in compared.items()}
    scores = {name: {role: one["metrics"] for role, one in roles.items()} for name, roles in results.items()}
    run.log_metrics(scores)
    outcomes = gates.apply(series.rules(), results)
    run.tracker.catch_up()
    trained, signature = loading.resolve(models[CHALLENGER]), recipe.tracking.input_signature
    version = registry.register(store, run.id, trained, recipe.name, recipe.tracking.alias, inputs=signature)
    passed = WAITING if recipe.retrain.approval else "promoted"
    decision: Decision = {
        "outcome": passed if all(outcome["passed"] for outcome in outcomes) else "rejected",
        CHALLENGER: version,
        CHAMPION: champion and str(champion.version),
        "gates": outcomes,
        "scores": scores,
        "files": len(inputs.digests),
        "prepared_files": list(map(file_name, prepared)),
        "data_fingerprint": data.manifest["fingerprint"],
    }
    if recipe.retrain.approval:
        run.log_file(_write_report(series, number, decision, compared))
    return decision


def _write_report(series: Series, number: int, decision: Decision, compared: dict[str, Comparison]) -> str:
    from keystitch.evaluation.report import write_challenge  # matplotlib is slow to import

    path, version = series.round_path(number, REPORT), decision[CHALLENGER]
    rival = f"The champion is version {decision[CHAMPION]}." if decision[CHAMPION] else "There is no champion yet."
    verdict = f"It passed the gates. To make it the champion, run keystitch promote with --version {version}."
    lines = [
        f"The challenger of round {number} is version {version}. {rival}",
        verdict if decision["outcome"] == WAITING else "It did not pass the gates.",
    ]
    write_challenge(path, f"Version {version} of {series.recipe.name}", lines, decision["gates"], compared)
    return path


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
                last = carry_out(series, run.tracker.store, lease, last)
        fingerprint = _fingerprint(recipe, inputs)
        if last and last["fingerprint"] == fingerprint and not force:
            waiting = {WAITING: last[CHALLENGER]} if last["outcome"] == WAITING else {}
            return {"outcome": "unchanged", "round": last["round"], **waiting}
        number = last["round"] + 1 if last else 1
        with series.tracked(f"{recipe.name} round {number}") as run, cluster.session():
            run.log_settings(recipe.model_dump(mode="json", exclude={"tracking"}))
            preflight.check(recipe, "retrain", series.folder, beam_options, has_champion=last is not None)
            decision = _compete(series, run, number, inputs, beam_options)
            if decision["outcome"] == "postponed":
                return decision
            decision |= {"format_version": FORMAT_VERSION, "round": number, "fingerprint": fingerprint}
            decision |= {"time": now(), "carried_out": False}
            lease.check()
            storage.write_json(series.round_path(number, DECISION), decision)
            decision = carry_out(series, run.tracker.store, lease, decision)
            run.log_file(series.round_path(number, DECISION))
        for name in ("checkpoints", "training"):
            storage.remove(series.round_path(number, "model", name))
        return decision | ({"report": series.round_path(number, REPORT)} if recipe.retrain.approval else {})


def compare(series: Series, run: Run, number: int, name: str, requests: str, models: dict[str, str]) -> Comparison:
    """Score each model under its own settings, but unverified.

    Verification fails a few rows at random, which would widen the intervals until no challenger could pass.
    """
    systems = []
    for role, model in models.items():
        out = series.round_path(number, f"{role}-{name}")
        run.tracker.catch_up()  # the champion comes from the registry
        config = GenerationConfig.choose(model, None, {"verify": False})
        stages.generate(run, series.recipe, [requests], out, config, overwrite=True)
        systems.append(read_system(out, role))
    gated = {gate.metric for gate in series.rules()}
    evaluation = scoring.evaluate(systems, series.recipe.evaluate, gated=gated)
    for system, result in zip(systems, evaluation["systems"], strict=True):
        with run.child(f"evaluate {system.name}-{name}") as child:
            stages.log_scores(child, result["metrics"], system.summary)
    return Comparison(systems, evaluation)
