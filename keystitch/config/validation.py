"""Merging settings, and checking them with errors that name the key."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from keystitch.config.workflow import Gate
from keystitch.errors import UsageError, suggestion

Model = TypeVar("Model", bound=BaseModel)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            merged[key] = merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        else:
            merged[key] = value
    return merged


def validate(kind: type[Model], content: Mapping[str, Any], place: str) -> Model:
    """`content` as settings, or an error that names the first wrong key."""
    try:
        return kind.model_validate(content)
    except ValidationError as failure:
        error = failure.errors()[0]
    section: Any = kind
    keys: list[str] = []
    for key in map(str, error["loc"]):
        if key.isdecimal() and keys == ["retrain", "gates"]:
            keys.append(key)
            section = Gate
            continue
        if get_origin(section) is dict:
            keys.append(key)
            section = get_args(section)[1]
            continue
        fields = getattr(section, "model_fields", {})
        if key not in fields:
            if error["type"] == "extra_forbidden":
                raise UsageError(f"{place}: unknown key {'.'.join([*keys, key])!r}. {suggestion(key, fields)}")
            break
        keys.append(key)
        section = fields[key].annotation
    given = "" if isinstance(error["input"], Mapping) else f" (got {error['input']!r})"
    cause = error["msg"].removeprefix("Value error, ") + given
    raise UsageError(": ".join(filter(None, [place, ".".join(keys), cause])))
