"""What tools write in a cell where its author meant something else: `NA` for nothing, `2024.0` for a year."""

import re
from typing import Any

from keystitch.files.number_formats import Shown

#: Programs write these for a missing value, and people do not mean them as words.
MISSING = frozenset({"<NA>", "NaN", "NaT", r"\N"})
#: These stand for a missing value too, but may be meant as words.
MAYBE_MISSING = frozenset({"NA", "N/A", "n/a", "nan", "None", "NULL", "null", "--"})
WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_FORMULA_ERRORS = frozenset({"#N/A", "#NAME?", "#DIV/0!", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"})


class Formula(str):
    """The text of a formula that was saved without its result."""

    cell: str


def whole(value: Any) -> Any:
    """A data frame holds the integers of a column with gaps as floats. A number that was typed is no plain float."""
    return int(value) if type(value) is float and value.is_integer() else value


def problem_with(column: str, value: Any) -> str | None:
    """Say why the text that a spreadsheet's cell stands for is not known."""
    if isinstance(value, Formula):
        advice = "Open the file in a spreadsheet and save it."
        return f"{column} (cell {value.cell}) holds a formula that was saved without its result. {advice}"
    if isinstance(value, Shown) and not value.is_exact:
        return f"{column} has the number format {value.number_format!r}, which cannot be read. Save the cell as text."
    return f"{column} holds {value}, a formula's error" if isinstance(value, str) and value in _FORMULA_ERRORS else None
