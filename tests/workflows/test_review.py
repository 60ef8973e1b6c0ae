import base64
import gzip
import json
import re

import pytest

from keystitch.workflows.review import read_review
from support.corpora import write_jsonl, write_lines
from support.stand_in import serving

FACTS = "Fjell Parka. A grey jacket of nylon with 2 pockets."


def row(text, **more):
    return {"keywords": ["Parka"], "source": FACTS, "text": text, **more}


def failed(attempt, code, error):
    return row(None, rejected_text=attempt, error_code=code, error=error)


@pytest.mark.parametrize(
    ("cells", "status", "found"),
    [
        (row("A lovely grey Parka with 2 pockets."), "passed", {}),
        (row("A grey Parka with 3 pockets."), "doubtful", {"new numbers": ["3"]}),
        (row("A cashmere Parka."), "doubtful", {"new words": ["cashmere"]}),
        (row("A cashmere Parka.", review="approved"), "passed", {}),
        (row("😀 The cheap Parka.", avoid=["cheap"]), "doubtful", {"avoid": ["cheap"]}),
        (row("A Parka.", warning="near-duplicate of 7; 8"), "doubtful", {"near-duplicate": []}),
        (
            row("A Parka; it flies.", warning="claims: the facts do not say 'Parka; it flies'; its row has changed"),
            "doubtful",
            {"claims": ["Parka; it flies"], "its row has changed": []},
        ),
        (
            failed("A Parka, and it's free.", "unsupported_claim", 'the facts do not say "it\'s free"'),
            "failed",
            {"unsupported_claim": ["it's free"]},
        ),
        (failed("A Parka with a", "cut_off", "it did not end"), "failed", {"cut_off": ["a"]}),
        (failed(None, "invalid_request", "bad") | {"max_words": "few"}, "failed", {"invalid_request": []}),
        (failed("A cashmere Parka", "cut_off", "it did not end") | {"text": "A Parka."}, "passed", {}),
    ],
)
def test_a_row_gets_its_status_and_the_spans_of_its_faults(tmp_path, cells, status, found):
    [item] = read_review(write_jsonl(tmp_path / "out.jsonl", [cells])).items
    marked = {one.cause: [item["text"][slice(*span)] for span in one.spans] for one in item["findings"]}
    assert (item["status"], marked, item["facts"]) == (status, found, FACTS)


def test_a_page_that_is_too_small_has_the_failed_rows_first_and_counts_the_rest(tmp_path):
    output = write_jsonl(tmp_path / "out.jsonl", [row("A Parka." if at % 10 < 9 else None) for at in range(40)])
    review = read_review(output, 8)
    failures, others = (
        [int(one["id"]) for one in review.items if one["status"] == kind] for kind in ("failed", "passed")
    )
    assert failures == [9, 19, 29, 39] and len(others) == 4 and others[0] < 10 and others[-1] > 20
    assert (review.rows, review.flagged_left_out, read_review(output, 3).flagged_left_out) == (40, 0, 1)


def items_of(page):
    packed = re.search(r'<script id="rows"[^>]*>([^<]*)', page.read_text())[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))["items"]


@pytest.mark.parametrize("out", ["texts.csv", "texts.xlsx", "texts.delta", "texts"])
def test_a_jobs_page_has_the_facts_of_its_template_and_not_the_users_own_notes(cli, tmp_path, out):
    write_lines(tmp_path / "in.csv", ["id,keywords,name,note", "007,Parka,Fjell,mine"])
    with serving() as server:
        options = ["--server", server.url, "--model", "tiny", "--template", "Describe {name}.", "--no-grounded"]
        assert cli("generate", "in.csv", "--out", out, *options).status == 0
    assert cli("review", out).out.startswith("texts.review.html: 0 failed, 0 doubtful and 1 passed")
    [item] = items_of(tmp_path / "texts.review.html")
    assert (item["id"], item["facts"], item["text"], item["note"]) == ("007", "name: Fjell", "We saw Parka.", "")


def test_the_report_of_one_output_starts_with_its_review(cli, tmp_path):
    write_jsonl(tmp_path / "out.jsonl", [row("A cashmere Parka.")])
    assert cli("evaluate", "out.jsonl", "--report", "r.html", "--language-model", "none").status == 0
    page = (tmp_path / "r.html").read_text()
    assert page.index('id="review"') < page.index("Metrics") and len(items_of(tmp_path / "r.html")) == 1
    assert cli("review", "out.jsonl", "--report", "out.jsonl").status == 2


def test_a_job_with_fields_is_reviewed_text_by_text(cli, tmp_path):
    write_lines(tmp_path / "shop.csv", ["Title,Body", "Boot,<p>Made of <b>felt</b></p>"])
    field = "{keywords: ['{Title}'], source: '{Body}'}"
    write_lines(tmp_path / "shop.yaml", [f"fields: {{Blurb: {field}, Ad: {field}}}"])
    with serving() as server:
        options = ["--recipe=shop.yaml", "--server", server.url, "--model=tiny", "--no-grounded"]
        assert cli("generate", "shop.csv", "--out=filled.csv", *options).status == 0
    found = [(item["field"], item["facts"], item["status"]) for item in read_review("filled.csv").items]
    assert found == [("Blurb", "Made of felt", "passed"), ("Ad", "Made of felt", "passed")]
