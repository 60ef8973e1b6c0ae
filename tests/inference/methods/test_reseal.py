import math

import numpy as np
import pytest

from keystitch import Generator, KeystitchError, UsageError
from keystitch.inference.methods.relation_gate import log_gate
from keystitch.inference.methods.reseal import log_mass
from keystitch.inference.search.selection import precedence, turns
from support import scripts
from support.checker import check
from support.scripts import WordOrder

CHASE = {"relations": [["chased", "nsubj", "cat"], ["chased", "obj", "dog"]]}
#: The model would much rather have the dog chase the cat, and has many ways of saying so.
SCRIPT = {
    "": {"dog": 0.9, "cat": 0.1},
    "dog": {"chased": 0.4, "quickly": 0.3, "often": 0.3},
    "dog quickly": {"chased": 1},
    "dog often": {"chased": 1},
    **{f"dog {how}chased": {"cat": 1} for how in ("", "quickly ", "often ")},
    **{f"dog {how}chased cat": {".": 1} for how in ("", "quickly ", "often ")},
    "cat": {"chased": 0.5, "slept": 0.5},
    "cat chased": {"dog": 0.5, "mice": 0.5},
    "cat chased dog": {".": 1},
}


def test_the_gate():
    assert log_gate(0.5, 7, 0.5) == log_gate(0.9, 7, 0.5) == 0
    assert math.exp(log_gate(0.4, 7, 0.5)) == pytest.approx(0.0149956, rel=1e-5)  # exp(-4.2)


def test_surgery_against_numbers_worked_out_on_paper():
    # Two words of 0.5 and 0.2 are gated by 0.1 and 1, and the others have 0.3: 0.05 + 0.2 + 0.3 is left.
    assert math.exp(log_mass(np.log([[0.5, 0.2]]), np.log([[0.1, 1]]))[0]) == pytest.approx(0.55)
    # After `dog`, `chased` has p_trans 0.9, whose gate is 1, and p_type 0.1, whose gate at λ = 2 is exp(-1.8) = 0.1653.
    # 0.4 × 0.1653 = 0.06612 and the rest is 0.6, so `chased` ends at 0.09926, and `slept` rises from 0.6 to 0.90074.
    script = {"": {"dog": 1}, "dog": {"chased": 0.4, "slept": 0.6}, "dog slept": {"chased": 1}}
    script |= {"dog chased": {".": 1}, "dog slept chased": {".": 1}}
    request = {"relations": [["chased", "obj", "dog"]]}
    [found] = scripts.decode(
        script, "reseal", [request], WordOrder(), gate_strength=2, length_penalty=0, outputs=2, prefer_met=False
    )
    assert [(one.text, math.exp(one.score)) for one in found] == [
        ("dog slept chased", pytest.approx(0.90074, abs=1e-4)),
        ("dog chased", pytest.approx(0.09926, abs=1e-4)),
    ]


def allocate(banks, scores, width):
    return np.argsort(turns(np.zeros_like(banks), banks, scores))[:width]


def test_banks_share_the_beam_and_hand_unused_places_upwards():
    banks = np.array([0, 0, 0, 0, 1, 1, 1, 2])
    scores = np.array([-1.0, -2, -3, -4, -7, -5, -6, -9])
    assert sorted(allocate(banks, scores, 3)) == [0, 5, 7]
    assert sorted(allocate(banks, scores, 6)) == [0, 1, 4, 5, 6, 7]  # bank 2 has one to spare, and bank 1 gets it


def test_a_bank_keeps_its_best_and_then_those_that_have_placed_most():
    banks, to_come = np.array([0, 0, 0, 0, 1, 1]), np.array([2, 2, 1, 0, 1, 1])
    ranked = precedence(np.zeros_like(banks), banks, -to_come, np.array([-1.0, -2, -3, -9, -6, -5]))
    assert list(allocate(banks, ranked, 5)) == [5, 0, 4, 3, 2]


def test_reseal_finds_the_sentence_that_dba_and_rerank_miss():
    def best(method):
        [[candidate]] = scripts.decode(SCRIPT, method, [CHASE], WordOrder(), beam=2, length_penalty=0)
        return candidate.text, len(candidate.relations["relations_met"])

    assert best("dba") == best("rerank") == best("base") == ("dog chased cat", 0)
    assert best("reseal") == ("cat chased dog", 2)


def test_rerank_takes_the_finished_text_that_meets_most():
    [[plain]], [[reranked]] = (
        scripts.decode(SCRIPT, method, [CHASE], WordOrder(), beam=12) for method in ("dba", "rerank")
    )
    assert (plain.text.split()[0], reranked.text) == ("dog", "cat chased dog")
    assert reranked.relations["relations_met"][0] == {
        "head": "chased", "label": "nsubj", "dependent": "cat", "p_trans": 0.9, "p_type": 0.8
    }  # fmt: skip


def test_a_step_of_the_batch_is_one_call_and_no_prefix_is_scored_twice():
    alone, together = WordOrder(), WordOrder()
    scripts.decode(SCRIPT, "reseal", [CHASE], alone, beam=3)
    *searching, _ = alone.calls  # the last call reads the finished text
    asked = [query for call in searching for query in call]
    assert len(set(asked)) == len(asked) > 5
    scripts.decode(SCRIPT, "reseal", [CHASE, {"relations": CHASE["relations"][::-1]}, CHASE], together, beam=3)
    assert len(together.calls) == len(searching) + 3


AWKWARD = [
    CHASE,
    {"relations": [["outmanoeuvred", "nsubj", "Zoë"], ["outmanoeuvred", "obj", "New York"]]},
    {"relations": [["buffalo", "obj", "buffalo"]]},
    {"keywords": ["storm", "cat", "ferry"], "max_words": 7, "avoid": ["the"], **CHASE},
]


@pytest.mark.parametrize(
    ("architecture", "trained"),
    [("t5", "k2s"), ("llama", "single-pass"), ("bart", None), ("gpt2", None), ("gpt_neox", "k2s")],
)
def test_any_generator_places_the_words_under_any_identifier(random_model, architecture, trained):
    generator = Generator.load(
        random_model(architecture, trained), identifier=WordOrder(), beam=4, max_tokens=6, verify=False
    )
    rows = generator.generate(AWKWARD)
    assert [row["required_words"] for row in rows[2:]] == [[["buffalo"], ["buffalo"]], [["chased"], ["dog"]]]
    for request, row in zip(AWKWARD, rows, strict=True):
        check({"keywords": [], **request}, row)
        assert row["relations_met"] and len(row["relations_met"] + row["relations_unmet"]) == len(request["relations"])
        assert all(word in row["text"] for head, _, dependent in request["relations"] for word in (head, dependent))
    assert rows[2]["text"].count("buffalo") >= 2
    for index in (0, 1, 3):  # the two buffaloes tie
        assert generator.generate([AWKWARD[index]])[0]["text"] == rows[index]["text"]


def test_a_relation_that_fails_is_reported_and_the_words_are_still_there(random_model):
    class Never(WordOrder):
        def score(self, queries):
            return [(0.0, 0.0)] * len(queries)

    [row] = Generator.load(random_model(), identifier=Never()).generate([CHASE])
    assert row["error"] is None and all(word in row["text"] for word in ("cat", "chased", "dog"))
    assert (row["relations_met"], [one["reason"] for one in row["relations_unmet"]]) == ([], ["not_found"] * 2)


def test_an_unknown_label_lists_the_known_ones(random_model):
    [row] = Generator.load(random_model(), identifier=WordOrder()).generate([{"relations": [["a", "subj", "b"]]}])
    assert (row["error_code"], row["error"]) == ("unsupported", "no label 'subj'. The identifier knows: nsubj, obj")


def test_a_missing_or_broken_identifier_is_named(random_model):
    class Short(WordOrder):
        def score(self, queries):
            return []

    with pytest.raises(UsageError, match="has no relation identifier"):
        Generator.load(random_model(), method="reseal")
    with pytest.raises(UsageError, match="has no relation identifier"):
        Generator.load(random_model(), identifier=random_model("t5"))
    with pytest.raises(UsageError, match="no use for an identifier"):
        Generator.load(random_model(), method="single-pass", identifier=WordOrder())
    with pytest.raises(KeystitchError, match="two probabilities"):
        Generator.load(random_model(), identifier=Short()).generate([CHASE])


@pytest.mark.parametrize("use_guide", [True, False])
def test_one_models_parser_steers_another(random_model, placement_model, use_guide):
    [row] = Generator.load(random_model(), identifier=placement_model, use_guide=use_guide, beam=6).generate([CHASE])
    assert row["method"] == "reseal" and len(row["relations_met"] + row["relations_unmet"]) == 2
    assert all(word in row["text"] for word in ("cat", "chased", "dog"))
