"""Moving the champion alias: after a round, and back again."""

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
    Decision,
    Series,
    now,
)


def rollback(series: Series, version: str | None) -> tuple[str, str]:
    """Give the alias back to the version that the champion replaced, or to `version`. Returns the old and the new."""
    name = series.recipe.name
    if not claims.recorded(series.folder):
        raise UsageError(f"{series.folder}: nothing has been retrained there")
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
    current = registry.aliased(store, name, CHAMPION)
    if decision["outcome"] == "promoted" and (current and str(current.version)) not in (old, version):
        moved = {"passed": False, "reason": "the champion was changed during the round"}
        decision = decision | {"outcome": "rejected", "gates": [*decision["gates"], moved]}
    verdict = "; ".join([decision["outcome"], *(gate["reason"] for gate in decision["gates"])])
    tags = {ROUND_TAG: decision["round"], VERDICT_TAG: verdict[:5000]}
    tags |= {REPLACED_TAG: old} if decision["outcome"] == "promoted" and old not in (None, version) else {}
    for key, value in tags.items():
        store.set_model_version_tag(name, version, key, str(value))
    if decision["outcome"] == "promoted":
        lease.check()
        store.set_registered_model_alias(name, CHAMPION, version)
    storage.write_json(series.round_path(decision["round"], DECISION), decision := decision | {"carried_out": True})
    return decision
