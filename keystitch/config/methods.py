"""The table of methods. A record holds all that differs for one, and no other code compares a method's name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from keystitch.errors import UsageError
from keystitch.text import pairs
from keystitch.text.pairs import Example, Hints, Pair, Piece


@dataclass(frozen=True)
class PairFormat:
    """What a model is trained on. Several methods may decode a model of one format."""

    name: str
    """As data sets record it."""
    build: Callable[[Example, Hints], Iterator[Pair]]
    extra_tags: tuple[Piece, ...] = ()
    free_order: bool = True
    """Whether keywords can be shown shuffled."""
    end_mark: bool = False
    """Whether the model predicts an end-of-segment mark beside each keyword's first token."""
    in_words: bool = False
    """Whether a chat model can be given its source as a message."""
    has_classifier: bool = False
    """Whether a classifier of edits is trained beside the generator."""


_SINGLE_PASS = PairFormat("single-pass", pairs.single_pass_pairs, end_mark=True, in_words=True)
_STAGED = PairFormat("staged", pairs.staged_pairs, free_order=False)
_INFILL = PairFormat("infill", pairs.infill_pairs, extra_tags=pairs.SLOTS, free_order=False)
_K2S = PairFormat("k2s", pairs.k2s_pairs)
_MCMC = PairFormat("mcmc", pairs.mcmc_pairs, free_order=False, has_classifier=True)


@dataclass(frozen=True)
class MethodSpec:
    module: str
    """In `keystitch.inference.methods`. Its function `search` is imported only when a model is loaded."""
    pair_format: PairFormat | None
    """What is trained for this method, if anything is."""
    decodes: tuple[PairFormat | None, ...]
    """The models that it can decode. None is one that keystitch has not trained."""
    guarantees_keywords: bool = True
    chooses_keywords: bool = True
    """Whether it honours free order and alternatives."""
    banked: bool = False
    """Whether it always shares the beam among banks, and so cannot sample."""
    is_random: bool = False
    """Whether it draws by itself, and so takes no temperature."""
    takes_credit: bool = False
    """Whether its beam would put keywords off, without `keyword_credit` or `keyword_banks`."""
    retrieves: bool = False
    """Whether it draws on a model's datastore."""
    identifier: Literal["unused", "optional", "required"] = "unused"
    """A relation identifier. A method that can use one serves the relation tasks."""
    uses_guide: bool = False
    """Whether the identifier reads prefixes during the search."""
    reranks: Literal["never", "if_prefer_met", "always"] = "never"
    """Whether finished texts are ranked by the relations that they meet."""
    takes_instruction: bool = False
    """Whether the model is prompted in words, through its chat template if it has one."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own defaults for decode settings."""
    on_chat: "MethodSpec | None" = None
    """Takes this record's place for a model that has a chat template, and that keystitch has not trained."""

    def for_model(self, *, is_chat: bool) -> "MethodSpec":
        return self.on_chat if is_chat and self.on_chat else self

    def follows_instructions(self, trained_with: Mapping[str, Any]) -> bool:
        return self.takes_instruction or bool(trained_with.get("instruction"))


_PLAIN_BEAM = MethodSpec("k2s", _K2S, (_K2S, _SINGLE_PASS), guarantees_keywords=False, identifier="optional")
_DBA = MethodSpec("dba", _K2S, (_K2S, _SINGLE_PASS, None), banked=True, identifier="optional")
_RESEAL = replace(_DBA, module="reseal", identifier="required", uses_guide=True, reranks="if_prefer_met")
_FOR_CHAT = {
    "beam": 4,
    "max_tokens": 768,
    "no_repeat_words": 8,
    "max_marks": 6,
    "whole_sentences": True,
    "precision": "auto",
}
_RESEAL_ON_CHAT = replace(
    _RESEAL,
    module="reseal_chat",
    takes_instruction=True,
    # The identifier reads each prefix anew, so a text that rambles is costly.
    defaults=_FOR_CHAT | {"beam": 8, "max_tokens": 64, "gate_strength": 3.0, "gate_threshold": 0.3},
)

#: A model's default is the method that it was trained for, or `CHAT_METHOD` if it has a chat template, or else
#: the first here that can decode it.
METHODS: dict[str, MethodSpec] = {
    "single-pass": MethodSpec("single_pass", _SINGLE_PASS, (_SINGLE_PASS,), takes_credit=True, retrieves=True),
    "staged": MethodSpec("staged", _STAGED, (_STAGED,)),
    "k2s": _PLAIN_BEAM,
    "infill": MethodSpec("infill", _INFILL, (_INFILL,), chooses_keywords=False, takes_credit=True),
    "dba": _DBA,
    "reseal": replace(_RESEAL, on_chat=_RESEAL_ON_CHAT),
    "rerank": replace(_DBA, identifier="required", reranks="always"),
    "base": _PLAIN_BEAM,  # RESEAL's name for it
    "mcmc": MethodSpec("mcmc", _MCMC, (_MCMC,), chooses_keywords=False, is_random=True, defaults={"beam": 1}),
    "guided": MethodSpec("guided", None, (None,), takes_instruction=True, defaults=_FOR_CHAT),
}
CHAT_METHOD = "guided"
#: The default for a relation task, and for any model that is given an identifier.
RELATION_METHOD = "reseal"

if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[tuple(METHODS)]


def pair_format_of(method: Method) -> PairFormat:
    if (pair_format := METHODS[method].pair_format) is None:
        raise UsageError(f"{method} needs no training. Run `keystitch generate`, or train for single-pass.")
    return pair_format


def trained_as(method: Method) -> Method:
    """The method whose pairs `method` is trained on. Several are only ways of decoding a `k2s` model."""
    return pair_format_of(method).name


def methods_for(trained_for: Method | None) -> list[Method]:
    """The methods that can decode a model, its default first."""
    pair_format = METHODS[trained_for].pair_format if trained_for else None
    usable = [name for name, spec in METHODS.items() if pair_format in spec.decodes]
    return sorted(usable, key=lambda name: name != trained_for)


def build_pairs(method: Method, example: Example, hints: Hints) -> list[Pair]:
    start = pairs.preamble(example.source, hints.words, example.instruction)
    return [Pair(start + source, target) for source, target in pair_format_of(method).build(example, hints)]
