"""The metrics of RESEAL's four tasks."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from keystitch.evaluation import metrics
from keystitch.evaluation.metrics import Measure, Skipped, ngrams, ratio, referenced
from keystitch.evaluation.systems import Answer
from keystitch.text import mentions, relations
from keystitch.text.relations import Triple


def _triples(answer: Answer) -> list[Triple]:
    return list(dict.fromkeys(answer.request.relations)) if answer.request else []


def coverage(
    answers: Sequence[Answer], parse: Callable[[Sequence[str]], list[set[Triple]]], *, labelled: bool
) -> Measure:
    """LC, or without labels UC: the required triples that the judge finds, pooled."""
    step = 1 if labelled else 2
    counts = []
    for answer, arcs in zip(answers, parse(tuple(answer.text or "" for answer in answers)), strict=True):
        found = {arc[::step] for arc in arcs}
        counts.append((sum(triple[::step] in found for triple in _triples(answer)), len(_triples(answer))))
    return ratio(counts)


def relations_met(answers: Sequence[Answer]) -> Measure:
    """As the model's own identifier has it."""
    counts = [(len(answer.noted("relations_met")), len(answer.noted("relations_unmet"))) for answer in answers]
    if not any(map(any, counts)):
        raise Skipped("")
    return ratio([(met, met + unmet) for met, unmet in counts])


def _names(answer: Answer) -> list[str]:
    return relations.entities(list(map(relations.fact, _triples(answer))))


def _mentioned(text: str | None, names: Sequence[str]) -> set[str]:
    """In any letter case, and not as part of a longer name."""
    spans = relations.entity_mentions((text or "").lower(), [name.lower() for name in names])
    return {name for name, own in spans.items() if own}


def entities_kept(answers: Sequence[Answer]) -> Measure:
    def kept(answer: Answer) -> int:
        text = (answer.text or "").lower()
        return sum(any(mentions.occurrences(text, name.lower())) for name in _names(answer))

    return ratio([(kept(answer), len(_names(answer))) for answer in answers])


def entity_agreement(answers: Sequence[Answer], *, of_reference: bool) -> Measure:
    """The entities that text and reference share: of the text's (precision), or of the reference's (recall)."""
    counts = []
    for answer in referenced(answers):
        names = [*_names(answer), *answer.noted("entities")]
        written, wanted = _mentioned(answer.text, names), _mentioned(answer.references[0], names)
        counts.append((len(written & wanted), len(wanted if of_reference else written)))
    return ratio(counts)


def bleu_by_category(answers: Sequence[Answer], *, seen: bool) -> Measure:
    chosen = [answer for answer in answers if str(answer.notes.get("seen")).lower() == str(seen).lower()]
    if not chosen:
        raise Skipped("")
    return metrics.bleu(chosen, 4)


def _f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def sentence_sari(source: Sequence[str], text: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """SARI (Xu et al., 2016), on sets of n-grams: F1 of those added and of those kept, and precision of those deleted.

    An n-gram counts by the share of references that agree. Where there was nothing to do, doing nothing is right.
    """

    def share(part: float, whole: float) -> float:
        return part / whole if whole else 1.0

    total = 0.0
    for size in range(1, 5):
        before, after = set(ngrams(source, size)), set(ngrams(text, size))
        votes = Counter(run for reference in references for run in set(ngrams(reference, size)))
        added, wanted = after - before, votes.keys() - before
        kept, to_keep = (sum(votes[run] for run in runs) / len(references) for runs in (before & after, before))
        deleted = sum(1 - votes[run] / len(references) for run in before - after)
        total += _f1(share(len(added & wanted), len(added)), share(len(added & wanted), len(wanted)))
        total += _f1(share(kept, len(before & after)), share(kept, to_keep))
        total += deleted / len(before - after) if before - after else float(to_keep == len(before))
    return total / 12


def sari(answers: Sequence[Answer]) -> Measure:
    tokenize = Tokenizer13a()

    def words(text: str | None) -> list[str]:
        return str(tokenize((text or "").lower())).split()

    rows = [(answer.request.source, answer) for answer in referenced(answers) if answer.request]
    return ratio(
        [(sentence_sari(words(draft), words(one.text), list(map(words, one.references))), 1) for draft, one in rows]
    )


@functools.cache
def _rouge_scorer(kind: str) -> Callable[[Sequence[str], str], float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([kind], use_stemmer=True)
    return lambda references, text: float(scorer.score_multi(references, text)[kind].fmeasure)


def rouge(answers: Sequence[Answer], kind: str, limit: int | None) -> Measure:
    """F1 with stemming, against the best reference. `limit` is in bytes."""

    def cut(text: str | None) -> str:
        return (text or "").encode()[:limit].decode(errors="ignore")

    scores = [_rouge_scorer(kind)(list(map(cut, one.references)), cut(one.text)) for one in referenced(answers)]
    return Measure(np.array([(score, 1) for score in scores]), lambda sums: float(100 * sums[0] / sums[1]))
