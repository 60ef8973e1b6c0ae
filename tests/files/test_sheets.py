import datetime
import io
import zipfile

import openpyxl
import pyarrow as pa
import pytest

from keystitch import UsageError
from keystitch.files import outputs, sheets
from keystitch.files.requests import Columns
from keystitch.inference.bulk.scan import scan_requests
from support.corpora import write_jsonl


def written(rows):
    file = io.BytesIO()
    outputs.write_rows(file, ".xlsx", [{"spans": None, "error": None} | row for row in rows], [*rows[0]], pa.schema([]))
    return file


def bold_parts(cell):
    if isinstance(cell.value, str):
        return [cell.value] * cell.font.b
    return [part.text for part in cell.value if not isinstance(part, str) and part.font.b]


def test_a_workbook_comes_back_with_its_texts(cli, tmp_path, random_model):
    book, day = openpyxl.Workbook(), datetime.datetime(2026, 5, 1)
    for row in (["sku", "keywords", "max_words", "share", "day"], ["007", "storm|ferry", 6, 0.2, day], ["8", "a|b", 1]):
        book.active.append(row)
    book.active["D2"].number_format = "0%"
    book.save(tmp_path / "ads.xlsx")
    command = ["generate", "ads.xlsx", "--model", random_model(), "--out", "texts.xlsx"]
    assert cli(*command).status == 3
    names, *rows = openpyxl.load_workbook(tmp_path / "texts.xlsx", rich_text=True).active
    good, failed = ({name.value: cell for name, cell in zip(names, row, strict=True)} for row in rows)
    assert [good[name].value for name in ("sku", "keywords", "share", "day")] == ["007", "storm, ferry", 0.2, day]
    assert good["share"].number_format == "0%" and bold_parts(good["text"]) == ["storm", "ferry"]
    assert (failed["text"].value, failed["error_code"].value) == (None, "unsatisfiable")
    assert all(cell.fill.patternType for cell in failed.values()) and not good["text"].fill.patternType
    assert "up to date" in cli(*command).err
    assert "1 of 2 texts keep their constraints" in cli("check", "texts.xlsx").out


def test_keywords_are_bold_wherever_they_stand():
    rows = [("😀 ferry, storm", [[9, 14], [2, 7]]), ("storm", [[0, 5]]), ("A <b>&", [None, [2, 6]])]
    file = written([{"text": text, "spans": spans} for text, spans in rows])
    cells = [cell for [cell] in openpyxl.load_workbook(file, rich_text=True).active.iter_rows(2)]
    assert [str(cell.value) for cell in cells] == [text for text, _ in rows]
    assert list(map(bold_parts, cells)) == [["ferry", "storm"], ["storm"], ["<b>&"]]


@pytest.mark.parametrize("text", ["=1+1", "{=A1}", "+1", "@SUM(A1)", "#N/A", "https://a.example", "<r><f>1</f></r>"])
def test_text_stays_text(text):
    file = written([{text: text, "keywords": [text], "text": text}])
    cells = [cell for row in openpyxl.load_workbook(file).active for cell in row]
    assert [cell.value for cell in cells] == [text, "keywords", "text", text, text, text]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}
    assert b"<f>" not in zipfile.ZipFile(file).read("xl/worksheets/sheet1.xml")


def test_what_excel_would_change_is_written_as_text():
    moment = datetime.datetime(2026, 5, 1, tzinfo=datetime.UTC)
    row = {"long": 12345678901234567890, "moment": moment, "sold": True, "text": "a\x07 b", "spans": [[3, 4]]}
    [cells] = openpyxl.load_workbook(written([row])).active.iter_rows(2, values_only=True)
    assert cells == ("12345678901234567890", "2026-05-01T00:00:00+00:00", True, "a_x0007_ b")


def test_what_a_sheet_cannot_hold_is_refused_before_any_work(tmp_path, monkeypatch):
    def scan(*notes):
        path = write_jsonl(tmp_path / "a.jsonl", [{"keywords": ["a"], "note": note} for note in notes])
        return scan_requests([path], Columns(), io.BytesIO(), "texts.xlsx").rows

    monkeypatch.setattr(sheets, "MAX_ROWS", 3)
    assert scan("a" * 32_767, "b") == 2
    with pytest.raises(UsageError, match="line 1, note: an xlsx cell holds 32,767 characters"):
        scan("😀" * 20_000)
    with pytest.raises(UsageError, match="line 3: an xlsx sheet holds 2 rows"):
        scan("a", "b", "c")
