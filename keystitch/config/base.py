"""What all settings share. `docs/reference/settings.md` is generated from their descriptions."""

import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

Device = Literal["auto", "cpu", "cuda"]
Share = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
SplitSize = NonNegativeInt | Annotated[float, Field(gt=0, lt=1)]
Phrase = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
    AfterValidator(lambda text: unicodedata.normalize("NFC", text)),
]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _list_of_one(cls, value: Any, info: ValidationInfo) -> Any:
        """One value for a list setting is a list of one."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        is_list = any(get_args(kind)[-1:] == (...,) for kind in (annotation, *get_args(annotation)))
        return [value] if is_list and isinstance(value, str | int | float | Mapping) else value


def check_order(settings: Settings, low: str, high: str) -> None:
    if getattr(settings, low) > getattr(settings, high):
        raise ValueError(f"{low} is above {high}")
