"""`generate --update` on a large catalogue, and under kills. The server is scripted, so only keystitch is measured."""

import contextlib
import csv
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated, NamedTuple

import psutil
import typer

from benchmarks import output
from benchmarks.options import Rows

_TEMPLATE = "Describe {name}: {facts}"
_WORDS = [first + second for first in "bdfgklmnprstvz" for second in ("ale", "ind", "ock", "ump", "ery", "ant", "ish")]
_CHANGED_SHARE = 0.01

Cells = dict[str, str]


def _text(name: str, seed: str) -> str:
    return f"The {name} is a {' '.join(random.Random(seed).sample(_WORDS, 16))} for the home."


def _product(number: int, version: int = 0) -> Cells:
    facts = f"{_WORDS[number % len(_WORDS)]} steel; {number % 90 + 10} cm; revision {version}; dishwasher safe"
    return {"id": f"{number:07}", "name": f"Item{number}", "facts": facts, "price": f"{number % 500}.90"}


def _write_csv(path: str, rows: Iterable[Cells]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        for number, row in enumerate(rows):
            table.writerows([row.values()] if number else [row, row.values()])


def _read_csv(path: str) -> Iterator[Cells]:
    with open(path, newline="", encoding="utf-8") as file:
        yield from csv.DictReader(file)


@contextlib.contextmanager
def _serving() -> Iterator[tuple[str, Counter[str]]]:
    """Yield the address of a server on loopback, and how often it has been asked for each product."""
    asked, lock = Counter[str](), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            names = re.findall(r"Use these words: (Item\d+)", prompt)
            with lock:
                asked.update(names)
            choice = {"message": {"content": _text("".join(names), prompt)}, "finish_reason": "stop"}
            with contextlib.suppress(OSError):  # its client may have been killed
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *arguments: object) -> None:
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *arguments: object) -> None:
            """A killed client leaves half a request."""

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}/v1", asked
        listener.shutdown()


def _command(url: str, source: str, out: str) -> list[str]:
    options = ["--template", _TEMPLATE, "--keywords-column", "name", "--max-chars", "200", "--no-grounded"]
    job = ["generate", source, "--server", url, "--model", "any", "--out", out, "--update", *options]
    return [sys.executable, "-m", "keystitch", *job]


def _first_output(url: str, source: str, out: str) -> None:
    """Write what the first night's job would, with the server's texts but without its million calls."""
    from keystitch import storage
    from keystitch.config.server import ServerSettings
    from keystitch.files import summaries
    from keystitch.files.ledger import Ledger
    from keystitch.files.requests import Columns
    from keystitch.inference.bulk import totals
    from keystitch.inference.bulk.plain_catalogue import PlainCatalogue
    from keystitch.inference.bulk.scan import scan_requests
    from keystitch.inference.bulk.shards import first_entry
    from keystitch.models.served import ServerConfig
    from keystitch.storage import claims

    decoding = ServerConfig.at(ServerSettings(url=url, model="any"), None, {"template": _TEMPLATE, "grounded": False})
    columns, folder = Columns(keywords=("name",), defaults={"max_chars": 200}), summaries.job_folder(out)
    with tempfile.TemporaryFile() as lines:
        catalogue = PlainCatalogue(scan_requests([source], decoding.columns(columns), lines, out), lines, decoding, out)
        ledger, [column] = Ledger(catalogue.header()), catalogue.columns
        for item in catalogue.items():
            [name] = item.row.fields["keywords"]
            written = {"text": _text(name, name), "spans": [[4, 4 + len(name)]], "method": "server", "model": "any"}
            ledger.append(first_entry(item.row, written, column))
        files = catalogue.write(ledger, lambda: ledger.save(folder)) | {"rows": catalogue.rows}
    job = {"stage": "generate", "requests": catalogue.fingerprint, **decoding.identity}
    claims.record(folder, job)
    summary = totals.summary_of(job, decoding, ledger, [column.name], [], {}, files)
    storage.write_json(storage.join(folder, summaries.SUMMARY), summary)


class _Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def _run(command: list[str]) -> _Cost:
    with tempfile.TemporaryFile("w+") as log:
        started, process = time.perf_counter(), subprocess.Popen(command, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"error: the update has failed:\n{log.read()}")
    return _Cost(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


def _one_update(rows: int, scratch: str) -> dict[str, output.Cell]:
    source, out, draw = f"{scratch}/{rows}.csv", f"{scratch}/{rows}-texts.csv", random.Random(0)
    changed = set(draw.sample(range(rows), round(_CHANGED_SHARE * rows)))
    with _serving() as (url, asked):
        _write_csv(source, map(_product, range(rows)))
        # In a process of its own, since a child's peak memory starts from its parent's.
        (first := multiprocessing.get_context("spawn").Process(target=_first_output, args=(url, source, out))).start()
        first.join()
        _write_csv(source, (_product(number, int(number in changed)) for number in draw.sample(range(rows), rows)))
        cost = _run(_command(url, source, out))
    rewritten = [row["name"] for row in _read_csv(out) if row["text"] != _text(row["name"], row["name"])]
    is_exact = asked == Counter(rewritten) == Counter(f"Item{number}" for number in changed)
    return {**cost._asdict(), "calls": asked.total(), "exactly the changed rows": "yes" if is_exact else "NO"}


def update(rows: Rows = 1_000_000) -> None:
    """Time an update of a CSV file that has been shuffled, and in which 1% of the rows have changed.

    It runs on a tenth of the rows and on all of them. The time includes the start, and the search for near-duplicates.
    """
    with tempfile.TemporaryDirectory() as scratch:
        table = {f"{count:,} rows": _one_update(count, scratch) for count in (rows // 10, rows)}
    output.table("An update with 1% of the rows changed", table)


def _kill_after(command: list[str], cpu_seconds: float) -> bool:
    """Return whether the command was still running. CPU time gives the same moments on a busy machine."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with contextlib.suppress(psutil.Error):
        while process.poll() is None and sum(psutil.Process(process.pid).cpu_times()[:2]) < cpu_seconds:
            time.sleep(0.005)
    process.kill()
    return process.wait() < 0


def update_kills(
    rows: Rows = 5000, kills: Annotated[int, typer.Option(min=1, help="How often the update is killed.")] = 20
) -> None:
    """Kill an update at random moments after its start-up, and count what is lost.

    Before each try, 1% of the rows change, and a reviewer edits, approves and rejects texts in the output as it stands.
    """
    draw, versions = random.Random(0), [0] * rows
    expected: dict[str, Cells] = {}
    with tempfile.TemporaryDirectory() as scratch, _serving() as (url, asked):
        source, out = f"{scratch}/products.csv", f"{scratch}/texts.csv"
        command, untouched, due = _command(url, source, out), draw.sample(range(rows), rows), set[str]()
        _write_csv(source, map(_product, range(rows)))
        _first_output(url, source, out)

        def next_day() -> None:
            table = {row["name"]: row for row in _read_csv(out)}
            for number in (untouched.pop() for _ in range(round(_CHANGED_SHARE * rows))):
                versions[number] += 1
                due.add(f"Item{number}")
            edited, approved, rejected = (f"Item{untouched.pop()}" for _ in range(3))
            expected[edited], expected[approved] = {"text": f"My own {edited}."}, {"review": "approved"}
            expected[rejected] = {"note": "Too long"}
            due.add(rejected)
            table[rejected]["review"] = "rejected"
            _write_csv(
                out,
                (
                    row | expected.get(name, {}) if name in (edited, approved, rejected) else row
                    for name, row in table.items()
                ),
            )
            _write_csv(source, (_product(number, versions[number]) for number in draw.sample(range(rows), rows)))

        next_day()
        whole = _run(command).cpu_seconds
        start_up = _run([sys.executable, "-c", "import keystitch.commands.app, keystitch.inference.bulk.update_job"])
        counts = Counter(dict.fromkeys(("kills", "kills after the output was replaced", "incomplete outputs"), 0))
        while counts["kills"] < kills:
            next_day()
            before = Path(out).read_bytes()
            if _kill_after(command, draw.uniform(start_up.cpu_seconds, 1.2 * whole)):
                counts["kills"] += 1
                counts["kills after the output was replaced"] += Path(out).read_bytes() != before
            counts["incomplete outputs"] += sum(bool(row["text"]) for row in _read_csv(out)) != rows
        _run(command)
        final = {row["name"]: row for row in _read_csv(out)}
    kept = (name for name in final if name not in due and "text" not in expected.get(name, {}))
    output.figures(
        {
            **counts,
            "texts lost": sum(final[name]["text"] != _text(name, name) for name in kept),
            "edits, approvals and notes lost": sum(
                final[name] | cells != final[name] for name, cells in expected.items()
            ),
            "changed or rejected rows that kept their text": sum(
                final[name]["text"] == _text(name, name) for name in due
            ),
            "rows to write": len(due),
            "calls for other rows": sum(count for name, count in asked.items() if name not in due),
            "calls that a kill made necessary again": asked.total() - len(asked),
        }
    )
