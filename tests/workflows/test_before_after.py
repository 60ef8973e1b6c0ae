import json

import pytest
import yaml

from keystitch.config.validation import merge
from keystitch.training import job
from support.corpora import TINY, sentences, write_lines


@pytest.fixture
def recipe(tmp_path, chat_model):
    own = {"corpus": write_lines(tmp_path / "corpus.txt", sentences(60)), "tracking": {"enabled": False}}
    own |= {"model": {"pretrained": chat_model}, "evaluate": {"before_after_rows": 3}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(merge(TINY, own)))
    return "tiny.yaml"


def test_a_run_ends_with_the_model_before_and_after(cli, tmp_path, recipe):
    status, out, err = cli("run", recipe, "--out", "run")
    assert status == 0, err
    before, after = json.loads((tmp_path / "run/metrics.json").read_text())["before_after"]["systems"]
    assert [(one["name"], one["rows"]) for one in (before, after)] == [
        ("before (guided)", 3),
        ("after (single-pass)", 3),
    ]
    assert "bleu_4" in before["metrics"] and "bleu_4" in after["differences"]
    keyword = json.loads((tmp_path / "run/data/test.requests.jsonl").read_text().splitlines()[0])["keywords"][0]
    for shown in (out, (tmp_path / "run/report.html").read_text()):
        section = shown.partition("Before and after training")[2]
        assert all(words in section for words in ("before (guided)", "CPU seconds a row", keyword))
    again = cli("run", recipe, "--out", "run")
    assert again.out == out and again.err.count("up to date") == 5

    alone = cli("train", "--data", "run/data", "--out", "run/model", "--recipe", recipe)
    assert alone.out.startswith("run/model: 6 steps") and "after (single-pass)" in alone.out
    assert "before (guided)" in (tmp_path / "run/model/before-after/report.html").read_text()
    assert "Before" not in cli("run", recipe, "--out", "run", "--set=evaluate.before_after_rows=0").out


def test_a_comparison_that_fails_costs_only_a_warning(cli, tmp_path, recipe):
    write_lines(tmp_path / "run/before-after/before/part-000000.parquet", ["the user's own"])
    status, _, err = cli("run", recipe, "--out", "run")
    assert status == 0 and "was not compared" in err and (tmp_path / "run/report.html").exists()


def test_training_says_how_long_it_has_left():
    lines = []
    follower = job._Follower(lambda share, detail: lines.append(detail), lambda point: None)
    follower.take([{"step": 5, "train_loss": 2.0}], 0.25, 100)
    follower.take([], 1, 400)
    assert lines == ["5.0 minutes left, step 5, train loss 2.000", "step 5, train loss 2.000"]
