import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from keystitch import Generator, UsageError
from keystitch.inference.methods import mcmc
from keystitch.inference.methods.mcmc import Point, Word
from keystitch.pipelines.job import prepare
from keystitch.text.edits import Edit, corrupt, split_words
from keystitch.training.job import train
from keystitch.training.parts import Part
from support import models
from support.cases import ANSWERABLE
from support.checker import check
from support.corpora import tiny_recipe, write_lines

KEYWORD = Word("K", 0)


class Scripted:
    """Two words beside a keyword, under a skewed classifier and a skewed proposal."""

    @staticmethod
    def weight(words):
        text = "".join(word.text for word in words)
        return (len(text) <= 3) * (1 + 3 * text.startswith("a") + 2 * text.count("b"))

    def weigh(self, words):
        chances = np.array([[0, 0.2, 0.7 / (1 + place), 0.1 * len(words)] for place in range(len(words) + 1)])
        weight = self.weight(words)
        return Point(words, math.log(weight) if weight else -math.inf, mcmc.edit_distribution(words, chances))
        yield

    def chance(self, left, word, right):
        return math.log(0.7 if (word.text == "a") == bool(left) else 0.3)
        yield

    def propose(self, left, right, seed):
        word = Word("a" if seed % 10 < (7 if left else 3) else "b")
        return word, (yield from self.chance(left, word, right))


def finish(job):
    try:
        next(job)
    except StopIteration as end:
        return end.value


def test_the_chain_samples_its_target():
    model, draws, visits, steps = Scripted(), np.random.default_rng(0), Counter(), 20_000
    point = finish(model.weigh((KEYWORD,)))
    for _ in range(steps):
        _, point = finish(mcmc.step(model, point, draws))
        visits[point.words] += 1
    texts = (text for size in (1, 2, 3) for text in itertools.product([KEYWORD, Word("a"), Word("b")], repeat=size))
    weights = {text: model.weight(text) for text in texts if text.count(KEYWORD) == 1}
    assert visits.keys() == weights.keys()
    assert sum(abs(visits[text] / steps - weights[text] / sum(weights.values())) for text in weights) < 0.12


def test_a_corrupted_sentence_is_labelled_with_the_edits_that_mend_it():
    words, seen = split_words(" The mayor's boat sank, twice."), Counter()
    assert words == [" The", " mayor's", " boat", " sank", ",", " twice", "."]
    for seed in range(200):
        draft, labels = corrupt(words, ["?"], random.Random(seed))
        seen.update(labels)
        assert [word == "?" for word in draft] == [label in (Edit.REPLACE, Edit.DELETE) for label in labels[:-1]]
        if "?" not in draft:
            places = [-1, *map(words.index, draft), len(words)]
            assert [label is Edit.INSERT for label in labels] == [b > a + 1 for a, b in itertools.pairwise(places)]
    assert seen.keys() == set(Edit)


def test_the_classifier_does_not_take_the_generators_rate():
    def settings(**changes):
        recipe = tiny_recipe(train={"learning_rate": 3e-3, "max_steps": 7}, classifier={"train": changes})
        return Part("classifier", "classifier").train_settings(recipe)

    assert (settings().learning_rate, settings().max_steps) == (2e-4, 7)
    assert settings(learning_rate=1e-3).learning_rate == 1e-3


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcmc")
    names = ["mayor", "nurse", "farmer", "captain", "school", "bridge", "boat", "wall", "storm", "library"]
    lines = [f"The {one} saw the {other}." for one, other in itertools.product(names, repeat=2)]
    encoder = models.save_encoder(folder / "encoder")
    recipe = tiny_recipe(
        method="mcmc",
        corpus=write_lines(folder / "corpus.txt", lines),
        train={"max_steps": 200, "learning_rate": 1e-2, "warmup_steps": 10, "batch_tokens": 128, "accumulation": 2},
        prepare={"length_hint_share": 0.1},
        classifier={"encoder": encoder, "width": 32, "rate_factor": 1, "train": {"learning_rate": 1e-2}},
        decode={"beam": 1, "max_tokens": 30},
    )
    description = train(recipe, prepare(recipe, str(folder / "data")), str(folder / "model"))
    return folder / "model", description


@pytest.mark.slow
def test_keywords_are_edited_into_a_sentence_of_the_corpus(trained):
    folder, description = trained
    assert description["companions"]["classifier"]["test"]["insert_f1"] > 40
    asked = [["nurse", "bridge"], ["mayor", "boat"], ["farmer", "wall"], ["storm", "school"]]
    rows = Generator.load(folder, beam=3, mcmc_steps=60).generate(asked)
    assert sum(row["text"] == "The {} saw the {}.".format(*words) for words, row in zip(asked, rows, strict=True)) >= 2
    assert rows[0]["method"] == "mcmc"


@pytest.mark.slow
def test_the_guarantee_holds(trained):
    asked = [
        {"keywords": ["nurse", "wall"], **more} for more in ({"avoid": ["saw"]}, {"max_words": 3}, {"min_words": 4})
    ]
    rows = Generator.load(trained[0], mcmc_steps=15).generate([*asked, *ANSWERABLE[:8]])
    assert all(row["text"] for row in rows[:3])
    for request, row in zip([*asked, *ANSWERABLE], rows, strict=False):
        if row["error_code"] not in ("unsupported", "search_failed"):
            check(request, row)


@pytest.mark.slow
def test_a_charge_for_falling_short_lengthens_the_text(trained):
    def words(penalty):
        generator = Generator.load(trained[0], mcmc_steps=60, words_per_keyword=12, shortfall_penalty=penalty)
        return len(generator.generate([["boat"]])[0]["text"].split())

    assert words(40) >= 10 > words(0)


@pytest.mark.slow
def test_draws_depend_on_the_seed_and_the_id_alone(trained):
    def texts(ids, **changes):
        generator = Generator.load(trained[0], mcmc_steps=6, **changes)
        return {row["id"]: row["text"] for row in generator.generate({"id": id, "keywords": ["boat"]} for id in ids)}

    together = texts("abcd")
    assert texts("db", batch_size=1) == {id: together[id] for id in "db"} and texts("abcd", seed=1) != together
    with pytest.raises(UsageError, match="takes no temperature"):
        Generator.load(trained[0], temperature=1)


def test_random_networks_keep_the_guarantee(random_model):
    generator = Generator.load(random_model("t5", "mcmc"), beam=1, mcmc_steps=8)
    anywhere = SimpleNamespace(chances=lambda words: np.ones((len(words) + 1, len(Edit))))
    generator._engine.model = replace(generator._engine.model, classifier=anywhere)
    asked = [{"keywords": ["nurse", "wall"]}, {"keywords": ["天气", "boat"], "avoid": ["the"], "max_words": 3}]
    for request, row in zip(asked, generator.generate(asked), strict=True):
        check(request, row)
