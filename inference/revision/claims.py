"""Find the first clause of a text that its facts do not support.

In English, words decide where they can. A clause passes if one clause of the facts has all its words, praise aside. It
fails if it has a number, a colour, a material or a promise that the facts lack. Any other clause goes to a judge, as a
sentence of its own. In other languages, the judge gets every sentence.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keystitch.inference.revision import clauses, words
from keystitch.inference.revision.clauses import Clause
from keystitch.inference.revision.judges import Judge, Question
from keystitch.text import languages, numbers, quantities, sentences

Span = tuple[int, int]

#: An NLI model reads the few facts that best match a clause. If they do not support it, it reads more, or all.
_FEW_FACTS, _MORE_FACTS, _SHORT_SHEET_CHARS = 3, 6, 900
_NEGATION = re.compile(r"(?i)\b(?:no|not|non|never|without|lacks?|cannot)\b|n['’]t\b")
_DIGITS = re.compile(r"\d+(?:\.\d+)*")


class _Doubt(NamedTuple):
    """A clause that words alone do not pass."""

    span: Span
    questions: tuple[Question, ...]
    """They are asked in turn, until one clears the clause. Without any, it fails for certain."""


class _FactSheet:
    """One row's facts, indexed by their words."""

    def __init__(self, facts: str, *, is_read_whole: bool) -> None:
        self._whole = facts if is_read_whole else None
        self._subject = clauses.subject_of(facts)
        self._name = set(words.stems(self._subject))
        self._statements = list(dict.fromkeys(clauses.statements(facts, self._subject)))
        self._numbers = numbers.Facts([facts])
        self._words = words.by_stem(" ".join(self._statements))
        self._stems = [set(words.stems(statement)) - self._name for statement in self._statements]
        self._frequency = Counter(stem for stems in self._stems for stem in stems)
        self._clause_stems = [
            set(words.stems(clause.text)) for statement in self._statements for clause in clauses.clauses(statement)
        ]

    def doubts(self, text: str) -> Iterator[_Doubt]:
        """Yield the clauses that words do not pass, up to the first that they fail."""
        wrong_number = next(self._numbers.unsupported(text), None)
        prose = _without_quantities(text)
        for clause in clauses.clauses(text):
            span = clause.start, clause.end
            stems = set(words.claiming_stems(prose[clause.start : clause.end])) - self._name
            new = {stem for stem in stems if not self._has(stem)}
            if new & words.CHECKABLE or (wrong_number and wrong_number[0] < clause.end):
                yield _Doubt(span, ())
                return
            known = stems & self._words.keys()
            is_copied = not known or any(known <= other for other in self._clause_stems)
            if new or not is_copied or self._differs_in_negation(clause, known):
                yield _Doubt(span, self._questions(clause))

    def _questions(self, clause: Clause) -> tuple[Question, ...]:
        sentence = clause.as_sentence(self._subject).rstrip(".") + "."
        if self._whole:
            return (Question(self._whole, sentence),)
        everything = " ".join(self._statements)
        more = everything if len(everything) < _SHORT_SHEET_CHARS else self._premise(clause, _MORE_FACTS)
        hypothesis = words.in_words_of(sentence.rstrip("."), self._words) + "."
        premises = dict.fromkeys((self._premise(clause, _FEW_FACTS), more))
        return tuple(Question(premise, hypothesis) for premise in premises)

    def _has(self, stem: str) -> bool:
        """Return whether the facts have a word, perhaps as a part of a compound: `thumb` in `thumbholes`."""
        if stem in self._words or stem in words.CHECKABLE or len(stem) < 4:
            return stem in self._words
        return any(known.startswith(stem) or known.endswith(stem) for known in self._words)

    def _differs_in_negation(self, clause: Clause, known: set[str]) -> bool:
        """Return whether the clause denies what the facts affirm, or has a word that the facts only deny."""
        denials = [
            [
                bool(_NEGATION.search(fact))
                for fact, stems in zip(self._statements, self._stems, strict=True)
                if stem in stems
            ]
            for stem in known
        ]
        if _NEGATION.search(clause.text):
            return bool(known) and not any(map(any, denials))
        return any(map(all, denials))

    def _premise(self, clause: Clause, count: int) -> str:
        """Return the facts that best match a clause. A rare word counts for more."""
        stems, digits = set(words.claiming_stems(clause.text)), set(_DIGITS.findall(clause.text))
        scores = [
            sum(1 / self._frequency[stem] for stem in sorted(stems & own))
            + len(digits.intersection(_DIGITS.findall(fact.replace(self._subject, "")))) / 2
            for fact, own in zip(self._statements, self._stems, strict=True)
        ]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[:count]
        return " ".join(self._statements[index] for index in sorted(best) if scores[index] or not scores[best[0]])


def _without_quantities(text: str) -> str:
    """Blank out each number with its unit, since those are compared by value."""
    characters = list(text)
    for quantity in quantities.reader("en").read(text):
        if quantity.is_claim:
            characters[quantity.start : quantity.end] = " " * (quantity.end - quantity.start)
    return "".join(characters)


class ClaimChecker:
    """Checks texts against their facts. Harmless praise is no claim."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge

    def _doubts(self, facts: str, text: str, language: str) -> Iterator[_Doubt]:
        if languages.is_english(f"{facts}\n{text}", language) and languages.is_english(text, language):
            yield from _FactSheet(facts, is_read_whole=self.judge.is_general).doubts(text)
        elif self.judge.is_general:
            for span in sentences.spans(text, language):
                yield _Doubt(span, (Question(facts, text[slice(*span)]),))

    def unsupported(self, cases: Sequence[tuple[str, str, str]]) -> list[Span | None]:
        """For each case of facts, a text and its language, return the span of the first unsupported clause, or None."""
        rest = [self._doubts(*case) for case in cases]
        spans: list[Span | None] = [None] * len(cases)
        doubts = {row: doubt for row, own in enumerate(rest) if (doubt := next(own, None))}
        # Each round asks one question for every text, so that nothing after an unsupported clause is judged.
        while doubts:
            questions = list(dict.fromkeys(doubt.questions[0] for doubt in doubts.values() if doubt.questions))
            answers = dict(zip(questions, self.judge(questions), strict=True)) if questions else {}
            asked, doubts = doubts, {}
            for row, doubt in asked.items():
                if not doubt.questions:
                    spans[row] = doubt.span
                elif not answers[doubt.questions[0]]:
                    doubts[row] = doubt._replace(questions=doubt.questions[1:])
                elif following := next(rest[row], None):
                    doubts[row] = following
        return spans
