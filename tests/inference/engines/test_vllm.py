"""The vLLM backend, on a stand-in whose model would write one fixed sentence whatever it is asked."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest

from keystitch import Generator, KeystitchError, UsageError
from keystitch.inference.engines.local import LocalEngine
from keystitch.models import backends
from keystitch.models.decoding import GenerationConfig
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests.prompts import Message
from support import fake_vllm, models
from support.checker import check

VOCABULARY = Vocabulary(models.tokenizer_json(), {})
END_OF_TURN = VOCABULARY.added["<unk>"]
ROWS = [{"keywords": [f"w{number}", "ferry"]} for number in range(12)]


def reciting(sentence, *also):
    """After a start of `sentence` it goes on with it, and otherwise ends. It finds the starts of `also` less likely."""

    def logits(tokens):
        reply = tokens[len(tokens) - tokens[::-1].index(models.PAD) :]
        text = b"".join(VOCABULARY.spellings.get(token, b"") for token in reply).decode(errors="replace")
        text, values = text.removeprefix("assistant\n"), np.linspace(-20, -21, 420)
        values[END_OF_TURN if text.endswith(".") else VOCABULARY.encode(".")[0]] = -5
        for value, option in [*((-1, one) for one in also), (0, sentence)]:
            if option.startswith(text) and option != text:
                values[VOCABULARY.encode(option[len(text) :])[0]] = value
        return values

    return logits


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return models.save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def vllm(monkeypatch):
    return fake_vllm.install(monkeypatch, reciting("We saw rain."))


def load(model, **settings):
    return Generator.load(model, **{"backend": "vllm", "verify": False, "max_tokens": 64} | settings)


@pytest.mark.parametrize(
    "request_",
    [
        {"keywords": ["storm", "ferry", "New York"]},
        {"keywords": ["ferry", ["sea", "seas"]], "order": "free", "max_words": 4},
        {"keywords": ["雨", "café"], "starts_with": "Today:", "ends_with": "Any questions?"},
        {"keywords": ["storm"], "avoid": ["saw"]},
        {"keywords": [f"word{number}" for number in range(20)]},
        {"keywords": ["rai"]},
    ],
)
def test_every_constraint_is_met_with_a_model_that_heeds_none(vllm, chat, request_):
    [row] = load(chat, max_tokens=200).generate([request_])
    assert not row["error"], row
    check(request_, row)


def test_a_keyword_that_the_model_has_in_mind_is_steered_in_and_no_token_is_wasted(vllm, chat):
    vllm.logits = reciting("We all saw some rain.", "We all saw some snow.")
    generator = load(chat)
    assert generator.generate([["snow"]])[0]["text"] == "We all saw some snow."
    assert generator.usage["completion_tokens"] == len(VOCABULARY.encode("We all saw some snow.")) + 1
    prompts = [call.prompt for call in vllm.calls]
    assert all(later[: len(one)] == one for one, later in itertools.pairwise(prompts))  # so it is cached
    assert not vllm.calls[-1].logit_bias


@pytest.mark.parametrize("sentence", ["We all met at the Ritz.", "We all met at a Ritz.", "We all met at Ritz."])
def test_a_keyword_that_lacks_only_its_capital_or_its_article_gets_it_at_once(vllm, chat, sentence):
    vllm.logits = reciting(sentence)
    generator = load(chat)
    assert generator.generate([["The Ritz"]])[0]["text"] == "We all met at The Ritz."
    assert generator.usage["completion_tokens"] == len(VOCABULARY.encode(sentence)) + 1


def test_a_long_text_is_first_written_without_a_bias(vllm, chat):
    [row] = load(chat).generate([{"keywords": ["rain"], "instruction": "Write a blog post."}])
    assert row["text"] == "We saw rain." and [call.logit_bias for call in vllm.calls] == [None]


def test_a_text_is_not_written_far_past_its_bound(vllm, chat):
    vllm.logits = reciting("We saw rain. " + "It fell on the hills and on the towns. " * 20)
    generator = load(chat, max_tokens=500)
    assert generator.generate([{"keywords": ["rain"], "max_words": 6}])[0]["text"] == "We saw rain."
    assert generator.usage["completion_tokens"] < 40


def test_a_rows_text_is_never_a_control_token(vllm, chat):
    generator = load(chat, examples=[], system="")
    check(request := {"keywords": ["</s>"], "source": "<unk><pad>system"}, generator.generate([request])[0])
    assert all([token for token in call.prompt if token < 3] == [0, 2, 0] for call in vllm.calls)


def test_the_queue_holds_two_rows_for_each_place_and_the_section_arrives_as_it_is(vllm, chat):
    load(chat, vllm={"max-num-seqs": 4, "dtype": "half"}).generate(ROWS)
    [arguments] = vllm.started
    assert (vllm.most_running, arguments.dtype, arguments.model) == (8, "half", chat)


def test_a_dead_engine_is_started_again_and_no_row_is_lost(vllm, chat):
    expected = load(chat).generate(ROWS)
    deaths = {len(vllm.calls) + 15, len(vllm.calls) + 60}
    vllm.kills = lambda call: bool(deaths and len(vllm.calls) >= min(deaths) and not deaths.remove(min(deaths)))
    assert load(chat).generate(ROWS) == expected and len(vllm.started) == 4


def test_an_engine_that_keeps_dying_stops_the_job_which_then_resumes(vllm, chat, cli, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    job = ["generate", "in.jsonl", "--model", chat, "--backend=vllm", "--set=decode.verify=false"]
    job += ["--batch-size", 1, "--out", "out.jsonl"]
    vllm.kills = lambda call: " w5," in b"".join(VOCABULARY.spellings.get(one, b"") for one in call.prompt).decode()
    stopped = cli(*job)
    assert stopped.status == 1 and "has died 3 times" in stopped.err and "5 of 12 rows are done" in stopped.err
    vllm.kills = lambda call: False
    assert "--overwrite" in cli(*job, "--set=vllm.quantization=fp8").err
    assert cli(*job, "--set=vllm.max_num_seqs=2").status == 0
    for request, line in zip(ROWS, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        check(request, json.loads(line))


def test_an_engine_that_does_not_start_again_is_tried_once(vllm, chat, monkeypatch):
    generator, vllm.kills = load(chat), lambda call: True
    monkeypatch.setattr("vllm.AsyncLLMEngine.from_engine_args", start := mock.Mock(side_effect=RuntimeError("no GPU")))
    with pytest.raises(KeystitchError, match=r"did not start again \(no GPU"):
        generator.generate(ROWS)
    assert start.call_count == 1


def test_a_prompt_that_overflows_the_context_fails_its_row_alone(vllm, chat):
    rows = load(chat, examples=[], vllm={"max_model_len": 300}).generate([["rain"], {"instruction": "hot " * 300}])
    assert rows[0]["text"] and rows[1]["error_code"] == "unsupported" and "context of 300" in rows[1]["error"]


def test_questions_are_answered_without_steering(vllm, chat):
    assert load(chat)._engine.ask([[Message("user", "Well?")]] * 2) == ["We saw rain."] * 2


@pytest.mark.parametrize(
    ("settings", "gpus", "version", "cause"),
    [
        ({}, 1, "0.36.2", None),
        ({"temperature": 0.5, "precision": "bfloat16"}, 1, "0.36.0", None),
        ({"beam": 7}, 1, "0.36.0", "beam is a setting of our own search"),
        ({"method": "dba"}, 1, "0.36.0", "cannot run dba"),
        ({}, 1, None, "not installed"),
        ({}, 1, "0.20.1", "its version is 0.20.1"),
        ({"device": "cpu"}, 1, "0.36.0", "device cannot be cpu"),
        ({"device": "cuda"}, 0, "0.36.0", "device cannot be cuda"),
    ],
)
def test_auto_takes_vllm_only_where_it_can_run_and_naming_it_says_why_not(
    monkeypatch, chat, settings, gpus, version, cause
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr(backends, "installed_vllm", lambda: version)
    changes = dict(settings)
    method, device = changes.pop("method", None), changes.pop("device", "auto")

    def uses_vllm(backend):
        decoding = GenerationConfig.choose(chat, method, changes | {"backend": backend})
        return backends.uses_vllm(decoding, device, one_text=False, has_identifier=False)

    assert (uses_vllm("auto"), uses_vllm("torch")) == (not cause, False)
    if cause:
        with pytest.raises(UsageError, match=cause):
            uses_vllm("vllm")


def test_without_a_gpu_auto_is_our_own_engine(vllm, chat):
    assert isinstance(Generator.load(chat, device="cpu", precision="float32")._engine, LocalEngine)


def test_parallelism_multiplies_a_copys_gpus_and_reaches_the_workers(chat):
    section = {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}
    decoding = GenerationConfig.choose(chat, None, {"vllm": section})
    assert backends.gpus_per_copy(decoding) == 8 and decoding.for_workers()().vllm == section
    assert backends.gpus_per_copy(decoding.changed({"backend": "torch"})) == 1


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"tensor_paralel_size": 2}, "Did you mean 'tensor_parallel_size'"),
        ({"tensor_parallel_size": "two"}, "a whole number"),
        ({"hf_token": "hunter2"}, "Name it with --model"),
    ],
)
def test_a_wrong_argument_is_named(vllm, chat, section, cause):
    with pytest.raises(KeystitchError, match=cause) as caught:
        load(chat, vllm=section)
    assert "hunter2" not in str(caught.value)
