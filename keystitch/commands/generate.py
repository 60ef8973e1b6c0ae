"""`generate`: one request from the command line, or files of them."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from keystitch.commands.options import (
    AsJson,
    Assignments,
    Encoding,
    Overwrite,
    RecipeName,
    exit_on_errors,
    given,
    logged,
)
from keystitch.errors import UsageError

if TYPE_CHECKING:
    from keystitch.config.recipe import Recipe
    from keystitch.files.requests import Columns
    from keystitch.models.decoding import Decoding


def _one(request: dict[str, Any], decoding: "Decoding", recipe: "Recipe", *, as_json: bool) -> None:
    from keystitch.files import outputs
    from keystitch.inference.generator import Generator
    from keystitch.runtime import console

    [row] = Generator(decoding, recipe.generate.device, recipe.generate.batch_size).generate([request])
    if as_json:
        print(outputs.as_json(row), file=console.stdout())
    elif row["text"]:
        for candidate in row.get("candidates") or [row]:
            print(candidate["text"], file=console.stdout())
        for unmet in row.get("relations_unmet") or ():
            console.warn(f"not met: {unmet['head']} | {unmet['label']} | {unmet['dependent']} ({unmet['reason']})")
        if missed := [str(keyword) for keyword, span in zip(row["keywords"], row["spans"], strict=True) if not span]:
            console.warn(f"{decoding.method} has no guarantee, and missed: {', '.join(missed)}")
    if row["error"]:
        console.say(f"error: {row['error']}")
        raise typer.Exit(3 if recipe.generate.max_error_rate < 1 else 0)


def _many(
    requests: list[str], out: str | None, decoding: "Decoding", recipe: "Recipe", columns: "Columns", **how: bool
) -> None:
    import shutil
    import tempfile

    from keystitch.runtime import console, tracking
    from keystitch.workflows import stages

    with tempfile.TemporaryDirectory() as scratch, tracking.parent_run(recipe.tracking, recipe.name, None) as parent:
        target = f"{scratch}/rows.jsonl" if out in (None, "-") else str(out)
        summary = stages.generate(parent, recipe, requests, target, decoding, columns=columns, **how)
        if target == out:
            print(f"{out}: {summary['rows']:,} rows, {summary['failed']:,} failed", file=console.stdout())
        else:
            with open(target, encoding="utf-8") as rows:
                shutil.copyfileobj(rows, console.stdout())
    exit_on_errors(summary, recipe.generate.max_error_rate)


def _duration(seconds: float) -> str:
    size, unit = next(
        pair
        for pair in ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds"))
        if seconds >= 2 * pair[0] or pair[0] == 1
    )
    return f"{seconds / size:.{0 if size == 1 else 1}f} {unit}"


def _sample(requests: list[str], count: int, decoding: "Decoding", recipe: "Recipe", columns: "Columns") -> None:
    from keystitch.files import outputs
    from keystitch.inference.bulk.sample import sample
    from keystitch.models import networks
    from keystitch.runtime import console

    sampled, settings = sample(requests, count, decoding, recipe.generate, columns), recipe.generate
    for row in sampled.rows:
        print(outputs.as_json(row), file=console.stdout())
    on_gpu = networks.choose_device(settings.device).type == "cuda"
    workers = (settings.gpus or settings.actors) if on_gpu else settings.actors
    spread = (sampled.seconds if on_gpu else sampled.cpu_seconds) / (workers or 1)
    failed = sum(bool(row["error"]) for row in sampled.rows)
    console.say(
        f"{len(sampled.rows):,} rows tried, {failed:,} failed. All {sampled.total:,} would take about "
        f"{_duration(sampled.seconds)} in one process here"
        + (f", or {_duration(spread)} on {workers} {'GPUs' if on_gpu else 'cores'}." if workers else ".")
    )


def generate(
    requests: Annotated[
        list[str] | None, typer.Argument(metavar="[REQUESTS]...", help="Request files, or - for standard input.")
    ] = None,
    keywords: Annotated[
        list[str] | None, typer.Option("-k", "--keyword", help="A keyword or phrase; 'swim / swam' is any one of them.")
    ] = None,
    relations: Annotated[
        list[str] | None, typer.Option("-r", "--relation", help="A triple: 'chased obj dog', or 'head | label | tail'.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="A .jsonl, .csv, .tsv, .txt or .parquet file, or a folder for Parquet shards.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A folder, hub name, URI or models:/name@alias. [default: the starter model]")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(help="single-pass, staged, k2s, infill, dba, reseal, rerank or base. [default: the model's]"),
    ] = None,
    identifier: Annotated[str | None, typer.Option(help="A model whose relation identifier is used.")] = None,
    order: Annotated[str | None, typer.Option(help="fixed or free, for rows that do not say.")] = None,
    min_words: Annotated[int | None, typer.Option(min=0, help="For rows that do not say.")] = None,
    max_words: Annotated[int | None, typer.Option(min=1, help="For rows that do not say.")] = None,
    max_chars: Annotated[int | None, typer.Option(min=1, help="For rows that do not say.")] = None,
    source: Annotated[str | None, typer.Option(help="Text to condition on, for rows that have none.")] = None,
    avoid: Annotated[list[str] | None, typer.Option(help="A word or phrase that no row may write.")] = None,
    no_figures: Annotated[
        bool, typer.Option("--no-figures", help="No digit or currency sign outside keywords.")
    ] = False,
    outputs: Annotated[int | None, typer.Option("-n", "--outputs", help="Distinct texts per request.")] = None,
    beam: Annotated[int | None, typer.Option(help="Beam width; 1 is greedy.")] = None,
    length_penalty: Annotated[float | None, typer.Option(help="Higher favours longer texts.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Sample, at this temperature.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much of the probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="With each row's id, fixes the draws.")] = None,
    precision: Annotated[str | None, typer.Option(help="float32, int8 (CPU) or bfloat16 (GPU).")] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=NAME", help="Read a field from a column; FIELD= unmaps it.")
    ] = None,
    keywords_column: Annotated[list[str] | None, typer.Option(help="A column with keywords; may be repeated.")] = None,
    separator: Annotated[str | None, typer.Option(help="What parts the keywords in a cell or a line.")] = None,
    encoding: Encoding = None,
    engine: Annotated[str | None, typer.Option(help="auto, local or ray.")] = None,
    actors: Annotated[int | None, typer.Option(help="Ray actors. [default: one per GPU, or per core]")] = None,
    gpus: Annotated[int | None, typer.Option(help="GPUs that the actors share. [default: all]")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Searches in flight.")] = None,
    shard_rows: Annotated[int | None, typer.Option(help="Rows per shard, the unit of resuming.")] = None,
    max_error_rate: Annotated[float | None, typer.Option(help="Exit with 3 above this share of failed rows.")] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only try N rows, and project the whole job's time.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Redo only the failed rows of --out.")] = False,
    recipe: RecipeName = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Write text that contains the keywords.

    With -k, -r or only --source, print one text. With request files, write a row per request to --out, or as JSON
    Lines to standard output. The same command resumes an unfinished output.
    """
    if bool(keywords or relations or (source and not requests)) == bool(requests):
        raise UsageError("give either keywords (-k storm -k ferry), relations (-r 'chased obj dog') or request files")
    for_files = (out, column, keywords_column, separator, encoding, actors, gpus, shard_rows, sample, retry_failed)
    if not requests and (any(for_files) or engine == "ray"):
        raise UsageError("-k prints one sentence; the options for files and clusters need request files")
    if retry_failed and (overwrite or sample or out in (None, "-")):
        raise UsageError("--retry-failed needs the --out of an earlier job, and neither --overwrite nor --sample")
    if order not in (None, "fixed", "free"):
        raise UsageError(f"--order {order}: it is fixed or free")
    with logged():
        from keystitch.config.tasks import TASKS
        from keystitch.files.cells import alternatives, split_triple
        from keystitch.files.recipes import load_recipe
        from keystitch.files.requests import Columns
        from keystitch.models.decoding import Decoding
        from keystitch.runtime import mlflow_client

        decode = given(avoid=avoid or None, no_figures=no_figures or None, outputs=outputs, beam=beam, seed=seed)
        decode |= given(length_penalty=length_penalty, temperature=temperature, top_p=top_p, precision=precision)
        decode |= given(identifier=identifier)
        running = given(engine=engine, actors=actors, device=device, batch_size=batch_size, shard_rows=shard_rows)
        running |= given(max_error_rate=max_error_rate, gpus=gpus)
        settings = load_recipe(recipe, assignments or (), given(decode=decode, generate=running))
        defaults = given(order=order, min_words=min_words, max_words=max_words, max_chars=max_chars, source=source)
        columns = Columns.from_options(
            column or (), keywords_column or (), separator=separator, encoding=encoding, defaults=defaults
        )
        if out and not overwrite and not sample:
            from keystitch.inference.bulk.job import pinned

            model = pinned(model, out)
        with mlflow_client.using(settings.tracking.uri):
            decoding = Decoding.choose(model, method, given(identifier=settings.decode.identifier))
            decoding = decoding.changed(settings.decode_changes(decoding.method) | decode)
            if not requests:
                if not keywords and not relations and TASKS[decoding.bundle.task].main_field != "source":
                    raise UsageError(
                        "give keywords (-k storm -k ferry) or relations too; a source alone is for summaries"
                    )
                asked = given(
                    keywords=list(map(alternatives, keywords or ())),
                    relations=list(map(split_triple, relations or ())) or None,
                )
                _one(asked | defaults, decoding, settings, as_json=as_json)
            elif sample:
                _sample(requests, sample, decoding, settings, columns)
            else:
                _many(requests, out, decoding, settings, columns, overwrite=overwrite, retry_failed=retry_failed)
