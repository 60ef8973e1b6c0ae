"""What a bulk job records of its output: a receipt for each shard, and a summary of them all."""

import fnmatch
from typing import NotRequired

import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import TypedDict

from keystitch import storage
from keystitch.files import delta
from keystitch.files.outputs import FORMAT_VERSION, SUFFIXES
from keystitch.storage.claims import JobIdentity

SUMMARY, PARTS = "_summary.json", "part-*.parquet"


class Receipt(TypedDict):
    """What is recorded of a finished shard."""

    errors: dict[str, int]
    first_error: str | None
    words: int
    started: float
    seconds: float
    cpu_seconds: float
    bytes: NotRequired[int]
    checksum: NotRequired[str]
    job: NotRequired[str]
    """Names the job that wrote the shard."""
    revisions: NotRequired[int]
    precision: NotRequired[str]
    usage: NotRequired[dict[str, int]]


class Totals(TypedDict):
    failed: int
    errors: dict[str, int]
    """Failed rows by error code."""
    first_error: str | None
    words: int
    seconds: float
    cpu_seconds: float


class Summary(Totals):
    """`_summary.json`, which marks an output as finished."""

    format_version: int
    fingerprint: str
    model: str
    task: NotRequired[str]
    data_fingerprint: str | None
    job: JobIdentity
    rows: int
    fields: NotRequired[list[str]]
    """The request fields that any row has. A column with the name of another is the user's own."""
    own_columns: NotRequired[list[str]]
    """The user's own columns, which are no fields whatever they are called."""
    digest: str | None
    """Of the output, if it is one file."""
    usage: NotRequired[dict[str, int]]
    """A server's `calls`, `prompt_tokens` and `completion_tokens`, over all the job's runs."""
    revisions: NotRequired[int]
    """How often a row was written again because its text failed verification."""
    precision: NotRequired[str]
    """That the weights ran in, which `auto` does not tell."""
    shard_rows: NotRequired[int]
    receipts: NotRequired[list[Receipt]]
    """Of a folder's shards, so that a damaged one can be told and made again."""
    update: NotRequired[dict[str, int]]
    """Counts the texts of the latest update by what it did with them, such as `new`, `changed` and `kept`."""
    near_duplicates: NotRequired[int]
    """Texts that are still nearly the same as another row's."""
    warnings: NotRequired[int]
    """Texts that people wrote or approved, and that break a rule or whose row has changed."""
    texts: NotRequired[int]
    """With a recipe's `fields`, the cells that are the job's concern. `failed` counts rows, and `errors` texts."""
    review_sheet: NotRequired[str]
    """With `fields`, the name of the file beside the output that has a row for each text."""
    review_digest: NotRequired[str]


def job_folder(out: str) -> str:
    """Where an output keeps its settings, its summary and its unfinished work."""
    parent, _, name = out.rpartition("/")
    return f"{parent}/.{name}.keystitch" if out.lower().endswith(SUFFIXES) or delta.is_table(out) else out


def read_summary(out: str) -> Summary | None:
    """What a finished job says of itself."""
    path = storage.join(job_folder(out), SUMMARY)
    return storage.read_record(path, Summary, FORMAT_VERSION) if storage.exists(path) else None


def digests(summary: Summary) -> set[str]:
    """Return those of the files that the job has written, by which an edited one is told."""
    checksums = (receipt.get("checksum") for receipt in summary.get("receipts", ()))
    return set(filter(None, [summary["digest"], summary.get("review_digest"), *checksums]))


def part_path(folder: str, shard: int) -> str:
    return storage.join(folder, f"part-{shard:06}.parquet")


def _rows_in(path: str) -> int:
    try:
        with storage.reading(path) as file:
            return int(pq.ParquetFile(file).metadata.num_rows)
    except pa.ArrowInvalid:
        return 0


def damaged_shards(folder: str, summary: Summary) -> dict[int, str]:
    """What is wrong with each. The first release kept no receipts, so of its outputs only the rows are counted."""
    if "receipts" in summary:
        found = {
            shard: storage.damage(part_path(folder, shard), one.get("bytes"), one.get("checksum"))
            for shard, one in enumerate(summary["receipts"])
        }
        return {shard: problem for shard, problem in found.items() if problem}
    parts = fnmatch.filter(storage.children(folder), PARTS)
    rows = sum(_rows_in(storage.join(folder, name)) for name in parts)
    return {} if rows == summary["rows"] else {0: f"{folder} has {rows:,} readable rows, not {summary['rows']:,}"}
