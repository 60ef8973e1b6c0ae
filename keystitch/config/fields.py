"""A recipe's `fields`: the columns that a job fills, each with its own request."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, create_model

from keystitch.config.base import Settings
from keystitch.config.generate import DecodeSettings
from keystitch.constraints import JOB_FIELDS, ROW_FIELDS
from keystitch.requests.request import FIELDS, NAMED_ONLY

#: The keys that make up a row's request. In each, `{Column}` stands for a cell.
REQUEST_KEYS = {
    name: (FIELDS | NAMED_ONLY)[name] for name in ("instruction", "source", *ROW_FIELDS, "language", "form")
}
#: The keys that change the recipe's `decode` section for one field.
DECODE_KEYS = (
    *(name for name in JOB_FIELDS if name not in (*REQUEST_KEYS, "avoid_file")),
    *("system", "examples", "temperature", "max_tokens"),
)
_TYPES: dict[Any, Any] = {int: int | str, str: str, list[str]: tuple[str, ...]}

if TYPE_CHECKING:
    _Request = Settings
else:
    _Request = create_model(
        "_Request",
        __base__=Settings,
        **{
            name: (_TYPES.get(one.type, tuple[str | tuple[str, ...], ...]) | None, Field(None, description=one.help))
            for name, one in REQUEST_KEYS.items()
        },
        **{name: (one.annotation, one) for name, one in DecodeSettings.model_fields.items() if name in DECODE_KEYS},
    )


class FieldSettings(_Request):
    count: Annotated[int, Field(ge=1, le=50)] = 1
    """Write this many texts that differ, to the columns `NAME 1`, `NAME 2` and so on."""
    filled: Literal["keep", "revise", "replace"] = "keep"
    """What becomes of a cell that the input has filled. `revise` changes it only if it breaks a rule."""
