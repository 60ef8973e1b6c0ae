"""The part of a report in which people review an output's texts.

The rows lie in the page as compressed JSON, and its script shows a few at a time. So no cell is ever read as HTML, and
a large job does not make a large document.
"""

import base64
import gzip
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
from typing_extensions import TypedDict

from keystitch import storage
from keystitch.text.mentions import Span

Status = Literal["failed", "doubtful", "passed"]


class Finding(NamedTuple):
    cause: str
    """What the page's filter calls this kind of finding."""
    message: str
    spans: list[Span]


class Item(TypedDict):
    """One text, as `review.js` reads it. Spans count code points."""

    id: str
    text_id: str
    field: str
    status: Status
    text: str
    """For a failed row, this is its best attempt."""
    findings: list[Finding]
    keyword_spans: list[Span]
    new_word_spans: list[Span]
    """Words that may claim something, and that the facts lack."""
    request: list[tuple[str, str]]
    facts: str
    twin: str
    """The id of the row that this one is a near-duplicate of."""
    review: str
    note: str


@dataclass(frozen=True)
class Review:
    output: str
    items: list[Item]
    rows: int
    """All of the output's, of which `items` may be only some."""
    flagged_left_out: int
    """Rows with an error or a warning for which the page has no room."""

    def page_values(self) -> dict[str, Any]:
        """Return what `review.html` needs."""
        script = Path(__file__).with_name("review.js").read_text("utf-8")
        content = {"output": storage.absolute(self.output), "name": storage.name(self.output), "items": self.items}
        packed = gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 6, mtime=0)
        return {
            "review": self,
            "rows": base64.b64encode(packed).decode(),
            "script": script,
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        }


def write_page(path: str, template: str, review: Review | None, **values: Any) -> None:
    """Write one of the package's templates as a page that needs no other file."""
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = pages.get_template(template).render(**values, **(review.page_values() if review else {}))
    storage.write_bytes(storage.absolute(path), page.encode(errors="replace"))
