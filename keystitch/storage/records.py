"""Our own JSON files, read as the typed records that describe them.

A record is a `TypedDict`, so what is read is what is on disk, with any key that a later release has added.
"""

import functools
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from keystitch.errors import UsageError
from keystitch.storage.files import read_json, read_versioned

Record = TypeVar("Record")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def read_record(path: str, kind: type[Record], newest: int | None = None) -> Record:
    """`newest` is the format version that this release reads, for a file that carries one."""
    content: Any = read_json(path) if newest is None else read_versioned(path, newest)
    try:
        _adapter(cast(Any, kind)).validate_python(content)
    except ValidationError as failure:
        error = failure.errors()[0]
        cause = "is missing" if error["type"] == "missing" else f"is damaged ({error['msg']})"
        raise UsageError(f"{path}: {'.'.join(map(str, error['loc']))!r} {cause}") from failure
    return content
