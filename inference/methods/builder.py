"""From a request to a search: the prompt, the token budget and the rules."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import METHODS, MethodSpec
from keystitch.errors import RowError
from keystitch.inference.constraints.drafts import Constraints, usable_keywords
from keystitch.inference.constraints.relations import RelationConstraints
from keystitch.inference.constraints.spelling import Spelling
from keystitch.inference.constraints.tokens import TokenTable
from keystitch.inference.methods.entailment import Entailment
from keystitch.inference.methods.prompting import Prompter
from keystitch.inference.methods.relation_models import RelationModels
from keystitch.inference.methods.writing import OVERRUN_TOKENS, Cursor, Writing
from keystitch.inference.search.scheduler import Search
from keystitch.inference.search.selection import Banks, Sampler, Selector
from keystitch.models.bundle import TrainedWith
from keystitch.models.datastore import Datastore
from keystitch.models.networks import Layout
from keystitch.text import pairs
from keystitch.text.pairs import Piece
from keystitch.text.prompts import CHARS_PER_WORD
from keystitch.text.request import Request

#: DBA's low banks would wander on to the token limit. Post and Vilar prune them at this distance.
_DBA_MARGIN = 20.0
#: With only an upper bound, a length hint is given when the bound is below this.
_USUAL_WORDS = 30
#: Further keywords add a third as much to the length that is aimed at, or it would pass that of any sentence.
_FULL_KEYWORDS = 4
_TOKENS_PER_WORD, _WORDS_PER_SENTENCE = 3, 20


class PlainPrompt(NamedTuple):
    """How a model that keystitch has not trained is started."""

    encode: Callable[[str], list[int]]
    forced: tuple[int, ...]


@dataclass(frozen=True)
class Context:
    """What all requests to one model share."""

    method: str
    layout: Layout
    spelling: Spelling
    settings: DecodeSettings
    trained_with: TrainedWith
    plain: PlainPrompt | None = None
    relation_models: RelationModels | None = None
    prompter: Prompter | None = None
    entailment: Entailment | None = None
    classifier: Any = None
    """Of edits, for `mcmc`."""
    datastore: Datastore | None = None

    @functools.cached_property
    def token_table(self) -> TokenTable:
        return TokenTable(self.layout.vocabulary)

    @functools.cached_property
    def spec(self) -> MethodSpec:
        return METHODS[self.method].for_model(is_chat=bool(self.prompter and self.prompter.chat))


def row_seed(request: Request) -> int:
    return int.from_bytes(hashlib.blake2b(request.id.encode(), digest_size=8).digest())


def length_hint(keywords: int, per_keyword: float | None, least: int = 0, most: float = math.inf) -> int | None:
    """The words that a model is told to aim at."""
    counted = min(keywords, _FULL_KEYWORDS + (keywords - _FULL_KEYWORDS) / 3)
    wanted = per_keyword * counted if per_keyword else None
    if wanted is None and not least and most >= _USUAL_WORDS:
        return None
    # Models miss a hint by a few words, so aim inside the bounds.
    return max(1, round(min(max(wanted or 0.8 * min(most, _USUAL_WORDS), 1.15 * least), 0.9 * most)))


@dataclass(frozen=True)
class SearchBuilder:
    """Builds the searches of one try at a request. A `rescue` is the second: a wider beam, and no rules of style."""

    context: Context
    derived: RelationConstraints
    constraints: Constraints
    selector: Selector
    rescue: bool

    @property
    def request(self) -> Request:
        return self.derived.request

    @functools.cached_property
    def _length_hint(self) -> int | None:
        constraints, per_keyword = self.constraints, self.context.settings.words_per_keyword
        if not self.context.trained_with.get("length_hints"):
            return None
        most = min(constraints.max_words, constraints.max_chars / CHARS_PER_WORD)
        return length_hint(len(self.request.keywords), per_keyword, constraints.min_words, most)

    def _credit(self) -> float:
        if not self.context.spec.takes_credit or isinstance(self.selector, Banks):
            return 0.0
        return self.selector.credit if isinstance(self.selector, Sampler) else self.context.settings.keyword_credit

    def build(
        self, kind: type[Writing], source: Sequence[Piece], state: Cursor | None = None, **details: Any
    ) -> Search:
        layout = self.context.layout
        preamble = pairs.preamble(self.request.source, self._length_hint, self.request.instruction)
        prompt, first = layout.frame(layout.ids((*preamble, *source)))
        return self.build_from(kind, prompt, first, state or Cursor(self.constraints.start), **details)

    def build_from(self, kind: type[Writing], prompt: list[int], first: int, state: Cursor, **details: Any) -> Search:
        context, constraints = self.context, self.constraints
        layout, settings = context.layout, context.settings
        least_words = max(constraints.min_words, _WORDS_PER_SENTENCE * ((self.request.min_sentences or 1) - 1))
        keywords = sum(max(len(word.encode()) for word in choices) + 2 for choices in constraints.keywords)
        room = layout.max_positions - (0 if layout.encoder_decoder else len(prompt)) - OVERRUN_TOKENS - 3
        if room - keywords < settings.max_tokens:  # bytes overstate tokens, but are quicker to count
            encode = layout.vocabulary.encode
            keywords = sum(max(len(encode(" " + word)) for word in choices) + 2 for choices in constraints.keywords)
        budget = min(max(settings.max_tokens, _TOKENS_PER_WORD * least_words), room - keywords)
        if len(prompt) > layout.max_positions or budget < max(1, constraints.min_words):
            raise RowError("unsupported", f"the request is too long for the model's {layout.max_positions} positions")
        wanted = (self._length_hint or 0) if settings.words_per_keyword else 0
        writing = kind(
            constraints,
            layout.vocabulary,
            context.spelling,
            settings,
            budget,
            self.rescue,
            wanted,
            self._credit(),
            **details,
        )
        margin = _DBA_MARGIN if isinstance(self.selector, Banks) else math.inf
        margin = margin if self.rescue else settings.beam_margin or margin
        return Search(
            prompt, first, state, writing, self.selector, settings.length_penalty, margin, writing.total_credit
        )

    def listed(self) -> tuple[Piece, ...]:
        """Only the first of alternatives is shown. No model is trained on lists of them, and it would copy the list."""
        if self.derived.prompt is not None:
            return self.derived.prompt
        keywords = [choices[0] for choices in self.constraints.keywords or usable_keywords(self.request)]
        is_free = self.request.relation_words or not self.request.ordered
        ordered = not (is_free and self.context.trained_with.get("free_order"))
        return pairs.listed_source(keywords, ordered=ordered)
