import pytest

from keystitch import Generator
from keystitch.requests import prompts
from keystitch.requests.request import parse_request
from support.checker import check
from support.scripts import ScriptedChat, WordOrder

CHASE = {"relations": [["chased", "nsubj", "cat"], ["chased", "obj", "dog"]]}


def script(dog_first):
    steps = {"": {" The": 1}, "The": {" dog": dog_first, " cat": 1 - dog_first}}
    for one, other in (("dog", "cat"), ("cat", "dog")):
        words = [" chased", " the", f" {other}", ".", "END"]
        steps |= {f"The {one}{''.join(words[:count])}": {word: 1} for count, word in enumerate(words)}
    return steps


def test_the_gate_turns_a_sentence_round():
    words = {"keywords": ["cat", "chased", "dog"], "order": "free"}
    assert ScriptedChat(script(0.9)).write(words) == "The dog chased the cat."
    # Without `prefer_met`, only the gate's charge can make the less likely text win.
    assert ScriptedChat(script(0.9), WordOrder(), prefer_met=False).write(CHASE) == "The cat chased the dog."
    weak = ScriptedChat(script(0.9), WordOrder(), prefer_met=False, gate_strength=0.5)
    assert weak.write(CHASE) == "The dog chased the cat."


def test_a_word_whose_triple_cannot_be_met_is_not_put_off():
    steps = {"": {" The": 1}, "The": {" dog": 1}, "The dog": {" chased": 1}}
    text = "The dog chased"
    for number in range(40):
        steps |= {text: {f" w{number}": 0.9, " cat": 0.1}, f"{text} cat": {".": 1}, f"{text} cat.": {"END": 1}}
        text += f" w{number}"
    chat = ScriptedChat(steps, WordOrder(), draft_first=False, gate_strength=20, max_tokens=40)
    assert len(chat.write({"relations": [["chased", "nsubj", "cat"]]}).split()) < 20


def test_a_draft_that_meets_every_triple_is_not_searched_for():
    identifier = WordOrder()
    assert ScriptedChat(script(0.1), identifier).write(CHASE) == "The cat chased the dog."
    assert {query.text for call in identifier.calls for query in call} == {"The cat chased the dog."}


@pytest.mark.parametrize(
    "asked",
    [
        CHASE,
        {"relations": [["outmanoeuvred", "nsubj", "Zoë"], ["outmanoeuvred", "obj", "New York"]]},
        {"relations": [["buffalo", "obj", "buffalo"]], "instruction": "Write a riddle."},
        {"keywords": ["storm", "cat", "ferry"], "max_words": 7, "avoid": ["the"], **CHASE},
        {"keywords": ["storm", "ferry"]},
    ],
)
def test_any_chat_model_places_the_words(chat_model, asked):
    [row] = Generator.load(chat_model, identifier=WordOrder(), beam=4, max_tokens=8, verify=False).generate([asked])
    check({"keywords": [], **asked}, row)
    triples = asked.get("relations", [])
    assert row["method"] == "reseal" and len(row["relations_met"] + row["relations_unmet"]) == len(triples)
    assert all(row["text"].count(head) > (head == word) and word in row["text"] for head, _, word in triples)


def test_the_prompt_gives_each_triple_as_a_phrase():
    triples = [*CHASE["relations"], ["{0}", "obl:tmod", "noon"], ["Alder_Bay", "riverName", "Isk"]]
    shown = prompts.describe(parse_request({"relations": triples}, 0))
    assert shown.endswith("cat chased; chased dog; {0} for noon; Alder Bay | river name | Isk")
