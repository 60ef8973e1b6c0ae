"""The searches in arrays find the same texts, with the same scores, as the plain ones in `support.reference`."""

import functools
import random
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import METHODS
from keystitch.config.tasks import tag_names
from keystitch.errors import RowError
from keystitch.inference.matching.feasibility import feasible
from keystitch.inference.methods.answering import answer
from keystitch.inference.methods.builder import LoadedModel
from keystitch.inference.methods.greedy_pass import GreedyPass
from keystitch.inference.runner.scores import Head
from keystitch.inference.search.scheduler import Scheduler
from keystitch.models.networks import Layout
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests.request import parse_request
from support.reference import guiding, placing

PIECES = (
    "▁ ▁The ▁the ory ▁a ▁an ▁It ▁storm storm s ▁fer ▁Fer fer ry ▁New New ▁York ▁art art ist ▁old old ▁and ▁ran ▁2 0"
    " . , ! ' - ▁( ) 天 <0xC3> <0xA9> The It 2"
)
NAMES = ["</s>", "<unk>", *PIECES.split()]
TAGS = {"eos": 0} | {name: len(NAMES) + (name == "end") for name in tag_names("single-pass")}
KEYWORDS = ["storm", "ferry", "New York", "art", ["old", "ferry"], "天", "20", "arté"]
OPTIONAL = {
    "order": ["free"],
    "avoid": [["the"], ["a", "old storm"], ["ran", "York"]],
    "min_words": [5],
    "max_words": [5, 7],
    "min_chars": [25],
    "max_chars": [28, 40],
    "min_sentences": [2],
    "max_sentences": [1, 2],
    "starts_with": ["The fer", "It ran"],
    "ends_with": ["and ran.", "It ran!"],
}
STYLE = {
    "whole_sentences": True,
    "one_sentence": True,
    "figure_penalty": 1,
    "discourage": ["the old", "and"],
    "repetition_penalty": 2,
    "max_marks": 2,
    "no_repeat_words": 2,
}


@functools.cache
def vocabulary():
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in NAMES], 1, byte_fallback=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return Vocabulary(tokenizer.to_str(), TAGS)


@functools.lru_cache(maxsize=10_000)
def logits(tokens):
    """A random model. The end becomes likely after a full stop, and both become likelier with time."""
    values = 2 * np.random.default_rng(zlib.crc32(bytes(tokens))).normal(size=len(NAMES) + 2)
    stop, written = NAMES.index("."), tokens[::-1].index(0)
    values[[0, stop]] += (8 * (tokens[-1] == stop), written / 3)
    return values.astype(np.float32)


class Decoder:
    refills = True

    def reset(self, capacity):
        self.prompts, self.beams = [], []

    def prefill(self, prompts):
        self.prompts += map(tuple, prompts)
        self.beams += [[tuple(prompt)] for prompt in prompts]

    def rewind(self, slot):
        self.beams[slot] = [self.prompts[slot]]

    def release(self, slot):
        for own in (self.prompts, self.beams):
            own[slot] = own[-1]
            own.pop()

    def step(self, feed):
        before, self.beams = self.beams, [[] for _ in self.beams]
        for slot, _, parent, token in torch.stack(feed, 1).tolist():
            self.beams[slot].append((*before[slot][parent], token))
        return torch.tensor(np.array([logits(tokens) for beam in self.beams for tokens in beam]))


def predictor(set_aside):
    def predict(tokens):
        values = logits(tokens).astype(float)
        return values - logsumexp(np.delete(values, [] if set_aside is None else set_aside))

    return predict


def requests(seed, settings, count):
    draws = random.Random(seed)
    while count:
        fields = {name: draws.choice(values) for name, values in OPTIONAL.items() if draws.random() < 0.25}
        request = parse_request({"keywords": draws.sample(KEYWORDS, draws.randint(1, 3)), **fields}, count)
        try:
            yield feasible(request.for_job(settings.model_dump()))
        except RowError:
            continue
        count -= 1


def loaded(method, changes):
    settings = DecodeSettings(**dict(METHODS[method].defaults) | {"max_tokens": 8, "beam": 3} | changes)
    prompter = SimpleNamespace(chat=True, encode=lambda one: [int(one.id), 0], end_tokens=(0,), examples=())
    layout, is_chat = Layout(vocabulary(), method != "guided", 0, 200), method == "guided"
    return LoadedModel(method, layout, settings, {"length_hints": True}, is_chat or None, None, is_chat and prompter)


def assert_same(found, expected):
    assert [text for text, _ in found] == [text for text, _ in expected]
    assert [score for _, score in found] == pytest.approx([score for _, score in expected], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("single-pass", {}),
        ("single-pass", {"beam": 1, "capitalise": True, "words_per_keyword": 4, "shortfall_penalty": 1}),
        ("single-pass", {"beam": 4, "keyword_banks": True, "beam_margin": 5, **STYLE}),
        ("single-pass", {"beam_margin": 2, "no_figures": True}),
        ("dba", {"length_penalty": 0.5}),
    ],
)
def test_placing_keywords(method, changes, seed=0):
    model, is_single_pass = loaded(method, changes), method == "single-pass"
    searches = [next(answer(model, request))[0] for request in requests(seed + len(changes), model.settings, 9)]
    set_aside = TAGS["end"] if is_single_pass else None

    def job(search):
        return (yield [search])[0]

    # Four places for nine searches, so that some join others in mid-course.
    results = dict(Scheduler(Decoder(), Head(None, None, set_aside), 4).run(map(job, searches)))
    for index, search in enumerate(searches):
        expected = placing.search(search, model.token_table, predictor(set_aside), is_single_pass)
        assert_same([(one.state.text, one.score) for one in results[index]], expected)
    assert sum(map(bool, results.values())) >= 4


@pytest.mark.parametrize("changes", [{}, {"verify": False, "capitalise": True}, {"draft_first": False, **STYLE}])
def test_guiding(changes, seed=0):
    model = loaded("guided", changes)
    asked = list(requests(seed + len(changes), model.settings, 9))

    def recorded(job, results):
        """The job's searches, and what each found."""
        try:
            searches = next(job)
            while True:
                results += (found := (yield searches))
                searches = job.send(found)
        except (StopIteration, RowError):
            return results

    def plainly(job):
        try:
            [search] = next(job)
            while True:
                guide = guiding.Guide(search, model.token_table, predictor(None), (0,))
                [search] = job.send(
                    [(guiding.greedy if isinstance(search.selector, GreedyPass) else guiding.steered)(guide)]
                )
        except StopIteration as end:
            return end.value

    results = dict(
        Scheduler(Decoder(), Head(None, None, None), 4).run(recorded(answer(model, one), []) for one in asked)
    )
    for index, request in enumerate(asked):
        for found, expected in zip(results[index], plainly(recorded(answer(model, request), [])), strict=True):
            assert_same(*([(one.state, one.score) for one in own] for own in (found, expected)))
    assert sum(any(own) for own in results.values()) >= 6
