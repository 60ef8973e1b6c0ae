import ast
import importlib
from pathlib import Path

import pytest

from keystitch.config.methods import METHODS, methods_for
from keystitch.config.prepare import PrepareSettings
from keystitch.config.tasks import TASKS
from keystitch.config.workflow import EvaluateSettings
from keystitch.evaluation.scoring import metrics_of
from keystitch.pipelines.tasks import load_task
from keystitch.pipelines.tasks.base import Task

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_its_search(name):
    for spec in filter(None, [METHODS[name], METHODS[name].on_chat]):
        assert callable(importlib.import_module(f"keystitch.inference.methods.{spec.module}").search)
    assert name in methods_for(None) or methods_for(name)[0] == name


@pytest.mark.parametrize("name", TASKS)
def test_a_task_has_its_builder_and_its_metrics(name):
    assert isinstance(load_task(name, PrepareSettings(), "k2s"), Task)
    assert TASKS[name].gate_metric in metrics_of(name, EvaluateSettings())


def test_no_code_compares_the_name_of_a_method_or_a_task():
    names = {*METHODS, *TASKS} - {"keywords"}  # which is a field's name too
    comparisons = [
        f"{path}:{node.lineno}"
        for folder in ("keystitch", "pipelines", "training", "inference")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare)
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]
    assert comparisons == []
