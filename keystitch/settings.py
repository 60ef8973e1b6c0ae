"""Every setting of a recipe. `docs/recipes.md` lists them, and a test keeps that page complete."""

import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
)
from pydantic import model_validator as validator

Method = Literal["single-pass", "staged", "k2s", "infill", "dba", "reseal", "rerank", "base"]
Task = Literal["keywords", "dependency-placement", "data-to-text", "fact-editing", "summarization"]
Device = Literal["auto", "cpu", "cuda"]
Share = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
SplitSize = NonNegativeInt | Annotated[float, Field(gt=0, lt=1)]
Phrase = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
    AfterValidator(lambda text: unicodedata.normalize("NFC", text)),
]

MAX_KEYWORDS = 32
#: Plain beam search, under the names that the two papers give it. It guarantees no word.
UNCONSTRAINED = ("k2s", "base")
#: The methods that share the beam among banks.
BANKED = ("dba", "reseal", "rerank")


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def _in_order(settings: Settings, low: str, high: str) -> None:
    if getattr(settings, low) > getattr(settings, high):
        raise ValueError(f"{low} is above {high}")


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
        _in_order(self, "min_count", "max_count")
        return self


class PrepareSettings(Settings):
    unit: Literal["sentence", "document"] = "sentence"
    """Whether a line or record is one sentence, or running text to split."""
    language: str = "en"
    """ISO 639-1 code, for stop words, sentence splitting and detokenising."""
    encoding: str | None = None
    """Of text files. Unset, UTF-8, UTF-16 and Windows-1252 are told apart."""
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
    """Shorter sentences are dropped."""
    max_words: PositiveInt = 100
    """Longer sentences are dropped."""
    whole_sentences: bool = False
    """Drop headlines and fragments: what does not start and end as a sentence, or leaves a quote or bracket open."""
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
        _in_order(self, "min_words", "max_words")
        return self


class ScratchSettings(Settings):
    vocabulary_size: Annotated[int, Field(ge=300)] = 32_000
    """Most tokens of the byte-level BPE that is trained on the corpus."""
    layers: PositiveInt = 6
    """In the encoder, and in the decoder."""
    width: PositiveInt = 512
    """Size of the hidden state."""
    heads: PositiveInt = 8
    """Attention heads."""
    feed_forward_width: PositiveInt = 2048
    """Size of the feed-forward layer."""

    @validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width is not a multiple of heads")
        return self


class EditorSettings(Settings):
    embedding_width: PositiveInt = 300
    """Size of a token's embedding."""
    width: Annotated[int, Field(ge=2, multiple_of=2)] = 300
    """State of the table encoder and of the text encoder. The decoder's is twice this."""
    teacher_forcing: Share = 1.0
    """Share of the decoder's inputs that are the reference's tokens; the others are its own predictions."""


class ModelSettings(Settings):
    pretrained: str | None = "google-t5/t5-small"
    """Where training starts: a hub name, a Transformers folder or a keystitch model such as `starter`. `null` trains
    the paper's Transformer from scratch."""
    lora_rank: PositiveInt | None = None
    """Train a LoRA adapter of this rank. Unset, every weight is trained, or the adapter that `pretrained` has."""
    dropout: Dropout = 0.1
    """Dropout of the hidden states."""
    architecture: Literal["transformer", "editor"] = "transformer"
    """Of a model from scratch. `editor` is the LSTM with attention and copying, for `fact-editing`."""
    scratch: ScratchSettings = ScratchSettings()
    editor: EditorSettings = EditorSettings()


class TrainSettings(Settings):
    engine: Literal["ray", "local"] = "ray"
    """`local` runs one worker in this process, without Ray."""
    workers: PositiveInt = 1
    """Data-parallel workers, each with one GPU or a share of the cores."""
    device: Device = "auto"
    """`auto` takes GPUs where there are any."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is mixed precision on GPUs and float32 on CPUs. `bfloat16` is faster only on a CPU that has
    AVX-512 BF16 or AMX."""
    max_failures: NonNegativeInt = 2
    """Times that lost workers are restarted from the last checkpoint."""
    batch_tokens: PositiveInt = 1024
    """Tokens in one worker's batch, padding included, on the longer of its source and target sides."""
    accumulation: PositiveInt = 1
    """Batches that each worker adds up for one step."""
    max_pair_tokens: PositiveInt = 512
    """Longer pairs are left out, and counted."""
    learning_rate: PositiveFloat = 5e-4
    """Peak rate of AdamW."""
    schedule: Literal["linear", "inverse-sqrt"] = "linear"
    """After warm-up. `linear` reaches zero at the nearest of the limits below."""
    warmup_steps: NonNegativeInt = 20
    """Steps over which the rate rises to its peak."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.98)
    """Adam's decay rates."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    label_smoothing: Share = 0.0
    """Of the training loss; validation loss has none."""
    clip_norm: PositiveFloat = 1.0
    """Largest norm of the gradient."""
    epochs: PositiveFloat = 1.0
    """Limit: passes over the training pairs."""
    max_steps: PositiveInt | None = None
    """Limit: optimiser steps."""
    max_minutes: PositiveFloat | None = None
    """Limit: time spent in steps. A run that it ends is not reproducible."""
    max_cpu_minutes: PositiveFloat | None = None
    """Limit: processor time spent in steps, over all workers and threads. Not reproducible either."""
    validate_every_steps: PositiveInt | None = 500
    """Unset, validation comes after each epoch. It also comes before the first step and after the last."""
    validation_pairs: PositiveInt = 1000
    """Most pairs to validate on."""
    patience: PositiveInt | None = None
    """Stop after this many validations without a new best."""
    checkpoint_every_steps: PositiveInt = 500
    """A checkpoint is also written at each validation."""

    @validator(mode="after")
    def _check(self) -> Self:
        if self.engine == "local" and self.workers > 1:
            raise ValueError("several workers need engine: ray")
        return self

    def changed(self, changes: Self) -> Self:
        """These settings, under those that `changes` states."""
        return self.model_copy(update={name: getattr(changes, name) for name in changes.model_fields_set})


class EncoderSettings(Settings):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A pretrained BERT-family model: a hub name or a folder."""
    width: PositiveInt = 256
    """Size of the layers above the encoder."""
    dropout: Dropout = 0.1
    """Dropout in those layers."""
    rate_factor: PositiveFloat = 8.0
    """Those layers learn at this many times `learning_rate`."""
    train: TrainSettings = TrainSettings()
    """Changes to `train` for this part."""


class LstmSettings(Settings):
    width: PositiveInt = 300
    """Size of the embeddings and of the LSTM's state."""
    layers: PositiveInt = 1
    """Of the LSTM."""
    hidden_width: PositiveInt = 512
    """Hidden layer of the two MLPs, for heads and for tails."""
    arc_width: PositiveInt = 300
    """Their output, which the biaffine classifier reads."""
    dropout: Dropout = 0.5
    """Dropout of the embeddings and the states."""
    train: TrainSettings = TrainSettings()
    """Changes to `train` for this part."""


class IdentifierSettings(Settings):
    trained: str | None = None
    """A keystitch model whose identifier is taken as it is. `summarization` needs one, for its parser."""
    guide: bool = True
    """Beside a parser, also train the LSTM, as a faster guide for the search."""
    parser: EncoderSettings = EncoderSettings()
    lstm: LstmSettings = LstmSettings()


class DecodeSettings(Settings):
    """All that decides the text of an output."""

    beam: Annotated[int, Field(ge=1, le=128)] = 5
    """Hypotheses kept per request; 1 is greedy search."""
    length_penalty: float = 1.0
    """The summed log-probability is divided by the length to this power."""
    keyword_weight: Share = 1.0
    """How much the log-probability of forced keyword tokens counts in `single-pass`."""
    keyword_credit: NonNegativeFloat = 2.0
    """Nats by which `single-pass` and `infill` favour an unfinished text for each keyword that it has placed, so that
    a beam does not put hard keywords off. Scores do not include it."""
    keyword_banks: bool = False
    """In place of that credit, share the beam among texts by how many keywords they have placed, as `dba` does.
    It applies to a request that has fewer keywords than `beam`."""
    words_per_keyword: PositiveFloat | None = None
    """Aim at this many words per keyword, a third as many from the fifth on. Needs training with length hints."""
    shortfall_penalty: NonNegativeFloat = 0.0
    """Nats charged for each word by which a text falls short of that aim."""
    max_tokens: Annotated[int, Field(ge=4, le=2048)] = 96
    """Most tokens that the model writes beside the keywords; more if `min_words` needs them."""
    no_repeat_words: NonNegativeInt = 4
    """No run of this many words is written twice, across segments. 0 allows any."""
    max_marks: PositiveInt | None = None
    """Most punctuation marks in a row. A long run costs a model little, and raises a text's score per token."""
    repetition_penalty: NonNegativeFloat = 0.0
    """Nats charged for writing again a word of four or more letters that the text has, or a form of a keyword."""
    whole_sentences: bool = False
    """Start with a capital, digit or quote, close quotes and brackets, and end in sentence punctuation, wherever the
    request leaves room for that."""
    one_sentence: bool = False
    """Start no second sentence, unless `min_words` is above 40 or the keywords leave no other way."""
    figure_penalty: NonNegativeFloat = 0.0
    """Nats charged for each digit or currency sign outside the keywords. Made-up dates are a beam's cheapest filler."""
    avoid: tuple[Phrase, ...] = ()
    """Added to every request's `avoid`."""
    discourage: tuple[Phrase, ...] = ()
    """Like `avoid`, but at a price: these are written only where nothing else fits nearly as well."""
    discourage_penalty: NonNegativeFloat = 3.0
    """Nats charged for each of them."""
    no_figures: bool = False
    """Write no digit or currency sign outside the keywords."""
    outputs: Annotated[int, Field(ge=1, le=128)] = 1
    """Distinct texts per request, as `candidates`."""
    temperature: NonNegativeFloat = 0.0
    """Above 0, texts are sampled instead of searched for."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    seed: NonNegativeInt = 0
    """With the row's id, fixes the draws."""
    precision: Literal["float32", "bfloat16", "int8"] = "float32"
    """`bfloat16` is for GPUs and `int8` for CPUs."""
    beam_margin: PositiveFloat | None = None
    """Drop a hypothesis that is this many nats behind the best."""
    shortlist: Annotated[int, Field(ge=256)] | None = None
    """Write only this many of the commonest tokens of the training data. Keywords are not affected."""
    identifier: str | None = None
    """A keystitch model whose relation identifier is used. Unset, the generator's own."""
    gate_strength: NonNegativeFloat = 7.0
    """RESEAL's λ: a word's probability is multiplied by exp(−λ(1−p)) for each relation that falls short."""
    gate_threshold: Share = 0.5
    """RESEAL's ρ: from this probability on, a relation is met."""
    use_guide: bool = True
    """Where the identifier has a guide, that steers the search, and the parser reads only finished texts."""
    bank_words: bool = True
    """`reseal` shares each bank's places by the words' tokens that are placed, as `dba` shares its beam."""
    prefer_met: bool = True
    """`reseal` ranks finished texts by the relations that they meet, and only then by score."""
    keep_threshold: Share = 0.6
    """An entity or a dependency of the source becomes a constraint above this probability of being kept."""


class GenerateSettings(Settings):
    """How a bulk job runs. None of it changes the text."""

    requests: tuple[str, ...] = ()
    """Request files for `keystitch run`. Unset, the test split's."""
    engine: Literal["auto", "local", "ray"] = "auto"
    """`auto` stays in-process for small inputs."""
    actors: PositiveInt | None = None
    """Ray actors, each with a copy of the model. Unset, one per GPU, or else one per core."""
    gpus: PositiveInt | None = None
    """GPUs that the actors share. Unset, all that the cluster has."""
    device: Device = "auto"
    """`auto` takes GPUs where there are any."""
    batch_size: PositiveInt | None = None
    """Searches in flight. Unset, it follows from the device and the beam."""
    shard_rows: PositiveInt | None = None
    """Rows per shard, the unit of work and of resuming. Unset, it follows from the input's size."""
    max_error_rate: Share = 0.0
    """Share of failed rows above which the exit status is 3."""

    @validator(mode="after")
    def _check(self) -> Self:
        if self.gpus and (self.device == "cpu" or self.engine == "local"):
            raise ValueError("gpus is for Ray actors on GPUs, so neither device: cpu nor engine: local")
        return self


class EvaluateSettings(Settings):
    language_model: str | None = "openai-community/gpt2"
    """The model that perplexity is measured under; `null` skips it."""
    bootstrap_samples: PositiveInt = 1000
    """Resamples behind the intervals, when several outputs are compared."""
    judge: str | None = None
    """The parser behind UC and LC: a spaCy folder, or `stanza:LANGUAGE`. Unset, `keystitch run` trains spaCy's on the
    treebank."""
    judge_epochs: PositiveInt = 6
    """Passes over the treebank for that."""
    rouge_bytes: PositiveInt | None = None
    """ROUGE reads only this many bytes of each text. DUC's limit is 75."""


class TrackingSettings(Settings):
    enabled: bool = True
    """Whether runs are logged to MLflow."""
    uri: str | None = None
    """Unset, `MLFLOW_TRACKING_URI`, or else SQLite in the output folder."""
    experiment: str = "keystitch"
    """MLflow experiment."""
    alias: str = "latest-run"
    """Alias given to each model version that is registered."""
    wait_minutes: NonNegativeFloat = 3.0
    """How long a finished command waits for an MLflow that is down, to deliver what is queued."""


class Gate(Settings):
    metric: str
    held_out: Literal["frozen", "new", "both"] = "both"
    at_least: float | None = None
    at_most: float | None = None
    min_change: float | None = None
    """Of the challenger's score less the champion's."""
    max_change: float | None = None

    @validator(mode="after")
    def _check(self) -> Self:
        if {self.at_least, self.at_most, self.min_change, self.max_change} == {None}:
            raise ValueError("a gate needs at_least, at_most, min_change or max_change")
        return self


class RetrainSettings(Settings):
    folder: str | None = None
    """Holds the data and every round. Unset, `runs/NAME-retrain`."""
    start: Literal["champion", "afresh"] = "champion"
    """Where a challenger starts. `afresh` is `model.pretrained`, and the only way to unlearn deleted text."""
    held_out_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.02
    """Share of sentences held out for the gates, and again for validation. It replaces the split sizes of `prepare`."""
    held_out_rows: PositiveInt = 500
    """Most requests in the frozen set, and in the new one."""
    gates: tuple[Gate, ...] | None = None
    """What a challenger must [pass](retraining.md#gates). Unset, no fewer rows satisfied, and at most 0.5 BLEU lost."""
    lease_seconds: Annotated[float, Field(ge=1)] = 60.0
    """A call that has been silent for this long counts as crashed."""


class MethodChanges(Settings):
    train: TrainSettings = TrainSettings()
    decode: DecodeSettings = DecodeSettings()


def _stated(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True)


def trained_as(method: Method) -> Method:
    """The method whose pairs `method` is trained on. Several are only ways of decoding a `k2s` model."""
    return "k2s" if method in (*BANKED, *UNCONSTRAINED) else method


class Recipe(Settings):
    name: Annotated[str, Field(pattern=r"^[\w][\w.-]*$")] = "keystitch"
    """Names the MLflow run and the registered model."""
    corpus: tuple[str, ...] = ()
    """Files, folders or globs; `package:NAME/PATH` reads from an installed package."""
    task: Task = "keywords"
    """What is learnt: `keywords` (to sentence), or one of the [relation tasks](relations.md)."""
    method: Method = "single-pass"
    """How it is learnt and decoded. For a relation task, the default is `reseal`."""
    compare: tuple[Method, ...] = ()
    """Further methods that `keystitch run` takes through the same stages, on the same sentences and budget."""
    seed: NonNegativeInt = 0
    """Fixes the splits, the initial weights and the order of the data."""
    ray_address: str | None = None
    """A running Ray cluster. Unset, `RAY_ADDRESS`, or else an embedded one."""
    beam_options: tuple[str, ...] = ()
    """Options for Beam, such as its runner. Those after `--` on the command line are added."""
    prepare: PrepareSettings = PrepareSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    identifier: IdentifierSettings = IdentifierSettings()
    predictor: EncoderSettings = EncoderSettings()
    decode: DecodeSettings = DecodeSettings()
    by_method: dict[Method, MethodChanges] = {}
    """Changes to `train` and `decode` for one method, so that each is compared at its best."""
    generate: GenerateSettings = GenerateSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    tracking: TrackingSettings = TrackingSettings()
    retrain: RetrainSettings = RetrainSettings()

    @validator(mode="before")
    @classmethod
    def _default_method(cls, content: Any) -> Any:
        has_relations = isinstance(content, dict) and content.get("task", "keywords") != "keywords"
        return {"method": "reseal", **content} if has_relations else content

    @validator(mode="after")
    def _check(self) -> Self:
        for method in (self.method, *self.compare) if self.task != "keywords" else ():
            if trained_as(method) != "k2s":
                raise ValueError(
                    f"{method} is for keywords. The methods of {self.task} are reseal, rerank, dba and base"
                )
        if self.model.architecture == "editor" and (self.task != "fact-editing" or self.model.pretrained):
            raise ValueError("model.architecture: editor needs task: fact-editing and model.pretrained: null")
        return self

    def decode_changes(self, method: Method) -> dict[str, Any]:
        """The decode settings that this recipe states. The others are the model's."""
        return _stated(self.decode) | _stated(self.by_method.get(method, MethodChanges()).decode)

    def train_settings(self, method: Method) -> TrainSettings:
        return self.train.changed(self.by_method.get(trained_as(method), MethodChanges()).train)
