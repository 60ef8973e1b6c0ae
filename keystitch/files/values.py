"""What tools write in a cell where its author meant something else: `NA` for nothing, `2024.0` for a year."""

import re
from typing import Any

from keystitch.files.number_formats import Shown

MISSING = frozenset({"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "None", "NULL", "null", r"\N"})
FORMULA_ERRORS = frozenset({"#N/A", "#NAME?", "#DIV/0!", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"})
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


def whole(value: Any) -> Any:
    """A data frame holds the integers of a column with gaps as floats. A number that was typed is no plain float."""
    return int(value) if type(value) is float and value.is_integer() else value


def doubt(value: Any) -> str | None:
    """Why a cell may not say what was meant, and what to do."""
    if isinstance(value, Shown):
        return None if value.is_exact else f"Its format {value.number_format!r} is not followed. Save the cell as text."
    if not isinstance(value, str | float):
        return None
    if value in MISSING:
        return 'If that stands for a missing value, leave the cell empty (in R, na = "").'
    if _WHOLE_FLOAT.fullmatch(str(value)) and type(value) is not float:
        return "If a data frame has made a float of an integer, save it after convert_dtypes()."
    return None
