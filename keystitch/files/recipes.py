"""Recipes: found by name or path, extended, overridden and validated."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.config.validation import merge, validate
from keystitch.errors import UsageError, first_line, suggestion
from keystitch.files.lines import read_lines

SHIPPED = Path(__file__).parents[1] / "recipes"
MAX_ALIAS_CHARS = 200_000


class _Loader(yaml.SafeLoader):
    """YAML 1.2's booleans, so that `language: no` is Norwegian, and no key given twice."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases multiply, so the document is measured before it is built."""
        room, waiting = node.end_mark.index + MAX_ALIAS_CHARS, [node]
        while waiting:
            part = waiting.pop()
            if (room := room - len(part.value)) < 0:
                raise yaml.MarkedYAMLError(problem=f"its aliases expand to more than {MAX_ALIAS_CHARS:,} characters")
            if isinstance(part, yaml.CollectionNode):
                waiting += itertools.chain(*part.value) if isinstance(part, yaml.MappingNode) else part.value
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        firsts: dict[str, yaml.Node] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and firsts.setdefault(key.value, key) is not key:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_BOOLEAN = "tag:yaml.org,2002:bool"
_Loader.yaml_implicit_resolvers = {
    start: [(tag, re.compile("(?i)^(true|false)$") if tag == _BOOLEAN else pattern) for tag, pattern in resolvers]
    for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _parse(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {min(error.problem_mark.line + 1, len(text.splitlines()))}" if error.problem_mark else ""
        raise UsageError(f"{place}{line}: {error.problem}") from error
    except RecursionError as error:
        raise UsageError(f"{place}: nested too deeply to be a recipe") from error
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
    lines = list(read_lines(path))
    if broken := next((line for line in lines if line.problem), None):
        raise UsageError(f"{reference}, line {broken.number}: {broken.problem}")
    content = _parse("".join(f"{line.text}\n" for line in lines), reference) or {}
    if not isinstance(content, dict):
        raise UsageError(f"{reference}: a recipe is a mapping of settings, such as `method: staged`")
    parent = content.pop("extends", None)
    inherited = _read(str(parent), path.rpartition("/")[0], (*seen, path)) if parent else {}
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
