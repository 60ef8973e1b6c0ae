import numpy as np
import pytest

from keystitch.config.recipe import Recipe
from keystitch.config.workflow import EvaluateSettings, Gate, RetrainSettings
from keystitch.evaluation import metrics, scoring
from keystitch.evaluation.systems import Answer, System
from keystitch.requests.request import Request
from keystitch.workflows import gates
from support.corpora import sentences

DEFAULT = gates.of(Recipe(), [])
ROWS, ROUNDS = RetrainSettings().held_out_rows, 400


def result(rows, score, interval, change=None, metric="bleu_4"):
    challenger = {"rows": rows, "metrics": {metric: score}, "intervals": {metric: interval}}
    champion = {"champion": {"metrics": {metric: 10.0}}} if change else {}
    return {"challenger": challenger | {"differences": {metric: change} if change else {}}, **champion}


def passes(gate, **results):
    return [outcome["passed"] for outcome in gates.apply([Gate(metric="bleu_4", **gate)], results)]


def test_the_interval_decides_and_a_smaller_set_can_only_show_a_failure():
    gate, clear = {"min_change": -0.5}, result(500, 11, [9, 13], [-0.5, 2.5])
    assert passes(gate, frozen=result(500, 11, [9, 13], [-0.6, 2.6])) == [False]
    assert passes(gate, frozen=clear, new=result(40, 9, [5, 13], [-4, 2])) == [True, True]
    assert passes(gate, frozen=clear, new=result(40, 6, [3, 9], [-7, -1])) == [True, False]
    assert passes(gate | {"held_out": "new"}, frozen=clear, new=result(60, 9, [5, 13], [-4, 2])) == [False]
    assert passes({"max_change": 2}, frozen=clear) == passes({"at_least": 10}, frozen=clear) == [False]
    assert passes(gate, frozen=result(500, 11, [9, 13])) == [True]  # there is no champion
    assert passes(gate, frozen=result(500, 11, [9, 13], metric="meteor")) == [False]


def test_no_recipe_compares_two_models_on_a_few_rows():
    assert "only 2 rows" in gates.too_few_rows(DEFAULT, {"frozen": 2}, RetrainSettings(min_rows=0))
    assert "Raise retrain.held_out_rows" in gates.too_few_rows(DEFAULT, {"frozen": 2}, RetrainSettings(held_out_rows=2))
    assert "lower retrain.min_rows to 30" in gates.too_few_rows(DEFAULT, {"frozen": 30}, RetrainSettings())
    assert gates.too_few_rows(DEFAULT, {"frozen": 30, "new": 50}, RetrainSettings()) is None


def test_a_score_that_does_not_add_up_over_rows_gets_an_interval_too():
    texts = sentences(60)
    requests = [Request(id="", keywords=(("a",),), references=(text,)) for text in texts]

    def change(written):
        systems = [
            System(
                name,
                [Answer(str(n), one, text, [], None) for n, (one, text) in enumerate(zip(requests, own, strict=True))],
            )
            for name, own in (("champion", texts), ("challenger", written))
        ]
        scores = scoring.evaluate(systems, EvaluateSettings(), only=["nist_2"], gated=["nist_2"])
        return scores["systems"][1]["differences"]["nist_2"]

    assert change(texts) == [0, 0]
    low, high = change([*texts[:58], "No.", "No."])
    assert low < 0 < high and change(texts[::-1])[1] < 0


def promotion_rate(failure_rates, gain):
    """The share of simulated rounds that pass the default gates, when the true scores differ by `gain` points.

    A row's quality varies so much that the difference has a standard error of 0.67, as BLEU's has on E2E. The
    resampling is that of `scoring.resample`, as one matrix product.
    """
    draws, promoted = np.random.default_rng(0), 0
    weights = scoring.resample(metrics.Measure(np.eye(ROWS), lambda counts: counts), 1000) / ROWS
    for _ in range(ROUNDS):
        old, new = (100.0 * (draws.random(ROWS) >= rate) for rate in failure_rates)
        changes = {"satisfaction": new - old, "bleu_4": draws.normal(gain, 15, ROWS)}
        intervals = {key: scoring.interval(weights @ rows, scoring.GATE_CONFIDENCE) for key, rows in changes.items()}
        model = {"rows": ROWS, "metrics": dict.fromkeys(changes, 0), "intervals": intervals, "differences": intervals}
        outcomes = gates.apply(DEFAULT, {"frozen": {"champion": model, "challenger": model}})
        promoted += all(outcome["passed"] for outcome in outcomes)
    return promoted / ROUNDS


@pytest.mark.parametrize(("failure_rates", "gain"), [((0, 0), -0.51), ((0, 0.0101), 5), ((0.02, 0.0301), 5)])
def test_a_challenger_just_past_a_gate_is_rarely_promoted(failure_rates, gain):
    assert promotion_rate(failure_rates, gain) <= 0.05


@pytest.mark.parametrize(("failure_rates", "gain"), [((0, 0), 2.5), ((0.03, 0.005), 2.5)])
def test_a_clearly_better_challenger_is_promoted(failure_rates, gain):
    assert promotion_rate(failure_rates, gain) >= 0.9
