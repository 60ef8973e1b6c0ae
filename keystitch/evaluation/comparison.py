"""A few models on the same rows: their scores, their cost, and some texts side by side."""

from typing import Any, NamedTuple

from rich.box import SIMPLE_HEAD
from rich.table import Table
from rich.text import Text

from keystitch.evaluation import scoring
from keystitch.evaluation.systems import Answer, System
from keystitch.runtime import console

_SHOWN_ROWS = 3


class Comparison(NamedTuple):
    systems: list[System]
    evaluation: dict[str, Any]


def _highlighted(answer: Answer) -> Text:
    text = Text(answer.text or f"({answer.error})")
    for span in filter(None, answer.spans):
        text.stylize("bold yellow", *span)
    return text


def show(comparison: Comparison, title: str) -> None:
    table = Table("Request", *(system.name for system in comparison.systems), box=SIMPLE_HEAD, pad_edge=False)
    for answers in zip(*(system.answers[:_SHOWN_ROWS] for system in comparison.systems), strict=True):
        request = answers[0].request
        asked = (
            "\n".join(filter(None, [request.describe(", "), request.keywords and request.source])) if request else ""
        )
        table.add_row(Text(asked + "\n", "dim"), *map(_highlighted, answers))
    console.results().print(f"\n{title}", style="bold")
    console.results().print(table)
    scoring.show(comparison.evaluation)
