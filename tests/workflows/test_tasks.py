"""Each relation task from its corpus to its metrics."""

import csv
import json

import pyarrow.parquet as pq
import pytest
import yaml

from keystitch import Generator
from keystitch.config.validation import merge
from support import tasks
from support.corpora import TINY, write_lines

LEARNS = {"max_steps": 120, "learning_rate": 1e-2, "batch_tokens": 512}


@pytest.fixture
def run(cli, tmp_path, auxiliary_settings):
    def call(**changes):
        common = {"tracking": {"enabled": False}, "prepare": {"min_words": 1}, "compare": ["base", "dba"]}
        common |= {"decode": {"beam": 4, "max_tokens": 30}, "train": LEARNS}
        (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(merge(merge(TINY, auxiliary_settings | common), changes)))
        status, out, err = cli("run", "tiny.yaml", "--out", "run")
        assert status == 0, err
        evaluation = json.loads((tmp_path / "run/metrics.json").read_text())
        results = [*evaluation["systems"], *filter(None, [evaluation["trivial"], evaluation["references"]])]
        return {result["name"]: result["metrics"] for result in results}, out, err

    return call


def test_dependency_placement(run, cli, tmp_path):
    recipe = {"task": "dependency-placement", "corpus": tasks.write_treebank(tmp_path / "corpus")}
    recipe |= {"compare": ["base", "dba", "rerank"], "evaluate": {"judge_epochs": 2}}
    recipe |= {"prepare": {"arc_share": 0.7}}  # two triples a sentence, as in the requests below
    scores, out, _ = run(**recipe)
    assert [scores[method]["keyword_coverage"] for method in ("reseal", "dba", "rerank")] == [100] * 3
    assert scores["references"]["lc"] == 100 and scores["reseal"]["uc"] >= scores["reseal"]["lc"] >= 75
    assert "LC %" in out and "-r 'chased nsubj cat'" in out

    status, out, _ = cli("generate", "-r", "fed nsubj goat", "-r", "fed | obj | pilot", "--model", "run")
    assert status == 0 and out.index("goat") < out.index("fed") < out.index("pilot")
    write_lines(tmp_path / "asked.txt", ["fed nsubj goat; fed obj pilot", "fed iobj goat"])
    assert cli("generate", "asked.txt", "--model", "run", "--out", "a.csv").status == 3
    with open(tmp_path / "a.csv", newline="") as file:
        good, bad = csv.DictReader(file)
    assert len(json.loads(good["relations_met"])) == 2 and "knows: amod, det, nsubj" in bad["error"]
    status, out, _ = cli("evaluate", "a.csv", "--judge", "run/judge", "--json", "--language-model", "none")
    assert json.loads(out)["systems"][0]["metrics"]["lc"] == pytest.approx(100 * 2 / 3)

    _, _, err = run(**recipe, identifier={"lstm": {"width": 16}})
    assert [name for name in ("identifier", "guide", "train", "judge") if f"{name}: up to date" not in err] == ["guide"]


def test_data_to_text(run, tmp_path):
    scores, _, _ = run(task="data-to-text", corpus=tasks.write_webnlg(tmp_path / "corpus"))
    assert scores["reseal"]["entities_kept"] == 100 and scores["reseal"]["bleu_seen"] > 30
    assert {"bleu_unseen", "bleu_4"} < scores["base"].keys()
    assert (
        json.loads((tmp_path / "run/model/keystitch.json").read_text())["companions"]["identifier"]["test"]["f1"] > 80
    )

    triples = [["Alder_Bay", "riverName", "Isk"], ["Alder_Bay", "twinTown", "Birchford"]]
    [row] = Generator.load(tmp_path / "run", keep_threshold=0).generate([{"relations": triples}])
    assert all(name in row["text"] for name in ("Alder Bay", "Isk", "Birchford"))
    assert row["required_words"][:2] == [["Alder Bay"], ["Isk", "isk"]]
    assert {"head": "Alder Bay", "label": "twin town", "dependent": "Birchford", "reason": "unknown_label"} in row[
        "relations_unmet"
    ]
    [row] = Generator.load(tmp_path / "run", keep_threshold=1).generate([{"relations": triples}])
    assert row["required_words"] == [] and {one["reason"] for one in row["relations_unmet"]} == {"entity_not_kept"}


@pytest.mark.parametrize("architecture", ["editor", "transformer"])
def test_fact_editing(run, tmp_path, architecture):
    model = {"architecture": architecture, "editor": {"embedding_width": 24, "width": 24, "teacher_forcing": 0.9}}
    scores, _, _ = run(
        task="fact-editing", corpus=tasks.write_webnlg(tmp_path / "corpus"), model=model, decode={"no_repeat_words": 0}
    )
    assert scores["reseal"]["entity_recall"] == 100 > scores["draft"]["entity_recall"]
    if architecture == "editor":
        assert all(scores["reseal"][key] > scores["draft"][key] for key in ("bleu_4", "sari", "entity_precision"))
    [row] = Generator.load(tmp_path / "run").generate([{"relations": [["Dunmoor", "riverName", "Isk"]]}])
    assert "needs the draft" in row["error"]


def test_summarization(run, cli, tmp_path, placement_model):
    recipe = {"task": "summarization", "corpus": tasks.write_summaries(tmp_path / "corpus")}
    assert "identifier.trained" in cli("run", "summarization", "--out", "x", f"--set=corpus={recipe['corpus']}").err
    scores, _, _ = run(**recipe, identifier={"trained": placement_model})
    assert (
        scores["reseal"]["satisfaction"] == 100 and {"rouge_1", "rouge_2", "rouge_l"} < scores["first 5 words"].keys()
    )
    for row in pq.read_table(tmp_path / "run/reseal/output").to_pylist():
        assert {choices[0] for choices in row["required_words"]} == set(row["source"].split()[1:4])
    status, out, _ = cli("generate", "--source", "The old goat fed the cat.", "--model", "run")
    assert status == 0 and "goat" in out and "fed" in out
