"""Settings of evaluation, tracking, retraining and distilling."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)
from pydantic import model_validator as validator

from keystitch.config.base import Settings
from keystitch.config.generate import DecodeSettings


class EvaluateSettings(Settings):
    language_model: str | None = "openai-community/gpt2"
    """The model that perplexity is measured under; `null` skips it."""
    bootstrap_samples: PositiveInt = 1000
    """Resamples behind the intervals, when several outputs are compared."""
    before_after_rows: NonNegativeInt = 32
    """Held-out rows on which a model is compared with the one that it started from."""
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
    input_signature: bool = False
    """Declare the request's fields in a [registered model's signature](training.md#tracking-and-serving)."""
    wait_minutes: NonNegativeFloat = 3.0
    """How long to wait for an MLflow that is down: at the end of a command, and where retraining needs it."""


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
    held_out_share: Annotated[float, Field(gt=0, lt=0.5)] | None = None
    """Share of new texts held out for the gates, and again for validation. It replaces the split sizes of `prepare`.
    Unset, the gates get between 2% and 20%, so as to fill `held_out_rows`, and validation gets 2%."""
    held_out_rows: PositiveInt = 500
    """Most requests in the frozen set, and in the new one."""
    min_rows: NonNegativeInt = 50
    """A champion is challenged only when a held-out set has this many rows, and never on fewer than 30."""
    gates: tuple[Gate, ...] | None = None
    """What a challenger must [pass](retraining.md#gates). Unset, it may lose at most 1 point of satisfaction and 0.5
    of BLEU."""
    approval: bool = False
    """A challenger that passes the gates [waits for a person](retraining.md#approval), who runs `keystitch promote`."""
    lease_seconds: Annotated[float, Field(ge=1)] = 60.0
    """A call that has been silent for this long counts as crashed."""


class DistilSettings(Settings):
    teacher: str | None = None
    """The model that [answers the requests](distilling.md), here or at `server.url`. Unset, that of `generate`."""
    decode: DecodeSettings = DecodeSettings()
    """The teacher's decode settings, such as `system`, `examples` and `outputs`."""
    held_out_rows: PositiveInt = 100
    """Requests on which the models are compared, and which the student never sees. At most a fifth of all."""
