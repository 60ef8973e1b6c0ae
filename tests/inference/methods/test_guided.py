"""`guided`, and the fields that came with it, on random weights."""

import functools
import random

import pytest
import torch
import transformers

from keystitch import Generator, UsageError
from keystitch.text.sentences import count_sentences
from support import models
from support.cases import ANSWERABLE, FAILING, hard_but_satisfiable, satisfiable
from support.checker import check
from support.corpora import read_jsonl, shared


@pytest.fixture(scope="module")
def load(chat_model, random_model):
    @functools.cache
    def generator(method="guided", **changes):
        folder = chat_model if method == "guided" else random_model("bart", method)
        return Generator.load(folder, **{"max_tokens": 12, "verify": False, **changes})

    return generator


@pytest.mark.parametrize(
    "changes", [{}, {"draft_first": False}, {"temperature": 1.0, "top_p": 0.9}, {"beam": 1}, {"no_figures": True}]
)
def test_hard_requests_in_one_batch(load, changes):
    rows = load(**changes).generate([*ANSWERABLE, *(request for request, _ in FAILING)])
    assert [row["error_code"] for row in rows] == [None] * len(ANSWERABLE) + [code for _, code in FAILING]
    for request, row in zip(ANSWERABLE, rows, strict=False):
        check(request, row, no_figures="no_figures" in changes)
    assert {row["method"] for row in rows} == {"guided"}


def test_the_shared_cases(load):
    cases = read_jsonl(shared("cases/requests.jsonl"))
    for case, row in zip(cases, load().generate(cases), strict=True):
        assert ("error" if row["error"] else "text") == case["expect"], row
        if row["text"]:
            check(case, row)


@pytest.mark.parametrize("method", ["guided", "single-pass", "staged", "dba"])
def test_a_request_that_some_text_meets_never_fails(load, method):
    draws = random.Random(0)
    requests = [satisfiable(draws, edges=number % 2) for number in range(40)]
    for request, row in zip(requests, load(method).generate(requests), strict=True):
        assert row["error"] is None, request
        check(request, row)
        assert count_sentences(row["text"]) <= request.get("max_sentences", 99)


def test_guided_meets_abbreviations_and_every_kind_of_bound(load):
    draws = random.Random(0)
    requests = [hard_but_satisfiable(draws) for _ in range(40)]
    for request, row in zip(requests, load().generate(requests), strict=True):
        assert row["error"] is None, request
        check(request, row)


def test_thirty_keywords_in_four_hundred_words(load):
    request = {"keywords": [f"word{number}" for number in range(30)], "order": "free", "min_words": 400}
    check(request, load(beam=2, draft_first=False, examples=()).generate([request])[0])


def test_an_instruction_and_bans_are_a_request(load):
    request = {"instruction": "Write a poem.", "avoid": ["the", "a"], "min_sentences": 2, "max_sentences": 3}
    [row] = load().generate([request])
    check(request, row)
    assert 2 <= count_sentences(row["text"]) <= 3


@pytest.mark.parametrize("method", ["guided", "single-pass", "staged", "infill", "dba"])
def test_edges_may_overlap_keywords(load, method):
    request = {"keywords": ["storm", "mayor", "ferry"], "starts_with": "The storm", "ends_with": "the ferry."}
    [row] = load(method).generate([request])
    check(request, row)
    assert row["spans"][0] == [4, 9] and row["spans"][2][1] == len(row["text"]) - 1


@pytest.mark.parametrize(
    "fields",
    [
        {"starts_with": "The owl", "avoid": ["the"]},
        {"ends_with": "far too long", "max_chars": 8},
        {"starts_with": "Big dogs", "ends_with": "run fast", "max_words": 4},
        {"min_sentences": 3, "max_sentences": 2},
        {"starts_with": "Stop now. Go on.", "max_sentences": 1},
    ],
)
def test_what_cannot_be_met_is_unsatisfiable(load, fields):
    assert load().generate([{"keywords": ["x"], **fields}])[0]["error_code"] == "unsatisfiable"


@pytest.mark.parametrize("method", ["guided", "single-pass"])
def test_inflected_keywords_say_which_form_they_took(load, method):
    [row] = load(method, inflect=True).generate([{"keywords": ["swimming", "Acme"], "avoid": ["swimming", "swims"]}])
    assert row["keywords"] == ["swimming", "Acme"]
    assert [row["text"][start:end] for start, end in row["spans"]] in [
        [form, "Acme"] for form in ("swim", "swam", "swum")
    ]


@pytest.mark.parametrize("method", ["guided", "single-pass"])
def test_grounded_texts_invent_no_number(load, method):
    rows = load(method, grounded=True, max_tokens=40).generate([["4,500", "storm"], ["ferry"], ["tea", "evening"]])
    assert ["".join(filter(str.isdecimal, row["text"].replace("4,500", ""))) for row in rows] == [""] * 3


@pytest.mark.parametrize("method", ["guided", "single-pass"])
def test_several_outputs_differ_from_their_first_word_on(load, method):
    def openings(**changes):
        [row] = load(method, outputs=4, **changes).generate([{"keywords": ["storm"], "min_words": 5}])
        assert len({one["text"] for one in row["candidates"]}) == len(row["candidates"])
        return {" ".join(one["text"].split()[:2]) for one in row["candidates"]}

    assert (
        len(openings(diversity=20))
        == 4
        > len(openings(diversity=0, **{"draft_first": False} if method == "guided" else {}))
    )


def test_the_text_depends_neither_on_the_batch_nor_on_what_its_prompts_share(chat_model):
    requests = [*ANSWERABLE[:8], {"instruction": "Write a poem."}, {"instruction": "Write a list.", "max_words": 70}]

    def texts(requests, batch_size):
        generator = Generator.load(chat_model, batch_size=batch_size, max_tokens=12, verify=False)
        return [row["text"] for row in generator.generate(requests)]

    alone = [texts([request], 1)[0] for request in requests]
    assert texts(requests, 3) == alone == texts(requests[::-1], 64)[::-1]


def test_what_prompts_share_is_read_once(load, monkeypatch):
    generator, read = load(max_tokens=11), []
    stack = generator._engine.scheduler.decoder.network.decoder
    embed = stack.embed
    monkeypatch.setitem(vars(stack), "embed", lambda tokens, places: read.append(len(tokens)) or embed(tokens, places))
    generator.generate([[f"word{number}"] for number in range(20)])
    shared_length = len(generator._engine.scheduler.decoder.prefix)
    assert shared_length > 500 and [size for size in read if size >= shared_length] == [shared_length]


def test_draws_depend_on_the_seed_and_the_id_alone(load):
    def texts(ids, **changes):
        rows = load(temperature=1.0, **changes).generate({"id": id, "keywords": ["storm"]} for id in ids)
        return {row["id"]: row["text"] for row in rows}

    together = texts("abcd")
    assert len(set(together.values())) == 4
    assert texts("db") == {id: together[id] for id in "db"} and texts("a", seed=1)["a"] != together["a"]


def test_an_architecture_that_transformers_runs(tmp_path):
    generator = Generator.load(models.save_chat_model(tmp_path, "gpt_neox"), max_tokens=8, verify=False, examples=[])
    for request, row in zip(ANSWERABLE[:3], generator.generate(ANSWERABLE[:3]), strict=True):
        check(request, row)


def test_a_base_model_takes_an_instruction_through_a_few_shot_prompt(random_model):
    generator = Generator.load(random_model("llama", None), instruction="Say it.", max_tokens=8, verify=False)
    [row] = generator.generate([["storm"]])
    check({"keywords": ["storm"]}, row)
    assert row["method"] == "guided"


def test_what_guided_cannot_do_is_refused(random_model):
    with pytest.raises(UsageError, match="decoder-only"):
        Generator.load(random_model("t5", None), method="guided")
    with pytest.raises(UsageError, match="system is for guided"):
        Generator.load(random_model(), system="Be brief.")


def test_an_nli_model_ranks_the_texts(load, chat_model, tmp_path, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(models.save_encoder(tmp_path))
    config.id2label = {0: "contradiction", 1: "entailment"}
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    special = {"pad_token": "<pad>", "model_input_names": ["input_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), **special).save_pretrained(
        tmp_path
    )
    request = {"keywords": ["storm"], "source": "The storm came."}
    generator = Generator.load(chat_model, entailment_model=str(tmp_path), max_tokens=12, verify=False)
    entailment, seen = generator._engine.model.entailment, []
    assert all(value < 0 for value in entailment("The storm came.", ["A storm.", "No storm " * 50]))

    def prefer_last(self, source, texts):
        seen.extend(texts)
        return [-100.0] * (len(texts) - 1) + [0.0]

    monkeypatch.setattr(type(entailment), "__call__", prefer_last)
    assert generator.generate([request])[0]["text"] == seen[-1] != seen[0]


@pytest.mark.hub
def test_a_real_chat_model_writes_sentences():
    requests = [{"keywords": ["storm", "ferry"]}, {"keywords": ["boots", "sale"], "max_chars": 40}]
    generator = Generator.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    for request, row in zip(requests, generator.generate(requests), strict=True):
        check(request, row)
        assert row["text"][0].isupper() and row["text"][-1] == "." and 4 <= len(row["text"].split()) <= 30


def test_the_search_after_a_draft_does_not_read_the_prompt_again(load, monkeypatch):
    generator, admitted, rewound = load(max_tokens=13), [], []
    decoder = generator._engine.scheduler.decoder
    prefill, rewind = decoder.prefill, decoder.rewind
    monkeypatch.setattr(decoder, "prefill", lambda prompts: prefill(admitted.extend(prompts) or prompts))
    monkeypatch.setattr(decoder, "rewind", lambda slot: rewind(rewound.append(slot) or slot))
    generator.generate([["storm", "ferry"], ["rain", "boots"]])
    assert len(admitted) == 2 and sum(isinstance(slot, int) for slot in rewound) >= 2
