"""Checking a bulk job's shards against their receipts. A damaged shard loses its receipt, and so is made again."""

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import decisions, outputs, summaries
from keystitch.files.ledger import Header
from keystitch.inference.bulk.shards import WORK, Shards
from keystitch.runtime import console
from keystitch.storage import claims

#: For an output that the same command, as it was given, cannot go on with.
ADVICE = "Add --update to bring it up to date and keep its texts and reviews, or --overwrite to replace it."


def drop_damaged(shards: Shards) -> None:
    """Remove the damaged shards of an unfinished job."""
    for shard in sorted(shards.finished()):
        if problem := shards.damage(shard):
            console.warn(f"{problem}, so it is made again")
            storage.remove(shards.rows_path(shard))
            storage.remove(shards.receipt_path(shard))


def add_new_columns(shards: Shards) -> None:
    """Give the shards that an earlier release finished the columns of this one, so that the folder is one table."""
    names = outputs.to_table([], shards.passed).schema.names
    for shard in sorted(shards.finished()) if shards.as_parquet else ():
        with storage.reading(shards.rows_path(shard)) as file:
            is_current = pq.read_schema(file).names == names
        if not is_current:
            shards.commit(shard, shards.rows(shard), shards.receipt(shard))


def is_readable(path: str) -> bool:
    try:
        with storage.reading(path) as file:
            pq.read_table(file)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the store has failed, not the file
            raise
        return False
    return True


def _is_reviewed(path: str, summary: summaries.Summary) -> bool:
    """Whether a shard differs from its receipt because someone has reviewed or edited its rows."""
    if not storage.exists(path) or not is_readable(path):
        return False
    header = Header(own_columns=summary.get("own_columns", []))
    found = (decisions.decision_in(record, path, header) for record in decisions.read_output(path, None))
    return any(one.is_reviewed or (one.text_id and one.is_edited) for one in found)


def reopen_damaged(shards: Shards, summary: summaries.Summary) -> bool:
    """Make a finished folder an unfinished one if any shard is damaged. Without receipts, all are made again."""
    if not shards.as_parquet or not (damaged := summaries.damaged_shards(shards.folder, summary)):
        return False
    if "update" in summary or any(_is_reviewed(shards.rows_path(shard), summary) for shard in damaged):
        raise UsageError(f"{shards.folder}: is not as its job left it. {ADVICE}")
    if "receipts" in summary:
        storage.write_json(shards.size_path, summary["shard_rows"])
        for shard, receipt in enumerate(summary["receipts"]):
            storage.write_json(shards.receipt_path(shard), receipt)
    else:
        console.warn(f"{damaged[0]}, so it is made again")
        claims.clear(shards.folder, (WORK, summaries.PARTS))
    storage.remove(storage.join(shards.folder, summaries.SUMMARY))
    return True
