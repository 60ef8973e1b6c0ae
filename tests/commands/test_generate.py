import json
import subprocess
import sys

import pytest

from support.checker import check
from support.corpora import read_jsonl, write_lines


def test_keywords_print_a_sentence_and_nothing_else(cli, random_model):
    status, out, err = cli("generate", "-k", "like", "-k", "basketball", "--model", random_model())
    assert (status, err, out.count("\n")) == (0, "", 1)
    assert out.index("like") < out.index("basketball")


def test_flags_are_constraints(cli, random_model):
    flags = ["--order", "free", "--min-words", 5, "--max-words", 6, "--avoid", "a", "--no-figures", "-n", 2, "--json"]
    row = json.loads(cli("generate", "-k", "swim / swam", "-k", "lake", "--model", random_model("t5"), *flags).out)
    request = {"keywords": [["swim", "swam"], "lake"], "order": "free", "min_words": 5, "max_words": 6, "avoid": ["a"]}
    assert len(row["candidates"]) == 2
    for candidate in row["candidates"]:
        check(request, candidate, no_figures=True)


def test_failed_rows_decide_the_exit_status(cli, random_model, tmp_path):
    write_lines(tmp_path / "ads.csv", ["keywords,max_words", "storm|ferry,9", "storm|ferry,1"])
    command = ["generate", "ads.csv", "--model", random_model()]
    status, _, err = cli(*command, "--out", "out.jsonl")
    assert status == 3 and "1 of 2 rows failed" in err
    assert [row["error_code"] for row in read_jsonl(tmp_path / "out.jsonl")] == [None, "unsatisfiable"]
    status, out, _ = cli(*command, "--max-error-rate", 0.5)
    assert (status, out) == (0, (tmp_path / "out.jsonl").read_text())


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.tsv", "out.parquet", "out"])
def test_every_output_can_be_evaluated(cli, random_model, tmp_path, out):
    write_lines(tmp_path / "ads.csv", ["keywords,avoid,reference", "=storm|sea / ferry,a|the,A storm hit the ferry."])
    assert cli("generate", "ads.csv", "--model", random_model(), "--out", out).status == 0
    [result] = json.loads(cli("evaluate", out, "--json", "--language-model", "none").out)["systems"]
    assert result["metrics"]["satisfaction"] == 100 and "bleu_2" in result["metrics"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "give either keywords"),
        (["generate", "-k", "a", "--model", "./absent"], "./absent: no such folder"),
        (["generate", "-k", "a", "--method", "stagd"], "Did you mean 'staged'"),
        (["generate", "-k", "a", "--beam", "0"], "beam"),
        (["generate", "--kewyord", "a"], "No such option"),
        (["evaluate", "absent.jsonl"], "absent.jsonl: no such file"),
        (["run", "laptop-scratch", "--out", "x"], "no corpus is named"),
        (["train", "--data", ".", "--out", "x"], "no manifest.json"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err


@pytest.mark.engines
@pytest.mark.parametrize("generates", [False, True])
def test_no_engine_is_imported_that_is_not_needed(random_model, generates):
    arguments = ["generate", "-k", "owl", "--model", random_model()] if generates else ["--help"]
    barred = {"ray", "apache_beam", "mlflow"} | (set() if generates else {"torch", "pyarrow", "pydantic"})
    code = (
        f"import sys, keystitch.__main__ as m; sys.exit(m.run({arguments}) or list({barred} & set(sys.modules)) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
