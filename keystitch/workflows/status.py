"""What a bulk job is doing, as another process sees it. Nothing here writes, or disturbs the job."""

from collections import Counter
from typing import Literal

from typing_extensions import TypedDict

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import summaries
from keystitch.inference.bulk import progress
from keystitch.runtime import console
from keystitch.storage import claims, lease

FORMAT_VERSION = 1
State = Literal["running", "stopped", "finished"]


class Status(TypedDict):
    """What `keystitch status --json` prints. A count is None while the job is not generating and has no result."""

    format_version: int
    state: State
    rows: int | None
    done: int | None
    failed: int
    errors: dict[str, int]
    usage: dict[str, int]
    rows_per_second: float | None
    seconds_left: float | None
    stopped_by: str | None


def _unknown(state: State) -> Status:
    return {
        "format_version": FORMAT_VERSION,
        "state": state,
        "rows": None,
        "done": None,
        "failed": 0,
        "errors": {},
        "usage": {},
        "rows_per_second": None,
        "seconds_left": None,
        "stopped_by": None,
    }


def _unfinished(record: progress.Progress, *, is_running: bool) -> Status:
    status, rate = _unknown("running" if is_running else "stopped"), record["rows_per_second"]
    status |= {"rows": record["rows"], "done": record["done"], "usage": record["usage"], "rows_per_second": rate}
    status |= {"failed": sum(record["errors"].values()), "errors": record["errors"]}
    status["seconds_left"] = (record["rows"] - record["done"]) / rate if rate else None
    status["stopped_by"] = None if is_running else record["stopped_by"]
    return status


def _finished(summary: summaries.Summary) -> Status:
    status = _unknown("finished")
    status |= {"rows": summary["rows"], "done": summary["rows"], "usage": summary.get("usage", {})}
    status |= {"failed": summary["failed"], "errors": summary["errors"], "seconds_left": 0}
    if summary["seconds"] and "update" not in summary:  # An update's time went into only some of the rows.
        status["rows_per_second"] = summary["rows"] / summary["seconds"]
    return status


def read_status(out: str) -> Status:
    """This waits for the job's next heartbeat, which for a killed job takes the whole term of its lease."""
    path = storage.absolute(out)
    folder = summaries.job_folder(path)
    job = claims.recorded(folder)
    if job and job["stage"] != "generate":
        raise UsageError(f"{out}: holds the output of `keystitch {job['stage']}`, and status is for `generate`")
    is_running = lease.is_held(storage.join(folder, claims.LEASE), claims.LEASE_SECONDS)
    if record := progress.read(folder):
        return _unfinished(record, is_running=is_running)
    if not is_running and (summary := summaries.read_summary(path)):
        return _finished(summary)
    if not is_running and not job:
        raise UsageError(f"{out}: no job has written there. One that has just started may still be reading its input.")
    return _unknown("running" if is_running else "stopped")


def describe(status: Status) -> list[str]:
    """Return the lines that the command prints."""
    state, rows, done = status["state"], status["rows"], status["done"]
    lines: list[str] = ["running: it is preparing its rows or saving its result" if state == "running" else state]
    if rows is not None and done is not None:
        lines = [f"{state}: {done:,} of {rows:,} rows" + (f" ({100 * done // rows}%)" if done < rows else "")]
        causes = ", ".join(f"{code} {count:,}" for code, count in sorted(status["errors"].items(), key=lambda c: -c[1]))
        lines.append(f"failed: {status['failed']:,}" + (f" ({causes})" if causes else ""))
    if rate := status["rows_per_second"]:
        lines.append(f"rate: {rate:,.1f} rows a second" if rate >= 1 else f"rate: {60 * rate:.1f} rows a minute")
    if status["usage"]:
        lines.append(f"usage: {console.usage(Counter(status['usage']))}")
    if status["seconds_left"]:
        lines.append(f"time left: {console.duration(status['seconds_left'])}")
    if status["stopped_by"]:
        lines.append(f"cause: {console.printable(status['stopped_by'])}")
    return lines + ["The command that started the job resumes it."] * (state == "stopped")
