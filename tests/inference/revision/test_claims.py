import pytest
import torch
import transformers

from keystitch.config.generate import DecodeSettings
from keystitch.inference.revision import clauses
from keystitch.inference.revision.claims import ClaimChecker
from keystitch.inference.revision.judges import ChatJudge, NliJudge, Question
from support import models

EARRINGS = "Globe Earrings\nTurquoise globes on 14k gold hooks.\n• Length: 3 cm\n• Sold as a pair"
KETTLE = "name: AeroBrew; body: stainless steel; handle: oak; capacity: 1.7 L; dishwasherSafe: no"


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nli")
    config = transformers.AutoConfig.from_pretrained(models.save_encoder(folder))
    config.id2label = {0: "contradiction", 1: "entailment"}
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    special = {"pad_token": "<pad>", "model_input_names": ["input_ids", "attention_mask"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **special)
    tokenizer.save_pretrained(folder)
    return NliJudge(str(folder), "cpu")


def unsupported(judge, pairs, language="en"):
    spans = ClaimChecker(judge).unsupported([(*pair, language) for pair in pairs])
    return [span and text[slice(*span)] for (_, text), span in zip(pairs, spans, strict=True)]


class Scripted:
    is_general = False

    def __init__(self, entails):
        self.entails, self.rounds = entails, []

    def __call__(self, questions):
        self.rounds.append(questions)
        return [self.entails(*question) for question in questions]


@pytest.mark.parametrize(
    ("facts", "text", "clause"),
    [
        (EARRINGS, "These turquoise earrings are a stylish addition to any outfit.", None),
        (EARRINGS, "Lovely earrings with silver hooks, and a warranty.", "with silver hooks"),
        (EARRINGS, "They have gold hooks. They are handmade.", "They are handmade."),
        (KETTLE, "The AeroBrew is stainless steel, and holds 1.7 litres.", None),
        (KETTLE, "The AeroBrew is stainless steel, and holds 2 litres.", "and holds 2 litres."),
        (KETTLE, "", None),
        ("", "It is red.", "It is red."),
    ],
)
def test_words_decide_without_the_model(facts, text, clause):
    assert unsupported(NliJudge("no/such-model"), [(facts, text)]) == [clause]


def test_nothing_after_the_first_unsupported_clause_is_scored():
    judge = Scripted(lambda premise, hypothesis: "whistle" not in hypothesis)
    texts = ["It boils water, with a whistle and a timer.", "It boils water."]
    assert unsupported(judge, [(KETTLE, text) for text in texts]) == ["with a whistle", None]
    assert {one.hypothesis for asked in judge.rounds for one in asked} == {
        "AeroBrew boils water.",
        "AeroBrew has a whistle.",
    }


def test_a_fact_in_other_words_is_found_among_all_the_facts():
    judge = Scripted(lambda premise, hypothesis: "capacity" in premise)
    assert unsupported(judge, [(KETTLE, "Its handle carries plenty.")]) == [None]
    assert ["capacity" in asked[0].premise for asked in judge.rounds] == [False, True]


def test_a_score_does_not_depend_on_its_batch(untrained):
    questions = [Question("The storm came. " * count, "A storm.") for count in (400, *range(1, 20))]
    alone = torch.cat([untrained._nli.logits([question], 320) for question in questions])
    torch.testing.assert_close(untrained._nli.logits(questions, 320), alone, atol=1e-6, rtol=0)
    assert untrained(questions) == [True] * len(questions)  # it has two labels, and no preference


@pytest.mark.parametrize(
    ("reply", "passes"), [("Yes.", True), ("**yes**", True), ("No", False), ("", False), ("Yesterday", False)]
)
def test_a_chat_model_judges_each_sentence_of_another_language(reply, passes):
    judge = ChatJudge(lambda asked: [reply if "pfeift" in one[-1].content else "yes" for one in asked])
    text = "Der Kessel ist aus Stahl. Er pfeift laut, wenn das Wasser kocht."
    assert unsupported(judge, [(KETTLE, text)], "de") == [None if passes else "Er pfeift laut, wenn das Wasser kocht."]


def test_facts_and_clauses_become_sentences():
    assert clauses.statements(KETTLE, clauses.subject_of(KETTLE))[-2:] == [
        "AeroBrew's capacity is 1.7 L.",
        "AeroBrew is not dishwasher safe.",
    ]
    text = "It's a black and white top that dries fast, with a hood. Its zip is long."
    assert [clause.as_sentence("Zoe") for clause in clauses.clauses(text)] == [
        "Zoe is a black and white top",
        "Zoe dries fast",
        "Zoe has a hood.",
        "Zoe's zip is long.",
    ]


@pytest.mark.hub
def test_the_default_model_tells_an_invention_from_a_paraphrase():
    cases = {
        (EARRINGS, "They have gold hooks. They come in a variety of sizes."): "They come in a variety of sizes.",
        (KETTLE, "The AeroBrew has an oak handle, and is dishwasher safe."): "and is dishwasher safe.",
        (KETTLE, "The AeroBrew has a steel handle."): "The AeroBrew has a steel handle.",
        (KETTLE, "The AeroBrew has a wooden handle."): None,
    }
    assert unsupported(NliJudge(DecodeSettings().claim_checker, "cpu"), list(cases)) == list(cases.values())
