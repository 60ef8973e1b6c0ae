import pytest
import torch
import transformers

from keystitch.config.generate import DecodeSettings
from keystitch.inference.revision import clauses
from keystitch.inference.revision.claims import ClaimChecker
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
    return ClaimChecker(str(folder), "cpu")


def unsupported(checker, pairs):
    return [span and text[slice(*span)] for (_, text), span in zip(pairs, checker.unsupported(pairs), strict=True)]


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
def test_words_decide_without_the_model(untrained, monkeypatch, facts, text, clause):
    monkeypatch.setattr(untrained._nli, "model", None)
    assert unsupported(untrained, [(facts, text)]) == [clause]


def test_nothing_after_the_first_unsupported_clause_is_scored(untrained, monkeypatch):
    rounds = []

    def infer(pairs):
        rounds.append([hypothesis for _, hypothesis in pairs])
        return [(0.0 if "whistle" in hypothesis else 1.0, 0.0) for _, hypothesis in pairs]

    monkeypatch.setattr(untrained, "_infer", infer)
    texts = ["It boils water, with a whistle and a timer.", "It boils water."]
    assert unsupported(untrained, [(KETTLE, text) for text in texts]) == ["with a whistle", None]
    assert rounds == [["AeroBrew boils water."], ["AeroBrew has a whistle."]]


def test_a_score_does_not_depend_on_its_batch(untrained):
    pairs = [("The storm came. " * count, "A storm.") for count in (400, *range(1, 20))]
    alone = [untrained._infer([pair])[0] for pair in pairs]
    torch.testing.assert_close(untrained._infer(pairs), alone, atol=1e-6, rtol=0)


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
    assert unsupported(ClaimChecker(DecodeSettings().claim_checker, "cpu"), list(cases)) == list(cases.values())
