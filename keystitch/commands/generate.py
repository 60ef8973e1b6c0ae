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
    from keystitch.decoding import Decoding
    from keystitch.files.requests import Columns
    from keystitch.settings import Recipe


def _one(request: dict[str, Any], decoding: "Decoding", recipe: "Recipe", *, as_json: bool) -> None:
    from keystitch import console
    from keystitch.files import outputs
    from keystitch.inference.generator import Generator

    [row] = Generator(decoding, recipe.generate.device, recipe.generate.batch_size).generate([request])
    if as_json:
        print(outputs.as_json(row), file=console.stdout())
    elif row["text"]:
        for candidate in row.get("candidates") or [row]:
            print(candidate["text"], file=console.stdout())
        if missed := [str(keyword) for keyword, span in zip(row["keywords"], row["spans"], strict=True) if not span]:
            console.warn(f"{decoding.method} has no guarantee, and missed: {', '.join(missed)}")
    if row["error"]:
        console.say(f"error: {row['error']}")
        raise typer.Exit(3 if recipe.generate.max_error_rate < 1 else 0)


def _many(
    requests: list[str], out: str | None, decoding: "Decoding", recipe: "Recipe", columns: "Columns", *, overwrite: bool
) -> None:
    import shutil
    import tempfile

    from keystitch import console, tracking, workflow

    with tempfile.TemporaryDirectory() as scratch, tracking.parent_run(recipe.tracking, recipe.name, None) as parent:
        target = f"{scratch}/rows.jsonl" if out in (None, "-") else str(out)
        summary = workflow.generate(parent, recipe, requests, target, decoding, columns=columns, overwrite=overwrite)
        if target == out:
            print(f"{out}: {summary['rows']:,} rows, {summary['failed']:,} failed", file=console.stdout())
        else:
            with open(target, encoding="utf-8") as rows:
                shutil.copyfileobj(rows, console.stdout())
    exit_on_errors(summary, recipe.generate.max_error_rate)


def generate(
    requests: Annotated[
        list[str] | None, typer.Argument(metavar="[REQUESTS]...", help="Request files, or - for standard input.")
    ] = None,
    keywords: Annotated[
        list[str] | None, typer.Option("-k", "--keyword", help="A keyword or phrase; 'swim / swam' is any one of them.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="A .jsonl, .csv, .tsv, .txt or .parquet file, or a folder for Parquet shards.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A folder, hub name, URI or models:/name@alias. [default: the starter model]")
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="single-pass, staged, k2s, infill or dba. [default: the model's]")
    ] = None,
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
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Searches in flight.")] = None,
    shard_rows: Annotated[int | None, typer.Option(help="Rows per shard, the unit of resuming.")] = None,
    max_error_rate: Annotated[float | None, typer.Option(help="Exit with 3 above this share of failed rows.")] = None,
    recipe: RecipeName = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Write text that contains the keywords.

    With -k, print one sentence. With request files, write a row per request to --out, or as JSON Lines to standard
    output. The same command resumes an unfinished output.
    """
    if bool(keywords) == bool(requests):
        raise UsageError("give either keywords (-k storm -k ferry) or request files")
    if keywords and (
        out or column or keywords_column or separator or encoding or actors or shard_rows or engine == "ray"
    ):
        raise UsageError("-k prints one sentence; the options for files and clusters need request files")
    if order not in (None, "fixed", "free"):
        raise UsageError(f"--order {order}: it is fixed or free")
    with logged():
        from keystitch.decoding import Decoding
        from keystitch.files.cells import alternatives
        from keystitch.files.requests import Columns
        from keystitch.recipe import load_recipe

        decode = given(avoid=avoid or None, no_figures=no_figures or None, outputs=outputs, beam=beam, seed=seed)
        decode |= given(length_penalty=length_penalty, temperature=temperature, top_p=top_p, precision=precision)
        running = given(engine=engine, actors=actors, device=device, batch_size=batch_size, shard_rows=shard_rows)
        running |= given(max_error_rate=max_error_rate)
        settings = load_recipe(recipe, assignments or (), given(decode=decode, generate=running))
        defaults = given(order=order, min_words=min_words, max_words=max_words, max_chars=max_chars, source=source)
        columns = Columns.from_options(
            column or (), keywords_column or (), separator=separator, encoding=encoding, defaults=defaults
        )
        decoding = Decoding.choose(model, method, {})
        decoding = decoding.changed(settings.decode_changes(decoding.method) | decode)
        if keywords:
            _one({"keywords": list(map(alternatives, keywords)), **defaults}, decoding, settings, as_json=as_json)
        else:
            _many(requests or [], out, decoding, settings, columns, overwrite=overwrite)
