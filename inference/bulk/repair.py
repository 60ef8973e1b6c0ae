"""Checking a bulk job's shards against their receipts. A damaged shard loses its receipt, and so is made again."""

import pyarrow.parquet as pq

from keystitch import storage
from keystitch.files import outputs, summaries
from keystitch.inference.bulk.shards import WORK, Shards
from keystitch.runtime import console
from keystitch.storage import claims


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


def reopen_damaged(shards: Shards, summary: summaries.Summary) -> bool:
    """Make a finished folder an unfinished one if any shard is damaged. Without receipts, all are made again."""
    if not shards.as_parquet or not (damaged := summaries.damaged_shards(shards.folder, summary)):
        return False
    if "receipts" in summary:
        storage.write_json(shards.size_path, summary["shard_rows"])
        for shard, receipt in enumerate(summary["receipts"]):
            storage.write_json(shards.receipt_path(shard), receipt)
    else:
        console.warn(f"{damaged[0]}, so it is made again")
        claims.clear(shards.folder, (WORK, summaries.PARTS))
    storage.remove(storage.join(shards.folder, summaries.SUMMARY))
    return True
