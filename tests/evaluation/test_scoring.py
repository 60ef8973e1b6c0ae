import pytest

from keystitch import UsageError
from keystitch.config.workflow import EvaluateSettings
from keystitch.evaluation import report, scoring
from keystitch.evaluation.systems import read_system
from support.corpora import sentences, write_jsonl, write_lines

SETTINGS = EvaluateSettings(language_model=None, bootstrap_samples=200)


def system(path, change=lambda text: text):
    rows = [{"keywords": text.split()[1:2], "reference": text, "text": change(text)} for text in sentences(40)]
    return read_system(write_jsonl(path, rows), path.stem)


def test_the_paired_bootstrap_tells_real_differences_from_none(tmp_path):
    systems = [
        system(tmp_path / "a.jsonl"),
        system(tmp_path / "same.jsonl"),
        system(tmp_path / "cut.jsonl", lambda t: t[:25]),
    ]
    evaluation = scoring.evaluate(systems, SETTINGS)
    first, same, cut = evaluation["systems"]
    low, high = first["intervals"]["mean_words"]
    assert low < first["metrics"]["mean_words"] == evaluation["references"]["metrics"]["mean_words"] < high
    assert same["differences"]["mean_words"] == [0, 0]
    assert cut["differences"]["bleu_4"][1] < 0
    assert scoring.cell(cut, "bleu_4").endswith("*") and not scoring.cell(same, "bleu_4").endswith("*")


def test_errors_and_false_spans_count_as_failures(tmp_path):
    rows = [
        {"keywords": ["art"], "text": "Fine art.", "spans": [[5, 8]]},
        {"keywords": ["art"], "text": "An artist.", "spans": [[3, 6]]},
        {"keywords": ["art"], "text": None, "error": "no"},
        {"keywords": ["art"], "text": "Fine art.", "avoid": ["fine"]},
    ]
    settings = EvaluateSettings(language_model=str(tmp_path / "absent"))
    [result] = scoring.evaluate([read_system(write_jsonl(tmp_path / "a.jsonl", rows))], settings)["systems"]
    assert (result["metrics"]["satisfaction"], result["metrics"]["keyword_coverage"]) == (25, 50)
    assert "no such folder" in result["skipped"]["perplexity"]
    assert result["skipped"]["bleu_4"] == "no row has a reference"


def test_a_file_that_is_no_output(tmp_path):
    with pytest.raises(UsageError, match="no text column"):
        read_system(write_lines(tmp_path / "a.csv", ["keywords", "owl"]))


def test_the_report_escapes_text_and_needs_no_other_file(tmp_path):
    rows = [
        {"id": '"><img src=x>', "keywords": ["<b>"], "text": "A <b> <script>x</script>", "reference": "<i>"},
        {"keywords": ["owl"], "text": None, "error": "<u>lost</u>"},
    ]
    systems = [read_system(write_jsonl(tmp_path / "a.jsonl", rows), "<h1>$x^$")]
    report.write_report(str(tmp_path / "r.html"), systems, scoring.evaluate(systems, SETTINGS))
    page = (tmp_path / "r.html").read_text()
    assert "A <mark>&lt;b&gt;</mark> &lt;script&gt;" in page and "&lt;u&gt;lost" in page
    assert not [
        tag for tag in ("<script", "<b>", "<i>", "<u>", "<h1>$", "<img src=x", "http:", "https:") if tag in page
    ]
    assert page.count('<img src="data:image/svg+xml') == 1
