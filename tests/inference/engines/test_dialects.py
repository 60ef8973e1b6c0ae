"""What servers reject, how they fail, and what their probes must find."""

import threading

import pytest

from keystitch import Generator, KeystitchError, UsageError
from support.stand_in import error, forgetful, obedient, serving

ROWS = [["a"], ["poison"], ["b"]]
GOOD = {"message": {"content": "We saw poison."}}


def load(server, section=None, **settings):
    return Generator.load("tiny", server={"url": server.url, "retries": 1, **(section or {})}, **settings)


def texts(generator, requests):
    return [row["text"] for row in generator.generate(requests)]


def trickle():
    while not threading.Event().wait(0.05):
        yield b" "


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: error(400, "flagged"), "400: flagged"),
        (lambda: error(403, "blocked"), "403: blocked"),
        (lambda: error(429, "Request too large for the limit"), "429"),
        (lambda: error(500, "crashed"), "500: crashed"),
        (lambda: (504, {}, iter([b"<html>\n<h1>Timeout</h1>"])), "504: an HTML page"),
        (lambda: (200, {}, iter([b"<html>"])), "no JSON object"),
        (lambda: (200, {}, {"error": "upstream is down"}), "upstream is down"),
        (lambda: (200, {}, {"choices": []}), "choices"),
        (lambda: (200, {}, {"choices": [{"message": "We saw poison."}]}), "message"),
        (lambda: (200, {}, {"choices": [GOOD | {"logprobs": {"content": [{"token": None}]}}]}), "token"),
        (lambda: (200, {}, {"choices": [GOOD], "usage": {"prompt_tokens": "many"}}), "prompt_tokens"),
        (lambda: (200, {}, trickle()), "no whole reply in 1 seconds"),
    ],
)
def test_one_bad_row_fails_alone(fault, cause):
    with serving() as server:
        server.fault = lambda words, body: words == ["poison"] and fault()
        rows = load(server, {"timeout_seconds": 1 if "seconds" in cause else 60, "retries": 0}).generate(ROWS)
    assert [row["text"] for row in rows] == ["We saw a.", None, "We saw b."] and cause in rows[1]["error"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (error(400, "Your credit balance is too low"), "no credit left"),
        (error(400, "Kontostand zu niedrig"), "Kontostand"),
        (error(403, "Access revoked"), "key"),
        (error(429, "Slow down"), "Slow down"),
        ((200, {}, {"status": "maintenance"}), "is not answering"),
    ],
)
def test_a_fault_of_every_row_stops_the_job_although_a_greeting_passes(fault, cause):
    with serving() as server:
        generator = load(server)
        server.fault = lambda words, body: "Use these words" in str(body) and fault
        with pytest.raises(KeystitchError, match=cause):
            generator.generate(ROWS)
        server.fault = lambda words, body: None
        assert all(texts(generator, ROWS))


def test_an_error_with_status_200_is_repeated_by_its_own_code():
    faults = [(200, {}, {"error": {"code": 429, "message": "Rate limit"}})]
    with serving() as server:
        server.fault = lambda words, body: words and faults and faults.pop()
        assert texts(load(server), [["a"]]) == ["We saw a."] and server.answered == 2


def openai_reasoning(words, body):
    if "chat_template_kwargs" in body:
        return error(400, "Unknown parameter: 'chat_template_kwargs'.")
    if "max_tokens" in body:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if "logprobs" in body:
        return error(403, "You are not allowed to request logprobs from this model")
    limit = body["max_completion_tokens"]
    return words and limit < 3000 and error(400, "max_tokens or model output limit was reached.")


def test_openais_reasoning_models_need_no_settings_but_a_chosen_temperature_is_not_dropped():
    with serving() as server:
        server.fault = openai_reasoning
        assert all(texts(load(server), ROWS))
        with pytest.raises(UsageError, match="temperature"):
            load(server, temperature=0.5)


@pytest.mark.parametrize("message", [{"content": "", "reasoning": "storm"}, {"content": "<think>We saw storm."}])
def test_reasoning_that_uses_up_the_limit_gets_more_tokens(message):
    def write(words, prefix, body):
        return obedient(words, prefix, body) if body["max_tokens"] > 3000 else cut_off

    cut_off = {"message": message, "finish_reason": "length"}
    with serving(write) as server:
        assert texts(load(server), [["storm"]]) == ["We saw storm."]


def test_the_system_text_joins_the_first_message_where_its_role_is_rejected():
    with serving() as server:
        server.fault = lambda words, body: "'system'" in str(body) and error(400, "System role not supported")
        [row] = load(server, system="Be brief.").generate([["a"]])
    assert row["score"] and server.calls[-1]["messages"][0]["content"].startswith("Be brief.\n\nWrite")


@pytest.mark.parametrize(
    "message",
    [
        "Requested token count exceeds the model's maximum context length of 1024 tokens.",
        "'max_tokens' or 'max_completion_tokens' is too large: 768.",
    ],
)
def test_a_reply_that_would_overflow_the_context_is_asked_for_with_fewer_tokens(message):
    with serving() as server:
        room = {"a": 200, "poison": 0}
        server.fault = lambda words, body: words and body["max_tokens"] > room[words[0]] and error(400, message)
        assert texts(load(server), ROWS[:2]) == ["We saw a.", None]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_probe_passes_whatever_the_model_writes(dialect):
    with serving(forgetful, dialect) as server:
        server.context = 4096
        assert texts(load(server, {"repair": "prefix"}), [["storm", "ferry"]])[0].endswith("at last.")


@pytest.mark.parametrize("repair", ["prefix", "completions"])
def test_a_server_that_starts_a_new_turn_is_never_given_a_prefix(repair):
    with serving(forgetful, "ollama") as server:
        server.context = 4096
        assert texts(load(server), [["storm", "ferry"]]) == ["We saw storm and ferry."]
        with pytest.raises(UsageError, match="did not pass the probe"):
            load(server, {"repair": repair})


def test_a_prompt_that_the_server_cuts_short_fails_its_row():
    with serving(dialect="ollama") as server:
        server.context = 512
        rows = load(server).generate([["a"], {"keywords": ["b"], "source": "fact " * 600}])
    assert rows[0]["text"] and "cut the prompt short" in rows[1]["error"]
