import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

from keystitch import Generator
from keystitch.inference.matching.columns import Ints, Objects, hashes, stack, take
from keystitch.inference.runner.scores import Head
from keystitch.inference.search.cohorts import Hypotheses, Needs, Search
from keystitch.inference.search.selection import Beam, Moves, Outcomes, Sampler, turns
from support.cases import ANSWERABLE
from support.models import ARCHITECTURES, EOS, PAD

MAX_TOKENS = 9
END = 7


class Tokens(NamedTuple):
    search: Ints
    tokens: Objects = ()


class Plain:
    """No constraint but an end: any token may follow any other, and END finishes."""

    def __init__(self, end_bonus=3):  # random weights would seldom finish by themselves
        self.end_bonus = end_bonus

    def admit(self, searches, tasks):
        return stack(list(map(Tokens, searches)))

    def needs(self, states):
        return Needs(np.full((len(states.search), 1), END), states.search >= 0)

    def moves(self, states, extra_logprobs):
        ends, lengths = np.full((len(states.search), 1), END), np.array(list(map(len, states.tokens)))
        return Moves(extra_logprobs[:, :1] + self.end_bonus, ends, ends, np.where(lengths < MAX_TOKENS, 0, -math.inf))

    def apply(self, states, rows, tokens, actions):
        states, done = take(states, rows), actions == END
        longer = (own if token == END else (*own, token) for own, token in zip(states.tokens, tokens, strict=True))
        return Outcomes(states._replace(tokens=np.fromiter(longer, object)), done | (tokens != END), 0.0 * rows, done)

    def mask(self, states, rows, tokens):
        return tokens >= 0

    def results(self, states):
        return states.tokens

    def identity(self, states):
        return hashes(*states)


@torch.no_grad()
def reference_beam_search(model, prompt, first, width, length_penalty):
    """One request, no cache, every candidate sorted."""
    beam, finished = [(0.0, ())], []
    while beam and (len(finished) < width or beam[0][0] > max(score for score, _ in finished)):
        candidates = []
        for score, tokens in beam:
            if model.config.is_encoder_decoder:
                output = model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([[first, *tokens]]))
            else:
                output = model(input_ids=torch.tensor([[*prompt, first, *tokens]]))
            gains = output.logits[0, -1].log_softmax(0).tolist()
            gains[END] += 3
            allowed = range(len(gains)) if len(tokens) < MAX_TOKENS else [END]
            candidates += [(score + gains[token], (*tokens, token)) for token in allowed]
        candidates.sort(reverse=True)
        finished += [(score, tokens) for score, tokens in candidates[:width] if tokens[-1] == END]
        beam = [(score, tokens) for score, tokens in candidates if tokens[-1] != END][:width]
    return sorted(((score / len(tokens) ** length_penalty, tokens[:-1]) for score, tokens in finished), reverse=True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("width", "length_penalty"), [(1, 1.0), (4, 2.0)])
def test_the_search_matches_a_plain_one(random_model, architecture, width, length_penalty):
    folder = random_model(architecture, None)
    is_seq2seq = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    model = (transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM).from_pretrained(
        folder
    )
    draws = np.random.default_rng(0)
    prompts = [[*draws.integers(3, 150, size).tolist(), EOS] for size in (1, 9, 4, 40, 2)]

    def job(prompt):
        return (yield [Search(prompt, PAD, Plain, None, Beam(width), length_penalty)])[0]

    # Three places for five searches, so that some join others in mid-course.
    for index, results in Generator.load(folder, batch_size=3)._engine.scheduler.run(map(job, prompts)):
        expected = reference_beam_search(model.eval(), prompts[index], PAD, width, length_penalty)
        assert [result.state for result in results] == [tokens for _, tokens in expected]
        assert [result.score for result in results] == pytest.approx([score for score, _ in expected], abs=1e-4)


@pytest.mark.parametrize(("architecture", "method"), [("t5", "staged"), ("llama", "single-pass"), ("bart", "dba")])
def test_the_text_does_not_depend_on_the_batch(random_model, architecture, method):
    def texts(requests, batch_size):
        generator = Generator.load(random_model(architecture, method), batch_size=batch_size)
        return [row["text"] for row in generator.generate(requests)]

    alone = texts(ANSWERABLE, 1)
    assert texts(ANSWERABLE, 4) == alone
    assert texts(ANSWERABLE[::-1], 64) == alone[::-1]


def test_a_finished_place_is_refilled_while_others_go_on(random_model, monkeypatch):
    generator = Generator.load(random_model("marian", "staged"), batch_size=4)
    decoder, under_way = generator._engine.scheduler.decoder, []
    prefill = decoder.prefill
    monkeypatch.setattr(decoder, "prefill", lambda prompts: under_way.append(decoder.used) or prefill(prompts))
    generator.generate(ANSWERABLE)
    assert under_way.count(3) > len(ANSWERABLE)


def test_running_out_of_memory_halves_the_batch(random_model, monkeypatch):
    generator = Generator.load(random_model(), batch_size=16)
    expected, decoder = generator.generate(ANSWERABLE), generator._engine.scheduler.decoder
    step = decoder.step

    def cramped(feed):
        if decoder.used > 5:
            raise torch.OutOfMemoryError
        return step(feed)

    monkeypatch.setattr(decoder, "step", cramped)
    assert [row["text"] for row in generator.generate(ANSWERABLE)] == [row["text"] for row in expected]
    assert generator._engine.scheduler.capacity == 4


def test_banks_share_the_beam_and_hand_unused_places_on():
    banks, scores = np.array([0, 0, 0, 0, 1, 2, 2, 2]), np.array([-1.0, -2, -3, -4, -9, -8, -6, -7])
    two_searches = turns(np.repeat([3, 1], 8), np.tile(banks, 2), np.tile(scores, 2))
    assert list(two_searches) == [2, 4, 6, 7, 1, 5, 0, 3] * 2


@pytest.mark.parametrize(
    ("may_end", "end_token", "expected"),
    [(False, END, {None: 0.75, 1: 0.25}), (False, None, {1: 1.0}), (True, END, {END: 0.75, 1: 0.25})],
)
def test_a_sample_that_would_end_too_soon_is_given_up(may_end, end_token, expected):
    rules, searches, logits = Plain(0 if may_end else -math.inf), np.arange(1000), torch.full((1000, 8), -99.0)
    logits[:, [END, 1]] = torch.tensor([0.75, 0.25]).log()
    samplers = [Sampler(1.0, 1.0, (seed,), end_token) for seed in range(1000)]
    selection, states, zeros = samplers[0].selection(rules), rules.admit(searches, ()), np.zeros_like(searches)
    selection.admit(searches, samplers)
    scores = Head(None, None, None)(logits, rules.needs(states).extra_token_ids, 2)
    alive, ended = selection.select(Hypotheses(searches, 0.0 * zeros, zeros, zeros, zeros, states), scores)
    tokens = [*alive.token.tolist(), *(END if math.isfinite(one.log_probability) else None for one in ended)]
    assert {token: tokens.count(token) / 1000 for token in set(tokens)} == pytest.approx(expected, abs=0.04)


def test_no_token_of_a_large_vocabulary_is_drawn_against_all_odds():
    gains = np.full(128_000, -30.0)
    gains[0], sampler = 0, Sampler(0.7, 1.0, (0,))
    assert not any((gains + sampler.noise(gains, [step])).argmax() for step in range(500))
