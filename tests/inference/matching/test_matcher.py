"""The matcher and the final check agree, both ways, on seeded requests and texts."""

import itertools
import random

import numpy as np
import pytest

from keystitch import check
from keystitch.config.generate import DecodeSettings
from keystitch.inference.matching.batch import LocatingMatcher, empty_text, indices_of
from keystitch.inference.matching.columns import stack, take, unstack
from keystitch.inference.matching.matcher import Matcher, decode
from keystitch.inference.matching.style import BatchStyle, Style
from keystitch.requests.request import parse_request
from support.reference.strings import accept, can_end, style_penalty

WORDS = (
    *("storm", "Storm", "storms", "ferry", "the", "The", "theory", "art", "New York", "York", "money", "back"),
    *("risk", "free", "U.S.", "Dr. Lee", "5 p.m.", "20", "kg", "20 kg", "$5", "twenty", "1,200", "café", "天气", "can"),
    *("best seller", "best", "{KeyWord:Garden Tools}", "</s>", "It rained."),
)
GAPS = (*[" "] * 12, ", ", ". ", "-", "- ", "'s ", "'t ", "! ", "\n", " (", ") ", "** ", "\u2011", "\xad", "")
BANS = ("the", "art", "money back", "risk-free", "best", "york", "天", "s")


def text_and_request(draws):
    """The request is made to fit the text, nearly always, so that both verdicts are common."""
    words = draws.choices(WORDS, k=draws.randint(1, 9))
    text = "".join(word + draws.choice(GAPS) for word in words).strip() + draws.choice(("", "."))

    def near(count):
        return max(count + draws.choice((-1, 0, 0, 0, 0, 0, 1, 4)), 1)

    keywords = [word for word in words if draws.random() < 0.3] or words[:1]
    optional = {
        "order": "free",
        "avoid": draws.sample(BANS, 2),
        "min_words": max(2 * len(text.split()) - near(len(text.split())), 0),
        "max_words": near(len(text.split())),
        "min_chars": max(2 * len(text) - near(len(text)), 0),
        "max_chars": near(len(text)),
        "min_sentences": draws.randint(1, 2),
        "max_sentences": draws.randint(1, 3),
        "starts_with": text[: draws.randint(1, 8)],
        "ends_with": text[-draws.randint(1, 8) :],
        "max_keyword_uses": draws.randint(1, 2),
        "keyword_within_chars": near(text.find(keywords[0]) + 1),
        "source": "20 kg; $5",
    }
    fields = {"keywords": keywords} | {name: value for name, value in optional.items() if draws.random() < 0.25}
    switches = ("capitalise", "grounded", "no_figures", "ad_length")
    return text, fields, {name: True for name in switches if draws.random() < 0.15}


def tokenisations(text, draws):
    """The text as one token, as single bytes, and cut at random."""
    content = text.encode()
    cuts = sorted(draws.sample(range(1, len(content)), (len(content) - 1) // 3))
    for places in ([], range(1, len(content)), cuts):
        yield [content[start:end] for start, end in itertools.pairwise([0, *places, len(content)])]


@pytest.mark.parametrize("seed", range(4))
def test_the_matcher_lets_a_text_finish_exactly_if_it_passes_the_check(seed):
    draws, verdicts = random.Random(seed), []
    for _ in range(400):
        text, fields, settings = text_and_request(draws)
        passes = check(fields, text, **settings)["satisfied"]
        matcher = Matcher(parse_request(fields, 0).for_job(settings))
        for tokens in tokenisations(text, draws):
            state = matcher.start
            for token in tokens:
                state = state and accept(matcher, state, token)
            assert bool(state and can_end(matcher, state)) == passes, (text, fields, settings, tokens)
            assert not passes or not state.is_provisional, (text, fields, settings)
        verdicts.append(passes)
    assert 80 < sum(verdicts) < 320


#: Where a ban's last letters are not the text's, or where it has none.
DISGUISES = ("<b>", "</b>", "](x)", "`", "™", "—", "++", "é", "Ｂ", "\u3164", "")
ODD_BANS = ("c++", "—", "bestseller york", "cafe", "café", "New York's", "thetm", "20kg", "be", "storm'")


@pytest.mark.parametrize("seed", range(2))
def test_a_batch_in_arrays_agrees_with_one_text_at_a_time(seed):
    draws, matchers, cuts = random.Random(seed), [], []
    settings = DecodeSettings(discourage=BANS + ODD_BANS, figure_penalty=1, repetition_penalty=2, no_repeat_words=2)
    for _ in range(300):
        text, fields, switches = text_and_request(draws)
        at = draws.randrange(len(text))
        fields["avoid"] = [*fields.get("avoid", ()), *draws.sample(ODD_BANS, 2)]
        matchers.append(Matcher(parse_request(fields, 0).for_job(switches)))
        text = text[:at] + draws.choice(DISGUISES) + text[at:]
        words = [f" {word}".encode() for word in text.split(" ")]
        cuts.append(draws.choice([*tokenisations(text, draws), words]))
    batch, style, searches = LocatingMatcher(), BatchStyle(settings), np.arange(len(matchers))
    texts = batch.admit(searches, matchers, stack(list(map(empty_text, matchers))))
    style.admit(searches, [Style(matcher.request, settings, ["the storm"]) for matcher in matchers])
    states, refusals = [matcher.start for matcher in matchers], 0
    for step in range(max(map(len, cuts))):
        texts = take(texts, np.flatnonzero([bool(states[own]) and step < len(cuts[own]) for own in texts.search]))
        if not len(texts.search):
            break
        decoded = np.array([decode(states[own].partial, cuts[own][step]) for own in texts.search], object)
        written = batch.write(texts, *decoded.T, texts.search >= 0)
        grows = written.texts.chars > texts.chars
        penalties, repeats = style.penalty(texts, written, grows), style.repeats(written.texts, grows)
        for row, found in enumerate(unstack(texts := written.texts)):
            matcher, before, own_style = matchers[found.search], states[found.search], style.styles.style[found.search]
            state = states[found.search] = matcher.write(before, *decoded[row])
            assert written.allowed[row] == bool(state), (found.text, matcher.request)
            refusals += not state
            if state and grows[row]:
                expected = (
                    state.text,
                    state.words,
                    state.missing,
                    state.is_provisional,
                    matcher.room(state),
                    matcher.lacking(state),
                )
                assert (
                    found.text,
                    found.words,
                    indices_of(found.missing),
                    found.is_provisional,
                    found.room,
                    found.lacking,
                ) == expected
                assert penalties[row] == style_penalty(own_style, state.text, len(before.text)), found.text
                assert repeats[row] == own_style.repeats(state.text), found.text
    assert 60 < refusals < 240


@pytest.mark.parametrize(
    ("fields", "settings", "text"),
    [
        ({"avoid": ["money back"]}, {}, "Get your money-back "),
        ({"avoid": ["risk-free"]}, {}, "It is risk- free,"),
        ({"keywords": ["best seller"], "avoid": ["best"]}, {}, "A best seller, and the best s"),
        ({"max_words": 2}, {}, "A big s"),
        ({"max_chars": 4}, {"ad_length": True}, "天气好"),
        ({"max_sentences": 1}, {}, "It rains. W"),
        ({"starts_with": "The"}, {}, "A"),
        ({"max_keyword_uses": 1}, {}, "A storm after a Storm, and"),
        ({"keyword_within_chars": 6}, {}, "A big, "),
        ({"source": "40 kg"}, {"grounded": True}, "It weighs 5"),
        ({}, {"no_figures": True}, "For $"),
        ({}, {}, "A <unk>"),
    ],
)
def test_a_text_is_refused_as_soon_as_nothing_can_save_it(fields, settings, text):
    matcher = Matcher(parse_request({"keywords": ["storm"], **fields}, 0).for_job(settings))
    assert matcher.write(matcher.start, text) is None
