"""The words and links that a request's triples ask of the search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from keystitch.config.tasks import TASKS
from keystitch.errors import RowError
from keystitch.requests.request import Request
from keystitch.text import pairs, relations
from keystitch.text.mentions import MAX_KEYWORDS
from keystitch.text.pairs import Piece
from keystitch.text.relations import RelationIdentifier, Triple

#: Why a triple is not among those met.
NOT_FOUND, UNKNOWN_LABEL, NOT_KEPT = "not_found", "unknown_label", "entity_not_kept"


class Link(NamedTuple):
    """A triple between two of the request's keywords."""

    head: int
    triple: Triple
    dependent: int


@dataclass(frozen=True)
class RelationConstraints:
    request: Request
    """With the triples' words among its keywords."""
    prompt: tuple[Piece, ...] | None = None
    """For a generator that was trained on a relation task. Any other is shown the words."""
    links: tuple[Link, ...] = ()
    waived: dict[Triple, str] = field(default_factory=dict)
    """The triples that are no constraint, each with the reason."""


def _entity_spellings(name: str) -> tuple[str, ...]:
    """`Test pilot` may be written `test pilot`, but `Ada Reed` keeps its capitals."""
    return tuple(form for form in relations.entity_forms(name) if form[1:] == name[1:] or form == name)


@dataclass(frozen=True)
class ConstraintExtractor:
    task: str
    """The generator's."""
    identifier: RelationIdentifier
    of_facts: bool
    threshold: float
    tag: Callable[[Sequence[Triple]], dict[str, float]] | None = None
    """How likely each entity is to be kept."""
    predict: Callable[[str], list[tuple[float, Triple]]] | None = None
    """How likely each dependency of a source is to be kept."""

    def _check(self, request: Request) -> None:
        for name, described in TASKS[self.task].needs.items():
            if not getattr(request, name):
                raise RowError("invalid_request", f"{self.task} needs {described}")
        labels = self.identifier.labels
        if not self.of_facts and (unknown := [label for _, label, _ in request.relations if label not in labels]):
            raise RowError("unsupported", f"no label {unknown[0]!r}. The identifier knows: {', '.join(sorted(labels))}")

    def __call__(self, request: Request) -> RelationConstraints:
        self._check(request)
        triples = list(dict.fromkeys(map(relations.fact, request.relations) if self.of_facts else request.relations))
        task = TASKS[self.task]
        prompt = pairs.triples_source(() if task.has_predictor else triples) if task.has_relations else None
        forms: Callable[[str], tuple[str, ...]] = _entity_spellings if self.of_facts else lambda word: (word,)
        if self.predict and not triples:
            rated = sorted(self.predict(request.source or ""), reverse=True)[:MAX_KEYWORDS]
            triples = list(dict.fromkeys(triple for chance, triple in rated if chance > self.threshold))
            forms = relations.sentence_forms
        dropped = {name for name, chance in self.tag(triples).items() if chance <= self.threshold} if self.tag else ()
        keywords, own = list(request.keywords), len(request.keywords)

        def place(word: str, besides: int | None = None) -> int:
            """A word is needed once, however many triples have it; but twice if it is related to itself."""
            for index, choices in enumerate(keywords):
                if index != besides and (choices == forms(word) or choices == (word,)):
                    return index
            keywords.append(forms(word))
            return len(keywords) - 1

        links, waived = [], {}
        for triple in triples:
            head = None if triple[0] in dropped else place(triple[0])
            dependent = None if triple[2] in dropped else place(triple[2], head)
            if head is None or dependent is None:
                waived[triple] = NOT_KEPT
            elif triple[1] not in self.identifier.labels:
                waived[triple] = UNKNOWN_LABEL
            else:
                links.append(Link(head, triple, dependent))
        extended = replace(request, keywords=tuple(keywords), relation_words=len(keywords) - own)
        return RelationConstraints(extended, prompt, tuple(links), waived)
