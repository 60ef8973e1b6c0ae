"""Settings of decoding, and of the bulk job around it."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
)
from pydantic import model_validator as validator

from keystitch.config.base import Device, Phrase, Settings, Share
from keystitch.constraints import JOB_FIELDS, fields
from keystitch.constraints.grounded import CLAIM_CHECKER
from keystitch.errors import RowError


def _setting(field: fields.Field) -> tuple[Any, Any]:
    """Return the type and the default of the setting that a constraint's field becomes."""

    def parse(value: Any) -> Any:
        try:
            return value and field.parse(value, field.name)
        except RowError as error:
            raise ValueError(str(error)) from None

    kind, default = {
        bool: (bool, False),
        bool | None: (bool | None, None),
        str: (str | None, None),
        list[str]: (tuple[str, ...], ()),
    }[field.type]
    return Annotated[kind, AfterValidator(parse)], Field(default, description=field.help)


if TYPE_CHECKING:
    ConstraintSettings = Settings
else:
    ConstraintSettings = create_model(
        "ConstraintSettings", __base__=Settings, **{name: _setting(field) for name, field in JOB_FIELDS.items()}
    )


class DecodeSettings(ConstraintSettings):
    """All that decides the text of an output."""

    constraints: tuple[str, ...] = ()
    """Constraints of your own, each named as `rules.py:Name` or `module:Name`."""
    verify: bool = True
    """Fail a text that is cut off, is no answer or has an unsupported claim. Off, only the constraints are checked."""
    claim_checker: str = CLAIM_CHECKER
    """What checks claims for `grounded`: an NLI model, or `server` for the model that a server or vLLM writes with."""
    revisions: Annotated[int, Field(ge=0, le=20)] = 3
    """How often a text that fails verification is written again, before its row fails."""
    beam: Annotated[int, Field(ge=1, le=128)] = 5
    """Hypotheses kept per request; 1 is greedy search. Some methods have a default of their own."""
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
    """Most tokens that the model writes beside the keywords; more if a lower bound needs them."""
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
    discourage: tuple[Phrase, ...] = ()
    """Like `avoid`, but at a price: these are written only where nothing else fits nearly as well."""
    discourage_penalty: NonNegativeFloat = 3.0
    """Nats charged for each of them."""
    entailment_model: str | None = None
    """An NLI model, such as `facebook/bart-large-mnli`. It ranks finished texts by their agreement with `source`."""
    instruction: str | None = None
    """What to write, for rows that do not say."""
    template: str | None = None
    """Builds each row's instruction from its columns: `Describe {product_name}: {attributes}`."""
    system: str | None = None
    """The system message, for a voice. Unset, a built-in one."""
    examples: tuple[str | dict[str, Any], ...] | None = None
    """Worked examples: requests with a `reference`, or files of them. Unset, short texts get built-in ones."""
    draft_first: bool = True
    """`guided` keeps the model's greedy text where that meets the request, and searches only for the other rows."""
    outputs: Annotated[int, Field(ge=1, le=128)] = 1
    """Distinct texts per request, as `candidates`."""
    diversity: NonNegativeFloat = 2.0
    """With several outputs: nats charged for each pair of words that an earlier one has. 0 gives a beam's best."""
    temperature: NonNegativeFloat = 0.0
    """Above 0, texts are sampled instead of searched for."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    mbr_samples: Annotated[int, Field(ge=0, le=1024)] = 0
    """Draw this many texts, and keep those with the highest BLEU against the others: minimum Bayes risk."""
    seed: NonNegativeInt = 0
    """With the row's id, fixes the draws."""
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "float32"
    """`auto` is `int8` on an x86 processor, `bfloat16` on a GPU that has it, and otherwise `float32`."""
    backend: Literal["auto", "torch", "vllm"] = "auto"
    """What runs local weights. `auto` takes [vLLM](../vllm.md) where it is installed, there is a GPU, and it can run
    the method with these settings."""
    beam_margin: PositiveFloat | None = None
    """Drop a hypothesis that is this many nats behind the best."""
    shortlist: Annotated[int, Field(ge=256)] | None = None
    """Write only this many of the commonest tokens of the training data. Keywords are not affected."""
    datastore_weight: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """Multiplies the odds of a model's datastore against its network. 0 leaves the datastore out."""
    mcmc_steps: PositiveInt = 200
    """Edits that each of the `beam` chains of `mcmc` proposes."""
    identifier: str | None = None
    """What finds relations: a keystitch model, or a spaCy pipeline as `spacy:NAME`. Unset, the generator's own."""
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


#: The settings that build a prompt.
PROMPT_SETTINGS = ("instruction", "template", "system", "examples")


class GenerateSettings(Settings):
    """How a bulk job runs. None of it changes the text."""

    requests: tuple[str, ...] = ()
    """Request files for `keystitch run`. Unset, the test split's."""
    engine: Literal["auto", "local", "ray"] = "auto"
    """`auto` stays in-process for small inputs."""
    actors: PositiveInt | None = None
    """Ray actors, each with a copy of the model. Unset, one per GPU, or else one per core as far as memory allows."""
    gpus: PositiveInt | None = None
    """GPUs that the actors share. Unset, all that the cluster has."""
    device: Device = "auto"
    """`auto` takes GPUs where there are any."""
    batch_size: PositiveInt | None = None
    """Searches in flight, or rows in vLLM's queue. Unset, it follows from the device and the beam."""
    shard_rows: PositiveInt | None = None
    """Rows per shard, the unit of work and of resuming. Unset, it follows from the input's size."""
    max_error_rate: Share = 0.0
    """Share of failed rows above which the exit status is 3."""

    @validator(mode="after")
    def _check(self) -> Self:
        if self.gpus and (self.device == "cpu" or self.engine == "local"):
            raise ValueError("gpus is for Ray actors on GPUs, so neither device: cpu nor engine: local")
        return self
