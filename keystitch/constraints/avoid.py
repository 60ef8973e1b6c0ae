"""Words and phrases that a text must not have. The prompt does not name them, since a small model would echo them."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from keystitch.constraints.ban import Ban
from keystitch.constraints.fields import Field, as_list, as_phrases, as_text
from keystitch.text import phrases
from keystitch.text.mentions import Span

if TYPE_CHECKING:
    from keystitch.requests.request import Request

MAX_BANS = 10_000

_SPELLINGS = (
    *tuple(
        f"{kind}_{things}"
        for kind in ("avoid", "avoided", "ban", "banned", "forbidden", "prohibited", "blocked", "exclude", "excluded")
        for things in ("words", "terms", "phrases", "keywords", "list")
    ),
    "negative_keywords",
    "negative_words",
    "negatives",
    "bad_words",
    "words_to_avoid",
    "avoided",
    "do_not_use",
)


def _phrases(value: Any, field: str) -> tuple[str, ...]:
    """Alternatives, such as a cell's `cheap / cheaper`, are all banned."""
    entries = [phrase for entry in as_list(value, field, MAX_BANS) for phrase in as_list(entry, field, MAX_BANS)]
    return as_phrases(entries, field, MAX_BANS)


_remembered = functools.lru_cache(maxsize=16)(_phrases)


def _parse(value: Any, field: str) -> tuple[str, ...]:
    """Rows often share one long list, which is then parsed once."""
    is_flat = isinstance(value, list | tuple) and set(map(type, value)) == {str}
    return _remembered(tuple(value), field) if is_flat else _phrases(value, field)


def _parse_paths(value: Any, field: str) -> tuple[str, ...]:
    return tuple(as_text(path, field) for path in as_list(value, field, 100))


@dataclass(frozen=True)
class Avoid(Ban):
    banned: phrases.Phrases

    rule, complaint, spares_edges, is_whole_word = "avoid", "was to be avoided", False, True
    fields = (
        Field("avoid", list[str], _parse, "Words and phrases that the text must not have.", spellings=_SPELLINGS),
        Field("avoid", list[str], _parse, "A word or phrase that no text may have.", "job"),
        Field("avoid_file", list[str], _parse_paths, "A file of such words and phrases, one on each line.", "job"),
    )

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        """The job's list stays apart from the row's, so that it is indexed only once."""
        for given in filter(None, (request.values.get("avoid"), request.settings.get("avoid"))):
            yield cls(request, phrases.of(tuple(given)))

    def matches(self, text: str, start: int = 0) -> Iterable[Span]:
        return self.banned.spans(text, start)

    def lookback(self, text: str, position: int) -> int:
        return self.banned.lookback(text, position)

    def excuses(self, dictated: str) -> bool:
        """A keyword that has an avoided word in it may be written, but a form that is itself avoided may not."""
        return dictated not in self.banned

    def contradiction(self) -> str | None:
        for name, edge in (("starts_with", self.request.starts_with), ("ends_with", self.request.ends_with)):
            keywords = self.request.mentions(edge or "")
            for start, end in self.matches(edge or ""):
                if not any(low <= start and end <= high for low, high in keywords):
                    return f"{name} cannot be met: {(edge or '')[start:end]!r} is avoided"
        return None
