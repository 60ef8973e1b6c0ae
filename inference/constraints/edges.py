"""`starts_with` and `ends_with`, as a first and a last keyword. That is how a trained model is told of them."""

from collections.abc import Sequence
from dataclasses import replace

from keystitch.errors import RowError
from keystitch.text import guarantee, phrases, sentences
from keystitch.text.request import Request

Keywords = tuple[tuple[str, ...], ...]


def _inside(edge: str | None, keywords: Keywords, indices: Sequence[int], request: Request) -> list[int]:
    """Those of `indices` that `edge` has. In a fixed order, only a run from the first of them counts."""
    if not edge:
        return []
    if not request.ordered:
        spans = guarantee.locate(edge, [keywords[index] for index in indices], ordered=False)
        return [index for index, span in zip(indices, spans, strict=True) if span]
    count = 0
    while count < len(indices):
        if not all(guarantee.locate(edge, [keywords[index] for index in sorted(indices[: count + 1])], ordered=True)):
            break
        count += 1
    return list(indices[:count])


def _without(keywords: Keywords, indices: Sequence[int]) -> Keywords:
    return tuple(choices for index, choices in enumerate(keywords) if index not in indices)


def before_ending(request: Request, keywords: Keywords) -> Keywords:
    """The keywords that `ends_with` does not have."""
    return _without(keywords, _inside(request.ends_with, keywords, range(len(keywords))[::-1], request))


def with_edges(request: Request, keywords: Keywords) -> Request:
    start, end = ([(edge,)] if edge else [] for edge in (request.starts_with, request.ends_with))
    later = _without(keywords, _inside(request.starts_with, keywords, range(len(keywords)), request))
    return replace(request, keywords=(*start, *before_ending(request, later), *end))


def may_overlap(request: Request) -> bool:
    """Of a request `with_edges`: whether an edge might share characters with a keyword, or with the other edge."""

    def joins(left: str, right: str) -> bool:
        return right in left or left in right or any(left.endswith(right[:size]) for size in range(1, len(right)))

    start, end = request.starts_with, request.ends_with
    return any(joins(start, word) for choices in request.keywords[1:] for word in choices if start) or any(
        joins(word, end) for choices in request.keywords[:-1] for word in choices if end
    )


def check_satisfiable(request: Request) -> None:
    """What the edges and the bounds on sentences rule out by themselves."""
    least, most = request.min_sentences or 0, request.max_sentences
    if most and least > most:
        raise RowError("unsatisfiable", "min_sentences is above max_sentences")
    if least > (request.max_chars or least):
        raise RowError("unsatisfiable", "min_sentences is above max_chars")
    for name, edge in (("starts_with", request.starts_with), ("ends_with", request.ends_with)):
        if not edge:
            continue
        alone = Request("", (), max_words=request.max_words, max_chars=request.max_chars)
        problem = guarantee.violation(alone, edge, [])
        if request.avoid:
            spans = [span for choices in request.keywords for span in guarantee.mentions(edge, choices)]
            if avoided := guarantee.outside_keywords(phrases.of(request.avoid), edge, spans):
                problem = f"{avoided!r} is avoided"
        if most and sentences.count_sentences(edge) > most:
            problem = "it has more than max_sentences"
        if problem:
            raise RowError("unsatisfiable", f"{name} cannot be met: {problem}")
