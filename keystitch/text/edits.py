"""Words and their edits, as X-MCMC-C has them (He and Li, AAAI 2021)."""

import random
from collections.abc import Sequence
from enum import IntEnum

import regex

_WORD = regex.compile(r" ?(?:[\p{L}\p{N}\p{M}]+(?:['’][\p{L}\p{M}]+)*|\S)")
#: A chain starts from the bare keywords, so drafts that lack most of their words must be known too.
_MOST_MISSING = 0.8
_MOST_WRONG = 0.2


class Edit(IntEnum):
    """What a word needs. `INSERT` is for the place before it."""

    KEEP = 0
    REPLACE = 1
    INSERT = 2
    DELETE = 3


def split_words(text: str) -> list[str]:
    """Words and punctuation marks, each with the space before it if there is one."""
    return _WORD.findall(text)


def thinned(words: Sequence[str], draws: random.Random) -> list[bool]:
    """Which words are left when some share of them is deleted."""
    missing = draws.uniform(0, _MOST_MISSING)
    return [draws.random() >= missing for _ in words]


def corrupt(words: Sequence[str], others: Sequence[str], draws: random.Random) -> tuple[list[str], list[Edit]]:
    """A draft with words deleted, replaced by `others` or added, and the edit of each. The last is for its end."""
    draft: list[str] = []
    labels: list[Edit] = []
    wrong, due = draws.uniform(0, _MOST_WRONG), Edit.KEEP
    for word, is_left in zip(words, thinned(words, draws), strict=True):
        if not is_left:
            due = Edit.INSERT
            continue
        if due is Edit.KEEP and draws.random() < wrong / 2:
            draft.append(draws.choice(others))
            labels.append(Edit.DELETE)
        draft.append(draws.choice(others) if draws.random() < wrong else word)
        labels.append(due if draft[-1] == word else Edit.REPLACE)
        due = Edit.KEEP
    return draft, [*labels, due]
