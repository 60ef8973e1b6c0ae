"""What differs between tasks in the prepare job: how a file is read, and what is built from each example."""

from keystitch.pipelines.tasks.base import Task
from keystitch.pipelines.tasks.edits import FactEditing
from keystitch.pipelines.tasks.facts import DataToText
from keystitch.pipelines.tasks.plain import Keywords
from keystitch.pipelines.tasks.summaries import Summarization
from keystitch.pipelines.tasks.treebanks import DependencyPlacement

TASKS: dict[str, type[Task]] = {
    "keywords": Keywords,
    "dependency-placement": DependencyPlacement,
    "data-to-text": DataToText,
    "fact-editing": FactEditing,
    "summarization": Summarization,
}
