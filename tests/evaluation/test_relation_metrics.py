"""The relation tasks' metrics, against figures worked on paper."""

import pytest

from keystitch.evaluation import relation_metrics
from keystitch.evaluation.systems import Answer
from keystitch.requests.request import Request


def answer(text, *references, relations=(), **notes):
    return Answer("", Request("", (), references=references, relations=relations), text, [], None, notes)


def test_coverage_is_pooled_and_only_lc_minds_the_label():
    wanted = (("saw", "nsubj", "cat"), ("saw", "obj", "dog"), ("dog", "amod", "old"))
    rows = [answer("a", relations=wanted), answer(None, relations=wanted[:1])]

    def parse(texts):
        return [{("saw", "nsubj", "cat"), ("saw", "obl", "dog"), ("old", "amod", "dog")}, set()]

    assert [relation_metrics.coverage(rows, parse, labelled=labelled).value() for labelled in (False, True)] == [50, 25]


def test_sari():
    # Added, kept and deleted score 1, 2/3 and 1/2 for words; 0, 0 and 1/2 for pairs; 0, 1 and 1 for runs of three.
    # There is no run of four, so all three are 1.
    score = relation_metrics.sentence_sari(list("abc"), list("ad"), [list("abd")])
    assert score == pytest.approx((1 + 2 / 3 + 1 / 2 + 1 / 2 + 2 + 3) / 12)
    assert relation_metrics.sentence_sari(list("abcde"), list("abxde"), [list("abxde")]) == 1


def test_rouge_takes_the_best_reference_and_may_be_cut():
    rows = [answer("Ferries stop for winter", "Storm closes port", "Ferry stops")]
    assert relation_metrics.rouge(rows, "rouge1", None).value() == pytest.approx(100 * 2 * 2 / (4 + 2))
    assert relation_metrics.rouge(rows, "rouge2", None).value() == pytest.approx(100 * 2 * 1 / (3 + 1))
    assert relation_metrics.rouge(rows, "rougeL", 12).value() == 100


def test_entities_are_not_found_inside_longer_ones():
    facts = (("Isk_Bridge", "crosses", "Isk"), ("Isk_Bridge", "town", "Dunmoor"))
    text, reference = "Bo Lund built Isk Bridge.", "Isk Bridge crosses the Isk at Dunmoor."
    rows = [answer(text, reference, relations=facts, entities=["Bo Lund"])]
    assert relation_metrics.entity_agreement(rows, of_reference=False).value() == 50
    assert relation_metrics.entity_agreement(rows, of_reference=True).value() == pytest.approx(100 / 3)
