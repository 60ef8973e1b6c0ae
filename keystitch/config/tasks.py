"""The table of tasks. A record holds all that differs for one, and no other code compares a task's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from keystitch.config.methods import Method, pair_format_of
from keystitch.text import pairs


@dataclass(frozen=True)
class TaskSpec:
    builder: str
    """Reads the corpus and builds pairs: `MODULE:CLASS` in `keystitch.pipelines.tasks`."""
    main_field: Literal["keywords", "relations", "source"]
    """What a request must have, and what a line of plain text is."""
    metrics: str
    """Those reported beside satisfaction, parted by spaces."""
    example: str
    """Options of `keystitch generate` that suit such a model."""
    relations: Literal["dependencies", "facts"] | None = None
    """What its triples are: arcs between words, or facts about entities."""
    needs: Mapping[str, str] = field(default_factory=dict)
    """The fields without which a row is invalid, each as the error names it."""
    gate_metric: str = "bleu_4"
    trivial_baseline: Literal["draft", "lead"] | None = None
    """What a model must beat: the source as it is, or its first words."""
    has_judge: bool = False
    """Whether a second parser is trained to score the outputs."""
    has_tagger: bool = False
    """Whether the encoder tags the entities to keep."""
    has_predictor: bool = False
    """Whether the triples are predicted from the source's parse, and not shown to the generator."""
    suits_editor: bool = False
    extra_tags: tuple[pairs.Piece, ...] = ()

    @property
    def has_relations(self) -> bool:
        return self.relations is not None

    @property
    def has_facts(self) -> bool:
        return self.relations == "facts"


TASKS: dict[str, TaskSpec] = {
    "keywords": TaskSpec(
        "plain:Keywords",
        "keywords",
        "keyword_coverage mean_words entropy_4 nist_2 nist_4 bleu_2 bleu_4 meteor perplexity self_bleu repetition "
        "well_formed",
        "-k economy -k jobs",
    ),
    "instructions": TaskSpec(
        "instructions:Instructions",
        "keywords",
        "keyword_coverage mean_words nist_4 bleu_4 meteor perplexity self_bleu repetition well_formed",
        "-k Aromi -k riverside",
        extra_tags=(pairs.INSTRUCTION,),
    ),
    "dependency-placement": TaskSpec(
        "treebanks:DependencyPlacement",
        "relations",
        "keyword_coverage uc lc relations_met mean_words bleu_4 meteor perplexity",
        "-r 'chased nsubj cat' -r 'chased obj dog'",
        relations="dependencies",
        needs={"relations": "relations"},
        has_judge=True,
    ),
    "data-to-text": TaskSpec(
        "facts:DataToText",
        "relations",
        "entities_kept relations_met mean_words bleu_4 bleu_seen bleu_unseen meteor",
        "-r 'Paella | country | Spain'",
        relations="facts",
        needs={"relations": "relations"},
        has_tagger=True,
    ),
    "fact-editing": TaskSpec(
        "edits:FactEditing",
        "relations",
        "entity_precision entity_recall relations_met mean_words bleu_4 sari",
        "-r 'Paella | country | Spain' --source 'Paella is from Italy.'",
        relations="facts",
        needs={"source": "the draft, as source", "relations": "relations"},
        trivial_baseline="draft",
        suits_editor=True,
    ),
    "summarization": TaskSpec(
        "summaries:Summarization",
        "source",
        "keyword_coverage relations_met mean_words rouge_1 rouge_2 rouge_l",
        "--source 'The old bridge reopened on Monday after two years of repairs, officials said.'",
        relations="dependencies",
        needs={"source": "a source"},
        gate_metric="rouge_l",
        trivial_baseline="lead",
        has_predictor=True,
    ),
}
#: Also the task of whatever was stored without one.
DEFAULT_TASK = "keywords"
#: The task whose corpus is requests with their texts.
REQUESTS_TASK = "instructions"

if TYPE_CHECKING:
    Task = str
else:
    Task = Literal[tuple(TASKS)]


def tag_names(method: Method, task: Task = DEFAULT_TASK) -> list[str]:
    """The tags, beside `eos`, that a model needs tokens for."""
    triples = pairs.TRIPLE_TAGS if TASKS[task].has_relations else ()
    tags = (*pair_format_of(method).extra_tags, *pairs.COMMON_TAGS, *triples, *TASKS[task].extra_tags)
    return [tag.kind for tag in tags]
