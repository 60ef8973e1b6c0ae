"""`retrain`, `promote`, `rollback` and `schedule`."""

import json
import shlex
from typing import Annotated

import typer

from keystitch.commands.options import AsJson, Assignments, RecipeArgument, logged
from keystitch.commands.stages import DryRun, show_dry_run

Folder = Annotated[str | None, typer.Option("--out", help="Folder for all rounds. [default: retrain.folder]")]


def retrain(
    context: typer.Context,
    recipe: RecipeArgument,
    out: Folder = None,
    assignments: Assignments = None,
    force: Annotated[bool, typer.Option("--force", help="Hold a round even if nothing has changed.")] = False,
    as_json: AsJson = False,
    dry_run: DryRun = False,
) -> None:
    """Train a challenger if the corpus has changed, and make it champion if it passes the gates.

    Safe to call at any time. Options after -- go to Beam.
    """
    with logged():
        from keystitch import api
        from keystitch.files.recipes import load_recipe
        from keystitch.runtime import console, credentials

        settings = load_recipe(recipe, assignments or ())
        if dry_run:
            show_dry_run(settings, "retrain", out, context.obj, as_json=as_json)
            return
        decision = api.retrain(settings, out, beam_options=context.obj, force=force)
        lines = {
            "busy": "busy: {reason}, so this call does nothing",
            "unchanged": "unchanged: the corpus and the recipe are those of round {round}",
            "postponed": "postponed: {reason}",
            "promoted": "promoted: version {challenger} of {name} is the champion (round {round})",
            "waiting": "waiting: version {challenger} of {name} passed the gates (round {round})",
            "rejected": "rejected: version {challenger} of {name} did not pass the gates (round {round})",
        }
        summary = lines[decision["outcome"]].format(name=settings.name, **decision)
        reasons = [f"  {'pass' if gate['passed'] else 'FAIL'}: {gate['reason']}" for gate in decision.get("gates", ())]
        steps = [f"Both models' texts are in {decision['report']}"] if "report" in decision else []
        if version := decision["challenger"] if decision["outcome"] == "waiting" else decision.get("waiting"):
            options = [*(["--out", out] if out else []), *(f"--set={one}" for one in assignments or ())]
            command = shlex.join(["keystitch", "promote", recipe, *options, "--version", version])
            steps.append(f"Version {version} waits for approval: {credentials.hidden(command)}")
        print(json.dumps(decision) if as_json else "\n".join([summary, *reasons, *steps]), file=console.stdout())


def promote(
    recipe: RecipeArgument,
    out: Folder = None,
    version: Annotated[str | None, typer.Option(help="The version that you have read, if several wait.")] = None,
    assignments: Assignments = None,
) -> None:
    """Make the challenger that waits for approval the champion."""
    with logged():
        from keystitch.files.recipes import load_recipe
        from keystitch.runtime import console
        from keystitch.workflows import promotion
        from keystitch.workflows.series import Series

        settings = load_recipe(recipe, assignments or ())
        decision = promotion.promote(Series.of(settings, out), version)
        replaced = f", in place of version {decision['champion']}" if decision["champion"] else ""
        print(f"version {decision['challenger']} of {settings.name} is the champion{replaced}", file=console.stdout())


def rollback(
    recipe: RecipeArgument,
    out: Folder = None,
    to: Annotated[str | None, typer.Option(help="A version. [default: the one that the champion replaced]")] = None,
    assignments: Assignments = None,
) -> None:
    """Move the champion alias back."""
    with logged():
        from keystitch.files.recipes import load_recipe
        from keystitch.runtime import console
        from keystitch.workflows import promotion
        from keystitch.workflows.series import Series

        settings = load_recipe(recipe, assignments or ())
        old, new = promotion.rollback(Series.of(settings, out), to)
        print(f"version {new} of {settings.name} is the champion, in place of version {old}", file=console.stdout())


def schedule(
    recipe: RecipeArgument,
    cron: Annotated[str, typer.Option(help="When to retrain, such as '0 3 * * 1'.")],
    timezone: Annotated[str, typer.Option(help="Of the cron expression.")] = "UTC",
    out: Folder = None,
    address: Annotated[str | None, typer.Option(help="Submit each round to this Ray dashboard.")] = None,
    assignments: Assignments = None,
) -> None:
    """Call retrain on a schedule, with Prefect, until interrupted."""
    with logged():
        from keystitch.files.recipes import load_recipe
        from keystitch.workflows import scheduling, submission
        from keystitch.workflows.series import Series

        settings = load_recipe(recipe, assignments or ())
        settings.check_no_server("retrain")
        series = Series.of(settings, out)
        series.check()
        stage = ["submit", "--stage", "retrain", "--address", address] if address else ["retrain"]
        arguments = [*stage, recipe, "--out", series.folder, *(f"--set={one}" for one in assignments or ())]
        submission.check_no_secret(*arguments)
        scheduling.serve(settings.name, arguments, cron, timezone)
