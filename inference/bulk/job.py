"""The bulk job: request files in, one output row per request out, in this process or on Ray Data."""

import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import IO

import pyarrow as pa

from keystitch import storage
from keystitch.config.generate import DecodeSettings, GenerateSettings
from keystitch.errors import KeystitchError, UsageError
from keystitch.files import delta, outputs, spool, summaries
from keystitch.files.requests import Columns, find_requests
from keystitch.inference.bulk import progress, repair, retries, runner
from keystitch.inference.bulk.scan import RequestScan, scan_requests
from keystitch.inference.bulk.shards import WORK, Shards
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import console, credentials
from keystitch.storage import claims

_OWNED = (summaries.SUMMARY, WORK, summaries.PARTS, progress.FILE)


def protect_inputs(out: str, inputs: Iterable[str]) -> None:
    """Refuse an output that would replace a file which the job reads, whatever name that has."""
    folder = summaries.job_folder(out := storage.absolute(out))
    storage.protect_inputs(inputs, [*claims.owned_paths(folder, _OWNED), *[out] * (folder != out)])


def _remove_stored_secrets(folder: str) -> None:
    """Earlier releases recorded `server.extra_body` whole, with any key in it."""
    for path in claims.owned_paths(folder, (summaries.SUMMARY, claims.FILE)):
        job = (record := storage.read_json(path)).get("job", {})
        for one in (job, *job.get("earlier", [])):
            if (text := one.get("server")) and credentials.hidden(text) != text:
                one["server"] = credentials.hidden(text)
                storage.write_json(path, record)


def _claim(out: str, job: claims.JobIdentity, *, overwrite: bool) -> None:
    folder = summaries.job_folder(out)
    if folder != out:
        summary = summaries.read_summary(out)
        if storage.is_folder(out) and not delta.is_table(out):
            raise UsageError(f"{out}: is a folder, but its name asks for one file")
        if not (digest := outputs.digest(out)):
            is_stale = summary is not None
        elif summary:
            is_stale = summary["digest"] != digest
        else:
            is_stale = bool(claims.differences(folder, job))
        if is_stale and digest and not overwrite:
            raise UsageError(f"{out}: exists, and is not as this job left it. Add --overwrite to replace it.")
        if is_stale:
            claims.clear(folder, (*_OWNED, claims.FILE))
    defaults = {"decode": DecodeSettings(verify=False).model_dump(mode="json")}
    claims.claim(folder, job, overwrite=overwrite, owned=_OWNED, shown=out, defaults=defaults)


def _cut(shards: Shards, lines: IO[bytes], rows: int, shard_rows: int | None, decoding: GenerationConfig) -> int:
    """Write the requests as shards, and return how many those are.

    A resumed job keeps its shard size. Its requests are written again, as they may be damaged or in an earlier form.
    """
    if storage.exists(shards.plan_path):
        plan = storage.read_json(shards.plan_path)
    else:
        shard_rows = storage.read_json(shards.size_path) if storage.exists(shards.size_path) else shard_rows
        size = shard_rows or runner.shard_size(rows)
        plan = {"shards": math.ceil(rows / size), "size": size, "rows": rows}
        plan |= {"columns": str(shards.passed), "model": decoding.bundle.reference}
    lines.seek(0)
    for shard in range(plan["shards"]) if "size" in plan else ():  # the first release recorded no size
        storage.write_bytes(shards.requests_path(shard), b"".join(itertools.islice(lines, plan["size"])))
    storage.write_json(shards.plan_path, {"rows": rows} | plan)
    return int(plan["shards"])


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


def _join(shards: Shards, count: int, out: str, found: RequestScan, decoding: GenerationConfig) -> None:
    several = ["candidates"] if decoding.settings.outputs > 1 else []
    written = ["text", "spans", "score", "error", "error_code", "rejected_text", *several, "method", "model"]
    written += outputs.RELATION_FIELDS if decoding.identifying else ()
    rows = (row for shard in range(count) for row in spool.read(shards.rows_path(shard)))
    with outputs.writing(out) as (file, suffix):
        names = [*found.columns, *written]
        outputs.write_rows(file, suffix, rows, names, found.passed, byte_order_mark=found.has_byte_order_mark)


def _totals(receipts: Sequence[summaries.Receipt]) -> summaries.Totals:
    errors = sum((Counter(receipt["errors"]) for receipt in receipts), Counter[str]())
    busy, until = 0.0, 0.0  # time in which any worker was at work: no start-up, and no pause before a resume
    for start, end in sorted((receipt["started"], receipt["started"] + receipt["seconds"]) for receipt in receipts):
        busy, until = busy + max(0, end - max(start, until)), max(until, end)
    return {
        "failed": errors.total(),
        "errors": dict(errors),
        "first_error": next((receipt["first_error"] for receipt in receipts if receipt["first_error"]), None),
        "words": sum(receipt["words"] for receipt in receipts),
        "seconds": busy,
        "cpu_seconds": sum(receipt["cpu_seconds"] for receipt in receipts),
    }


def _finish(
    shards: Shards, count: int, out: str, found: RequestScan, decoding: GenerationConfig, job: claims.JobIdentity
) -> summaries.Summary:
    if problem := next(filter(None, map(shards.damage, range(count))), None):
        raise KeystitchError(f"{problem}. The same command makes it again.")
    is_file, receipts = not shards.as_parquet, list(map(shards.receipt, range(count)))
    if is_file:
        _join(shards, count, out, found, decoding)
    summary: summaries.Summary = {
        "format_version": outputs.FORMAT_VERSION,
        "fingerprint": storage.fingerprint(job),
        "model": credentials.hidden(decoding.bundle.reference),
        "task": decoding.bundle.task,
        "data_fingerprint": decoding.bundle.description.get("data_fingerprint"),
        "job": job,
        "rows": found.rows,
        "fields": found.fields,
        "own_columns": found.passed.names,
        **_totals(receipts),
        "digest": outputs.digest(out) if is_file else None,
    }
    if usages := [receipt["usage"] for receipt in receipts if "usage" in receipt]:
        summary["usage"] = {name: sum(usage[name] for usage in usages) for name in usages[0]}
    if revisions := sum(receipt.get("revisions", 0) for receipt in receipts):
        summary["revisions"] = revisions
    if precision := next((receipt["precision"] for receipt in receipts if "precision" in receipt), None):
        summary["precision"] = precision
    if not is_file and (size := storage.read_json(shards.plan_path).get("size")):
        summary["shard_rows"], summary["receipts"] = size, receipts
    storage.write_json(storage.join(shards.folder, summaries.SUMMARY), summary)
    storage.sweep(shards.folder)
    if not summary["failed"]:  # otherwise a retry needs it
        storage.remove(storage.join(shards.folder, WORK))
    return summary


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
            _remove_stored_secrets(folder)
            if not retry_failed:
                _claim(out, job, overwrite=overwrite)
            shards, open_rows = Shards(folder, not is_file, found.passed, claims.names(folder)), found.rows
            precision = _precision_so_far(shards, out)
            if retry_failed:
                open_rows = retries.reopen(shards, lines, found, job, out) or open_rows
                shards = replace(shards, job_names=claims.names(folder))
                shards.forget_failures()
            if (finished := summaries.read_summary(out)) and not repair.reopen_damaged(shards, finished):
                console.skipped("generate")
                return finished
            count = _cut(shards, lines, found.rows, settings.shard_rows, decoding)
            repair.drop_damaged(shards)
            repair.add_new_columns(shards)
            job = claims.recorded(folder) or job  # after a retry, it names the earlier settings too
            try:
                kept, settings = runner.keeping(precision, decoding, settings)
                runner.Runner(folder, settings, ray_address).run(shards, open_rows, kept)
            except UsageError:  # the user must change something, and should not need --overwrite for that
                if not shards.finished() and not shards.begun() and "earlier" not in job:
                    storage.remove(storage.join(shards.folder, WORK))
                raise
            return _finish(shards, count, out, found, decoding, job)
