"""Cut a text into clauses, and turn clauses and facts into the whole sentences on which an NLI model was trained."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from keystitch.inference.revision import words
from keystitch.text import sentences

_CLAUSE_BREAK = re.compile(
    r"\s*\n\s*|[,;:]\s+|\s?—\s*|\s[–-]+\s+"
    r"|\s(?=(?:and|but|with|that|which|while|so|making|featuring|including|thanks to|such as|near)\s)"
)
_PRONOUN = re.compile(r"(?i)(?:it|they)(['’](?:s|re))?\b|(its|their)\b")

_FACT_BREAK = re.compile(r"\n|;\s+|•|(?<=[a-z][.!?])\s+(?=[A-Z])")
_KEY_AND_VALUE = re.compile(r"([^:=.!?]{1,40})(?::\s+|=)(.+)")
#: The value of a key such as `name`, or a short first line that is no sentence.
_NAME = re.compile(r"(?i)(?:^|\n|; )(?:product[ _]?)?(?:name|title): ([^\n;]{1,80})|^([^\n;:.•]{1,60})\n")


class Clause(NamedTuple):
    start: int
    end: int
    text: str
    starts_sentence: bool

    def as_sentence(self, subject: str) -> str:
        """Return the clause with a subject: `with a hood` becomes `The coat has a hood`."""
        text = re.sub(r"^(?:and|but|so|while) ", "", self.text)
        if pronoun := _PRONOUN.match(text):
            return (_possessive(subject) if pronoun[2] else subject + " is" * bool(pronoun[1])) + text[pronoun.end() :]
        if self.starts_sentence:
            return text
        if preposition := re.match(r"(?:with|featuring|including|thanks to) ", text):
            return f"{subject} has {text[preposition.end() :]}"
        text = re.sub(r"^(?:that|which) ", "", text)
        if re.match(r"(?i)(?:the|this|there|you|we) ", text):
            return text
        if re.match(r"(?:\w+[^s\W]s|is|can|will) ", text):
            return f"{subject} {text}"
        is_quality = re.match(r"(?:near|in|not|\w{2,}ed) ", text) or " " not in text
        return f"{subject} {'is' if is_quality else 'has'} {text}"


def _possessive(subject: str) -> str:
    return "Its" if subject == "It" else f"{subject}'s"


def clauses(text: str) -> Iterator[Clause]:
    """Yield the clauses of `text`. Each starts with the word that joins it to the one before."""
    for first, end in sentences.spans(text):
        start = first
        for gap in _CLAUSE_BREAK.finditer(text, first, end):
            if gap.start() > start and _joins_colours(text, gap.start()):
                continue
            if gap.start() > start:
                yield Clause(start, gap.start(), text[start : gap.start()], start == first)
            start = gap.end()
        if start < end:
            yield Clause(start, end, text[start:end], start == first)


def _joins_colours(text: str, position: int) -> bool:
    """Return whether an `and` at `position` joins two colours or materials, as in `a black and white top`."""
    if not text.startswith(" and ", position):
        return False
    before, after = words.stems(text[max(0, position - 20) : position]), words.stems(text[position + 5 : position + 25])
    return bool(before and after) and {before[-1], after[0]} <= words.CHECKABLE


def subject_of(facts: str) -> str:
    """Return the name of what the facts are about, or `It`."""
    name = _NAME.search(facts)
    return (name[1] or name[2]).strip() if name else "It"


def statements(facts: str, subject: str) -> list[str]:
    """Return a sentence for each fact, whether the facts are prose, a list or `key: value` pairs."""
    return [_statement(fact.strip(), subject) for fact in _FACT_BREAK.split(facts) if any(map(str.isalnum, fact))]


def _statement(fact: str, subject: str) -> str:
    if not (pair := _KEY_AND_VALUE.fullmatch(fact)):
        return fact if fact.endswith((".", "!", "?")) else f"{fact}."
    key = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|_|, ", " ", pair[1]).lower().strip()
    value = pair[2].rstrip(".")
    if value.lower() in ("yes", "true"):
        return f"{subject} is {key}."
    if value.lower() in ("no", "false", "none"):
        return f"{subject} is not {key}."
    return f"{_possessive(subject)} {key} is {value}."
