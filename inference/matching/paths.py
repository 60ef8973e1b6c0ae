"""The tokens that lead to each keyword. A search is steered along them, although any other spelling counts too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from keystitch.errors import RowError
from keystitch.inference.matching.tokens import TokenTable

#: Of a keyword's credit, its first token earns at least this share, since that token has most of the surprise.
_FIRST_SHARE = 0.5
_TAKES_AN = regex.compile(r"(?i)(?!one|eu|ewe)[aeioáéè]\p{L}")
_TAKES_A = regex.compile(r"(?i:[bcdfgj-np-tv-z])\p{Ll}")

#: One step along a path. `chars` is what it adds.
#: `left` is what the keyword still takes after it: characters, words and tokens.
STEP = np.dtype(
    [
        ("token", "i8"),
        ("keyword", "i8"),
        ("share", "f8"),
        ("chars", "i8"),
        ("left", "i8", 3),
        ("is_first", "?"),
        ("is_lower", "?"),
        ("article", "U2"),
    ]
)


class Path(NamedTuple):
    keyword: int
    form: str
    has_gap: bool
    tokens: tuple[int, ...]
    steps: NDArray[np.void]


def _path(table: TokenTable, keyword: int, form: str, length: Callable[[str], int], *, has_gap: bool) -> Path | None:
    text = " " + form if has_gap else form
    if (tokens := table.spell(text)) is None:
        return None
    article = "an" if _TAKES_AN.match(form) else "a" if _TAKES_A.match(form) else ""
    steps, written, before = [], b"", 0
    for number, token in enumerate(tokens, 1):
        written += table.spellings[token]
        so_far = written.decode(errors="replace")
        chars = min(length(so_far), length(text))
        left = length(text) - chars, len(text.split()) - len(so_far.split()), len(tokens) - number
        share = _FIRST_SHARE + (1 - _FIRST_SHARE) * len(written) / len(text.encode()) if so_far.strip() else 0.0
        steps.append((token, keyword, share, chars - before, left, number == 1, form[0].islower(), article))
        before = chars
    return Path(keyword, form, has_gap, tokens, np.array(steps, STEP))


def paths_to(table: TokenTable, keyword: int, forms: Sequence[str], length: Callable[[str], int]) -> list[Path]:
    """Return the paths to each form, with a space in front and without. `length` counts characters."""
    paths = [_path(table, keyword, form, length, has_gap=has_gap) for form in forms for has_gap in (True, False)]
    if not any(paths):
        raise RowError("unsupported", f"the model's vocabulary cannot spell {forms[0]!r}")
    return list(filter(None, paths))
