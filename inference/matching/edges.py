"""`starts_with` and `ends_with` as a first and a last keyword, which is how searches place them."""

from collections.abc import Sequence

from keystitch.requests.request import Request
from keystitch.text import mentions
from keystitch.text.mentions import Keywords


def _outside(edge: str | None, keywords: Keywords, indices: Sequence[int], *, ordered: bool) -> Keywords:
    """Return the keywords that `edge` lacks. In a fixed order, it has only a run from the first of `indices`."""
    if not edge:
        return keywords
    if ordered:
        count = 0
        while count < len(indices):
            if not all(
                mentions.locate(edge, [keywords[index] for index in sorted(indices[: count + 1])], ordered=True)
            ):
                break
            count += 1
        inside = list(indices[:count])
    else:
        inside = [index for index, span in enumerate(mentions.locate(edge, keywords, ordered=False)) if span]
    return tuple(forms for index, forms in enumerate(keywords) if index not in inside)


def with_ending(request: Request, keywords: Keywords | None = None) -> Keywords:
    """Return the keywords that `ends_with` lacks, and then `ends_with` itself."""
    keywords, ending = request.keywords if keywords is None else keywords, request.ends_with
    earlier = _outside(ending, keywords, range(len(keywords))[::-1], ordered=request.ordered)
    return (*earlier, (ending,)) if ending else earlier


def with_edges(request: Request) -> Keywords:
    """Return `starts_with`, the keywords that neither edge has, and `ends_with`."""
    opening = request.starts_with
    later = _outside(opening, request.keywords, range(len(request.keywords)), ordered=request.ordered)
    return ((opening,), *with_ending(request, later)) if opening else with_ending(request, later)


def may_overlap(request: Request) -> bool:
    """Return whether an edge might share characters with a keyword, or with the other edge."""

    def joins(left: str, right: str) -> bool:
        return right in left or left in right or any(left.endswith(right[:size]) for size in range(1, len(right)))

    start, end, keywords = request.starts_with, request.ends_with, with_edges(request)
    return any(joins(start, form) for forms in keywords[1:] for form in forms if start) or any(
        joins(form, end) for forms in keywords[:-1] for form in forms if end
    )
