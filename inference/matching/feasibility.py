"""Requests that no text can meet, found before any model is asked."""

from dataclasses import replace

from keystitch.constraints.avoid import Avoid
from keystitch.constraints.base import Bound
from keystitch.errors import RowError
from keystitch.inference.matching import edges
from keystitch.inference.matching.matcher import Matcher
from keystitch.requests.request import Request
from keystitch.text import scripts


def _unsatisfiable(cause: str) -> RowError:
    return RowError("unsatisfiable", cause)


def _without_avoided_forms(request: Request) -> Request:
    bans = [one for one in request.constraints if isinstance(one, Avoid)]
    usable = tuple(
        tuple(form for form in forms if all(ban.excuses(form) for ban in bans)) for forms in request.keywords
    )
    if () in usable:
        raise _unsatisfiable(f"{request.keywords[usable.index(())][0]!r} is both a keyword and avoided")
    return request if usable == request.keywords else replace(request, keywords=usable)


def _check_room(matcher: Matcher) -> None:
    least, most, size = matcher.request.least, matcher.request.most, matcher.keyword_size(matcher.start)
    # The first keyword has no space before it, and begins a word in any script.
    firsts = [form for index in matcher.due(matcher.start) for form in matcher.keywords[index]]
    is_unspaced = bool(firsts) and all(map(scripts.needs_no_space, firsts))
    if (words := size.words + is_unspaced) > most.words:
        raise _unsatisfiable(f"the keywords take {words} words, and max_words is {most.words}")
    chars = max(size.chars + 2 * max(least.words - words, 0) - (not is_unspaced), least.chars, least.sentences)
    if chars > most.chars:
        raise _unsatisfiable(f"the text needs {chars} characters, and max_chars is {most.chars}")


def feasible(request: Request) -> Request:
    """Return the request less the forms of keywords that it also avoids, or raise a `RowError` if it cannot be met."""
    request = _without_avoided_forms(request)
    for constraint in request.constraints:
        if cause := constraint.contradiction():
            raise _unsatisfiable(cause)
    _check_room(Matcher(request, request.keywords))
    for name, edge in (("starts_with", request.starts_with), ("ends_with", request.ends_with)):
        for bound in (one for one in request.constraints if edge and isinstance(one, Bound)):
            if excess := [one.message for one in bound.violations(str(edge)) if one.rule.startswith("max_")]:
                raise _unsatisfiable(f"{name} cannot be met: {excess[0]}")
    if (request.starts_with or request.ends_with) and not edges.may_overlap(request):
        _check_room(Matcher(request, edges.with_edges(request)))
    return request
