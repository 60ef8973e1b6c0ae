import csv
import io
import json

import pytest

from keystitch.files.requests import Columns
from keystitch.inference.bulk.scan import scan_requests

HEADER = ["sku", "Title", "image", "source", "max_words", "image", "", "Text", "avoids"]
CELLS = ["A1", "storm", "a.jpg", "web", "3", "b.jpg", "x", "old", "storm"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_users_columns_come_through_as_they_were(cli, random_model, tmp_path, encoding):
    (tmp_path / "shop.csv").write_text(f"{','.join(HEADER)}\n{','.join(CELLS)}\n", encoding=encoding)
    options = ["--keywords-column", "Title", "--column", "pass=source", "--column", "pass=avoids"]
    assert cli("generate", "shop.csv", *options, "--model", random_model(), "--out", "out.csv").status == 0
    written = (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert written.startswith("\ufeff") == (encoding == "utf-8-sig")
    header, cells = csv.reader(io.StringIO(written.lstrip("\ufeff")))
    assert (header[: len(HEADER)], cells[: len(CELLS)]) == (HEADER, CELLS)
    assert cli("check", "out.csv").status == 0
    scores = json.loads(cli("evaluate", "out.csv", "--json", "--language-model", "none").out)["systems"][0]["metrics"]
    assert scores["satisfaction"] == 100


def test_a_stored_job_keeps_the_columns_that_it_was_started_with(tmp_path):
    (path := tmp_path / "shop.csv").write_text("sku,Title,source,limit\nA1,storm,web,60\n")
    columns, stored = Columns.from_options(["source=", "max_chars=limit"], ["Title"]), "f3416975dd535834"
    resumed = scan_requests([str(path)], columns, io.BytesIO(), resumed=stored)
    assert (resumed.fingerprint, resumed.passed.names) == (stored, ["sku", "input_source"])
    other = scan_requests([str(path)], columns, io.BytesIO(), resumed="another")
    assert other.passed.names == ["sku", "Title", "source", "limit"]
