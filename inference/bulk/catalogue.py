"""What an update needs to know of its input and its output, whether the job has `fields` or one text a row."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from keystitch.constraints import JOB_FIELDS, ROW_FIELDS
from keystitch.files.decisions import Reviewer
from keystitch.files.ledger import Entry, Header, Ledger, Marks, digest
from keystitch.files.requests import Row
from keystitch.models.decoding import GenerationConfig

#: A change in one of these makes another text of it. Any other field is a rule, which the old text may well keep.
CONTENT = ("keywords", "relations", "source", "instruction", "language", "form", "revise")
_RULES = tuple(name for name in ROW_FIELDS if name not in CONTENT)


def content_and_rules(row: Row) -> tuple[int, int]:
    rules = [(name, row.fields[name]) for name in _RULES if name in row.fields]
    return digest(*map(row.fields.get, CONTENT)), digest(row.problem, *rules)


@dataclass(frozen=True)
class Column:
    """A column of texts."""

    name: str
    decoding: GenerationConfig
    siblings: tuple[str, ...] = ()
    """The columns of its field, whose texts must differ within a row. It is one of them."""
    is_html: bool = False

    @functools.cached_property
    def rules(self) -> int:
        """The digest of the rules that hold for all rows."""
        stated = self.decoding.identity["decode"]
        return digest(
            *((name, stated[name]) for name in (*JOB_FIELDS, "constraints") if stated[name]), stated["grounded"]
        )

    @functools.cached_property
    def settings(self) -> int:
        """The digest of the model and all its settings."""
        return digest(self.name, repr(self.decoding.identity))

    @functools.cached_property
    def checks_claims(self) -> bool:
        return self.decoding.settings.model_dump()["grounded"] is not False and self.decoding.settings.verify


class Item(NamedTuple):
    """A row of the input that may get texts."""

    number: int
    """Its entry's index in the aligned ledger."""
    id: str
    marks: Marks
    row: Any


class Catalogue(Protocol):
    columns: list[Column]
    rows: int
    fingerprint: str
    has_subjects: bool
    """Whether its rows are about something, as products are. Sentences from bare keywords may well be alike."""
    identities: Sequence[int]
    contents: Sequence[int]
    """These two are the items' marks."""

    def items(self, wanted: Any = None) -> Iterator[Item]:
        """Yield the items in order. With `wanted`, which has a truth value for each, the others are passed over."""

    def request(self, item: Item, entry: Entry, column: Column) -> Row | None:
        """Return what a column's text is to be, with its `marks`, or None if the row gets none there."""

    def take_input(self, ledger: Ledger) -> None:
        """Note in the aligned ledger which cells the input has filled."""

    def read_edits(self, path: str, reviewer: Reviewer) -> None:
        """Take in what people have changed in one of the files that the output consists of."""

    def header(self) -> Header:
        """Return what the next update must know of the table that this one writes for its reviewers."""

    def write(self, ledger: Ledger, before_replacing: Callable[[], None]) -> dict[str, Any]:
        """Replace the output, and return what its summary says of its files.

        `before_replacing` is called when the new files are complete and the old ones still stand. It may raise.
        """
