"""The bulk job: request files in, one output row per request out, in this process or on Ray Data."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa

from keystitch import storage
from keystitch.config.generate import DecodeSettings, GenerateSettings
from keystitch.errors import KeystitchError, UsageError
from keystitch.files import delta, outputs, reviews, summaries
from keystitch.files import ledger as ledgers
from keystitch.files.ledger import Ledger
from keystitch.files.requests import Columns, find_requests
from keystitch.inference.bulk import adoption, duplicates, progress, repair, retries, totals
from keystitch.inference.bulk.batches import Batches, batches_folder
from keystitch.inference.bulk.duplicates import Policy
from keystitch.inference.bulk.plain_catalogue import PlainCatalogue
from keystitch.inference.bulk.runner import Runner, keeping, shard_size
from keystitch.inference.bulk.scan import scan_requests
from keystitch.inference.bulk.shards import WORK, Shards
from keystitch.inference.bulk.update import BACKUP
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import console, credentials
from keystitch.storage import claims

OWNED = (summaries.SUMMARY, WORK, summaries.PARTS, progress.FILE, ledgers.FILE, BACKUP)


def protect_inputs(out: str, inputs: Iterable[str]) -> None:
    """Refuse an output that would replace a file which the job reads, whatever name that has."""
    folder = summaries.job_folder(out := storage.absolute(out))
    storage.protect_inputs(inputs, [*claims.owned_paths(folder, OWNED), *[out] * (folder != out)])


def remove_stored_secrets(folder: str) -> None:
    """Earlier releases recorded `server.extra_body` whole, with any key in it."""
    for path in claims.owned_paths(folder, (summaries.SUMMARY, claims.FILE)):
        job = (record := storage.read_json(path)).get("job", {})
        for one in (job, *job.get("earlier", [])):
            if (text := one.get("server")) and credentials.hidden(text) != text:
                one["server"] = credentials.hidden(text)
                storage.write_json(path, record)


def check_kind(out: str) -> None:
    if outputs.is_single_file(out) and storage.is_folder(out) and not delta.is_table(out):
        raise UsageError(f"{out}: is a folder, but its name asks for one file")


def claim(out: str, job: claims.JobIdentity, *, overwrite: bool) -> None:
    """Make the output this job's. Another job's work, or an output that was edited, goes only with `overwrite`."""
    folder, summary = summaries.job_folder(out), summaries.read_summary(out)
    check_kind(out)
    if not (summary and (folder == out or outputs.digest(out))) and is_updated(out):
        if not overwrite:
            raise UsageError(f"{out}: is missing, or its update has not finished. {repair.ADVICE}")
        claims.clear(folder, (*OWNED, claims.FILE))
    elif folder != out:
        if not (digest := outputs.digest(out)):
            is_stale = summary is not None
        elif summary:
            is_stale = summary["digest"] != digest
        else:
            is_stale = bool(claims.differences(folder, job))
        if is_stale and digest and not overwrite:
            raise UsageError(f"{out}: exists, and is not as this job left it. {repair.ADVICE}")
        if is_stale:
            claims.clear(folder, (*OWNED, claims.FILE))
    defaults = {"decode": DecodeSettings(verify=False).model_dump(mode="json")}
    claims.claim(folder, job, overwrite=overwrite, owned=OWNED, shown=out, advice=repair.ADVICE, defaults=defaults)


def _cut(shards: Shards, lines: IO[bytes], rows: int, shard_rows: int | None, decoding: GenerationConfig) -> None:
    """Write the requests as shards.

    A resumed job keeps its shard size. Its requests are written again, as they may be damaged or in an earlier form.
    """
    if storage.exists(shards.plan_path):
        plan = storage.read_json(shards.plan_path)
    else:
        shard_rows = storage.read_json(shards.size_path) if storage.exists(shards.size_path) else shard_rows
        size = shard_rows or shard_size(rows, decoding)
        plan = {"shards": math.ceil(rows / size), "size": size, "rows": rows}
        plan |= {"columns": str(shards.passed), "model": decoding.bundle.reference}
    lines.seek(0)
    for shard in range(plan["shards"]) if "size" in plan else ():  # the first release recorded no size
        storage.write_bytes(shards.requests_path(shard), b"".join(itertools.islice(lines, plan["size"])))
    storage.write_json(shards.plan_path, {"rows": rows} | plan)


def pinned_version(model: str | None, out: str) -> str | None:
    """An alias is resolved once: an unfinished job goes on with its version, although the alias may have moved."""
    out = storage.absolute(out)
    plan = Shards(summaries.job_folder(out), False, pa.schema([])).plan_path
    if not model or not model.startswith("models:/") or "@" not in model or summaries.read_summary(out):
        return model
    version = str(storage.read_json(plan).get("model", "")) if storage.exists(plan) else ""
    if version.rpartition("/")[0] != model.partition("@")[0]:
        return model
    console.say(f"{out}: goes on with {version}, which it was started with")
    return version


def _precision_so_far(shards: Shards, out: str) -> str | None:
    if summary := summaries.read_summary(out):
        return summary.get("precision")
    return next((shards.receipt(shard).get("precision") for shard in sorted(shards.finished())), None)


def _patch(shards: Shards, ledger: Ledger, changed: Iterable[int]) -> None:
    """Put the texts that were written again into their shards, and into a folder's also the warnings."""
    plan, names = storage.read_json(shards.plan_path), reviews.column_names(shards.passed.names)
    for shard in sorted({index // plan["size"] for index in changed}):
        rows = shards.rows(shard)
        for row in rows:
            entry = ledger[row["row"]]
            row |= entry.texts[reviews.TEXT].result
            row |= reviews.cells(entry, reviews.TEXT, names) if shards.as_parquet else {}
        shards.commit(shard, rows, shards.receipt(shard))


def _finish(
    shards: Shards, out: str, catalogue: PlainCatalogue, job: claims.JobIdentity, runner: Runner, policy: Policy
) -> summaries.Summary:
    plan, [column], found = storage.read_json(shards.plan_path), catalogue.columns, catalogue.found
    if problem := next(filter(None, map(shards.damage, range(plan["shards"]))), None):
        raise KeystitchError(f"{problem}. The same command makes it again.")
    checked = None if "earlier" in job else column  # a retry may have had other rules than the rows before it
    with (
        closing(adoption.from_shards(shards, catalogue.header(), checked)) as ledger,
        closing(Batches(runner)) as batches,
    ):
        everything, nothing = np.ones(len(ledger), bool), np.zeros(len(ledger), bool)
        _patch(shards, ledger, duplicates.resolve(policy, catalogue, column, ledger, batches, everything, nothing))
        receipts = list(map(shards.receipt, range(plan["shards"])))
        files: dict[str, Any] = {"rows": found.rows, "fields": found.fields, "own_columns": found.passed.names}
        ledger.save(shards.folder)
        if not shards.as_parquet:
            files |= catalogue.write(ledger, lambda: None)
        else:
            files |= {"digest": None} | ({"shard_rows": plan["size"], "receipts": receipts} if "size" in plan else {})
        summary = totals.summary_of(
            job, column.decoding, ledger, [column.name], [*receipts, *batches.receipts], batches.unfinished_usage, files
        )
    storage.write_json(storage.join(shards.folder, summaries.SUMMARY), summary)
    for path in {shards.folder, out}:
        storage.sweep(path)
    if not summary["failed"]:  # otherwise a retry needs it
        storage.remove(storage.join(shards.folder, WORK))
    return summary


def is_updated(out: str) -> bool:
    """Whether an update has written the output, or has begun to. Such a job has no shards of its own."""
    folder = summaries.job_folder(storage.absolute(out))
    if storage.exists(Shards(folder, False, pa.schema([])).plan_path) or not storage.exists(batches_folder(folder)):
        header = ledgers.read_header(folder)
        return header is not None and header.is_updated
    return True


def generate(
    inputs: Sequence[str],
    out: str,
    decoding: GenerationConfig,
    settings: GenerateSettings,
    *,
    columns: Columns | None = None,
    ray_address: str | None = None,
    overwrite: bool = False,
    retry_failed: bool = False,
    near_duplicates: Policy = "ignore",
) -> summaries.Summary:
    """Answer every request in `inputs`, going on from the shards that are finished. Returns the job's summary."""
    out, paths = storage.absolute(out), find_requests(inputs)
    is_file, folder = outputs.is_single_file(out), summaries.job_folder(out)
    protect_inputs(out, paths)
    with tempfile.TemporaryFile() as lines:
        earlier = {} if overwrite else claims.recorded(folder) or {}
        if "decode" in earlier and "verify" not in earlier["decode"] and not retry_failed:
            decoding = decoding.unverified()  # a stored job finishes as it began
        resumed = earlier.get("requests")
        found = scan_requests(paths, decoding.columns(columns or Columns()), lines, out, resumed)
        job = {"stage": "generate", "requests": found.fingerprint, **decoding.identity}
        with claims.exclusively(folder, console.say, out):
            remove_stored_secrets(folder)
            if not retry_failed:
                claim(out, job, overwrite=overwrite)
            shards, open_rows = Shards(folder, not is_file, found.passed, claims.names(folder)), found.rows
            precision = _precision_so_far(shards, out)
            if retry_failed:
                open_rows = retries.reopen(shards, lines, found, job, out) or open_rows
                shards = replace(shards, job_names=claims.names(folder))
                shards.forget_failures()
            if (finished := summaries.read_summary(out)) and not repair.reopen_damaged(shards, finished):
                console.skipped("generate")
                return finished
            _cut(shards, lines, found.rows, settings.shard_rows, decoding)
            repair.drop_damaged(shards)
            repair.add_new_columns(shards)
            job = claims.recorded(folder) or job  # after a retry, it names the earlier settings too
            kept, settings = keeping(precision, decoding, settings)
            runner = Runner(folder, settings, ray_address)
            try:
                runner.run(shards, open_rows, kept)
            except UsageError:  # the user must change something, and should not need --overwrite for that
                if not shards.finished() and not shards.begun() and "earlier" not in job:
                    storage.remove(storage.join(shards.folder, WORK))
                raise
            return _finish(shards, out, PlainCatalogue(found, lines, kept, out), job, runner, near_duplicates)
