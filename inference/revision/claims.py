"""Find the first clause of an English text that its facts do not support.

Words decide where they can. A clause passes if one clause of the facts has all its words, praise aside. It fails if it
has a number, a colour, a material or a promise that the facts lack. Any other clause goes to a natural language
inference (NLI) model, as a sentence of its own, with the few facts that share most words with it.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keystitch.errors import UsageError
from keystitch.inference.methods.entailment import Entailment
from keystitch.inference.revision import clauses, words
from keystitch.inference.revision.clauses import Clause
from keystitch.models import networks
from keystitch.text import numbers, quantities

Span = tuple[int, int]

#: A clause with words that the facts lack must be entailed at least this surely.
_MIN_ENTAILMENT = 0.1
#: A clause in the facts' own words fails only if it contradicts them. The model often calls a true one neutral.
_MAX_CONTRADICTION = 0.9
_PREMISE_FACTS = 3
_BATCH, _MAX_TOKENS = 16, 256
_NEGATION = re.compile(r"(?i)\b(?:no|not|non|never|without|lacks?|cannot)\b|n['’]t\b")
_DIGITS = re.compile(r"\d+(?:\.\d+)*")


class _Doubt(NamedTuple):
    """A clause that words alone do not pass."""

    span: Span
    question: tuple[str, str] | None
    """The premise and the hypothesis for the model, or None if the clause fails for certain."""
    has_new_words: bool = True

    def is_confirmed(self, entailment: float, contradiction: float) -> bool:
        return contradiction > _MAX_CONTRADICTION or (self.has_new_words and entailment < _MIN_ENTAILMENT)


class _FactSheet:
    """One row's facts, indexed by their words."""

    def __init__(self, facts: str) -> None:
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
                yield _Doubt(span, None)
                return
            known = stems & self._words.keys()
            is_copied = not known or any(known <= other for other in self._clause_stems)
            if new or not is_copied or self._differs_in_negation(clause, known):
                hypothesis = words.in_words_of(clause.as_sentence(self._subject), self._words).rstrip(".") + "."
                yield _Doubt(span, (self._premise(clause), hypothesis), bool(new))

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

    def _premise(self, clause: Clause) -> str:
        """Return the facts that best match a clause. A rare word counts for more."""
        stems, digits = set(words.claiming_stems(clause.text)), set(_DIGITS.findall(clause.text))
        scores = [
            sum(1 / self._frequency[stem] for stem in sorted(stems & own))
            + len(digits.intersection(_DIGITS.findall(fact.replace(self._subject, "")))) / 2
            for fact, own in zip(self._statements, self._stems, strict=True)
        ]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[:_PREMISE_FACTS]
        return " ".join(self._statements[index] for index in sorted(best) if scores[index] or not scores[best[0]])


def _without_quantities(text: str) -> str:
    """Blank out each number with its unit, since those are compared by value."""
    characters = list(text)
    for quantity in quantities.reader("en").read(text):
        if quantity.is_claim:
            characters[quantity.start : quantity.end] = " " * (quantity.end - quantity.start)
    return "".join(characters)


class ClaimChecker:
    """Checks English texts against their facts. Harmless praise is no claim."""

    def __init__(self, model_reference: str, device: str = "auto") -> None:
        self._reference, self._device = model_reference, device

    @functools.cached_property
    def _nli(self) -> Entailment:
        """The model is loaded only when words alone leave a doubt."""
        try:
            return Entailment(self._reference, networks.choose_device(self._device))
        except UsageError as error:
            advice = "Name another in decode.claim_checker, or give --no-grounded."
            raise UsageError(f"the model that checks claims cannot be used: {error}. {advice}") from None

    def unsupported(self, pairs: Sequence[tuple[str, str]]) -> list[Span | None]:
        """For each pair of facts and a text, return the span of the first unsupported clause, or None."""
        sheets = {facts: _FactSheet(facts) for facts in dict.fromkeys(facts for facts, _ in pairs)}
        pending = {row: sheets[facts].doubts(text) for row, (facts, text) in enumerate(pairs)}
        spans: list[Span | None] = [None] * len(pairs)
        # Each round takes one clause of every text, so that nothing after an unsupported clause is scored.
        while doubts := {row: doubt for row, rest in pending.items() if (doubt := next(rest, None))}:
            questions = list(dict.fromkeys(doubt.question for doubt in doubts.values() if doubt.question))
            answers = dict(zip(questions, self._infer(questions), strict=True))
            for row, doubt in doubts.items():
                if doubt.question is None or doubt.is_confirmed(*answers[doubt.question]):
                    spans[row] = doubt.span
            pending = {row: pending[row] for row in doubts if spans[row] is None}
        return spans

    def _infer(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """Return the probabilities that each premise entails its hypothesis, and that it contradicts it."""
        if not pairs:
            return []
        labels = self._nli.model.config.id2label
        contradiction = [number for number, name in labels.items() if name.lower() == "contradiction"]
        by_length = sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
        answers: dict[tuple[str, str], tuple[float, float]] = {}
        for start in range(0, len(pairs), _BATCH):
            batch = by_length[start : start + _BATCH]
            for pair, row in zip(batch, self._nli.logits(batch, _MAX_TOKENS).softmax(1), strict=True):
                answers[pair] = row[self._nli.label].item(), row[contradiction].sum().item()
        return [answers[pair] for pair in pairs]
