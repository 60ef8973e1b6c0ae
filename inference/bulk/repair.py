"""Holding a bulk job's shards to their receipts. A damaged one loses its receipt, and so is made again."""

from keystitch import storage
from keystitch.files import summaries
from keystitch.inference.bulk.shards import WORK, Shards
from keystitch.runtime import console


def drop_damaged(shards: Shards) -> None:
    """Of an unfinished job."""
    for shard in sorted(shards.finished()):
        if problem := storage.damage(shards.rows_path(shard), shards.receipt(shard).get("bytes")):
            console.warn(f"{problem}, so it is made again")
            storage.remove(shards.rows_path(shard))
            storage.remove(shards.receipt_path(shard))


def reopen_damaged(shards: Shards, summary: summaries.Summary) -> bool:
    """Make a finished folder an unfinished one if any shard is damaged. Without receipts, all are made again."""
    if not shards.as_parquet or not (damaged := summaries.damaged_shards(shards.folder, summary)):
        return False
    storage.remove(storage.join(shards.folder, WORK))
    if "receipts" in summary:
        storage.write_json(shards.size_path, summary["shard_rows"])
        for shard, receipt in enumerate(summary["receipts"]):
            storage.write_json(shards.receipt_path(shard), receipt)
    else:
        console.warn(f"{damaged[0]}, so it is made again")
        for name in storage.children(shards.folder):
            if name.startswith("part-") and name.endswith(".parquet"):
                storage.remove(storage.join(shards.folder, name))
    storage.remove(storage.join(shards.folder, summaries.SUMMARY))
    return True
