import json
import subprocess
import sys

import pytest

from keystitch.evaluation.systems import read_system
from support.checker import check
from support.corpora import read_jsonl, write_jsonl, write_lines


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


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.tsv", "out.xlsx", "out.parquet", "out"])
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


def test_a_sample_writes_nothing_and_projects_the_time(cli, tmp_path, random_model):
    requests = write_lines(tmp_path / "requests.txt", [f"storm {number}" for number in range(100)])
    status, out, err = cli(
        "generate", requests, "--model", random_model(), "--out", "out", "--sample", 4, "--actors", 8
    )
    assert status == 0 and [json.loads(line)["id"] for line in out.splitlines()] == ["12", "37", "62", "87"]
    assert "4 rows tried, 0 failed. All 100 would take about" in err and "on 8 cores" in err
    assert not (tmp_path / "out").exists()


def test_a_sample_shows_how_the_first_rows_were_read(cli, tmp_path, random_model):
    rows = ["sku,keywords,avoid,max_words", "A1,\"['storm' 'New York']\",NA,9", "A2,swim / swam,,many"]
    err = cli("generate", write_lines(tmp_path / "ads.csv", rows), "--model", random_model(), "--sample", 1).err
    assert 'line 2 is read as\n  id: "0"\n  keywords: ["storm", "New York"]\n  avoid: ["NA"]\n  max_words: 9\n' in err
    assert 'keywords: [["swim", "swam"]]\n  error: max_words must be a whole number' in err
    assert err.count("other columns: sku") == 2


@pytest.mark.parametrize("out", ["out", "out.jsonl", "out.csv", "out.xlsx"])
def test_a_retry_redoes_only_the_failed_rows(cli, tmp_path, random_model, out):
    def generate(rows, *options):
        requests = write_jsonl(tmp_path / "requests.jsonl", rows)
        return cli("generate", requests, "--model", random_model(), "--out", out, "--shard-rows", 3, *options)

    def texts():
        return [answer.text for answer in read_system(str(tmp_path / out)).answers]

    rows = [{"keywords": ["storm", f"ferry{number}"], "max_words": 1 if number in (1, 7) else 9} for number in range(8)]
    assert "no job has written there" in generate(rows, "--retry-failed").err
    assert generate(rows).status == 3
    before = texts()
    assert "same rows" in generate(rows[1:], "--retry-failed").err
    assert "line 3: has changed" in generate([*rows[:2], {"keywords": ["x"]}, *rows[3:]], "--retry-failed").err
    assert texts() == before
    for mended, status in ((1, 3), (7, 0)):
        rows[mended]["max_words"] = 5
        assert generate(rows, "--retry-failed", "--temperature", 2).status == status
    assert [number for number, (old, new) in enumerate(zip(before, texts(), strict=True)) if old != new] == [1, 7]
    assert all(texts()) and len(read_system(str(tmp_path / out)).summary["job"]["earlier"]) == 2
    assert "up to date" in generate(rows, "--retry-failed").err
