"""The flags of the constraints, which are derived from their fields."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import typer

from keystitch.constraints import JOB_FIELDS, ROW_FIELDS
from keystitch.constraints.fields import Field
from keystitch.errors import RowError, UsageError

#: A row's lists have no such flag: `-k` gives keywords, and `--avoid` is the job's.
_ROW_FLAGS = {name: field for name, field in ROW_FIELDS.items() if field.type in (int, str)}
_CUSTOM = typer.Option("--constraint", metavar="FILE.py:NAME", help="A constraint of your own; may be repeated.")


class ConstraintFlags(NamedTuple):
    defaults: dict[str, Any]
    """Fields for the rows that leave them blank."""
    settings: dict[str, Any]
    """Changes to the recipe's `decode` section."""


def _parameter(field: Field) -> inspect.Parameter:
    note = " For rows that do not say." if field.scope == "row" else ""
    flag = field.name.replace("_", "-")
    option = typer.Option(f"--{flag}/--no-{flag}" if field.type == bool | None else f"--{flag}", help=field.help + note)
    annotation = Annotated[field.type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _typed(options: dict[str, Any], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Take the flags of `fields` out of `options`, and return those that were typed."""
    typed = {name: value for name in fields if (value := options.pop(name)) not in (None, [])}
    for name, value in typed.items():
        try:
            fields[name].parse(value, name)
        except RowError as error:
            raise UsageError(f"--{name.replace('_', '-')}: {str(error).partition(' (`')[0]}") from None
    return typed


def with_constraint_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field, in the place of its parameter `rules`, which receives their values."""

    @functools.wraps(command)
    def wrapped(**options: Any) -> None:
        from keystitch.files.bans import read_bans

        rules = ConstraintFlags(_typed(options, _ROW_FLAGS), _typed(options, JOB_FIELDS))
        if "avoid" in rules.settings:
            rules.settings["avoid"] = read_bans(rules.settings["avoid"], ())
        if names := options.pop("constraints"):
            rules.settings["constraints"] = names
        command(rules=rules, **options)

    custom = inspect.Parameter(
        "constraints", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, _CUSTOM]
    )
    flags = [*map(_parameter, (*_ROW_FLAGS.values(), *JOB_FIELDS.values())), custom]
    own = inspect.signature(command).parameters.values()
    parameters = [one for parameter in own for one in (flags if parameter.name == "rules" else [parameter])]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapped
