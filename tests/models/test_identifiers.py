import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keystitch import RelationQuery
from keystitch.models.identifiers import folders, lstm
from keystitch.models.identifiers.parser import attach
from keystitch.text import relations
from keystitch.text.relations import Arc, Graph

TEXT = "The old cat chased the dog"
CAT, CHASED, DOG = (8, 11), (12, 18), (23, 26)


def load(model, part):
    return folders.read(Path(model, part), torch.device("cpu"))


def test_words_are_split_as_a_treebank_has_them():
    text = "I can't pay the U.S. firm's $1,200.50 e-mail bill..."
    words = [text[start:end] for start, end in relations.split_words(text)]
    assert " ".join(words) == "I ca n't pay the U.S. firm 's $ 1,200.50 e - mail bill ..."


@given(st.integers(1, 8).flatmap(lambda n: st.lists(st.permutations(range(n + 4)), min_size=n, max_size=n)))
def test_the_pointer_always_makes_a_tree(choices):
    heads = attach(choices)
    assert len(heads) == len(choices) and heads.count(0) == 1
    for head in heads:
        for _ in heads:
            head = head and heads[head - 2]
        assert head == 0


@pytest.mark.parametrize("part", ["identifier", "guide"])
def test_training_teaches_both_to_read_prefixes(placement_model, part):
    right = [RelationQuery(TEXT[:18], CHASED, "nsubj", CAT), RelationQuery(TEXT, CHASED, "obj", DOG)]
    wrong = [RelationQuery(TEXT[:18], CHASED, "obj", CAT), RelationQuery(TEXT, DOG, "obj", CHASED)]
    answers = load(placement_model, part).score(right + wrong)
    assert [min(answer) >= 0.5 for answer in answers] == [True, True, False, False]
    scores = json.loads(Path(placement_model, "keystitch.json").read_text())["companions"][part]["test"]
    assert min(scores.values()) > 90


@pytest.mark.parametrize("part", ["identifier", "guide"])
def test_an_answer_does_not_depend_on_the_batch(placement_model, part):
    long = TEXT + ", and the tired nurse fed the goat" * 8  # more than the encoder's positions
    queries = [RelationQuery(text, CHASED, "nsubj", CAT) for text in (TEXT[:18], long, TEXT, f"{TEXT}'s Zoë")]
    alone = [load(placement_model, part).score([query])[0] for query in queries]
    torch.testing.assert_close(load(placement_model, part).score(queries), alone, atol=1e-5, rtol=0)


def test_the_lstm_reads_each_step_once_and_agrees_with_training(placement_model, monkeypatch):
    guide, read = load(placement_model, "guide"), []
    monkeypatch.setattr(guide, "_read", lambda prefixes, real=guide._read: read.extend(prefixes) or real(prefixes))
    guide.score([RelationQuery(TEXT[:18], CHASED, "nsubj", CAT)])
    query = RelationQuery(TEXT, CHASED, "obj", DOG)
    [(link, kind), _] = guide.score([query, query._replace(text=TEXT.replace("dog", "cow"))])
    assert len(read) == len(TEXT.split()) + 1

    monkeypatch.setattr(lstm, "_REMEMBERED", 1)
    for text in ("a b", "c d", "e f"):
        guide.score([RelationQuery(text, (0, 1), "obj", (2, 3))])
    assert guide.score([query])[0] == pytest.approx((link, kind), abs=1e-6)

    guide.facts = True  # so that the example has this pair alone
    loss = guide([guide.example(Graph(TEXT, (Arc(CHASED, "obj", DOG),)))])
    assert torch.exp(-loss).item() == pytest.approx(link * kind, abs=1e-5)
