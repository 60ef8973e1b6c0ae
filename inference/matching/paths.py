"""The tokens that lead to each keyword. A search is steered along them, although any other spelling counts too."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import regex

from keystitch.errors import RowError
from keystitch.inference.matching.columns import BoolRows, FloatRows, IntRows, ObjectRows
from keystitch.inference.matching.matcher import Matcher
from keystitch.inference.matching.tokens import TokenTable
from keystitch.text import scripts

#: Of a keyword's credit, its first token earns at least this share, since that token has most of the surprise.
_FIRST_SHARE = 0.5
_TAKES_AN = regex.compile(r"(?i)(?!one|eu|ewe)[aeioáéè]\p{L}")
_TAKES_A = regex.compile(r"(?i:[bcdfgj-np-tv-z])\p{Ll}")

#: What may keep a path from starting at the end of a text, as bits.
NO_GAP, NO_GLUE, IS_SOLID, IN_SENTENCE = 1, 2, 4, 8


class Steps(NamedTuple):
    """The steps along the paths of each request, path after path. A step's successor is in the next column."""

    is_step: BoolRows
    """False for padding."""
    token: IntRows
    keyword: IntRows
    form: ObjectRows
    is_first: BoolRows
    has_gap: BoolRows
    """Whether the path starts with a space."""
    obstacles: IntRows
    written: IntRows
    """The characters of the form that come before this step."""
    share: FloatRows
    """Of the keyword's credit."""
    chars: IntRows
    """What the step adds."""
    chars_left: IntRows
    """What the keyword still takes after it."""
    words_left: IntRows
    tokens_left: IntRows
    is_lower: BoolRows
    article: IntRows
    """The length of the English article that suits the form, or 0."""


@functools.lru_cache(maxsize=1 << 14)
def _paths(table: TokenTable, form: str, length: Callable[[str], int]) -> tuple[tuple[object, ...], ...]:
    """Return the steps to a form with a space in front, and then to the form alone. `length` counts characters."""
    article = len("an" if _TAKES_AN.match(form) else "a" if _TAKES_A.match(form) else "")
    steps = []
    for has_gap in (True, False):
        text = " " + form if has_gap else form
        obstacles = NO_GAP | IS_SOLID * scripts.forbids_space(form[0], form) if has_gap else NO_GLUE
        obstacles *= has_gap or not scripts.needs_no_space(form)
        tokens, spelt, before = table.spell(text) or (), b"", 0
        for number, token in enumerate(tokens, 1):
            written = len(spelt.decode(errors="ignore").lstrip())
            so_far = (spelt := spelt + table.spellings[token]).decode(errors="replace")
            chars = min(length(so_far), length(text))
            left = length(text) - chars, len(text.split()) - len(so_far.split()), len(tokens) - number
            share = _FIRST_SHARE + (1 - _FIRST_SHARE) * len(spelt) / len(text.encode()) if so_far.strip() else 0.0
            step = number == 1, has_gap, obstacles, written, share, chars - before, *left, form[0].islower(), article
            steps.append(Steps(True, token, 0, form, *step))
            before = chars
    return tuple(steps)


def steps_of(table: TokenTable, matcher: Matcher) -> Steps:
    """Return one request's steps, as lists."""
    steps: list[tuple[object, ...]] = []
    keywords: list[int] = []
    for index, forms in enumerate(matcher.keywords):
        if not (own := [step for form in forms for step in _paths(table, form, matcher.length)]):
            raise RowError("unsupported", f"the model's vocabulary cannot spell {forms[0]!r}")
        steps, keywords = steps + own, keywords + [index] * len(own)
    columns = Steps._make(zip(*steps, strict=True) if steps else [()] * len(Steps._fields))
    capitalised = map(matcher.request.capitalised.__contains__, columns.form)
    obstacles = [own | IN_SENTENCE * flag for own, flag in zip(columns.obstacles, capitalised, strict=True)]
    return columns._replace(keyword=keywords, obstacles=obstacles)
