"""The networks that a task's model has, and how separately trained ones become one bundle."""

from typing import Any, NamedTuple

from keystitch import bundle, storage
from keystitch.dataset import Dataset
from keystitch.errors import UsageError
from keystitch.relations import FACT_TASKS
from keystitch.settings import Recipe, TrainSettings

FOLDER = "training"
#: Marks a companion's training as finished, and holds its result.
RESULT = "result.json"
WEIGHTS = "network"
_IDENTIFYING = ("identifier", "guide")


class Part(NamedTuple):
    name: str
    """In the bundle."""
    kind: str

    @property
    def marker(self) -> str:
        return bundle.FILE if self.kind == "generator" else RESULT

    def settings(self, recipe: Recipe) -> Any:
        return recipe.predictor if self.kind == "predictor" else getattr(recipe.identifier, self.kind)

    def train_settings(self, recipe: Recipe) -> TrainSettings:
        return recipe.train if self.kind == "generator" else recipe.train.changed(self.settings(recipe).train)


GENERATOR = Part("generator", "generator")


def borrowed(recipe: Recipe) -> bundle.Bundle | None:
    """The model whose identifier is taken as it is."""
    if not recipe.identifier.trained or recipe.task == "keywords":
        if recipe.task == "summarization":
            raise UsageError("summarization needs a parser. Set identifier.trained to a dependency-placement model.")
        return None
    lender = bundle.resolve(recipe.identifier.trained)
    if not lender.part("identifier"):
        raise UsageError(f"identifier.trained: {lender.reference} has no relation identifier")
    if (lender.task in FACT_TASKS) != (recipe.task in FACT_TASKS):
        raise UsageError(
            f"identifier.trained: the identifier of {lender.task} does not know the labels of {recipe.task}"
        )
    return lender


def companions(recipe: Recipe, data: Dataset) -> list[Part]:
    if recipe.task == "summarization":
        return [Part("predictor", "predictor")]
    if recipe.task == "keywords" or recipe.identifier.trained:
        return []
    if not data.manifest["labels"]:
        raise UsageError(
            f"{data.folder}: no training text has both entities of a triple, so no identifier can be learnt"
        )
    if recipe.task in FACT_TASKS:
        return [Part("identifier", "lstm")]
    return [Part("identifier", "parser"), *[Part("guide", "lstm")] * recipe.identifier.guide]


def assemble(out: str, trained: list[Part], lender: bundle.Bundle | None) -> None:
    """Copy the parts from their training folders; `keystitch.json` goes last."""
    generator = storage.join(out, FOLDER, GENERATOR.name)
    description = storage.read_json(storage.join(generator, bundle.FILE))
    for name in (*description["parts"].values(), bundle.HISTORY):
        storage.copy(storage.join(generator, name), storage.join(out, name))
    sources = {part.name: storage.join(out, FOLDER, part.name, WEIGHTS) for part in trained}
    results = {
        part.name: storage.read_json(storage.join(out, FOLDER, part.name, RESULT))["training"] for part in trained
    }
    for name in _IDENTIFYING if lender else ():
        if lender and (folder := lender.part(name)):
            sources[name], results[name] = str(folder), lender.description["companions"][name]
    for name, source in sources.items():
        storage.copy(source, storage.join(out, name))
    digests = [storage.file_digest(file) for file in storage.expand(storage.join(out, name) for name in sources)]
    description["parts"] |= {name: name for name in sources}
    description |= {"companions": results, "fingerprint": storage.fingerprint([description["fingerprint"], digests])}
    storage.write_json(storage.join(out, bundle.FILE), description)
