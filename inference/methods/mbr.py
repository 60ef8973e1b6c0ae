"""Minimum Bayes risk (Kumar and Byrne, 2004): of a model's samples, the one that agrees most with the others."""

from collections import Counter
from collections.abc import Sequence

import regex

from keystitch.text.scripts import WORD

_ORDER = 4
_TOKEN = regex.compile(rf"{WORD}+|\S")

#: An n-gram, and which of its occurrences in a text this is. BLEU's clipped matches are the ones that two texts share.
Occurrence = tuple[tuple[str, ...], int]


def _occurrences(tokens: Sequence[str]) -> list[Occurrence]:
    sizes = range(1, _ORDER + 1)
    grams = Counter(tuple(tokens[at : at + size]) for size in sizes for at in range(len(tokens) - size + 1))
    return [(gram, number) for gram, count in grams.items() for number in range(count)]


def expected_bleu(samples: Sequence[str]) -> list[float]:
    """Each sample's corpus BLEU, were it given in answer to each of the others. Pooled counts make that linear."""
    from sacrebleu.metrics.bleu import BLEU

    tokens = [_TOKEN.findall(text) for text in samples]
    occurrences = list(map(_occurrences, tokens))
    holders = Counter(one for own in occurrences for one in own)
    others, all_tokens, scores = len(samples) - 1, sum(map(len, tokens)), []
    for words, own in zip(tokens, occurrences, strict=True):
        matched, total = [0] * _ORDER, [0] * _ORDER
        for one in own:
            matched[len(one[0]) - 1] += holders[one] - 1
            total[len(one[0]) - 1] += others
        lengths = others * len(words), all_tokens - len(words)
        scores.append(BLEU.compute_bleu(matched, total, *lengths, "exp", effective_order=True).score)
    return scores


def by_risk(samples: Sequence[str]) -> list[str]:
    """The distinct texts, least risk first. One that was drawn twice counts twice as a reference."""
    scores = dict(zip(samples, expected_bleu(samples), strict=True))
    return sorted(scores, key=lambda text: -scores[text])
