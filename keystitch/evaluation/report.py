"""One self-contained HTML page about an evaluation."""

import base64
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from keystitch.evaluation import scoring
from keystitch.evaluation.comparison import Comparison
from keystitch.evaluation.review import Review, write_page
from keystitch.evaluation.systems import Answer, System
from keystitch.models.bundle import read_history

MAX_ROWS = 200
_BEFORE_AFTER_ROWS = 8


def _picture(figure: Figure, x_label: str, y_label: str) -> str:
    axes = figure.axes[0]
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)  # names are the user's, and may have dollar signs
    content = io.BytesIO()
    figure.savefig(content, format="svg", bbox_inches="tight", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def _loss_plot(systems: Sequence[System]) -> str | None:
    figure = Figure((5.5, 2.8))
    axes, drawn = figure.subplots(), set()
    for colour, system in enumerate(systems):
        model = system.summary["model"] if system.summary else None
        if model is None or model in drawn or model.startswith("models:/") or not (points := read_history(model)):
            continue
        drawn.add(model)
        for key, style in (("train_loss", {"alpha": 0.25, "lw": 1}), ("validation_loss", {"marker": "."})):
            known = [point for point in points if key in point]
            label = system.name if key == "validation_loss" else None
            axes.plot([p["step"] for p in known], [p[key] for p in known], color=f"C{colour}", label=label, **style)
    return _picture(figure, "step", "loss per token (faint: training)") if drawn else None


def _length_plot(systems: Sequence[System]) -> str:
    figure = Figure((5.5, 2.8))
    axes = figure.subplots()
    everyone = [*systems, systems[0].references()]
    lengths = [[len(answer.text.split()) for answer in system.answers if answer.text] for system in everyone]
    bins = range(0, max(itertools.chain([1], *lengths)) + 3, 2)
    for colour, (system, own) in enumerate(zip(everyone, lengths, strict=True)):
        if own and system is everyone[-1]:
            axes.hist(own, bins, color="0.85", label=system.name, zorder=0)
        elif own:
            axes.hist(own, bins, histtype="step", color=f"C{colour}", lw=1.5, label=system.name)
    return _picture(figure, "words", "texts")


def highlighted(answer: Answer) -> Iterator[tuple[str, bool]]:
    """The text in pieces, and for each whether it is a keyword."""
    text, position = answer.text or "", 0
    for start, end in sorted(filter(None, answer.spans)):
        yield text[position:start], False
        yield text[start:end], True
        position = end
    yield text[position:], False


def _section(systems: Sequence[System], evaluation: dict[str, Any], most_rows: int) -> dict[str, Any]:
    """The table of scores, and the texts side by side."""
    shown = systems[0].answers[:most_rows]
    by_id = [{answer.id: answer for answer in reversed(system.answers)} for system in systems]

    def beside(index: int) -> Iterator[Answer | None]:
        for system, answers in zip(systems, by_id, strict=True):
            is_aligned = index < len(system.answers) and system.answers[index].id == shown[index].id
            yield system.answers[index] if is_aligned else answers.get(shown[index].id)

    return {
        "systems": systems,
        "grid": scoring.grid(evaluation),
        "notes": scoring.notes(evaluation),
        "rows": [(answer, list(beside(index))) for index, answer in enumerate(shown)],
        "has_references": any(answer.references for answer in systems[0].answers),
    }


def write_challenge(
    path: str, title: str, lines: Sequence[str], gates: Sequence[Mapping[str, Any]], sets: Mapping[str, Comparison]
) -> None:
    """Write the page from which a person decides on a challenger, which is the last system of each held-out set."""

    def rank(row: tuple[Answer, list[Answer]]) -> tuple[bool, bool]:
        return not row[1][-1].problem, len({answer.text for answer in row[1]}) == 1

    sections = {name: _section(*compared, len(compared.systems[0].answers)) for name, compared in sets.items()}
    for section in sections.values():
        section["rows"].sort(key=rank)
    write_page(
        path, "challenger.html", None, title=title, lines=lines, gates=gates, sections=sections, highlighted=highlighted
    )


def write_report(
    path: str,
    systems: Sequence[System],
    evaluation: dict[str, Any],
    before_after: Comparison | None = None,
    review: Review | None = None,
) -> None:
    """A `review` comes first, and takes the place of the tables of outputs and of failed rows."""
    failures = [
        (system.name, answer, why) for system in systems for answer in system.answers if (why := answer.problem)
    ]
    write_page(
        path,
        "report.html",
        review,
        title="keystitch report",
        main=_section(systems, evaluation, MAX_ROWS),
        before_after=before_after and _section(*before_after, _BEFORE_AFTER_ROWS),
        loss_plot=_loss_plot(systems),
        length_plot=_length_plot(systems),
        failures=failures[:MAX_ROWS],
        failure_count=len(failures),
        highlighted=highlighted,
    )
