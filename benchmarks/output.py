"""How results are printed."""

import json
from collections.abc import Mapping, Sequence

from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from keystitch.requests.request import Request
from keystitch.runtime import console

Cell = float | str


def _formatted(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell:,}" if isinstance(cell, int) else f"{cell:,.2f}"


def table(title: str, rows: Mapping[str, Mapping[str, Cell]], *, as_json: bool = False) -> None:
    """Print a table of named rows. A row may lack some of the columns."""
    if as_json:
        print(json.dumps({"title": title, "rows": rows}), file=console.stdout())
        return
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    grid = Table(*(Column(name.replace("_", " "), overflow="fold") for name in ("", *columns)), box=SIMPLE_HEAD)
    for name, row in rows.items():
        grid.add_row(name, *(_formatted(row.get(column, "")) for column in columns))
    console.results().print(title, grid)


def figures(named: Mapping[str, Cell]) -> None:
    """Print single figures, one to a line."""
    for name, figure in named.items():
        console.results().print(f"{name}: {_formatted(figure)}")


def texts(requests: Sequence[Request], by_system: Mapping[str, Sequence[str | None]]) -> None:
    """Print each request, and under it every system's text."""
    for index, request in enumerate(requests):
        print(request.describe()[:200], file=console.stdout())
        for system, own in by_system.items():
            print(f"  {system:<18}{json.dumps(own[index], ensure_ascii=False)}", file=console.stdout())
