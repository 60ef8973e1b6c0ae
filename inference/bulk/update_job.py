"""From files to an update: with `--update`, or for a recipe's `fields`, whose first run is an update of nothing."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.errors import KeystitchError, UsageError
from keystitch.files import lakes, outputs, summaries
from keystitch.files.exports import Export, check_options
from keystitch.files.requests import Columns, find_requests
from keystitch.inference.bulk import job as bulk
from keystitch.inference.bulk import repair
from keystitch.inference.bulk.catalogue import Catalogue
from keystitch.inference.bulk.export_catalogue import ExportCatalogue, review_sheet
from keystitch.inference.bulk.plain_catalogue import PlainCatalogue
from keystitch.inference.bulk.runner import Runner
from keystitch.inference.bulk.scan import scan_requests
from keystitch.inference.bulk.update import Update
from keystitch.inference.bulk.update import UpdateOptions as UpdateOptions
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import console
from keystitch.storage import claims


def _keeps_its_form(path: str, out: str) -> bool:
    """Whether a delimited file comes back as it was saved. It does unless the output's name asks for another format."""
    is_other = {name.lower().removesuffix(".gz")[-4:] for name in (path, out)} == {".csv", ".tsv"}
    return out.lower().endswith((".csv", ".tsv", ".txt")) and not is_other


@contextlib.contextmanager
def opened_export(
    paths: Sequence[str], out: str, recipe: Recipe, decoding: GenerationConfig, columns: Columns
) -> Iterator[ExportCatalogue]:
    """The file is copied first, since the shop may export again while the job runs."""
    columns = check_options(decoding.columns(columns))
    with tempfile.NamedTemporaryFile() as copy:
        is_piped, is_one = paths == ["-"], len(paths) == 1 and not lakes.table_folder(paths[0])
        if "-" in paths and not is_piped:
            raise UsageError("a recipe's `fields` read either files or standard input")
        if is_piped or (is_one and _keeps_its_form(paths[0], out)):
            with contextlib.nullcontext(sys.stdin.buffer) if is_piped else storage.reading(paths[0]) as file:
                shutil.copyfileobj(file, copy)
            copy.flush()
        read = [copy.name] if is_piped else paths
        with contextlib.closing(Export(read, recipe.fields, columns, "standard input" * is_piped)) as export:
            is_spliced = copy.tell() and export.source and export.source.delimiter and _keeps_its_form(paths[0], out)
            if is_spliced and storage.checksum(copy.name) != storage.checksum(read[0]):
                raise KeystitchError(f"{paths[0]}: has changed while it was read. Run the command again.")
            if out.lower().endswith(".txt") and not is_spliced:
                raise UsageError(f"{out}: plain text has no columns for the `fields`. Name a .csv or an .xlsx file.")
            yield ExportCatalogue(export, decoding, out, copy.name if is_spliced else None)


@contextlib.contextmanager
def _opened(
    paths: Sequence[str], out: str, recipe: Recipe, decoding: GenerationConfig, columns: Columns
) -> Iterator[Catalogue]:
    if not recipe.fields:
        with tempfile.TemporaryFile() as lines:
            yield PlainCatalogue(scan_requests(paths, decoding.columns(columns), lines, out), lines, decoding, out)
        return
    if not outputs.is_single_file(out):
        raise UsageError(f"{out}: a recipe's `fields` fill one table. Name a file, such as {storage.name(out)}.csv.")
    storage.protect_inputs(paths, [review_sheet(out)])
    with opened_export(paths, out, recipe, decoding, columns) as catalogue:
        yield catalogue


def _finished(out: str, job: claims.JobIdentity, *, overwrite: bool) -> summaries.Summary | None:
    """Claim the output for a job with `fields` that is no update, and return its summary if it has nothing to do."""
    folder, sheet = summaries.job_folder(out), review_sheet(out)
    summary, digest = summaries.read_summary(out), outputs.digest(sheet)
    if digest and not (summary and digest == summary.get("review_digest")):
        if not overwrite:
            raise UsageError(f"{sheet}: exists, and is not as this job left it. {repair.ADVICE}")
        claims.clear(folder, (*bulk.OWNED, claims.FILE))
        storage.remove(sheet)
    if summary or outputs.digest(out) or claims.differences(folder, job):
        bulk.claim(out, job, overwrite=overwrite)
    return summaries.read_summary(out)


def update(
    inputs: Sequence[str],
    out: str,
    decoding: GenerationConfig,
    recipe: Recipe,
    columns: Columns,
    options: UpdateOptions | None,
    *,
    overwrite: bool = False,
) -> summaries.Summary | None:
    """Return the output's summary, or None after a dry run. Without `options`, an existing output is not changed."""
    out, paths = storage.absolute(out), find_requests(inputs)
    folder = summaries.job_folder(out)
    bulk.protect_inputs(out, [*paths, *(options.reviews if options else ())])
    bulk.check_kind(out)
    with _opened(paths, out, recipe, decoding, columns) as catalogue, claims.exclusively(folder, console.say, out):
        job = {"stage": "generate", "requests": catalogue.fingerprint, **decoding.identity}
        # As text, since a key that only one of two jobs has is otherwise taken for a newer release's.
        stated = recipe.model_dump_json(include={"fields"}, exclude_unset=True) + repr(columns.defaults or "")
        job |= {"fields": storage.fingerprint(stated)} if recipe.fields else {}
        bulk.remove_stored_secrets(folder)
        if not options and (summary := _finished(out, job, overwrite=overwrite)):
            console.skipped("generate")
            return summary
        runner, reading = Runner(folder, recipe.generate, recipe.ray_address), decoding.columns(columns)
        work = Update(catalogue, out, job, decoding, reading, runner, recipe.near_duplicates, options)
        # Files that no job has recorded may be anyone's, so they are claimed only once they have been adopted.
        recorded, is_dry = claims.recorded(folder), options and options.on_text
        if recorded["stage"] != "generate" if recorded else not (is_dry or work.files()):
            claims.claim(folder, job, overwrite=False, owned=bulk.OWNED)
        return work.run()
