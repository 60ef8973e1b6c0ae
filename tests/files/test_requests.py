import gzip
import io
import json
import sys

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keystitch import UsageError
from keystitch.errors import RowError
from keystitch.files.requests import Columns, read_rows

EXPECTED = [("007", (("café",), ("New York",))), ("8", (("1,200",), ("2024",)))]
ROWS = [{"id": "007", "keywords": ["café", "New York"]}, {"id": 8, "keywords": ["1,200", 2024]}]
CSV = 'id,keywords\n007,"café, New York"\n8,"1,200, 2024"\n'
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def rows(tmp_path):
    def read(name, content=None, *assignments, keywords=(), **options):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows([str(tmp_path / name)], Columns.from_options(assignments, keywords, **options)))

    return read


def parsed(rows):
    return [(row.request().id, row.request().keywords) for row in rows]


def words(rows):
    return [[choices[0] for choices in keywords] for _, keywords in parsed(rows)]


SAVED = {
    "clean.csv": CSV,
    "marked.csv": CSV.encode("utf-8-sig"),
    "wide.csv": CSV.encode("utf-16"),
    "wide-unmarked.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "semicolons.csv": "ID;Keywords\n007;café|New York\n;\n\n8;1,200|2024\n",
    "excel-hint.csv": "sep=;\nid;keywords\n007;café, New York\n8;1,200|2024\n",
    "titled.csv": "Keywords,\nSpring campaign,\n,\n" + CSV,
    "spaced.csv": ' id , keywords \n 007 , " café ;  New York " \n8,"1,200;2024;"\n',
    "columns.tsv": "id\tKeyword 1\tkeyword_2\tKW3\n007\tcafé\tNew York\t\n8\t1,200\t\t2024\n",
    "data-frame.csv": "id,keywords\n007,\"['café', 'New York']\"\n8,\"['1,200', '2024']\"\n",
    "table.txt": CSV,
    "clean.jsonl": JSON_LINES,
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": JSON_LINES,
    "unnamed": JSON_LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(rows, name):
    assert parsed(rows(name, SAVED[name])) == EXPECTED


def test_parquet(rows, tmp_path):
    table = pa.table({"Id": ["007", "8"], "keywords": [["café", "New York"], ["1,200", "2024"]]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert parsed(rows("a.parquet")) == EXPECTED


def test_xlsx(rows, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in (["Spring"], [], ["ID", "Keyword 1", "Keyword 2"], [7, "café", "New York "], [], [8, "1,200", 2024.0]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert parsed(rows("a.xlsx")) == EXPECTED


def test_plain_text_splits_at_tabs_then_commas_then_spaces(rows):
    found = rows("a.txt", "Paris, Texas\tfilm\nNew York, 1,200\n\n storm  ferry \n1,200 jobs\nswim / swam lake")
    assert words(found)[:4] == [["Paris, Texas", "film"], ["New York", "1,200"], ["storm", "ferry"], ["1,200", "jobs"]]
    assert parsed(found)[4] == ("4", (("swim", "swam"), ("lake",)))


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV.encode())))
    assert parsed(read_rows(["-"], Columns())) == EXPECTED


def test_numbers_stay_as_typed(rows):
    assert words(rows("a.jsonl", '{"keywords": [3.50, 10]}')) == [["3.50", "10"]]


def test_naming_and_unmapping_columns(rows):
    content = "sku,brand,item,source,text,limit\nA1,Acme,rain boots,web,old,9\n"
    [row] = rows("a.csv", content, "id=sku", "source=", "max_words=limit", keywords=["item", "brand"])
    assert parsed([row]) == [("A1", (("rain boots",), ("Acme",)))]
    assert (row.request().max_words, row.extra) == (9, {"input_source": "web", "input_text": "old"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "sku,title\n1,Boots\n", r"line 1: no keywords column \(found: sku, title\).*--keywords-column"),
        ("a.csv", "keyword\nowl\n", "unknown field 'keyword'. Did you mean 'keywords'"),
        ("a.csv", "keywords,Avoids\nowl,barn\n", "Did you mean 'avoid'"),
        ("a.csv", "keywords,Keywords\na,b\n", "two columns are called 'Keywords'"),
        ("a.csv", 'id,keywords\n1,"owl\n2,barn\n', "line 2: a quote opens here"),
        ("a.csv", "keywords\nпривет\n".encode("cp1251"), "line 2: neither UTF-8.*--encoding"),
        ("a.json", '[\n{"keywords": ["a"]},\n{"keywords": }]', "line 3: not valid JSON"),
        ("a.txt.gz", gzip.compress(b"owl barn\n" * 99)[:-9], "cut off"),
        ("a.txt", bytes(range(256)) * 4 + bytes(50), "not a text file"),
        ("a.xlsx", b"PK\3\4 broken", "not a readable xlsx"),
        ("a.parquet", b"PAR1 broken", "not a readable Parquet"),
    ],
)
def test_an_unreadable_file_names_the_cause(rows, name, content, message):
    with pytest.raises(UsageError, match=message):
        rows(name, content)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[1, 2]", "not a JSON object"),
        ('{"keyword": ["a"]}', "unknown field 'keyword'"),
        ('{"keywords": [true]}', "keywords must be text"),
        ('{"keywords": ["\\ud800"]}', "surrogate"),
        ('{"keywords": ["a"], "min_words": 1.5}', "whole number"),
        pytest.param('{"keywords": ' + "[" * 100_000, "nested more than 20 deep", id="deep"),
        pytest.param('{"keywords": ["' + "a" * 1_000_001 + '"]}', "longer than 1,000,000 bytes", id="long"),
    ],
)
def test_a_malformed_row_names_its_line_and_spares_the_rest(rows, line, message):
    first, bad, last = rows("a.jsonl", f'{{"keywords": ["a"]}}\n{line}\n{{"keywords": ["b"]}}\n')
    assert words([first, last]) == [["a"], ["b"]]
    with pytest.raises(RowError, match=f"a.jsonl, line 2: .*{message}"):
        bad.request()


def test_a_row_with_too_many_cells_is_not_guessed_at(rows):
    [row] = rows("a.csv", "id,keywords\n1,owl,barn\n")
    with pytest.raises(RowError, match="line 2: 3 cells under 2 columns"):
        row.request()
