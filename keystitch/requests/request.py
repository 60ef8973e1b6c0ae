"""A request, and how one is read from a row."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import regex

from keystitch.constraints import CONSTRAINTS, JOB_FIELDS, ROW_FIELDS
from keystitch.constraints.base import NOTHING, UNLIMITED, Budget, Constraint, Incremental, Violation
from keystitch.constraints.differs import Differs
from keystitch.constraints.fields import Field, as_list, as_phrases, as_text, invalid, is_blank, passage
from keystitch.constraints.keywords import with_forms
from keystitch.errors import UsageError
from keystitch.text import display, mentions
from keystitch.text.mentions import MAX_KEYWORDS, Keywords, Span

MAX_SOURCE_CHARS = 20_000
_TOKENS_PER_WORD, _WORDS_PER_SENTENCE = 3, 20


def _parse_relations(value: Any, name: str) -> tuple[tuple[str, ...], ...]:
    triples = tuple(as_phrases(triple, name, 3) for triple in as_list(value, name, MAX_KEYWORDS))
    if any(len(triple) != 3 for triple in triples):
        raise invalid("relations must be [head, label, dependent] triples")
    return triples


def _parse_references(value: Any, name: str) -> tuple[str, ...]:
    return tuple(as_text(entry, name) for entry in as_list(value, name, 1000))


#: Every field that a row may have, by name.
FIELDS = {
    one.name: one
    for one in (
        Field("id", str, as_text, "Names the row. By default it is the row's position."),
        *ROW_FIELDS.values(),
        Field("relations", list[list[str]], _parse_relations, "Triples of head, label and dependent, for RESEAL."),
        Field(
            "source",
            str,
            passage(MAX_SOURCE_CHARS),
            "The facts, or another text to write from. HTML counts as the text that it shows.",
        ),
        Field("instruction", str, passage(MAX_SOURCE_CHARS), "What to write. With it, a request needs no keywords."),
        Field("reference", list[str], _parse_references, "Texts that people wrote, for evaluation."),
    )
}
#: Fields whose names could mean something else. A column gives one only where an option names it.
NAMED_ONLY = {
    **{name: JOB_FIELDS[name] for name in ("language", "form")},
    "revise": Field("revise", str, passage(MAX_SOURCE_CHARS), "A text to keep if it passes, and otherwise to revise."),
}


@dataclass(frozen=True)
class Request:
    id: str
    keywords: Keywords
    ordered: bool = True
    relations: tuple[tuple[str, ...], ...] = ()
    source: str | None = None
    instruction: str | None = None
    references: tuple[str, ...] = ()
    values: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The row's fields for constraints other than the keywords, parsed."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The job's fields for constraints."""
    custom: tuple[Constraint, ...] = field(default=(), hash=False)
    """Constraints that no field gives, such as a user's own."""
    relation_words: int = 0
    """How many of the keywords, at their end, come from relations. These may stand anywhere in the text."""
    capitalised: frozenset[str] = frozenset()
    """Forms of keywords that count only at the start of a sentence."""
    template_facts: str | None = None
    """The cells that a template has put into the instruction, each under its column's name."""
    draft: str | None = None
    """The user's own text, which is to be changed as little as possible."""
    attempt: int = 0
    """How many texts for this request have been turned down."""
    unlike: tuple[str, ...] = ()
    """Texts that this one must differ from."""
    note: str | None = None
    """Why a reviewer has rejected the last of those."""

    def for_job(self, settings: Mapping[str, Any], custom: tuple[Constraint, ...] = ()) -> "Request":
        """Return the request under a job's `decode` settings, of which only the constraints' fields are read."""
        settings = {name: settings[name] for name in JOB_FIELDS if settings.get(name)} | dict(self.settings)
        keywords, capitalised = with_forms(self.keywords, settings)
        custom = (*custom, Differs(self.unlike, self.note)) if self.unlike else custom
        return replace(self, keywords=keywords, capitalised=capitalised, settings=settings, custom=custom)

    @property
    def own_keywords(self) -> int:
        return len(self.keywords) - self.relation_words

    @property
    def is_repeated(self) -> bool:
        """Whether the likeliest text is known not to do."""
        return bool(self.attempt or self.unlike)

    @property
    def starts_with(self) -> str | None:
        return self.values.get("starts_with")

    @property
    def ends_with(self) -> str | None:
        return self.values.get("ends_with")

    @property
    def language(self) -> str:
        return self.settings.get("language", "en")

    @property
    def is_phrase(self) -> bool:
        return self.settings.get("form") == "phrase"

    @property
    def facts(self) -> str | None:
        """What a grounded text may say."""
        return "\n".join(filter(None, [self.template_facts, self.source])) or None

    @property
    def dictated(self) -> tuple[str, ...]:
        """The strings that the text is told to have: every form of every keyword, and its start and end."""
        return (*sum(self.keywords, ()), *filter(None, [self.starts_with, self.ends_with]))

    @property
    def evidence(self) -> str:
        """What can support a claim: the facts, and whatever the text is told to have."""
        return "\n".join([self.facts or "", *self.dictated])

    @functools.cached_property
    def constraints(self) -> tuple[Constraint, ...]:
        return (*(constraint for kind in CONSTRAINTS for constraint in kind.of(self)), *self.custom)

    @functools.cached_property
    def incremental(self) -> tuple[Incremental, ...]:
        return tuple(constraint for constraint in self.constraints if isinstance(constraint, Incremental))

    @functools.cached_property
    def least(self) -> Budget:
        """The shortest text that the bounds allow."""
        return Budget(*map(max, NOTHING, NOTHING, *(one.needs(0, "") for one in self.incremental)))

    @functools.cached_property
    def most(self) -> Budget:
        """The longest text that the bounds allow."""
        return Budget(*map(min, UNLIMITED, UNLIMITED, *(one.room(0, "") for one in self.incremental)))

    def token_budget(self, max_tokens: int) -> int:
        """Return `max_tokens`, or more where the lower bounds need it."""
        words = max(self.least.words, _WORDS_PER_SENTENCE * (self.least.sentences - 1))
        return int(max(max_tokens, _TOKENS_PER_WORD * words, self.least.chars))

    def violations(self, text: str) -> Iterator[Violation]:
        """Yield every way in which a finished text breaks the request. This is the one final check."""
        return (violation for constraint in self.constraints for violation in constraint.violations(text))

    def mentions(self, text: str) -> list[Span]:
        """Return every place where any keyword stands."""
        return [span for forms in self.keywords for span in mentions.mentions(text, forms, self.capitalised)]

    def locate(self, text: str, *, unfinished: bool = False) -> list[Span | None]:
        """Return each keyword's span, or None for one that the text lacks.

        In an `unfinished` text with a fixed order, a keyword counts only once all before it have been written.
        """
        own, others = self.keywords[: self.own_keywords], self.keywords[self.own_keywords :]
        if unfinished and self.ordered:
            spans = mentions.locate_in_turn(text, own, self.capitalised)
        else:
            spans = mentions.locate(text, own, ordered=self.ordered, capitalised=self.capitalised)
        return spans + mentions.locate(text, others, ordered=False, taken=spans) if others else spans

    def describe(self, separator: str = " · ") -> str:
        keywords = (" / ".join(forms) for forms in self.keywords[: self.own_keywords])
        source = [] if self.own_keywords else list(filter(None, [self.instruction, self.source]))
        return separator.join([*keywords, *map(" | ".join, self.relations), *source])


def read_field(row: Mapping[str, Any], name: str) -> Any:
    """Return one field in its regular shape, or None where it is blank."""
    value = row.get(name)
    return None if is_blank(value) else FIELDS[name].parse(value, name)


@functools.lru_cache(maxsize=4096)
def misspelt_field(name: str) -> str | None:
    """Return the field that a column was probably meant to be. Passing it on would drop a constraint unseen."""
    typed = regex.sub(r"[\s_-]", "", name.lower())
    # These four are too near to ordinary words, such as `orders` and `sources`.
    for meant in (one for one in FIELDS.values() if one.name not in ("id", "order", "source", "reference")):
        own, *others = (spelling.replace("_", "") for spelling in (meant.name, *meant.spellings))
        if typed in others or sorted(typed) == sorted(own) or regex.fullmatch(f"(?:{own}){{e<=1}}", typed):
            return meant.name
    return None


def check_spelling(request: Mapping[Any, Any]) -> None:
    """Refuse a program's request that has a misspelt field."""
    for name in map(str, request.keys() - FIELDS.keys()):
        if meant := misspelt_field(name):
            raise UsageError(f"unknown field {name!r}. Did you mean {meant!r}?")


def parse_request(row: Mapping[str, Any], position: int, *, source_suffices: bool = False) -> Request:
    """Return the request in `row`, whose other keys are ignored."""
    values = {name: value for name in FIELDS if (value := read_field(row, name)) is not None}
    if not any(map(values.get, ("keywords", "relations", "instruction", *["source"] * source_suffices))):
        raise invalid(f"the request has no {'source' if source_suffices else 'keywords'}")
    named = {name: one.parse(row[name], name) for name, one in NAMED_ONLY.items() if not is_blank(row.get(name))}
    draft, source = named.pop("revise", None), values.pop("source", None)
    return Request(
        values.pop("id", "") or str(position),
        values.pop("keywords", ()),
        values.pop("order", None) != "free",
        values.pop("relations", ()),
        (source and display.as_plain_text(source)) or None,
        values.pop("instruction", None),
        values.pop("reference", ()),
        values,
        named,
        draft=draft,
    )
