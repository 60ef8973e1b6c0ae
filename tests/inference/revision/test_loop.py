"""Write, verify, revise: on a scripted local model, and through a stand-in server."""

import json

import pytest

from keystitch import Generator, UsageError
from keystitch.inference.revision.judges import NliJudge
from support.corpora import read_jsonl
from support.scripts import ScriptedChat, script
from support.stand_in import serving

EARRINGS = {"keywords": ["earrings"], "source": "Turquoise globe earrings that hang on small gold hooks."}


@pytest.fixture(autouse=True)
def _no_nli_model(monkeypatch):
    """Words alone decide these claims. Whatever they leave in doubt is taken to be entailed."""
    monkeypatch.setattr(NliJudge, "__call__", lambda self, pairs: [True] * len(pairs))


def served(request, *replies, **settings):
    """The row for `request`, from a server that gives these replies in turn and then repeats the last."""
    left = list(replies)
    with serving(lambda words, prefix, body: left.pop(0) if len(left) > 1 else left[0], "plain") as server:
        return Generator.load("tiny", server=server.url, **settings).generate([request])[0]


def test_a_text_is_never_closed_in_mid_word():
    model = ScriptedChat(
        script((1, "The| bag| has| a| p|added| strap|.")), pieces=[f" w{number}" for number in range(30)]
    )
    row = model.row({"keywords": ["bag"], "max_chars": 17})
    assert (row.code, row.rejected_text.startswith("The bag has")) == ("cut_off", True)


def test_a_text_goes_back_to_where_its_sentence_could_end():
    texts = (0.7, "The| bag| is| red| and| has| a| p|added| strap|."), (0.3, "The| bag| is| red|.")
    model = ScriptedChat(script(*texts))
    assert (model.write({"keywords": ["bag"], "max_chars": 28}), model.searches) == ("The bag is red.", 1)


def test_a_decimal_point_at_the_bound_is_no_full_stop():
    model = ScriptedChat(
        script((1, "The| bag| is| 2|.|5| kg|.")), pieces=[f" w{number}" for number in range(30)], revisions=0
    )
    assert model.row({"keywords": ["bag"], "max_chars": 13}).code == "cut_off"


def test_a_text_that_runs_out_of_tokens_is_an_error_although_it_ends_in_a_full_stop():
    items = "|".join(f" Tip| {word}|." for word in ("one", "two", "three", "four", "five", "six"))
    row = ScriptedChat(script((1, f"Tips|.|{items}")), max_tokens=9, revisions=0).row({"keywords": ["Tips"]})
    assert (row.code, row.rejected_text[:14]) == ("cut_off", "Tips. Tip one.")


def test_a_trained_model_that_runs_out_of_tokens_is_an_error_too(random_model):
    [row] = Generator.load(random_model(), verify=True, revisions=0).generate([["storm"]])
    assert (row["text"], row["error_code"], "storm" in row["rejected_text"]) == (None, "cut_off", True)


def test_a_local_models_preamble_is_removed_and_a_keyword_in_it_does_not_count():
    preamble = "Sure|!| Here| is| a| sentence| with| ferry|:"
    assert (
        ScriptedChat(script((1, f"{preamble}| The| ferry| left|."))).row({"keywords": ["ferry"]}) == "The ferry left."
    )
    row = ScriptedChat(script((1, f"{preamble}| It| left|.")), revisions=0).row({"keywords": ["ferry"]})
    assert row.code == "not_an_answer"


def test_a_phrase_ends_where_the_model_would_put_a_full_stop():
    model = ScriptedChat(script((1, "Warm| Wool| Hat|.")), form="phrase")
    assert model.row({"keywords": ["Hat"]}) == "Warm Wool Hat"
    assert served({"keywords": ["Hat"]}, "Warm Wool Hat.", form="phrase")["text"] == "Warm Wool Hat"


@pytest.mark.parametrize(
    ("request_", "reply", "cause"),
    [
        ({"keywords": ["the"]}, "It is the the the end.", "repeats itself"),
        ({"keywords": ["priced"]}, "It is priced at $2, $2, $2 and $2.", "repeats itself"),
        ({"keywords": ["but", "it"]}, "The but was it, to me.", "not grammatical"),
        ({"keywords": ["the"]}, "The sun set over the the horizon.", "not grammatical"),
        ({"keywords": ["if"]}, "If if they had left, the day was lost.", "not grammatical"),
        ({"keywords": ["Short"]}, "A Short withIllustrated Design.", "lacks a space"),
        ({"keywords": ["waves"], "avoid": ["a"]}, "The waves make an soothing sound.", "not grammatical"),
        ({"keywords": ["topic"]}, "The paragraph provides an account of the topic.", "talks about its task"),
        ({"keywords": ["am"]}, "I am a careful writer.", "talks about its task"),
        ({"keywords": ["and"]}, "Rest and read the map before crossing the bridge.", "prompt's example"),
        ({"keywords": ["hotel", "rating"]}, "The hotel has a rating of 4 out of 5.", "prompt's example"),
        ({"keywords": ["Jacke"], "instruction": "Beschreibe die Jacke."}, "Beschreibe die Jacke.", "the instruction"),
        ({"keywords": ["storm"]}, "I'm sorry, but I can't write about a storm.", "refused"),
    ],
)
def test_what_is_no_answer_fails(request_, reply, cause):
    row = served(request_, reply, revisions=1)
    assert (row["text"], row["error_code"]) == (None, "not_an_answer") and cause in row["error"]


@pytest.mark.parametrize(
    ("request_", "reply"),
    [
        ({"keywords": ["bread", "oven"]}, "She took the bread out of the oven."),
        (
            {"keywords": ["toaster"], "source": "Brushed steel toaster with wide slots."},
            "The toaster has a steel body.",
        ),
        ({"keywords": ["inDesign"]}, "We use inDesign on an iPad, and call toString() there."),
        ({"keywords": ["hour"]}, "It took an hour to get an mp3 file, an x-ray and an fMRI scan."),
        ({"keywords": ["list"]}, "Put the a.m. dose of vitamin A and zinc on the to-do list."),
        ({"keywords": ["ho ho ho"]}, "Santa says ho ho ho."),
        ({"keywords": ["vitamin"]}, "It is rich in vitamin C."),
        ({"keywords": ["Inn"], "source": "Inn; rating: 4 out of 5"}, "The Inn has a rating of 4 out of 5."),
    ],
)
def test_what_only_resembles_those_passes(request_, reply):
    assert served(request_, reply)["text"] == reply


def test_the_wrong_language_is_asked_for_again():
    english, german = (
        "This warm Parka will keep you dry through the whole winter.",
        "Der Parka hält dich im Winter warm.",
    )
    assert served({"keywords": ["Parka"]}, english, german, language="de")["text"] == german
    assert served({"keywords": ["Parka"]}, english, language="de", revisions=0)["error_code"] == "not_an_answer"


def test_a_text_ends_before_its_first_invented_claim():
    true = "These turquoise globe earrings hang on small gold hooks."
    assert served(EARRINGS, f"{true} They are handmade.")["text"] == true
    assert served(EARRINGS, f"{true} They are handmade.", grounded=False)["text"].endswith("handmade.")


def test_an_invented_claim_that_cannot_be_cut_is_written_again_and_then_fails():
    assert served(EARRINGS, "Silver earrings.", "Turquoise earrings.")["text"] == "Turquoise earrings."
    row = served(EARRINGS, "Silver earrings.", revisions=1)
    assert (row["error_code"], row["rejected_text"]) == ("unsupported_claim", "Silver earrings.")


def test_a_templates_columns_are_facts_and_the_summary_counts_causes_and_revisions(cli, tmp_path):
    (tmp_path / "in.csv").write_text("keywords,Colour\nhat,red\ncap,blue\n")
    with serving(lambda words, prefix, body: f"A red {words[0]}.", "plain") as server:
        job = ["--server", server.url, "--model", "tiny", "--set", "decode.revisions=1", "--out", "out.jsonl"]
        status, _, err = cli("generate", "in.csv", "--template", "Describe one in {Colour}.", *job)
    assert status == 3 and "(unsupported_claim 1)" in err and "were written again: 1" in err
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [(row["text"], row["rejected_text"]) for row in rows] == [("A red hat.", None), (None, "A red cap.")]


def test_check_reports_a_claim_with_its_span(cli, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({**EARRINGS, "text": "Gold earrings. They are handmade."}))
    assert cli("check", "in.jsonl").status == 0
    assert "claims at 15-33" in cli("check", "in.jsonl", "--grounded").out


def test_a_users_text_is_kept_or_loses_its_faulty_sentence_before_a_model_is_asked(cli, tmp_path):
    texts = ["A hat for winter.", "A hat for winter. It is cheap. It is soft.", "A cheap hat."]
    (tmp_path / "in.csv").write_text("keywords,text\n" + "".join(f"hat,{text}\n" for text in texts))
    with serving(lambda words, prefix, body: "A plain hat.", "plain") as server:
        out = cli(
            "generate", "in.csv", "--revise", "text", "--avoid", "cheap", "--server", server.url, "--model", "tiny"
        ).out
    rows = list(map(json.loads, out.splitlines()))
    assert [row["text"] for row in rows] == ["A hat for winter.", "A hat for winter. It is soft.", "A plain hat."]
    assert [row["input_text"] for row in rows] == texts and server.rows_asked() == ["hat"]
    assert "A cheap hat.\nIt must not have: cheap" in server.calls[-1]["messages"][-1]["content"]


def test_a_column_gives_the_language_only_when_it_is_named(cli, tmp_path):
    (tmp_path / "in.csv").write_text("keywords,language\nhat,de\n")
    show = ["generate", "in.csv", "--show-prompt", "--server", "http://127.0.0.1:9/v1", "--model", "tiny"]
    assert "German" not in cli(*show).out and "Write in German." in cli(*show, "--column", "language=language").out


def test_the_servers_own_model_can_judge_the_claims():
    def model(words, prefix, body):
        return "These earrings hang on small gold hooks. They glow at night." if words else "Hello."

    def judging(words, body):
        if "Statement:" in (asked := body["messages"][-1]["content"]):
            message = {"role": "assistant", "content": "No." if "glow" in asked else "Yes."}
            return 200, {}, {"choices": [{"message": message, "finish_reason": "stop"}]}
        return None

    with serving(model, "plain") as server:
        server.fault = judging
        [row] = Generator.load("tiny", server=server.url, claim_checker="server").generate([EARRINGS])
    assert row["text"] == "These earrings hang on small gold hooks."


def test_local_weights_cannot_judge_their_own_claims(random_model):
    with pytest.raises(UsageError, match="needs a chat model that writes through a server"):
        Generator.load(random_model(), claim_checker="server")
