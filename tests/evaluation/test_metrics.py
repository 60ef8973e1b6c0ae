"""Each metric against a figure worked by hand, or against another implementation."""

import gzip
import math
import random

import pytest
import sacrebleu
import torch
import transformers
from nltk.translate.bleu_score import corpus_bleu
from tokenizers import Tokenizer

from keystitch.evaluation import metrics
from keystitch.evaluation.perplexity import Judge
from keystitch.evaluation.systems import Answer
from keystitch.requests.request import Request
from support.corpora import sentences, shared


def answers(texts, references=None):
    return [
        Answer("", Request("", (), references=tuple(own)), text, [], None)
        for text, own in zip(texts, references or [()] * len(texts), strict=True)
    ]


@pytest.mark.parametrize("order", [2, 4])
def test_bleu_matches_nltk(order):
    lines = [line.replace(".", " .") for line in sentences(90)]
    texts, references = lines[:30], list(zip(lines[30:60], lines[60:], strict=True))
    split = [[reference.split() for reference in own] for own in references]
    expected = 100 * corpus_bleu(split, [text.split() for text in texts], [1 / order] * order)
    assert metrics.bleu(answers(texts, references), order).value() == pytest.approx(expected)


def test_a_failed_row_counts_against_bleu():
    first, second = sentences(2)
    expected = sacrebleu.corpus_bleu([first, ""], [[first, second]]).score
    assert metrics.bleu(answers([first, None], [[first], [second]]), 4).value() == pytest.approx(expected)
    assert expected < 50


def test_nist_by_hand():
    # Information: a = log2(4/2), b = log2(4/1), "a b" = log2(2/1). Of 4 words a and b match, and 1 of 3 pairs.
    assert metrics.nist(answers(["a b x y"], [["a b a c"]]), 2) == pytest.approx((1 + 2) / 4 + 1 / 3)


def test_meteor_by_hand():
    try:
        score = metrics.meteor(answers(["owls hunted small mice"], [["owls hunt mice"]])).value()
    except metrics.Skipped as reason:
        assert "WordNet is missing" in str(reason)
        pytest.skip(str(reason))
    # Three matches, one by its stem, in two chunks.
    precision, recall = 3 / 4, 3 / 3
    assert score == pytest.approx(
        100 * precision * recall / (0.9 * precision + 0.1 * recall) * (1 - 0.5 * (2 / 3) ** 3)
    )


def test_entropy_by_hand():
    expected = -(0.5 * math.log(0.5) + 2 * 0.25 * math.log(0.25))
    assert metrics.entropy(answers(["a b c d e", "a b c d", "w x y z", "too short"])) == pytest.approx(expected)


def test_entropy_of_one_billion_word():
    files = sorted(shared("data/news/one-billion-word").iterdir())[:4]
    lines = [line for file in files for line in gzip.decompress(file.read_bytes()).decode().splitlines()]
    assert 12.28 <= metrics.entropy(answers(random.Random(0).sample(lines, 10_000))) <= 12.33


def test_length_repetition_and_form():
    found = answers(["A b c d a b c d", '"Yes."', "no end", None])
    assert metrics.mean_words(found).value() == pytest.approx(11 / 3)
    assert metrics.repetition(found).value() == metrics.well_formed(found).value() == pytest.approx(100 / 3)
    assert metrics.satisfaction(found).value() == 75


def test_perplexity_matches_transformers_own_loss(random_model):
    folder, texts = random_model("gpt2", None), [*sentences(3), "Short."]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    rows = [[model.config.bos_token_id, *Tokenizer.from_file(f"{folder}/tokenizer.json").encode(t).ids] for t in texts]
    total = sum(model(torch.tensor([row]), labels=torch.tensor([row])).loss.item() * (len(row) - 1) for row in rows)
    expected = math.exp(total / sum(len(row) - 1 for row in rows))
    assert Judge(folder)(answers(texts)).value() == pytest.approx(expected, rel=1e-4)
