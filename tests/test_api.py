import subprocess
import sys

import pytest

import keystitch
from support.corpora import TINY, sentences, write_jsonl, write_lines

SETTINGS = TINY | {"tracking": {"enabled": False}}


def test_the_stages_chain_in_python(tmp_path):
    write_lines(tmp_path / "a.txt", sentences(60))
    data = keystitch.prepare(tmp_path / "a.txt", tmp_path / "data", **SETTINGS)
    model = keystitch.train(data, tmp_path / "model", **SETTINGS)
    assert (data.manifest["kept"], model.description["training"]["steps"]) == (60, 6)
    assert keystitch.train(tmp_path / "data", tmp_path / "model", **SETTINGS) == model

    rows = keystitch.Generator.load(model.folder).generate([["storm"], ["ferry"]])
    output = write_jsonl(tmp_path / "out.jsonl", rows)
    scores = keystitch.evaluate(output, report=tmp_path / "report.html", **SETTINGS)
    assert (
        scores["systems"][0]["metrics"]["satisfaction"] == 100 and "Satisfied" in (tmp_path / "report.html").read_text()
    )


def test_a_run_reports_the_text_that_it_lost(tmp_path):
    write_lines(tmp_path / "a.txt", [*sentences(60), *["word " * 200] * 20])
    outcome = keystitch.run(
        "laptop-scratch",
        tmp_path / "run",
        corpus=tmp_path / "a.txt",
        **SETTINGS | {"prepare": TINY["prepare"] | {"min_words": 4}},
    )
    page = (tmp_path / "run/report.html").read_text()
    assert outcome.summaries[0]["rows"] == 8
    assert "20 of 80 texts were left out (20 too_long)" in page and "prepare.train asks for 50,000" in page


def test_a_misspelt_setting_is_refused(tmp_path):
    with pytest.raises(keystitch.UsageError, match="Did you mean 'max_steps'"):
        keystitch.retrain("laptop", tmp_path, train={"max_step": 1})


@pytest.mark.engines
def test_help_imports_no_stage_and_a_stage_imports_no_engine_until_it_runs():
    code = (
        "import sys, keystitch.commands.app; assert not {'keystitch.api', 'pyarrow'} & set(sys.modules); "
        "keystitch.prepare; assert not {'torch', 'ray', 'apache_beam', 'mlflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
