import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from keystitch import Generator, UsageError
from keystitch.inference.methods import mbr
from support.cases import ANSWERABLE
from support.checker import check

TEXTS = st.lists(st.sampled_from("abc"), min_size=1, max_size=9).map(" ".join)


@given(st.lists(TEXTS, min_size=2, max_size=6))
def test_the_pooled_counts_give_sacrebleus_score_against_each_other_sample(samples):
    scorer = sacrebleu.BLEU(effective_order=True)
    for index, score in enumerate(mbr.expected_bleu(samples)):
        others = samples[:index] + samples[index + 1 :]
        assert score == pytest.approx(scorer.corpus_score([samples[index]] * len(others), [others]).score)


@pytest.mark.parametrize(
    "samples",
    [
        ["A storm? No ferry.", "The storm hit the ferry.", "The storm hit a boat.", "A wave hit the ferry."],
        ["没有风暴", "风暴袭击了渡轮", "风暴袭击了小船", "海浪袭击了渡轮"],
    ],
)
def test_the_text_that_shares_most_comes_first_and_the_odd_one_last(samples):
    ranked = mbr.by_risk(samples)
    assert (ranked[0], ranked[-1]) == (samples[1], samples[0])


def test_a_repeated_sample_counts_each_time_and_is_listed_once():
    assert mbr.by_risk(["a b c d", "e f g h", "e f g h"]) == ["e f g h", "a b c d"]


def test_a_row_gets_the_least_risky_of_the_draws_that_sampling_makes(random_model):
    model, settings = random_model("llama", "single-pass"), {"temperature": 1.0, "max_tokens": 8, "outputs": 6}
    asked = [{"id": str(number), "keywords": ["storm", "ferry"]} for number in range(4)]
    sampled = Generator.load(model, **settings).generate(asked)
    chosen = Generator.load(model, mbr_samples=6, batch_size=5, **settings).generate(asked)
    for plain, row in zip(sampled, chosen, strict=True):
        texts = [one["text"] for one in row["candidates"]]
        assert sorted(texts) == sorted(one["text"] for one in plain["candidates"])
        assert (scores := mbr.expected_bleu(texts)) == sorted(scores, reverse=True) and row["text"] == texts[0]


@pytest.mark.parametrize("kind", ["single-pass", "staged", "chat"])
def test_the_guarantee_holds(random_model, chat_model, kind):
    model = chat_model if kind == "chat" else random_model("t5", kind)
    rows = Generator.load(model, temperature=1.0, mbr_samples=3, max_tokens=10, verify=False).generate(ANSWERABLE[:12])
    for request, row in zip(ANSWERABLE, rows, strict=False):
        check(request, row)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mbr_samples": 8}, "give a temperature"),
        ({"mbr_samples": 2, "temperature": 1}, "Give 3 or more"),
        ({"mbr_samples": 4, "temperature": 1, "outputs": 5}, "Give 5 or more"),
        ({"mbr_samples": 8, "temperature": 1, "entailment_model": "x"}, "Give one of them"),
    ],
)
def test_settings_that_leave_it_nothing_to_do_are_refused(random_model, settings, message):
    with pytest.raises(UsageError, match=message):
        Generator.load(random_model("t5", "single-pass"), **settings)
