"""`keystitch distil`: a teacher answers requests, and a small model learns from its texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keystitch import storage
from keystitch.config.generate import GenerateSettings
from keystitch.config.methods import CHAT_METHOD, trained_as
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import REQUESTS_TASK
from keystitch.config.validation import merge, validate
from keystitch.constraints import JOB_FIELDS
from keystitch.errors import UsageError
from keystitch.evaluation import report, scoring
from keystitch.evaluation.comparison import Comparison
from keystitch.evaluation.systems import System, prorated, read_system
from keystitch.files.dataset import Dataset
from keystitch.files.requests import Columns, find_requests
from keystitch.files.summaries import Summary
from keystitch.models import registry
from keystitch.models.bundle import Bundle
from keystitch.models.decoding import GenerationConfig
from keystitch.models.served import ServerConfig
from keystitch.pipelines import losses
from keystitch.runtime import cluster, console, mlflow_client
from keystitch.runtime.tracking import Run, parent_run
from keystitch.storage import claims
from keystitch.workflows import answers, before_after, stages
from keystitch.workflows.run import METRICS, REPORT

#: The recipe's decode settings that say what is asked for, and so hold for the teacher too.
_ASKED = {*JOB_FIELDS, "constraints", "instruction", "template"}
_TEACHER, _SELECTION = "teacher", "selection"


@dataclass(frozen=True)
class Outcome:
    selection: answers.Selection
    comparison: Comparison
    model: str
    viewer: str | None


def _teacher(recipe: Recipe, columns: Columns) -> GenerationConfig:
    changes = recipe.decode.model_dump(mode="json", exclude_unset=True, include=_ASKED)
    changes |= recipe.distil.decode.model_dump(mode="json", exclude_unset=True)
    if recipe.server.url or recipe.server.max_calls:
        server = recipe.server.model_copy(update={"model": recipe.distil.teacher or recipe.server.model})
        if server.url and not server.model:
            raise UsageError(f"{server.url}: name the model that it serves, with --teacher or server.model")
        return ServerConfig.at(server, None, changes, columns)
    changes |= {"vllm": recipe.vllm}
    teacher = GenerationConfig.choose(recipe.distil.teacher, None if recipe.distil.teacher else CHAT_METHOD, changes)
    if not teacher.spec.guarantees_keywords or teacher.identifying:
        raise UsageError(
            f"{teacher.bundle.reference}: a teacher must guarantee keywords, and {teacher.method} does not"
        )
    return teacher


def _student(recipe: Recipe, corpus: str) -> Recipe:
    """It is not left with a template for its default, since later requests may have other columns."""
    stated = recipe.model_dump(mode="json", exclude_unset=True, exclude={"server": True, "decode": {"template"}})
    named = {"text_column": "text", "source_column": "source", "keywords_column": "keywords"}
    own = {"task": REQUESTS_TASK, "corpus": [corpus], "prepare": {"test": 0, **named}}
    return validate(Recipe, merge(stated, own), "recipe")


def _check(recipe: Recipe, requests: Sequence[str], out: str) -> None:
    """What can be found wrong in a moment, before the teacher is paid."""
    trained_as(recipe.method)
    if recipe.corpus or recipe.compare or recipe.task != REQUESTS_TASK:
        raise UsageError(f"distil makes its own corpus for one method, with task: {REQUESTS_TASK}. Extend `distil`.")
    if recipe.decode.system is not None or recipe.decode.examples is not None:
        raise UsageError("system and examples are for the teacher. Put them under distil.decode.")
    if inside := storage.inside(find_requests(requests), [out]):
        raise UsageError(f"{inside[0]}: lies in the output folder. Keep the two apart.")
    if recipe.tracking.enabled:
        registry.check_alias(recipe.tracking.alias)


def _tag_model(run: Run, name: str, lineage: dict[str, Any]) -> None:
    def tag() -> None:
        store = run.tracker.store
        version = store.get_model_version_by_alias(name, run.tracker.settings.alias).version
        for key, value in lineage.items():
            store.set_model_version_tag(name, version, f"keystitch.{key}", value)

    run.tracker.send(tag)


def _compare(
    parent: Run,
    recipe: Recipe,
    out: str,
    start: Bundle | None,
    taught: Summary,
    selection: answers.Selection,
    data: Dataset,
) -> Comparison:
    def answer(name: str, decoding: GenerationConfig) -> System:
        requests, folder = storage.join(out, _SELECTION, answers.REQUESTS), storage.join(out, name)
        with parent.child(name) as run:
            stages.generate(run, before_after.for_few_rows(recipe), [requests], folder, decoding, overwrite=True)
        return read_system(folder, name)

    student = GenerationConfig.choose(storage.join(out, "model"), recipe.method, recipe.decode_changes(recipe.method))
    teacher = read_system(storage.join(out, _SELECTION, answers.TEACHER), _TEACHER, taught["job"]["decode"])
    systems = [answer("student", student), replace(teacher, summary=prorated(taught, len(teacher.answers)))]
    if start:
        systems.append(answer("untrained", before_after.untrained(start.reference, student)))
    evaluation = scoring.evaluate(systems, recipe.evaluate)
    evaluation["notes"] = losses.notes(data.manifest)
    if not selection["has_references"]:
        needing = {key for key, one in scoring.metrics_of(recipe.task, recipe.evaluate).items() if one.needs_references}
        skipped = evaluation["systems"][1]["skipped"]
        evaluation["systems"][1]["skipped"] = {key: why for key, why in skipped.items() if key not in needing}
        note = "The requests have no references, so BLEU, NIST and METEOR measure likeness to the teacher's texts."
        evaluation |= {"references": None, "notes": [*evaluation["notes"], note]}
    files = [storage.join(out, METRICS), storage.join(out, REPORT)]
    storage.write_json(files[0], evaluation)
    report.write_report(files[1], systems, evaluation)
    scores = {one["name"]: one["metrics"] | one["speed"] for one in evaluation["systems"]}
    with parent.child("evaluate") as run:
        stages.log_evaluation(run, recipe, {"metrics": scores}, files)
        run.log_settings({"data_fingerprint": student.bundle.description["data_fingerprint"]})
    parent.log_metrics(scores)
    return Comparison(systems, evaluation)


def distil(
    recipe: Recipe,
    requests: Sequence[str],
    out: str,
    columns: Columns,
    beam_options: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> Outcome:
    """Finished stages are skipped. The teacher's answers are the costly part, so only `overwrite` replaces them."""
    out = storage.absolute(out)
    _check(recipe, requests, out)
    student = _student(recipe, storage.join(out, _SELECTION, answers.CORPUS))
    start = stages.starting_model(student)
    with mlflow_client.using(recipe.tracking.uri):
        teacher = _teacher(recipe, columns)
    if isinstance(teacher, ServerConfig):  # actors and devices are then for the student
        recipe = recipe.model_copy(update={"generate": GenerateSettings(shard_rows=recipe.generate.shard_rows)})
    with claims.exclusively(out, console.say):
        claims.claim(out, {"stage": "distil"}, overwrite=False, owned=(_TEACHER, _SELECTION, METRICS, REPORT))
        with (
            parent_run(recipe.tracking, recipe.name, out) as parent,
            mlflow_client.using(recipe.tracking.uri),
            cluster.session(),
        ):
            parent.log_settings(recipe.model_dump(mode="json", exclude={"tracking"}))
            cluster.check_shared(recipe.ray_address, out)
            folder = storage.join(out, _TEACHER)
            with parent.child(_TEACHER) as run:
                taught = stages.generate(run, recipe, requests, folder, teacher, columns=columns, overwrite=overwrite)
            lineage = {"teacher": teacher.model_name, "teacher_output": taught["fingerprint"]}
            with parent.child("select") as run:
                selected = storage.join(out, _SELECTION)
                selection = answers.select(folder, taught, selected, recipe.distil.held_out_rows, recipe.seed)
                run.log_settings(lineage)
                run.log_metrics({key: value for key, value in selection.items() if key in ("read", "kept", "dropped")})
            data = stages.prepare(parent, student, storage.join(out, "data"), beam_options=beam_options, overwrite=True)
            stages.train(parent, student, data, model := storage.join(out, "model"), recipe.name, overwrite=True)
            parent.log_settings(lineage | {"data_fingerprint": data.manifest["fingerprint"]})
            _tag_model(parent, recipe.name, lineage)
            comparison = _compare(parent, student, out, start, taught, selection, data)
    return Outcome(selection, comparison, model, parent.tracker.viewer_command() if parent.tracker.uri else None)
