"""Moving the champion alias: after a round, on a person's approval, and back again."""

import getpass
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.models import registry
from keystitch.storage import claims
from keystitch.storage.lease import Lease
from keystitch.workflows.series import (
    CHALLENGER,
    CHAMPION,
    DECISION,
    REPLACED_TAG,
    ROUND_TAG,
    VERDICT_TAG,
    WAITING,
    Decision,
    Series,
    now,
)


def _check_begun(series: Series) -> None:
    if not claims.recorded(series.folder):
        raise UsageError(f"{series.folder}: nothing has been retrained there")


def _holder(store: Any, name: str, alias: str) -> str | None:
    version = registry.aliased(store, name, alias)
    return version and str(version.version)


def _waiting(series: Series, champion: str | None) -> dict[str, Decision]:
    """Return the decisions that a person may approve, by version and newest first.

    Each is its version's latest, was reached against today's champion, and is newer than the last promotion. The
    version may be the champion itself, if `promote` was killed after it had moved the alias.
    """
    latest: dict[str, Decision] = {}
    for decision in series.decisions():
        if decision["outcome"] == "promoted":
            break
        latest.setdefault(decision[CHALLENGER], decision)
    return {
        version: decision
        for version, decision in latest.items()
        if decision["outcome"] == WAITING and champion in (decision[CHAMPION], version)
    }


def _refusal(series: Series, version: str | None, waiting: dict[str, Decision]) -> str:
    name, choices = series.recipe.name, " and ".join(sorted(waiting, key=int))
    if version is None and waiting:
        return f"versions {choices} of {name} are waiting. Name the one that you have read with --version."
    decision = next((one for one in series.decisions() if version in (None, one[CHALLENGER])), None)
    causes = {
        "promoted": "has been promoted already",
        "rejected": "did not pass the gates",
        "superseded": "was passed over when another was promoted",
        WAITING: "was compared with an earlier champion. `keystitch retrain --force` holds a new round",
    }
    cause = decision and f"version {decision[CHALLENGER]} of {name} {causes[decision['outcome']]}"
    cause = cause or f"no round of {name} has {f'trained version {version}' if version else 'finished'}"
    return f"{cause}. " + (f"Waiting: {choices}." if waiting else "No challenger is waiting.")


def promote(series: Series, version: str | None) -> Decision:
    """Make a waiting challenger the champion. If several wait, `version` must say which the person has read."""
    name = series.recipe.name
    _check_begun(series)
    with series.exclusively() as lease, series.tracked(f"{name} promotion") as run:
        waiting = _waiting(series, _holder(run.tracker.store, name, CHAMPION))
        if version is None and len(waiting) == 1:
            [version] = waiting
        if version not in waiting:
            raise UsageError(_refusal(series, version, waiting))
        decision = waiting[version] | {"outcome": "promoted", "approved": f"by {_user()}, at {now()}"}
        run.log_settings({"from": decision[CHAMPION], "to": version, "approved": decision["approved"]})
        decision = carry_out(series, run.tracker.store, lease, decision)
        for other in (one for one in waiting.values() if one[CHALLENGER] != version):
            storage.write_json(series.round_path(other["round"], DECISION), other | {"outcome": "superseded"})
    return decision


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "an unnamed user"


def rollback(series: Series, version: str | None) -> tuple[str, str]:
    """Give the alias back to the version that the champion replaced, or to `version`. Returns the old and the new."""
    name = series.recipe.name
    _check_begun(series)
    with series.exclusively() as lease, series.tracked(f"{name} rollback") as run:
        store = run.tracker.store
        if (champion := registry.aliased(store, name, CHAMPION)) is None:
            raise UsageError(f"{name} has no champion")
        if (version := version or champion.tags.get(REPLACED_TAG)) is None:
            raise UsageError(f"version {champion.version} of {name} replaced no other. Name one with --to.")
        if version not in (
            known := sorted((str(one.version) for one in store.search_model_versions(f"name = '{name}'")), key=int)
        ):
            raise UsageError(f"{name} has no version {version} (it has {', '.join(known)})")
        lease.check()
        store.set_model_version_tag(name, champion.version, "keystitch.rolled_back", f"to {version}, at {now()}")
        store.set_registered_model_alias(name, CHAMPION, version)
        run.log_settings({"from": champion.version, "to": version})
    return str(champion.version), version


def carry_out(series: Series, store: Any, lease: Lease, decision: Decision) -> Decision:
    """The decision is stored before the alias moves, so a crash in between is made good by the next call."""
    name, version, old = series.recipe.name, decision[CHALLENGER], decision[CHAMPION]
    lease.check()
    if decision["outcome"] != "rejected" and _holder(store, name, CHAMPION) not in (old, version):
        moved = {"passed": False, "reason": "the champion was changed during the round"}
        decision = decision | {"outcome": "rejected", "gates": [*decision["gates"], moved]}
    verdict = "; ".join([decision["outcome"], *(gate["reason"] for gate in decision["gates"])])
    tags = {ROUND_TAG: decision["round"], VERDICT_TAG: verdict[:5000]}
    tags |= {REPLACED_TAG: old} if decision["outcome"] == "promoted" and old not in (None, version) else {}
    tags |= {"keystitch.approved": decision["approved"]} if "approved" in decision else {}
    for key, value in tags.items():
        store.set_model_version_tag(name, version, key, str(value))
    if decision["outcome"] == "promoted":
        lease.check()
        store.set_registered_model_alias(name, CHAMPION, version)
    _move_challenger(series, store, decision)
    storage.write_json(series.round_path(decision["round"], DECISION), decision := decision | {"carried_out": True})
    return decision


def _move_challenger(series: Series, store: Any, decision: Decision) -> None:
    """The alias names the latest round's model. With approval, it names the newest of those that wait."""
    name, version = series.recipe.name, decision[CHALLENGER]
    if series.recipe.retrain.approval:
        champion = _holder(store, name, CHAMPION)
        version = next((one for one in _waiting(series, champion) if one != champion), None)
    if version:
        store.set_registered_model_alias(name, CHALLENGER, version)
    elif _holder(store, name, CHALLENGER):
        store.delete_registered_model_alias(name, CHALLENGER)
