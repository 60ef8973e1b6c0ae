"""Settings of the prepare job."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
)
from pydantic import model_validator as validator

from keystitch.config.base import Phrase, Settings, Share, SplitSize, check_order
from keystitch.text.mentions import MAX_KEYWORDS


class KeywordSettings(Settings):
    extractor: Literal["yake-rust", "yake"] = "yake-rust"
    """`yake` is the paper's, slower, and needs the `yake` extra."""
    rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """Keywords per word of the sentence; the count is rounded up."""
    rate_spread: Annotated[float, Field(ge=1)] = 1.0
    """Each sentence's rate is drawn between `rate` divided and multiplied by this."""
    min_count: PositiveInt = 1
    """Fewest keywords to ask YAKE for."""
    max_count: Annotated[int, Field(ge=1, le=MAX_KEYWORDS)] = 4
    """Most keywords of a sentence."""
    max_words: PositiveInt = 1
    """Above 1, YAKE also extracts phrases of up to this many words."""
    phrase_share: Share = 1.0
    """Share of sentences that may get phrases; the rest get single words."""

    @validator(mode="after")
    def _check(self) -> Self:
        check_order(self, "min_count", "max_count")
        return self


class PrepareSettings(Settings):
    unit: Literal["sentence", "document"] = "sentence"
    """Whether a line or record is one sentence, or running text to split."""
    language: str = "en"
    """ISO 639-1 code, for stop words, sentence splitting and detokenising. `zh` and `ja` need the `segment` extra."""
    encoding: str | None = None
    """Of text files. Unset, it is detected."""
    text_column: str | None = None
    """Column of the text. Unset, `text` or `sentence`."""
    keywords_column: str | None = "keywords"
    """Where a record has this column, its keywords are used and YAKE is skipped."""
    source_column: str | None = "source"
    """Where a record has this column, the model is conditioned on it."""
    detokenize: bool = False
    """Undo Moses tokenisation (`Wal-Mart 's founder`)."""
    deduplicate: bool = False
    """Keep one copy of a repeated sentence."""
    min_words: PositiveInt = 4
    """Shorter sentences are dropped. In `zh` and `ja` the segmenter's words count, elsewhere those between spaces."""
    max_words: PositiveInt = 100
    """Longer sentences are dropped."""
    whole_sentences: bool = False
    """Drop headlines and fragments: what does not start and end as a sentence, or leaves a quote or bracket open."""
    max_loss: Share = 0.5
    """The job stops if a larger share of the corpus is dropped. Duplicates and texts beyond `train` do not count."""
    test: SplitSize = 0.01
    """Sentences held out for testing: a count, or a share below 1."""
    validation: SplitSize = 0.01
    """Sentences held out for validation: a count, or a share below 1."""
    train: SplitSize | None = None
    """Most sentences to train on, as a seeded sample. Unset, all the rest."""
    test_files: tuple[str, ...] = ()
    """Patterns for the names of corpus files that are the test split. The relation tasks also go by `train`, `dev` and
    `test` in a name. Of a split that has files, only a count takes fewer than all."""
    parallel_names: tuple[Phrase, Phrase] = ("source", "target")
    """In parallel text files: the part of a name that marks the inputs, and what replaces it for the references."""
    arc_share: Annotated[float, Field(gt=0, le=1)] = 0.4
    """Share of a sentence's eligible arcs that `dependency-placement` takes as triples."""
    prefix_share: Share = 0.3
    """Share of a treebank's training sentences of which the parser is also shown a prefix."""
    length_hint_share: Share = 0.0
    """Share of sentences whose length the model is told, so that it learns to aim at one."""
    free_order_share: Share = 0.0
    """Share of sentences whose keywords are shown shuffled, for `order: free`. Not for `staged` or `infill`."""
    keywords: KeywordSettings = KeywordSettings()

    @validator(mode="after")
    def _check(self) -> Self:
        check_order(self, "min_words", "max_words")
        return self
