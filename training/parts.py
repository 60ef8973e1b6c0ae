"""The networks that a model has, and how separately trained ones become one bundle."""

from typing import Any, NamedTuple

from keystitch import storage
from keystitch.config.methods import pair_format_of
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.config.train import TrainSettings
from keystitch.errors import UsageError
from keystitch.files.dataset import Dataset
from keystitch.models import bundle, loading

FOLDER = "training"
#: Marks an auxiliary network's training as finished, and holds its result.
RESULT = "result.json"
WEIGHTS = "network"
_IDENTIFYING = ("identifier", "guide")
#: `mcmc` can be set in any recipe. At the rate that suits an adapter, its classifier learns only to keep every word.
_CLASSIFIER = TrainSettings(learning_rate=2e-4)


class Part(NamedTuple):
    name: str
    """In the bundle."""
    kind: str

    @property
    def marker(self) -> str:
        return bundle.FILE if self.kind == "generator" else RESULT

    def settings(self, recipe: Recipe) -> Any:
        return getattr(recipe.identifier if self.name in _IDENTIFYING else recipe, self.kind)

    def train_settings(self, recipe: Recipe) -> TrainSettings:
        if self.kind == "generator":
            return recipe.train
        shared = recipe.train.changed(_CLASSIFIER) if self.kind == "classifier" else recipe.train
        return shared.changed(self.settings(recipe).train)


GENERATOR = Part("generator", "generator")


def borrowed(recipe: Recipe) -> bundle.Bundle | None:
    """The model whose identifier is taken as it is."""
    task = TASKS[recipe.task]
    if not recipe.identifier.trained or not task.has_relations:
        if task.has_predictor:
            raise UsageError(f"{recipe.task} needs a parser. Set identifier.trained to a dependency-placement model.")
        return None
    identifier_model = loading.resolve(recipe.identifier.trained)
    if not identifier_model.part("identifier"):
        raise UsageError(f"identifier.trained: {identifier_model.reference} has no relation identifier")
    if TASKS[identifier_model.task].has_facts != task.has_facts:
        raise UsageError(
            f"identifier.trained: the identifier of {identifier_model.task} does not know the labels of {recipe.task}"
        )
    return identifier_model


def auxiliary_parts(recipe: Recipe, data: Dataset) -> list[Part]:
    task = TASKS[recipe.task]
    if pair_format_of(recipe.method).has_classifier:
        return [Part("classifier", "classifier")]
    if task.has_predictor:
        return [Part("predictor", "predictor")]
    if not task.has_relations or recipe.identifier.trained:
        return []
    if not data.manifest["labels"]:
        raise UsageError(
            f"{data.folder}: no training text has both entities of a triple, so no identifier can be learnt"
        )
    if task.has_facts:
        return [Part("identifier", "lstm")]
    return [Part("identifier", "parser"), *[Part("guide", "lstm")] * recipe.identifier.guide]


def assemble(out: str, trained: list[Part], identifier_model: bundle.Bundle | None) -> None:
    """Copy the parts from their training folders; `keystitch.json` goes last."""
    generator = storage.join(out, FOLDER, GENERATOR.name)
    description = bundle.read_description(generator)
    for name in (*description["parts"].values(), bundle.HISTORY):
        storage.copy(storage.join(generator, name), storage.join(out, name))
    sources = {part.name: storage.join(out, FOLDER, part.name, WEIGHTS) for part in trained}
    results = {
        part.name: storage.read_json(storage.join(out, FOLDER, part.name, RESULT))["training"] for part in trained
    }
    for name in _IDENTIFYING if identifier_model else ():
        if identifier_model and (folder := identifier_model.part(name)):
            sources[name], results[name] = str(folder), identifier_model.description["companions"][name]
    for name, source in sources.items():
        storage.copy(source, storage.join(out, name))
    digests = [storage.file_digest(file) for file in storage.expand(storage.join(out, name) for name in sources)]
    description["parts"] |= {name: name for name in sources}
    description["checksums"] = description.get("checksums", {}) | bundle.checksums(out, sources)
    description |= {"companions": results, "fingerprint": storage.fingerprint([description["fingerprint"], digests])}
    storage.write_json(storage.join(out, bundle.FILE), description)
