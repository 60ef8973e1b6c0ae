"""`generate`: one request from the command line, or files of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keystitch.commands.constraint_flags import ConstraintFlags, with_constraint_flags
from keystitch.commands.options import (
    AsJson,
    Assignments,
    ColumnNames,
    Encoding,
    KeywordsColumns,
    MaxCalls,
    Overwrite,
    RecipeName,
    Server,
    exit_on_errors,
    given,
    logged,
)
from keystitch.errors import KeystitchError, UsageError

if TYPE_CHECKING:
    from keystitch.config.recipe import Recipe
    from keystitch.files.requests import Columns
    from keystitch.files.summaries import Summary
    from keystitch.models.decoding import GenerationConfig


def _one(
    request: dict[str, Any], decoding: "GenerationConfig", recipe: "Recipe", columns: "Columns", *, as_json: bool
) -> None:
    from keystitch.files import outputs
    from keystitch.inference.rows import RowWriter
    from keystitch.runtime import console

    writer = RowWriter(decoding, recipe.generate.device, recipe.generate.batch_size, one_text=True)
    [row] = writer.write_all([decoding.columns(columns).row(request, 0)])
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


def _show_prompt(requests: list[str] | dict[str, Any], decoding: "GenerationConfig", columns: "Columns") -> None:
    from keystitch.errors import RowError
    from keystitch.files.requests import find_requests, read_rows
    from keystitch.inference.engines.loading import show_prompt
    from keystitch.runtime import console

    if not decoding.is_prompted_in_words:
        raise UsageError(f"--show-prompt is for guided. {decoding.method} takes no prompt in words.")
    columns = decoding.columns(columns)
    rows = [columns.row(requests, 0)] if isinstance(requests, dict) else read_rows(find_requests(requests), columns)
    if (row := next(iter(rows), None)) is None:
        raise UsageError(f"{', '.join(requests)}: no requests in it")
    try:
        print(show_prompt(decoding, decoding.request(row)), file=console.stdout())
    except RowError as error:
        raise UsageError(str(error)) from None


def _show_field_prompts(
    requests: list[str], decoding: "GenerationConfig", recipe: "Recipe", columns: "Columns"
) -> None:
    from keystitch.inference.bulk.sample import field_prompts
    from keystitch.runtime import console

    for name, prompt in field_prompts(requests, decoding, recipe, columns):
        print(f"=== {name} ===\n{prompt}\n", file=console.stdout())


def _outcome(out: str, summary: "Summary") -> str:
    counts = [f"{summary['rows']:,} rows", *([f"{summary['texts']:,} texts"] if "texts" in summary else [])]
    doubts = {"near_duplicates": "near-duplicates", "warnings": "kept with a warning"}
    counts += [
        f"{summary['failed']:,} failed",
        *(f"{summary.get(key):,} {said}" for key, said in doubts.items() if summary.get(key)),
    ]
    return f"{out}: {', '.join(counts)}" + (f". Review them in {summary['review_sheet']}" if "texts" in summary else "")


def _many(run: Callable[[str], "Summary"], out: str | None, max_error_rate: float) -> None:
    """Without an `out`, the job writes to a scratch file, which is then printed."""
    import shutil
    import tempfile

    from keystitch.inference.bulk.runner import Stopped
    from keystitch.runtime import console

    with tempfile.TemporaryDirectory() as scratch:
        target = f"{scratch}/rows.jsonl" if out in (None, "-") else str(out)
        try:
            summary = run(target)
        except Stopped as stop:
            if target == out:
                raise
            raise KeystitchError(f"{stop.cause}. Only a job with --out can be resumed.") from None
        if target == out:
            print(_outcome(target, summary), file=console.stdout())
        else:
            with open(target, encoding="utf-8") as rows:
                shutil.copyfileobj(rows, console.stdout())
    if "usage" in summary:
        each = "" if "update" in summary else f"; {summary['usage']['calls'] / summary['rows']:.2f} calls a row"
        console.say(console.usage(summary["usage"]) + each)
    exit_on_errors(summary, max_error_rate)


def _sample(
    requests: list[str], count: int, decoding: "GenerationConfig", recipe: "Recipe", columns: "Columns"
) -> None:
    from keystitch.files import outputs
    from keystitch.inference.bulk.sample import sample, sample_fields
    from keystitch.runtime import console

    sampled, settings = (
        (sample_fields if recipe.fields else sample)(requests, count, decoding, recipe, columns),
        recipe.generate,
    )
    for row in sampled.rows:
        print(outputs.as_json(row), file=console.stdout())
    failed = sum(bool(row["error"]) for row in sampled.rows)
    tried = f"{len(sampled.rows):,} {'texts' if recipe.fields else 'rows'} tried"
    projection = f"{tried}, {failed:,} failed. All {sampled.total:,} would take about"
    if recipe.server.url and sampled.usage:
        at_once = min(count, len(sampled.rows), recipe.server.concurrency)
        time = f"{console.duration(sampled.seconds)} with {at_once} at once"
        console.say(f"{projection} {console.usage(sampled.usage)}, and {time}.")
        return
    from keystitch.models import networks

    on_gpu = networks.choose_device(settings.device).type == "cuda"
    workers = (settings.gpus or settings.actors) if on_gpu else settings.actors
    spread = (sampled.seconds if on_gpu else sampled.cpu_seconds) / (workers or 1)
    console.say(
        f"{projection} {console.duration(sampled.seconds)} in one process here"
        + (f", or {console.duration(spread)} on {workers} {'GPUs' if on_gpu else 'cores'}." if workers else ".")
    )


@with_constraint_flags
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
        str | None,
        typer.Option(help="A .jsonl, .csv, .tsv, .xlsx, .txt or .parquet file, a .delta table or a folder for shards."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="A folder, hub name, URI or models:/name@alias. The small `starter` writes only news, and "
            "`starter-chat` only news, everyday scenes and restaurants. [default: a chat model]"
        ),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            help="guided, single-pass, staged, k2s, infill, mcmc, dba, reseal, rerank or base. [default: the model's]"
        ),
    ] = None,
    server: Server = None,
    concurrency: Annotated[int | None, typer.Option(help="Calls in flight to that server. [default: 16]")] = None,
    max_calls: MaxCalls = None,
    identifier: Annotated[
        str | None, typer.Option(help="What finds relations: a spaCy pipeline, as spacy:NAME, or a model that has one.")
    ] = None,
    *,
    rules: ConstraintFlags,
    instruction: Annotated[str | None, typer.Option(help="What to write, for rows that do not say.")] = None,
    template: Annotated[
        str | None, typer.Option(help="Each row's instruction, from its columns: 'Describe {name}: {attributes}'.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message, for a voice.")] = None,
    examples: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Worked examples: requests, each with its text.")
    ] = None,
    show_prompt: Annotated[
        bool, typer.Option("--show-prompt", help="Only print what the model would see for the first request.")
    ] = False,
    revise: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Keep this column's text if it passes, and otherwise revise it."),
    ] = None,
    entailment_model: Annotated[
        str | None, typer.Option(help="An NLI model, to prefer texts that follow from the source.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Text to condition on, for rows that have none.")] = None,
    outputs: Annotated[int | None, typer.Option("-n", "--outputs", help="Distinct texts per request.")] = None,
    beam: Annotated[int | None, typer.Option(help="Beam width; 1 is greedy.")] = None,
    length_penalty: Annotated[float | None, typer.Option(help="Higher favours longer texts.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Sample, at this temperature.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much of the probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="With each row's id, fixes the draws.")] = None,
    precision: Annotated[str | None, typer.Option(help="auto, float32, int8 (CPU), bfloat16 or float16 (GPU).")] = None,
    backend: Annotated[str | None, typer.Option(help="What runs local weights: auto, torch or vllm.")] = None,
    column: ColumnNames = None,
    keywords_column: KeywordsColumns = None,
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
        int | None, typer.Option(min=1, metavar="N", help="Only show how rows are read, try N, and project the cost.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Redo only the failed rows of --out.")] = False,
    update: Annotated[
        bool, typer.Option("--update", help="Bring --out up to date with changed rows, rules and reviews.")
    ] = False,
    reviews: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="For --update: a reviewed copy of the output, or a report's decisions."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what --update would write, and why.")] = False,
    recipe: RecipeName = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Write text that contains the keywords.

    With -k, -r, --instruction or --source, print one text. With request files, write a row per request to --out, or as
    JSON Lines to standard output. The same command resumes an unfinished output. A recipe's `fields` fill
    several columns of a table, such as a shop's export.
    """
    if bool(keywords or relations or ((source or instruction) and not requests)) == bool(requests):
        raise UsageError(
            "give either keywords (-k storm), relations (-r 'chased obj dog'), --instruction or request files"
        )
    for_files = (
        out,
        template,
        revise,
        column,
        keywords_column,
        separator,
        encoding,
        actors,
        gpus,
        shard_rows,
        sample,
        retry_failed,
        update,
    )
    if not requests and (any(for_files) or engine == "ray"):
        raise UsageError("-k prints one sentence; the options for files and clusters need request files")
    if retry_failed and (overwrite or sample or out in (None, "-")):
        raise UsageError("--retry-failed needs the --out of an earlier job, and neither --overwrite nor --sample")
    if (update or reviews or dry_run) and (not update or overwrite or sample or show_prompt or out in (None, "-")):
        raise UsageError(
            "--update needs an --out, and takes no --overwrite, --sample or --show-prompt. "
            "--reviews and --dry-run need --update."
        )
    from keystitch.files import notices
    from keystitch.runtime import console

    with logged(), notices.sent_to(console.warn):
        from keystitch.config.tasks import TASKS
        from keystitch.files.cells import alternatives, split_triple
        from keystitch.files.recipes import load_recipe
        from keystitch.files.requests import Columns
        from keystitch.workflows import generation

        decode = rules.settings | given(outputs=outputs, beam=beam, seed=seed)
        decode |= given(length_penalty=length_penalty, temperature=temperature, top_p=top_p, precision=precision)
        decode |= given(identifier=identifier, entailment_model=entailment_model, examples=examples or None)
        decode |= given(instruction=instruction, template=template, system=system, backend=backend)
        running = given(engine=engine, actors=actors, device=device, batch_size=batch_size, shard_rows=shard_rows)
        running |= given(max_error_rate=max_error_rate, gpus=gpus)
        serving = given(url=server, concurrency=concurrency, max_calls=max_calls)
        settings = load_recipe(recipe, assignments or (), given(decode=decode, generate=running, server=serving))
        if serving and not settings.server.url:
            raise UsageError("the server's settings need its address: give --server or server.url")
        if settings.server.url and settings.server.max_calls and requests and not sample and out in (None, "-"):
            raise UsageError("--max-calls needs --out, where the rows that are done can be kept")
        defaults = rules.defaults | given(source=source)
        columns = Columns.from_options(
            [*(column or ()), *([f"revise={revise}"] if revise else [])],
            keywords_column or (),
            separator=separator,
            encoding=encoding,
            defaults=defaults,
        )
        if settings.fields and not requests:
            raise UsageError("a recipe's `fields` fill a table, so name its file")
        if requests and out and dry_run:
            how = reviews or (), lambda line: print(console.printable(line), file=console.stdout())
            generation.preview_update(settings, requests, out, model, method, decode, columns, *how)
            return
        if requests and not (sample or show_prompt):
            modes = {"overwrite": overwrite, "retry_failed": retry_failed, "update": update}
            _many(
                lambda target: generation.generate_files(
                    settings, requests, target, model, method, decode, columns, **modes, reviews=reviews or ()
                ),
                out,
                settings.generate.max_error_rate,
            )
            return
        decoding = generation.configure(settings, model, method, decode, columns)
        has_task = keywords or relations or decoding.settings.instruction
        if not (requests or has_task or TASKS[decoding.bundle.task].main_field == "source"):
            raise UsageError(
                "give keywords (-k storm -k ferry) or relations too. A source alone needs an --instruction."
            )
        triples = list(map(split_triple, relations or ()))
        asked = given(keywords=list(map(alternatives, keywords or ())), relations=triples or None)
        if show_prompt and requests and settings.fields:
            _show_field_prompts(requests, decoding, settings, columns)
        elif show_prompt:
            _show_prompt(requests or asked, decoding, columns)
        elif requests and sample:
            _sample(requests, sample, decoding, settings, columns)
        else:
            _one(asked, decoding, settings, columns, as_json=as_json)
