"""From a request to a search: the prompt, the token budget and the rules."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import METHODS, MethodSpec
from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.errors import RowError
from keystitch.inference.matching import edges
from keystitch.inference.matching.forced import ForcedMatcher
from keystitch.inference.matching.planner import OVERRUN_TOKENS
from keystitch.inference.matching.relations import RelationConstraints
from keystitch.inference.matching.style import Style
from keystitch.inference.matching.tokens import TokenTable
from keystitch.inference.methods.entailment import Entailment
from keystitch.inference.methods.prompting import Prompter
from keystitch.inference.methods.relation_models import RelationModels
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Task, first_state
from keystitch.inference.search.cohorts import Search, Selector
from keystitch.inference.search.selection import Banks, Beam, Sampler
from keystitch.models.bundle import TrainedWith
from keystitch.models.datastore import Datastore
from keystitch.models.networks import Layout
from keystitch.requests.request import Request
from keystitch.text import pairs
from keystitch.text.mentions import Keywords
from keystitch.text.pairs import Piece

#: DBA's low banks would wander on to the token limit. Post and Vilar prune them at this distance.
_DBA_MARGIN = 20.0
#: With only an upper bound, a length hint is given when the bound is below this.
_USUAL_WORDS = 30
#: Further keywords add a third as much to the length that is aimed at, or it would pass that of any sentence.
_FULL_KEYWORDS = 4


class PlainPrompt(NamedTuple):
    """How a model that keystitch has not trained is started."""

    encode: Callable[[str], list[int]]
    forced: tuple[int, ...]


@dataclass(frozen=True)
class LoadedModel:
    """A model's tokenizer, settings and auxiliary networks, which all its requests share."""

    method: str
    layout: Layout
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
    def rules(self) -> Callable[..., Callable[[], Any]]:
        """Gives the maker of a class of rules. It is the same one every time, so that searches form a cohort."""
        return functools.cache(lambda kind, *more: functools.partial(kind, self.token_table, self.settings, *more))

    @functools.cached_property
    def spec(self) -> MethodSpec:
        return METHODS[self.method].for_model(is_chat=bool(self.prompter and self.prompter.chat))


def row_seed(request: Request) -> int:
    return int.from_bytes(hashlib.blake2b(request.id.encode(), digest_size=8).digest()) + request.attempt


def length_hint(keywords: int, per_keyword: float | None, least: float = 0, most: float = math.inf) -> int | None:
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

    model: LoadedModel
    derived: RelationConstraints
    selector: Selector
    rescue: bool = False
    earlier: Sequence[str] = ()
    """The request's other texts, which this one is to differ from."""

    @property
    def request(self) -> Request:
        return self.derived.request

    @functools.cached_property
    def keywords(self) -> Keywords:
        """What a trained model is told to write, with `starts_with` and `ends_with` as keywords."""
        return edges.with_edges(self.request)

    @functools.cached_property
    def matcher(self) -> ForcedMatcher:
        return ForcedMatcher(self.request, self.keywords if self.model.spec.guarantees_keywords else ())

    @functools.cached_property
    def style(self) -> Style:
        return Style(self.request, self.model.settings, self.earlier, is_strict=not self.rescue)

    @functools.cached_property
    def _length_hint(self) -> int | None:
        if not self.model.trained_with.get("length_hints"):
            return None
        request, per_keyword = self.request, self.model.settings.words_per_keyword
        least = max(request.least.words, request.least.chars / CHARS_PER_WORD)
        return length_hint(len(request.keywords), per_keyword, least, request.most.in_words)

    def _credit(self) -> float:
        if not self.model.spec.takes_credit or isinstance(self.selector, Banks):
            return 0.0
        return self.selector.credit if isinstance(self.selector, Sampler) else self.model.settings.keyword_credit

    def framed(self, source: Sequence[Piece]) -> tuple[list[int], int]:
        """Return the prompt for `source`, and the token that the decoder reads first."""
        layout = self.model.layout
        preamble = pairs.preamble(self.request.source, self._length_hint, self.request.instruction)
        return layout.frame(layout.ids((*preamble, *source)))

    def build(
        self, kind: type[DecodingRules], source: Sequence[Piece], state: DecodeState | None = None, detail: Any = None
    ) -> Search:
        prompt, first = self.framed(source)
        return self.build_from(kind, prompt, first, state or first_state(self.matcher), detail)

    def build_from(
        self, kind: type[DecodingRules], prompt: list[int], first: int, state: DecodeState, detail: Any = None
    ) -> Search:
        model, matcher = self.model, self.matcher
        layout, settings = model.layout, model.settings
        keywords = sum(max(len(word.encode()) for word in choices) + 2 for choices in matcher.keywords)
        room = layout.max_positions - (0 if layout.encoder_decoder else len(prompt)) - OVERRUN_TOKENS - 3
        if room - keywords < settings.max_tokens:  # bytes overstate tokens, but are quicker to count
            encode = model.token_table.encode
            keywords = sum(max(len(encode(" " + word)) for word in choices) + 2 for choices in matcher.keywords)
        budget = min(self.request.token_budget(settings.max_tokens), room - keywords)
        if len(prompt) > layout.max_positions or budget < max(1, self.request.least.words):
            raise RowError("unsupported", f"the request is too long for the model's {layout.max_positions} positions")
        wanted = (self._length_hint or 0) if settings.words_per_keyword else 0
        can_backtrack, credit = self.selector.width > 1 and not self.rescue, self._credit()
        line_breaks = bool(model.trained_with.get("line_breaks"))
        task = Task(matcher, self.style, state, budget, can_backtrack, line_breaks, wanted, credit, detail)
        margin = _DBA_MARGIN if isinstance(self.selector, Banks) else math.inf
        margin = margin if self.rescue else settings.beam_margin or margin
        total_credit, rules = credit * len(matcher.keywords), model.rules(kind)
        return Search(prompt, first, rules, task, self.selector, settings.length_penalty, margin, total_credit)

    def listed(self) -> tuple[Piece, ...]:
        """Only the first of alternatives is shown. No model is trained on lists of them, and it would copy the list."""
        if self.derived.prompt is not None:
            return self.derived.prompt
        keywords = [choices[0] for choices in self.keywords]
        is_free = self.request.relation_words or not self.request.ordered
        ordered = not (is_free and self.model.trained_with.get("free_order"))
        return pairs.listed_source(keywords, ordered=ordered)


def listed_prompt(model: LoadedModel, request: Request) -> list[int]:
    """Return all that a trained decoder-only model reads before it writes a request's text."""
    builder = SearchBuilder(model, RelationConstraints(request), Beam(1))
    prompt, first = builder.framed(builder.listed())
    return [*prompt, first]
