import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from keystitch import Generator
from keystitch.inference.search import selection
from keystitch.inference.search.scheduler import Search
from keystitch.inference.search.selection import Beam, Hypothesis, Move, Options, Outcome, Sampler
from support.cases import ANSWERABLE
from support.models import ARCHITECTURES, EOS, PAD

MAX_TOKENS = 9
END = 7


class Plain:
    """No constraint but an end: any token may follow any other, and END finishes."""

    def free_token_bonus(self, state, extra_logprobs):
        return 0.0

    def free_token_penalty(self, state):
        return 0.0 if len(state) < MAX_TOKENS else math.inf

    def extra_token_ids(self, state):
        return [END]

    def moves(self, state, extra_logprobs):
        return [Move(extra_logprobs[0] + 3, END, "end")]  # random weights would seldom finish by themselves

    def apply(self, state, token, action):
        if action:
            return Outcome(state, done=True)
        return None if token == END else Outcome((*state, token))

    def identity(self, state):
        return state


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
        return (yield [Search(prompt, PAD, (), Plain(), Beam(width), length_penalty)])[0]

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
    assert sorted(selection.allocate(banks, scores, 2)) == [4, 6]
    assert sorted(selection.allocate(banks, scores, 6)) == [0, 1, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("may_end", "end_token", "expected"),
    [(False, END, {None: 0.75, 1: 0.25}), (False, None, {1: 1.0}), (True, END, {END: 0.75, 1: 0.25})],
)
def test_a_sample_that_would_end_too_soon_is_given_up(may_end, end_token, expected):
    scores = SimpleNamespace(whole=lambda row: (np.log([0.75, 0.25]), np.array([END, 1])))
    options = [Options(Hypothesis(0.0, 0, (), 0), [Move(math.log(0.75), END, "end")] * may_end, 0.0, 0)]
    drawn = [Sampler(1.0, 1.0, (seed,), end_token).select(Plain(), options, scores) for seed in range(1000)]
    tokens = [children[0].token if children else None for children in drawn]
    assert {token: tokens.count(token) / 1000 for token in set(tokens)} == pytest.approx(expected, abs=0.04)
