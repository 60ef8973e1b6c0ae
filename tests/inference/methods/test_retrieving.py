import functools
import shutil

import numpy as np
import pytest

from keystitch import Generator, UsageError
from keystitch.inference.methods.single_pass import Retrieving
from keystitch.inference.search import selection
from keystitch.training import datastore
from support.cases import ANSWERABLE
from support.checker import check
from support.corpora import sentences, tiny_data

ODD = "A purple walrus tumbled on the bridge."


@pytest.fixture(scope="module")
def with_datastore(tmp_path_factory, random_model):
    words = [word for request in ANSWERABLE for word in request["keywords"] if isinstance(word, str)]
    lines = [*sentences(200), ODD, *(f"They saw {' '.join(word.split())} by the bridge." for word in words)]
    data = tiny_data(tmp_path_factory.mktemp("data"), lines, prepare={"test": 0, "validation": 0})

    @functools.cache
    def folder(architecture):
        model = shutil.copytree(random_model(architecture), tmp_path_factory.mktemp("models") / architecture)
        datastore.update(str(model), data, 1000)
        return model

    return folder


@pytest.mark.parametrize("architecture", ["t5", "llama"])
def test_random_weights_write_the_sentence_that_has_the_keywords(with_datastore, architecture):
    def text(weight):
        generator = Generator.load(with_datastore(architecture), datastore_weight=weight, max_tokens=40)
        return generator.generate([["purple", "walrus"]])[0]["text"]

    assert text(1000) == ODD != text(0)


def test_no_weight_and_unknown_keywords_leave_the_text_as_it_was(with_datastore, random_model):
    def answer(model, keywords, **changes):
        [row] = Generator.load(model, **changes).generate([keywords])
        return row["text"], row["score"]

    assert answer(with_datastore("t5"), ["walrus"], datastore_weight=0) == answer(random_model("t5"), ["walrus"])
    assert answer(with_datastore("t5"), ["qqqq"]) == answer(random_model("t5"), ["qqqq"])


@pytest.mark.parametrize("changes", [{}, {"temperature": 1.0}, {"keyword_banks": True, "beam": 6}, {"shortlist": 256}])
@pytest.mark.parametrize("architecture", ["t5", "llama"])
def test_the_guarantee_holds(with_datastore, architecture, changes):
    generator = Generator.load(with_datastore(architecture), datastore_weight=100, **changes)
    for request, row in zip(ANSWERABLE, generator.generate(ANSWERABLE), strict=True):
        check(request, row)


def test_a_retrieved_word_can_be_avoided(with_datastore):
    request = {"keywords": ["walrus", "bridge"], "avoid": ["tumbled"]}
    check(request, Generator.load(with_datastore("llama"), datastore_weight=1000).generate([request])[0])


def test_the_mixture_is_a_distribution(with_datastore, monkeypatch):
    select, totals = selection._SampleSelection.select, []

    def recording(self, beam, scores):
        rules, moves = self.rules, self.rules.moves(beam.state, scores.extra_logprobs)
        if isinstance(rules, Retrieving):
            for row in np.flatnonzero(rules.offers.may_finish & (rules._rest < 0) & (rules.offers.word_penalty == 0)):
                (values, tokens), moved = scores.whole(row), moves.tokens[row, moves.gains[row] > -np.inf]
                free = np.exp(values[~np.isin(tokens, moved)] + moves.free_gain[row]).sum()
                totals.append(free + np.exp(moves.gains[row]).sum())
        return select(self, beam, scores)

    monkeypatch.setattr(selection._SampleSelection, "select", recording)
    generator = Generator.load(with_datastore("llama"), datastore_weight=1000, temperature=1.0, max_tokens=40)
    generator.generate([["mayor"], ["nurse"], ["orchestra"]])
    assert len(totals) > 5 and totals == pytest.approx([1] * len(totals), abs=1e-4)


def test_a_weight_with_nothing_to_weigh_is_refused(with_datastore, random_model):
    for model, method in ((random_model("t5"), None), (with_datastore("t5"), "dba")):
        with pytest.raises(UsageError, match="datastore_weight needs single-pass"):
            Generator.load(model, method=method, datastore_weight=2)
