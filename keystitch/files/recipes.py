"""Recipes: found by name or path, extended, overridden and validated."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.config.validation import merge, validate
from keystitch.errors import UsageError, first_line, suggestion

SHIPPED = Path(__file__).parents[1] / "recipes"


class _Loader(yaml.SafeLoader):
    """YAML 1.2's booleans, so that `language: no` is Norwegian, and no key given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_BOOLEAN = "tag:yaml.org,2002:bool"
_Loader.yaml_implicit_resolvers = {
    start: [(tag, re.compile("(?i)^(true|false)$") if tag == _BOOLEAN else pattern) for tag, pattern in resolvers]
    for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _parse(text: str | bytes, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{place}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{place}: {first_line(error)}") from error


def _read(reference: str, beside: str = "", seen: tuple[str, ...] = ()) -> dict[str, Any]:
    shipped = {path.stem: str(path) for path in SHIPPED.glob("*.yaml")}
    relative = beside and storage.is_local(reference) and not reference.startswith("/")
    path = shipped.get(reference) or storage.absolute(storage.join(beside, reference) if relative else reference)
    if path in seen:
        raise UsageError(f"{reference}: the recipe extends itself")
    if not storage.exists(path) or storage.is_folder(path):
        raise UsageError(f"{reference}: no such recipe or file. {suggestion(reference, shipped)}")
    content = _parse(storage.read_bytes(path), reference) or {}
    if not isinstance(content, dict):
        raise UsageError(f"{reference}: a recipe is a mapping of settings, such as `method: staged`")
    parent = content.pop("extends", None)
    inherited = _read(str(parent), path.rpartition("/")[0], (*seen, path)) if parent else {}
    if str(parent) in shipped and path not in shipped.values():  # a user's file decides as it did without this key
        inherited.get("retrain", {}).pop("min_rows", None)
    return merge(inherited, content)


def _assignment(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--set {text}: write it as key=value, such as train.max_steps=100")
    change = _parse(value, f"--set {text}")
    for name in reversed(key.strip().split(".")):
        change = {name: change}
    return change


def load_recipe(
    reference: str | None, assignments: Iterable[str] = (), changes: Mapping[str, Any] | None = None
) -> Recipe:
    """The recipe `reference`, under `key=value` assignments and then `changes`."""
    content = _read(reference) if reference else {}
    for change in (*map(_assignment, assignments), changes or {}):
        content = merge(content, change)
    return validate(Recipe, content, f"recipe {reference}" if reference else "settings")
