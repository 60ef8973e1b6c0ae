"""What training did: the model that it started from and the one that it made, on held-out rows."""

import itertools
import os

from keystitch import storage
from keystitch.config.generate import GenerateSettings
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.constraints import JOB_FIELDS
from keystitch.errors import KeystitchError
from keystitch.evaluation import scoring
from keystitch.evaluation.comparison import Comparison
from keystitch.evaluation.systems import System, read_system
from keystitch.files import dataset
from keystitch.files.dataset import Dataset
from keystitch.models.bundle import STARTER, Bundle
from keystitch.models.decoding import GenerationConfig
from keystitch.pipelines import losses
from keystitch.runtime import console, mlflow_client
from keystitch.runtime.tracking import Run
from keystitch.storage import claims
from keystitch.workflows import stages

FOLDER, REPORT = "before-after", "report.html"
TITLE = "Before and after training"
_METRICS = ("satisfaction", "mean_words", "relations_met", "repetition", "well_formed")


def for_few_rows(recipe: Recipe) -> Recipe:
    """They are not worth starting Ray for, but on a cluster the driver's machine may have no room for the model."""
    if recipe.ray_address or os.environ.get("RAY_ADDRESS"):
        return recipe
    settings = GenerateSettings(engine="local", device=recipe.generate.device, batch_size=recipe.generate.batch_size)
    return recipe.model_copy(update={"generate": settings})


def untrained(start: str, trained: GenerationConfig) -> GenerationConfig:
    """As it decodes for whoever loads it, under the settings that change what the trained model is asked for."""
    asked = trained.settings.model_dump(include={*JOB_FIELDS, "verify"}, exclude_defaults=True)
    decoding = GenerationConfig.choose(start, None, asked)
    if trained.settings.instruction and decoding.takes_instruction:
        return decoding.changed({"instruction": trained.settings.instruction})
    return decoding


def _began_from(model: Bundle) -> str | None:
    return (claims.recorded(model.reference) or {}).get("model", {}).get("pretrained")


def _held_out(data: Dataset, rows: int) -> bytes:
    for split in dataset.HELD_OUT:
        with storage.reading(data.requests(split)) as file:
            if lines := b"".join(itertools.islice(file, rows)):
                return lines
    return b""


def _compare(
    run: Run, recipe: Recipe, start: str, trained: GenerationConfig, requests: str, folder: str, after: System | None
) -> Comparison:
    def answer(name: str, decoding: GenerationConfig) -> System:
        out = storage.join(folder, name)
        stages.generate(run, for_few_rows(recipe), [requests], out, decoding, overwrite=True)
        return read_system(out, f"{name} ({decoding.method})")

    before = answer("before", untrained(start, trained))
    if after:
        after = after.first(len(before.answers), f"after ({trained.method})")
    systems = [before, after or answer("after", trained.changed({"template": None}))]
    task = trained.bundle.task
    evaluation = scoring.evaluate(systems, recipe.evaluate, task, only=(*_METRICS, TASKS[task].gate_metric))
    run.log_metrics(
        {name: one["metrics"] for name, one in zip(("before", "after"), evaluation["systems"], strict=True)}
    )
    return Comparison(systems, evaluation | {"references": None})


def compare(
    parent: Run,
    recipe: Recipe,
    data: Dataset,
    start: Bundle | None,
    trained: GenerationConfig,
    folder: str,
    test_output: System | None = None,
) -> Comparison | None:
    """None where there is nothing to compare. A failure here costs a warning, since the model is whole.

    `test_output` is the trained model's on the test split, if that is at hand.
    """
    if start is None or (TASKS[data.task].has_relations and start.task != data.task):
        return None
    if start.reference == STARTER and _began_from(trained.bundle) != start.fingerprint:
        return None  # that was an earlier release's
    if not (lines := _held_out(data, recipe.evaluate.before_after_rows)):
        return None
    console.say(TITLE.lower(), "bold")
    requests = storage.join(folder, "requests.jsonl")
    try:
        with parent.child(FOLDER) as run, mlflow_client.using(recipe.tracking.uri):
            storage.write_bytes(requests, lines)
            return _compare(run, recipe, start.reference, trained, requests, folder, test_output)
    except KeystitchError as error:
        console.warn(f"the model was not compared with {start.reference}: {error}")
        return None


def report(parent: Run, recipe: Recipe, data: Dataset, start: Bundle | None, model: str) -> Comparison | None:
    """For training that ran alone: the comparison, with its page, in the model's folder."""
    if start is None:
        return None
    from keystitch.evaluation.report import write_report

    folder = storage.join(model, FOLDER)
    with mlflow_client.using(recipe.tracking.uri):
        trained = GenerationConfig.choose(model, None, {})
    if comparison := compare(parent, recipe, data, start, trained, folder):
        evaluation = comparison.evaluation | {"notes": losses.notes(data.manifest)}
        write_report(storage.join(folder, REPORT), comparison.systems, evaluation)
        parent.log_file(storage.join(folder, REPORT))
    return comparison
