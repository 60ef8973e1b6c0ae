"""The guarantee holds whatever the weights, so these models are random."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keystitch import Generator, UsageError
from support.cases import ANSWERABLE, FAILING
from support.checker import check
from support.corpora import read_jsonl, shared

MODELS = [
    ("marian", "staged"),
    ("t5", "staged"),
    ("t5", "single-pass"),
    ("llama", "single-pass"),
    ("bart", "infill"),
    ("gpt2", "dba"),
    ("t5", None),
    ("gpt_neox", None),
]


@pytest.fixture(scope="module")
def load(random_model):
    @functools.cache
    def generator(architecture="marian", trained="single-pass", **changes):
        return Generator.load(
            random_model(architecture, trained), **{"max_tokens": 10, "beam": 3, "verify": False, **changes}
        )

    return generator


def is_beyond(method, request):
    has_choice = request.get("order") == "free" or any(
        isinstance(k, list) and len(set(k) - set(request.get("avoid", ()))) > 1 for k in request["keywords"]
    )
    return method == "infill" and has_choice


@pytest.mark.parametrize(("architecture", "method"), MODELS)
def test_hard_requests_in_one_batch(load, architecture, method):
    rows = load(architecture, method).generate([*ANSWERABLE, *(request for request, _ in FAILING)])
    for request, row in zip(ANSWERABLE, rows, strict=False):
        assert row["error_code"] == ("unsupported" if is_beyond(method, request) else None), row
        if row["text"]:
            check(request, row)
    assert [row["error_code"] for row in rows[len(ANSWERABLE) :]] == [code for _, code in FAILING]
    assert all(row["text"] is None and row["error"] for row in rows[len(ANSWERABLE) :])


@pytest.mark.parametrize(("architecture", "method"), [model for model in MODELS if model[1] != "infill"])
def test_the_shared_cases(load, architecture, method):
    cases = read_jsonl(shared("cases/requests.jsonl"))
    for case, row in zip(cases, load(architecture, method).generate(cases), strict=True):
        assert ("error" if row["error"] else "text") == case["expect"], row
        if row["text"]:
            check(case, row)


common = st.sampled_from(["the", "The", "a", "on", "e", "s", "old bridge", "mayor", "1", "1,200", "'s", "[pred]", "-"])
shown = st.characters(codec="utf-8", exclude_categories=["Cf"], exclude_characters="\0\x1b")
unusual = st.text(shown, min_size=1, max_size=6).filter(str.strip)
words = common | unusual | st.sampled_from(["so\xadft", "the\u200b", "天气", "l'eau"])
requests = st.fixed_dictionaries(
    {"keywords": st.lists(words | st.lists(words, min_size=2, max_size=3), min_size=1, max_size=4)},
    optional={
        "order": st.sampled_from(["fixed", "free"]),
        "avoid": st.lists(words, max_size=4),
        "min_words": st.integers(0, 9),
        "max_words": st.integers(1, 14),
        "max_chars": st.integers(5, 70),
    },
)


@pytest.mark.parametrize(("architecture", "method"), MODELS[:6])
@settings(max_examples=15)
@given(batch=st.lists(requests, min_size=4, max_size=4), sampled=st.booleans(), no_figures=st.booleans())
def test_the_guarantee_on_any_request(load, architecture, method, batch, sampled, no_figures):
    changes = {"temperature": 1.0} if sampled and method != "dba" else {"outputs": 2}
    rows = load(architecture, method, no_figures=no_figures, **changes).generate(batch)
    for request, row in zip(batch, rows, strict=True):
        if request.keys() <= {"keywords", "order"} and not is_beyond(method, request):
            assert row["error"] is None
        for candidate in (row.get("candidates") or [row]) if row["text"] else []:
            check(request, candidate, no_figures=no_figures)


def test_k2s_says_what_it_missed(load):
    rows = load("marian", "k2s").generate([["zebra", "quasar"], ["zebra"]])
    assert [row["spans"] for row in rows] == [[None, None], [None]]
    assert all(row["text"] and not row["error"] for row in rows)


@pytest.mark.parametrize("architecture", ["bart", "gpt2"])
def test_dba_on_a_plain_model_reads_the_source(load, architecture):
    sources = ("The mayor opened the bridge.", "A nurse painted two boats.")
    rows = load(architecture, None).generate([{"keywords": ["storm"], "source": source} for source in sources])
    assert rows[0]["score"] != rows[1]["score"]
    check({"keywords": ["storm"]}, rows[0])


def test_what_a_model_cannot_do_is_refused(load):
    assert load().generate([{"keywords": ["a"], "source": "text"}])[0]["error_code"] == "unsupported"
    for changes, message in [
        ({"method": "staged"}, "trained for single-pass"),
        ({"method": "dba", "temperature": 1}, "cannot sample"),
        ({"top_p": 0.5}, "give a temperature"),
        ({"words_per_keyword": 4}, "length hints"),
        ({"beem": 4}, "Did you mean 'beam'"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(**changes)


@pytest.mark.parametrize("method", ["staged", "single-pass", "dba"])
def test_several_outputs_are_distinct_and_ranked(load, method):
    [row] = load("t5", method, outputs=4).generate([["storm", "ferry"]])
    scores = [candidate["score"] for candidate in row["candidates"]]
    assert len({candidate["text"] for candidate in row["candidates"]}) == 4
    assert scores == sorted(scores, reverse=True)
    assert row["text"] == row["candidates"][0]["text"]


@pytest.mark.parametrize("method", ["staged", "single-pass"])
def test_draws_depend_on_the_seed_and_the_id_alone(load, method):
    def texts(ids, **changes):
        generator = load("marian", method, temperature=1.0, top_p=0.9, **changes)
        return {row["id"]: row["text"] for row in generator.generate({"id": id, "keywords": ["storm"]} for id in ids)}

    together = texts("abcd")
    assert len(set(together.values())) == 4
    assert texts("db", batch_size=1) == {id: together[id] for id in "db"}
    assert texts("a", seed=1)["a"] != together["a"]


def test_avoiding_for_the_whole_job(load):
    [before] = load("t5").generate([["storm"]])
    written = tuple(word for word in before["text"].split() if word.isalpha() and word != "storm")
    assert written
    check({"keywords": ["storm"]}, load("t5", avoid=written).generate([["storm"]])[0], avoid=written)


@pytest.mark.parametrize("method", ["staged", "single-pass"])
def test_repetition_control_across_segments(load, method):
    def repeats(**changes):
        [row] = load("t5", method, max_tokens=30, **changes).generate([{"keywords": ["x", "y"], "min_words": 20}])
        pairs = list(zip(row["text"].split(), row["text"].split()[1:], strict=False))
        return len(pairs) - len(set(pairs))

    assert repeats(no_repeat_words=0) > 0
    assert repeats(no_repeat_words=2) == 0


@pytest.mark.parametrize(
    "changes", [{"precision": "int8"}, {"precision": "bfloat16"}, {"shortlist": 256}, {"beam_margin": 1}]
)
def test_the_fast_settings_keep_the_guarantee(load, changes):
    for request, row in zip(ANSWERABLE, load(**changes).generate(ANSWERABLE), strict=True):
        check(request, row)


def test_ten_keywords_in_free_order_take_one_search(load, monkeypatch):
    generator, admitted = load("llama"), []
    prefill = generator._engine.scheduler.decoder.prefill
    monkeypatch.setattr(
        generator._engine.scheduler.decoder, "prefill", lambda prompts: prefill(admitted.extend(prompts) or prompts)
    )
    request = {**ANSWERABLE[10], "order": "free"}
    [row] = generator.generate([request])
    check(request, row)
    assert row["spans"] != sorted(row["spans"])
    assert len(admitted) == 1


@pytest.mark.parametrize(("architecture", "method"), [("llama", "single-pass"), ("bart", "infill")])
def test_banks_keep_the_guarantee(load, architecture, method):
    requests = [request for request in ANSWERABLE if not is_beyond(method, request)]
    rows = load(architecture, method, keyword_banks=True, beam=6).generate(requests)
    for request, row in zip(requests, rows, strict=True):
        check(request, row)


def test_banks_take_the_place_of_credit_where_the_beam_has_room_for_them(load):
    def texts(**changes):
        return [row["text"] for row in load("t5", **changes).generate([["storm", "ferry", "mayor"]])]

    banked = [texts(beam=4, keyword_banks=True, keyword_credit=credit) for credit in (30, 0)]
    assert banked[0] == banked[1] != texts(beam=4, keyword_credit=0)
    assert texts(beam=3, keyword_banks=True, keyword_credit=0) == texts(beam=3, keyword_credit=0)


def test_credit_steers_the_beam_but_is_no_part_of_the_score(load):
    requests = [["storm", "ferry", "mayor"]]
    [eager], [patient] = (load("t5", keyword_credit=credit).generate(requests) for credit in (30, 0))
    assert eager["spans"][-1] < patient["spans"][-1]
    only_text = [{"keywords": ["storm"], "max_words": 1, "max_chars": 5}]
    scores = [load("t5", keyword_credit=credit).generate(only_text)[0]["score"] for credit in (30, 0)]
    assert scores[0] == pytest.approx(scores[1])


def test_a_discouraged_word_has_a_price(load):
    def row(keywords=("storm", "ferry"), **changes):
        return load("llama", **changes).generate([{"keywords": keywords, "min_words": 6}])[0]

    word = next(word for word in row()["text"].split() if word.isalpha() and word not in ("storm", "ferry"))
    assert word not in row(discourage=(word.upper(),), discourage_penalty=50)["text"].split()
    assert row(discourage=(word,), discourage_penalty=0)["text"] == row()["text"]
    assert row(discourage=("storm",), discourage_penalty=50)["text"] == row()["text"]
