"""A recipe: the settings of every stage."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
)
from pydantic import model_validator as validator

from keystitch.config.base import Settings
from keystitch.config.fields import FieldSettings
from keystitch.config.generate import DecodeSettings, GenerateSettings
from keystitch.config.methods import METHODS, RELATION_METHOD, Method, trained_as
from keystitch.config.prepare import PrepareSettings
from keystitch.config.server import ServerSettings
from keystitch.config.tasks import DEFAULT_TASK, TASKS, Task
from keystitch.config.train import EncoderSettings, IdentifierSettings, ModelSettings, TrainSettings
from keystitch.config.vllm import VllmArguments
from keystitch.config.workflow import DistilSettings, EvaluateSettings, RetrainSettings, TrackingSettings
from keystitch.errors import UsageError


class MethodChanges(Settings):
    train: TrainSettings = TrainSettings()
    decode: DecodeSettings = DecodeSettings()


def _stated(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True)


class Recipe(Settings):
    name: Annotated[str, Field(pattern=r"^[\w][\w.-]*$")] = "keystitch"
    """Names the MLflow run and the registered model."""
    corpus: tuple[str, ...] = ()
    """Files, folders or globs; `package:NAME/PATH` reads from an installed package."""
    task: Task = DEFAULT_TASK
    """What is learnt: `keywords` (to sentence), `instructions` ([requests to texts](training.md#chat-models)), or one
    of the [relation tasks](relations.md)."""
    method: Method = "single-pass"
    """How it is learnt and decoded. For a relation task, the default is `reseal`."""
    compare: tuple[Method, ...] = ()
    """Further methods that `keystitch run` takes through the same stages, on the same sentences and budget."""
    seed: NonNegativeInt = 0
    """Fixes the splits, the initial weights and the order of the data."""
    ray_address: str | None = None
    """A running Ray cluster. Unset, `RAY_ADDRESS`, or else an embedded one."""
    ray_autoscaling: bool = False
    """The cluster grows on demand, so a job waits for CPUs and GPUs that are not there when it starts."""
    beam_options: tuple[str, ...] = ()
    """Options for Beam, such as its runner. Those after `--` on the command line are added."""
    prepare: PrepareSettings = PrepareSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    identifier: IdentifierSettings = IdentifierSettings()
    predictor: EncoderSettings = EncoderSettings()
    classifier: EncoderSettings = EncoderSettings()
    decode: DecodeSettings = DecodeSettings()
    fields: dict[str, FieldSettings] = {}  # noqa: RUF012 - pydantic copies it
    """The [columns that `generate` fills](../catalogues.md), each with its request. Unset, it writes one text a row."""
    near_duplicates: Literal["rewrite", "report", "ignore"] = "rewrite"
    """What `generate` does when rows that have facts get nearly the same text."""
    by_method: dict[Method, MethodChanges] = {}  # noqa: RUF012 - pydantic copies it
    """Changes to `train` and `decode` for one method, so that each is compared at its best."""
    generate: GenerateSettings = GenerateSettings()
    server: ServerSettings = ServerSettings()
    vllm: VllmArguments = {}  # noqa: RUF012 - pydantic copies it
    """Arguments that are handed to [vLLM's engine](../vllm.md) as they are, such as `tensor_parallel_size`."""
    evaluate: EvaluateSettings = EvaluateSettings()
    tracking: TrackingSettings = TrackingSettings()
    retrain: RetrainSettings = RetrainSettings()
    distil: DistilSettings = DistilSettings()

    @validator(mode="before")
    @classmethod
    def _default_method(cls, content: Any) -> Any:
        task = TASKS.get(str(content.get("task"))) if isinstance(content, dict) else None
        return {"method": RELATION_METHOD, **content} if task and task.has_relations else content

    @validator(mode="after")
    def _check(self) -> Self:
        for method in (self.method, *self.compare) if TASKS[self.task].has_relations else ():
            if METHODS[method].identifier == "unused":
                raise ValueError(
                    f"{method} is for keywords. The methods of {self.task} are reseal, rerank, dba and base"
                )
        if self.model.architecture == "editor" and (not TASKS[self.task].suits_editor or self.model.pretrained):
            raise ValueError("model.architecture: editor needs task: fact-editing and model.pretrained: null")
        retrieves = any(METHODS[method].retrieves for method in (self.method, *self.compare))
        if self.model.datastore_sentences and not retrieves:
            raise ValueError("model.datastore_sentences: only single-pass has a use for a datastore")
        return self

    def check_no_server(self, stage: str) -> None:
        if self.server.url:
            raise UsageError(f"{stage} trains a model of its own. The recipe's server is for `keystitch generate`.")
        if self.fields:
            raise UsageError(f"{stage} writes one text a row. The recipe's `fields` are for `keystitch generate`.")

    def decode_changes(self, method: Method) -> dict[str, Any]:
        """The decode settings that this recipe states. The others are the model's."""
        return _stated(self.decode) | _stated(self.by_method.get(method, MethodChanges()).decode)

    @property
    def methods(self) -> list[Method]:
        """The recipe's own method, and then those that it is compared with."""
        return list(dict.fromkeys([self.method, *self.compare]))

    @property
    def has_one_model(self) -> bool:
        """Whether a run trains one model for all its methods. Those of a relation task are all ways of decoding one."""
        return len(self.methods) == 1 or TASKS[self.task].has_relations

    def train_settings(self, method: Method) -> TrainSettings:
        return self.train.changed(self.by_method.get(trained_as(method), MethodChanges()).train)
