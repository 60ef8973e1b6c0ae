"""A user's own constraints: loading those that a recipe names, and telling when one has changed."""

import contextlib
import functools
import hashlib
import inspect
import pkgutil
import runpy
from collections.abc import Iterable
from typing import Any

from keystitch.constraints.base import Constraint
from keystitch.errors import UsageError, first_line

_run_file = functools.cache(runpy.run_path)


def _load(entry: Any) -> Constraint:
    found = entry
    try:
        if isinstance(entry, str):
            place, _, name = entry.rpartition(":")
            found = _run_file(place)[name] if place.endswith(".py") else pkgutil.resolve_name(entry)
        found = found() if inspect.isclass(found) and issubclass(found, Constraint) else found
    except Exception as error:  # the user's file may raise anything
        raise UsageError(
            f"constraint {entry}: cannot be loaded ({type(error).__name__}: {first_line(error)})"
        ) from error
    if not isinstance(found, Constraint):
        raise UsageError(f"constraint {entry}: is no keystitch.Constraint. Name one as rules.py:Name or module:Name.")
    if found.fields:
        raise UsageError(f"constraint {entry}: only built-in constraints read columns, so leave out `fields`")
    return found


def load_constraints(entries: Iterable[Any]) -> tuple[Constraint, ...]:
    """Return an instance for each entry, which is one already, a class, or a name such as `rules.py:NoShouting`."""
    return tuple(map(_load, [entries] if isinstance(entries, str | Constraint) else entries))


def fingerprint(constraint: Constraint) -> str:
    """Return what a job records of a constraint, so that the job is not resumed under a changed one."""
    kind, code = type(constraint), type(constraint).violations.__code__
    plain = (str, int, float, bool, tuple, list, dict)  # the `repr` of anything else may hold an address
    state = {name: value for name, value in vars(constraint).items() if isinstance(value, plain) and name[0] != "_"}
    content = [constraint.describe(), repr(state), code.co_code.hex(), repr(code.co_names)]
    with contextlib.suppress(OSError, TypeError):  # a class that was typed at a prompt has no source
        content[2:] = [inspect.getsource(code)]
    return f"{kind.__qualname__}#{hashlib.sha256(repr(content).encode()).hexdigest()[:8]}"
