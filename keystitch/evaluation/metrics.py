"""The metrics of IPS, section 4.1, and two that catch faults which those miss."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sacrebleu import BLEU
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from keystitch.evaluation.systems import Answer
from keystitch.text import sentences

Statistics = NDArray[np.float64]


class Skipped(Exception):
    """A metric cannot be computed; the message says why. Without one, it does not apply."""


class Measure(NamedTuple):
    """A score as a function of statistics that add up over rows, which is what a bootstrap resamples."""

    rows: Statistics  # (rows, statistics)
    score: Callable[[Statistics], float]

    def value(self) -> float:
        return self.score(self.rows.sum(0))


def ratio(pairs: Sequence[tuple[float, float]], scale: float = 100) -> Measure:
    if not any(whole for _, whole in pairs):
        raise Skipped("no row has a text")
    return Measure(np.array(pairs, np.float64), lambda sums: float(scale * sums[0] / max(sums[1], 1)))


def _over_texts(answers: Sequence[Answer], measure: Callable[[str], float], scale: float = 100) -> Measure:
    return ratio([(measure(answer.text), 1) if answer.text else (0, 0) for answer in answers], scale)


def ngrams(words: Sequence[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]


def satisfaction(answers: Sequence[Answer]) -> Measure:
    return ratio([(answer.problem is None, 1) for answer in answers])


def keyword_coverage(answers: Sequence[Answer]) -> Measure:
    """The paper's "constraint" column: keywords met, of all keywords."""
    wanted = [len(answer.request.keywords) if answer.request else 1 for answer in answers]
    return ratio([(sum(map(bool, answer.spans)), count) for answer, count in zip(answers, wanted, strict=True)])


def mean_words(answers: Sequence[Answer]) -> Measure:
    return _over_texts(answers, lambda text: len(text.split()), 1)


def repetition(answers: Sequence[Answer]) -> Measure:
    def repeats(text: str) -> bool:
        runs = ngrams(text.lower().split(), 4)
        return len(set(runs)) < len(runs)

    return _over_texts(answers, repeats)


def well_formed(answers: Sequence[Answer]) -> Measure:
    return _over_texts(answers, lambda text: sentences.starts_sentence(text) and sentences.ends_sentence(text))


def entropy(answers: Sequence[Answer]) -> float:
    """Of whitespace 4-grams, pooled, in nats."""
    counts = Counter(run for answer in answers for run in ngrams((answer.text or "").split(), 4))
    total = counts.total()
    return sum(count / total * math.log(total / count) for count in counts.values())


def referenced(answers: Sequence[Answer]) -> list[Answer]:
    """Rows that have references. One that failed stays in, as an empty text."""
    if chosen := [answer for answer in answers if answer.references]:
        return chosen
    raise Skipped("no row has a reference")


def _tokenized(answers: Sequence[Answer]) -> list[tuple[list[list[str]], list[str]]]:
    tokenize = Tokenizer13a()
    return [
        ([tokenize(reference).split() for reference in answer.references], tokenize(answer.text or "").split())
        for answer in referenced(answers)
    ]


def bleu(answers: Sequence[Answer], order: int) -> Measure:
    scorer = BLEU(max_ngram_order=order, effective_order=True)
    scores = [scorer.sentence_score(answer.text or "", answer.references) for answer in referenced(answers)]

    def score(sums: Statistics) -> float:
        counts: list[Any] = sums.astype(int).tolist()
        matched, total = counts[2 : 2 + order], counts[2 + order :]
        return float(BLEU.compute_bleu(matched, total, counts[0], counts[1], "exp", max_ngram_order=order).score)

    return Measure(np.array([[one.sys_len, one.ref_len, *one.counts, *one.totals] for one in scores], float), score)


def nist(answers: Sequence[Answer], order: int) -> float:
    from nltk.translate.nist_score import corpus_nist

    references, texts = zip(*_tokenized(answers), strict=True)
    if max(map(len, texts)) < order:
        raise Skipped(f"no text has {order} tokens")
    return float(corpus_nist(references, texts, order))


def meteor(answers: Sequence[Answer]) -> Measure:
    from nltk.translate.meteor_score import meteor_score

    try:
        return ratio([(meteor_score(references, text), 1) for references, text in _tokenized(answers)])
    except LookupError:
        raise Skipped("WordNet is missing; `python -m nltk.downloader wordnet` gets it") from None


def self_bleu(answers: Sequence[Answer]) -> Measure:
    """Each of a row's several texts, scored against its others. Lower is more varied."""
    groups = [[one["text"] for one in answer.noted("candidates")] for answer in answers]
    if all(len(texts) < 2 for texts in groups):
        raise Skipped
    scorer = BLEU(effective_order=True)

    def total(texts: list[str]) -> float:
        return sum(scorer.sentence_score(text, texts[:at] + texts[at + 1 :]).score for at, text in enumerate(texts))

    return ratio([(total(texts), len(texts)) if len(texts) > 1 else (0, 0) for texts in groups], 1)
