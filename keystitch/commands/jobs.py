"""`submit`, and the commands that watch and stop a job."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from keystitch.commands.options import AsJson, Assignments, MaxCalls, Server, given, logged
from keystitch.commands.stages import DryRun, show_dry_run
from keystitch.errors import KeystitchError, UsageError

if TYPE_CHECKING:
    from keystitch.config.recipe import Recipe
    from keystitch.workflows.submission import Cluster

Address = Annotated[str, typer.Option(envvar="RAY_API_SERVER_ADDRESS", help="The Ray dashboard: http://head:8265.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="As submit printed it.")]


def _follow(cluster: "Cluster", job: str) -> None:
    """Ends with the job's own exit status."""
    from keystitch.runtime import console

    try:
        for text in cluster.follow(job):
            print(text, end="", file=console.stdout(), flush=True)
    except KeyboardInterrupt:
        raise KeystitchError(
            f"{job} goes on. `keystitch job stop {job} --address {cluster.address}` stops it."
        ) from None
    if (status := cluster.status(job))["exit_status"] in (2, 3):
        raise typer.Exit(status["exit_status"])
    if status["status"] != "succeeded":
        raise KeystitchError(f"{job} has {status['status']}: {status['message']}")


def _variables(assignments: list[str]) -> dict[str, str]:
    from keystitch.runtime import credentials

    variables = {}
    for name, equals, value in (assignment.partition("=") for assignment in assignments):
        if not equals or credentials.is_secret_name(name):
            cause = (
                "a secret would be stored with the job. Set it on the cluster." if equals else "write it as NAME=VALUE"
            )
            raise UsageError(f"--env {name}: {cause}")
        variables[name] = value
    return variables


def _check_model(recipe: "Recipe", model: str | None) -> None:
    """End the dry run of a bulk generation."""
    from keystitch.models import loading
    from keystitch.runtime import console, mlflow_client

    if model:
        with mlflow_client.using(recipe.tracking.uri):
            loading.resolve(model, weights=False)
    print("All checks passed. `keystitch generate --sample 20` tries and times the requests.", file=console.stdout())


def submit(
    context: typer.Context,
    address: Address,
    recipe: Annotated[str | None, typer.Argument(help="A shipped recipe's name, or a YAML file.")] = None,
    out: Annotated[str | None, typer.Option(help="A URI, or a folder that every node sees.")] = None,
    stage: Annotated[
        str | None, typer.Option(help="run, retrain or generate. [default: generate with --model]")
    ] = None,
    requests: Annotated[list[str] | None, typer.Option(help="A request file, folder or glob; may be repeated.")] = None,
    model: Annotated[str | None, typer.Option(help="To generate with: a URI, hub name or models:/name@alias.")] = None,
    server: Server = None,
    max_calls: MaxCalls = None,
    actors: Annotated[int | None, typer.Option(help="For generating. [default: one per GPU, or per core]")] = None,
    gpus: Annotated[int | None, typer.Option(help="That those actors share. [default: all]")] = None,
    assignments: Assignments = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable for the job.")] = None,
    install: Annotated[bool, typer.Option(help="Have Ray install the dependencies that its nodes lack.")] = True,
    check: Annotated[bool, typer.Option(help="First try storage and tracking from this machine.")] = True,
    autoscaling: Annotated[
        bool, typer.Option("--autoscaling", help="Wait for resources that are not there yet.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not follow its log.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Send a run, a round of retraining or a bulk generation to a Ray cluster.

    Options after -- go to Beam, or with --stage generate to that command.
    """
    stage = stage or ("generate" if model or server or (requests and not recipe) else "run")
    if stage not in ("run", "retrain", "generate"):
        raise UsageError(f"--stage {stage}: it is run, retrain or generate")
    if stage != "generate" and (model or not recipe):
        raise UsageError(f"{stage} takes a recipe and no --model. For a bulk generation, give --requests and --model.")
    with logged():
        from keystitch import storage
        from keystitch.files.recipes import load_recipe
        from keystitch.runtime import console
        from keystitch.workflows import submission
        from keystitch.workflows.resources import check_resources

        running = given(requests=requests or None, actors=actors, gpus=gpus)
        changes = given(
            ray_autoscaling=autoscaling or None, generate=running, server=given(url=server, max_calls=max_calls)
        )
        settings = load_recipe(recipe, assignments or (), changes)
        is_served = bool(settings.server.url) or any(one.partition("=")[0] == "--server" for one in context.obj)
        if stage != "generate":
            settings.check_no_server(stage)
        elif not is_served:
            settings = load_recipe(recipe, assignments or (), changes | {"generate": running | {"engine": "ray"}})
        settings = submission.portable(settings)
        if not (out := out or (settings.retrain.folder if stage == "retrain" else None)):
            raise UsageError("give --out: a URI, or a folder that every node sees")
        inputs = settings.generate.requests if stage == "generate" else (*settings.corpus, *settings.generate.requests)
        if not (inputs if stage == "generate" else settings.corpus):
            raise UsageError(
                "give --requests" if stage == "generate" else "no corpus is named. Give --set corpus=PATH."
            )
        out, variables = storage.absolute(out), _variables(env or [])
        if stage == "generate":
            named = ["--model", model if is_served else submission.located(model) or ""] if model else []
            arguments = [stage, *inputs, "--out", out, "--recipe", submission.RECIPE, *named, *context.obj]
        else:
            arguments = [stage, submission.RECIPE, "--out", out, "--", *context.obj]
        submission.check_no_secret(*submission.settings_text(settings), " ".join(arguments), *variables.values())
        cluster = submission.Cluster.at(address)
        resources = cluster.resources()
        check_resources(settings, resources, trains=stage != "generate")
        if check or dry_run:
            submission.check_services(settings, inputs, out)
        if dry_run:
            if stage == "generate":
                _check_model(settings, None if is_served else model)
            else:
                show_dry_run(settings, stage, out, context.obj, resources)
            return
        job = cluster.submit(settings, arguments, variables, install=install)
        if detach:
            print(job, file=console.stdout())
        else:
            console.say(f"submitted as {job}")
            _follow(cluster, job)


def status(
    address: Address,
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Without one, every keystitch job.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show whether a job is pending, running, succeeded, failed or stopped."""
    with logged():
        from keystitch.runtime import console
        from keystitch.workflows.submission import Cluster

        cluster = Cluster.at(address)
        for one in [cluster.status(job)] if job else cluster.jobs():
            print(json.dumps(one) if as_json else f"{one['id']}  {one['status']}", file=console.stdout())


def logs(
    job: JobId, address: Address, follow: Annotated[bool, typer.Option("--follow", help="Until it ends.")] = False
) -> None:
    """Print a job's log."""
    with logged():
        from keystitch.runtime import console
        from keystitch.workflows.submission import Cluster

        if follow:
            _follow(Cluster.at(address), job)
        else:
            print(Cluster.at(address).logs(job), end="", file=console.stdout())


def stop(job: JobId, address: Address) -> None:
    """Stop a job. Submitting it again resumes it."""
    with logged():
        from keystitch.runtime import console
        from keystitch.workflows.submission import Cluster

        print(f"{job}  {Cluster.at(address).stop(job)['status']}", file=console.stdout())
