"""Reopening a bulk job's failed rows. The requests of those rows, the settings and the model may all have changed."""

import itertools
import json
from typing import IO, Any

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs, summaries
from keystitch.inference.bulk import repair
from keystitch.inference.bulk.scan import RequestScan
from keystitch.inference.bulk.shards import Shards
from keystitch.storage import claims


def _request(line: bytes) -> list[Any]:
    row = json.loads(line)
    return [row["fields"], row["extra"], row["problem"]]


def _check_kept_rows(shards: Shards, shard: int, lines: list[bytes], out: str) -> None:
    before = storage.read_bytes(path := shards.requests_path(shard)).splitlines()
    try:
        changed = [json.loads(new) for old, new in zip(before, lines, strict=True) if _request(old) != _request(new)]
    except (ValueError, KeyError):
        raise UsageError(f"{path}: is damaged, and a retry needs it. {repair.ADVICE}") from None
    answered = shards.answered(shard) if changed else {}
    if row := next((row for row in changed if row["position"] in answered), None):
        raise UsageError(f"{row['place']}: has changed, but its row in {out} had not failed. {repair.ADVICE}")


def reopen(shards: Shards, lines: IO[bytes], found: RequestScan, job: claims.JobIdentity, out: str) -> int:
    """Make the job an unfinished one that has kept its good rows. Returns how many failed."""
    earlier, summary = claims.recorded(shards.folder), summaries.read_summary(out)
    if earlier is None or earlier["stage"] != "generate":
        raise UsageError(f"{out}: no job has written there, so there are no failed rows to retry")
    if summary and not summary["failed"]:
        if earlier["requests"] != job["requests"]:
            raise UsageError(f"{out}: has no failed row, and was made from other requests. {repair.ADVICE}")
        return 0
    plan = storage.read_json(shards.plan_path) if storage.exists(shards.plan_path) else {}
    if "size" not in plan:
        raise UsageError(f"{out}: what a retry needs was not kept with it. {repair.ADVICE}")
    if summary and summary["digest"] and summary["digest"] != outputs.digest(out):
        raise UsageError(f"{out}: is not as its job left it. {repair.ADVICE}")
    if plan["rows"] != found.rows or (shards.as_parquet and plan["columns"] != str(found.passed)):
        raise UsageError(f"{out}: a retry needs the same rows and columns ({plan['rows']} rows). {repair.ADVICE}")
    repair.drop_damaged(shards)
    lines.seek(0)
    for shard in range(plan["shards"]):
        _check_kept_rows(shards, shard, list(itertools.islice(lines, plan["size"])), out)

    storage.remove(storage.join(shards.folder, summaries.SUMMARY))
    history = [*earlier.get("earlier", []), {key: earlier[key] for key in earlier if key != "earlier"}]
    claims.record(shards.folder, job | {"earlier": history})
    failures = {shard: sum(shards.receipt(shard)["errors"].values()) for shard in shards.finished()}
    for shard in filter(failures.get, failures):
        storage.remove(shards.receipt_path(shard))
    return sum(failures.values())
