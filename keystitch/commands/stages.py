"""`run`, `prepare`, `train` and `recipes`."""

import json
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from keystitch.commands.options import (
    Assignments,
    Encoding,
    Overwrite,
    RecipeArgument,
    RecipeName,
    exit_on_errors,
    given,
    logged,
)

if TYPE_CHECKING:
    from keystitch.config.recipe import Recipe
    from keystitch.runtime.cluster import Resources
    from keystitch.workflows.run import Outcome

_SAMPLES = 6
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check everything, and estimate the size and the time. No data is written.")
]


def _show(outcome: "Outcome", out: str, task: str) -> None:
    import pyarrow.parquet as pq
    from rich.text import Text

    from keystitch import storage
    from keystitch.config.tasks import TASKS
    from keystitch.evaluation import comparison, scoring
    from keystitch.runtime import console
    from keystitch.workflows import before_after, run

    results, spec = console.results(), TASKS[task]
    for method, folder in outcome.outputs.items():
        results.print(f"\nSamples ({method})", style="bold")
        with storage.reading(storage.expand([folder])[0]) as file:
            rows = pq.read_table(file).slice(0, max(2, _SAMPLES // len(outcome.outputs))).to_pylist()
        for row in rows:
            text = Text(row["text"] or f"({row['error']})")
            for span in filter(None, row["spans"] or []):
                text.stylize("bold yellow", *span)
            asked = [*map(" / ".join, row["keywords"] or []), *map(" | ".join, row["relations"] or [])]
            shown = [*asked, *filter(None, [row["source"]])] if spec.has_relations else asked
            results.print("  " + ("; " if spec.has_relations else ", ").join(shown), style="dim")
            results.print(Text("    ") + text, soft_wrap=True)
    scoring.show(outcome.evaluation)
    if outcome.before_after:
        comparison.show(outcome.before_after, before_after.TITLE)
    lines = {
        "Report": storage.join(out, run.REPORT),
        "Generate": f"keystitch generate {spec.example} --model {shlex.quote(outcome.model)}",
        "MLflow": outcome.viewer,
    }
    for label, line in given(**lines).items():
        results.print(f"{label + ':':<10}{line}", soft_wrap=True)


def show_dry_run(
    recipe: "Recipe",
    stage: str,
    out: str | None,
    beam_options: list[str],
    on: "Resources | None" = None,
    *,
    as_json: bool = False,
) -> None:
    from keystitch.runtime import console
    from keystitch.workflows import dry_run

    found = dry_run.dry_run(recipe, stage, out, beam_options, on)
    print(json.dumps(vars(found)) if as_json else dry_run.describe(found), file=console.stdout())


def run(
    context: typer.Context,
    recipe: RecipeArgument,
    out: Annotated[str, typer.Option(help="Folder for the data, model, output, metrics and MLflow store.")],
    assignments: Assignments = None,
    dry_run: DryRun = False,
) -> None:
    """Prepare, train, generate and evaluate.

    Finished stages are skipped. A changed input or setting replaces the stages that it affects. Options after -- go
    to Beam.
    """
    with logged():
        from keystitch import api
        from keystitch.files.recipes import load_recipe

        settings = load_recipe(recipe, assignments or ())
        if dry_run:
            show_dry_run(settings, "run", out, context.obj)
            return
        outcome = api.run(settings, out, beam_options=context.obj)
        _show(outcome, out, settings.task)
        for summary in outcome.summaries:
            exit_on_errors(summary, settings.generate.max_error_rate)


def prepare(
    context: typer.Context,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Corpus files, folders or globs.")],
    out: Annotated[str, typer.Option(help="Folder for the data set.")],
    recipe: RecipeName = None,
    task: Annotated[
        str | None,
        typer.Option(help="keywords, instructions, dependency-placement, data-to-text, fact-editing or summarization."),
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="For keywords: single-pass, staged, k2s, infill, dba or mcmc.")
    ] = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a corpus into training pairs. Options after -- go to Beam."""
    with logged():
        from keystitch import api
        from keystitch.files.recipes import load_recipe
        from keystitch.runtime import console

        settings = load_recipe(
            recipe, assignments or (), given(task=task, method=method, prepare=given(encoding=encoding))
        )
        manifest = api.prepare(inputs, out, recipe=settings, beam_options=context.obj, overwrite=overwrite).manifest
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in manifest["dropped"].items()) or "none"
        print(f"{out}: read {manifest['read']:,}, kept {manifest['kept']:,}, dropped {dropped}", file=console.stdout())
        for split, size in manifest["splits"].items():
            print(f"  {split}: {size['examples']:,} examples, {size['pairs']:,} pairs", file=console.stdout())


def train(
    data: Annotated[str, typer.Option(help="A prepared data set.")],
    out: Annotated[str, typer.Option(help="Folder for the model and its checkpoints.")],
    recipe: RecipeName = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model, for the method that the data was prepared for.

    The same command resumes from the last checkpoint.
    """
    with logged():
        from keystitch import api, storage
        from keystitch.evaluation import comparison
        from keystitch.files.recipes import load_recipe
        from keystitch.runtime import console
        from keystitch.workflows import before_after

        model = api.train(data, out, recipe=load_recipe(recipe, assignments or ()), overwrite=overwrite)
        result = model.description["training"]
        loss = result["best_validation_loss"]
        best = "" if loss is None else f"; best validation loss {loss:.3f} at step {result['best_step']:,}"
        print(f"{out}: {result['steps']:,} steps over {result['pairs']:,} pairs{best}", file=console.stdout())
        for name, own in model.description.get("companions", {}).items():
            scores = ", ".join(f"{metric} {value:.1f}" for metric, value in own.get("test", {}).items())
            print(f"  {name}: {scores + ' on the test split' if scores else 'not tested'}", file=console.stdout())
        if model.before_after:
            comparison.show(model.before_after, before_after.TITLE)
            print(f"Report: {storage.join(out, before_after.FOLDER, before_after.REPORT)}", file=console.stdout())
        if model.viewer:
            print(f"MLflow: {model.viewer}", file=console.stdout())


def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe with every setting filled in.")] = None,
    assignments: Assignments = None,
) -> None:
    """List the shipped recipes, or print one."""
    import yaml

    from keystitch.files.recipes import SHIPPED, load_recipe
    from keystitch.runtime import console

    if name or assignments:
        print(
            yaml.safe_dump(load_recipe(name, assignments or ()).model_dump(mode="json"), sort_keys=False),
            end="",
            file=console.stdout(),
        )
        return
    for path in sorted(SHIPPED.glob("*.yaml")):
        print(f"{path.stem:<24}{path.read_text().splitlines()[0].removeprefix('# ')}", file=console.stdout())
