"""How quickly the page for reviewers is written and opened."""

import csv
import itertools
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import output, publishing
from benchmarks.options import Rows
from benchmarks.timing import cpu_time
from keystitch.errors import UsageError
from keystitch.files import reviews
from keystitch.workflows.review import MOST_ROWS, write_review

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


def _output_rows() -> Iterator[dict[str, Any]]:
    for number, (facts, text, _) in enumerate(itertools.cycle(publishing._shop(1))):
        text, error = ("", "the text did not come to its end") if number % 100 == 0 else (text, "")
        yield {
            "id": number,
            "source": facts,
            "instruction": "Describe it.",
            "text": text,
            "error": error,
            "text_id": reviews.TextId(number, 0, 0, *reviews.shown_digests(text, "", "")),
        }


def _in_browser(path: str) -> dict[str, float]:
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        raise UsageError("this benchmark needs chromium on the PATH")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program, args=_OFFLINE).new_page()
        page.set_default_timeout(300_000)
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")

        def clock() -> float:
            page.evaluate("new Promise(requestAnimationFrame)")
            metrics = session.send("Performance.getMetrics")["metrics"]
            return float(next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime"))

        page.goto(f"file://{path}")
        page.wait_for_selector("article")
        opened = clock()
        page.select_option("#status", "all")
        filtered = clock()
        page.fill("#search", "hoodie")
        return {"opening": opened, "filtering": filtered - opened, "searching": clock() - filtered}


def review(rows: Rows = 1_000_000) -> None:
    """Write the page for a CSV output that repeats a shop's products, with 1% of its rows failed, and use it.

    The browser's figures are CPU seconds of Chromium's renderer. This needs Playwright.
    """
    with tempfile.TemporaryDirectory() as folder:
        with open(path := f"{folder}/texts.csv", "w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, next(_output_rows()))
            table.writeheader()
            table.writerows(itertools.islice(_output_rows(), rows))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        seconds, (page, _) = cpu_time(lambda: write_review(path, None, MOST_ROWS))
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        figures = {"writing, CPU seconds": seconds, "further memory, MB": grown / 1000}
        figures["page, MB"] = Path(page).stat().st_size / 1e6
        output.figures(figures | {f"{name}, CPU seconds": one for name, one in _in_browser(page).items()})
