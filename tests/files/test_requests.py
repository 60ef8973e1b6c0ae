import bz2
import datetime
import gzip
import io
import json
import lzma
import re
import shlex
import sys

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from keystitch import UsageError, storage
from keystitch.errors import RowError
from keystitch.files import notices
from keystitch.files.examples import read_examples
from keystitch.files.requests import Columns, find_requests, read_rows

EXPECTED = [("007", (("café",), ("New York",))), ("8", (("1,200",), ("2024",)))]
ROWS = [{"id": "007", "keywords": ["café", "New York"]}, {"id": 8, "keywords": ["1,200", 2024]}]
CSV = 'id,keywords\n007,"café, New York"\n8,"1,200, 2024"\n'
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def warnings():
    with notices.sent_to((found := []).append):
        yield found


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
    "reversed.csv": 'keyword10,keyword2,id\nNew York,café,007\n2024,"1,200",8\n',
    "data-frame.csv": "id,keywords\n007,\"['café', 'New York']\"\n8,\"['1,200', '2024']\"\n",
    "table.txt": CSV,
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "coloured.csv": CSV.replace("café", "\x1b[1;32mcafé\x1b[0m").replace("York", "York\0"),
    "clean.jsonl": JSON_LINES,
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "packed.csv.xz": lzma.compress(CSV.encode("utf-16")),
    "packed.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "misnamed.csv.gz": bz2.compress(CSV.encode()),
    "unpacked.csv.gz": CSV,
    "titled.txt": "Spring campaign\nid\tkeywords\n007\tcafé|New York\n8\t1,200|2024\n",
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
    assert (row.request().values.get("max_words"), row.request().source) == (9, None)
    own = {"sku": "A1", "brand": "Acme", "item": "rain boots", "source": "web", "input_text": "old", "limit": "9"}
    assert list(row.extra.items()) == list(own.items())


def test_a_bad_cell_fails_its_own_row(rows):
    good, bad = rows("a.csv", "keywords,min_sentences\ncoffee,3\ntea,2-3\n")
    assert good.request().values.get("min_sentences") == 3
    with pytest.raises(RowError, match="line 3: min_sentences must be a whole number"):
        bad.request()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "keywords,avoid,Avoids\nowl,barn,hay\n"),
        ("a.jsonl", '{"keywords": "mouse"}\n{"keywords": "owl", "avoid": ["barn"], "Avoids": "hay"}'),
    ],
)
def test_a_misspelt_field_stops_the_job_and_the_advice_works(rows, name, content):
    with pytest.raises(UsageError, match="Did you mean 'avoid'") as refusal:
        rows(name, content)
    read, pass_on = (shlex.split(options)[1::2] for options in re.findall("`(.*?)`", str(refusal.value)))
    assert rows(name, None, *read)[-1].request().values.get("avoid", ()) == ("barn", "hay")
    row = rows(name, None, *pass_on)[-1]
    assert (row.request().values.get("avoid", ()), row.extra) == (("barn",), {"Avoids": "hay"})


@pytest.mark.parametrize("option", ["pass=instruction", "instruction="])
def test_a_column_with_a_fields_name_can_be_passed_on(rows, option):
    [row] = rows("a.csv", "keywords,instruction\ntea,Keep dry\n", option)
    assert (row.request().instruction, row.extra) == (None, {"instruction": "Keep dry"})


def test_a_shops_columns_are_not_taken_for_fields(rows):
    names = ["source_url", "order_id", "sku", "max_load", "care_instructions"]
    [row] = rows("a.csv", f"keywords,{','.join(names)}\ntea,a,b,c,d,e\n")
    assert list(row.extra) == names


def test_a_named_column_that_no_record_has_is_refused(rows):
    with pytest.raises(UsageError, match="no column 'bans'"):
        rows("a.jsonl", '{"keywords": ["tea"], "banned": ["cheap"]}', "avoid=bans")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "sku,title\n1,Boots\n", r"line 1: no keywords column \(found: sku, title\).*--keywords-column"),
        ("a.csv", "keywords,keyword\nowl,barn\n", "unknown field 'keyword'. Did you mean 'keywords'"),
        ("a.csv", "keywords,Avoids\nowl,barn\n", "Did you mean 'avoid'"),
        ("a.csv", "keywords,Keywords\na,b\n", "two columns are called 'Keywords'"),
        ("a.csv", 'id,keywords\n1,"owl\n2,barn\n', "line 2: a quote opens here"),
        ("a.json", '{"keywords": {"0": ["owl"], "1": ["barn"]}}', 'orient="records"'),
        ("a.json", '{"columns": ["keywords"], "index": [0], "data": [["owl"]]}', 'orient="records"'),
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
        ('{"keywords": [true]}', "keywords must be text"),
        ('{"keywords": ["\\ud800"]}', "surrogate"),
        ('{"keywords": ["a"], "min_words": 1.5}', "whole number"),
        ('{"keywords": ["a"], "max_chars": "1.000"}', "whole number"),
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


@pytest.mark.parametrize(
    ("encoding", "keywords"),
    [
        ("cp1252", ["crème brûlée", "Zürich"]),
        ("cp1252", ["à", "café"]),
        ("big5", ["今天的天氣很好", "我們的學校"]),
        ("cp932", ["台風の影響", "フェリー"]),
        ("cp1252", ["L’Oréal", "shampoo"]),
        ("cp1252", ["don’t", "£5"]),
        ("cp1250", ["żółta łódź", "ciepły płaszcz"]),
        ("cp1251", ["зима", "пальто"]),
        ("cp1254", ["kış", "yağmur"]),
        ("mac_roman", ["crème brûlée", "Zürich"]),
        ("cp949", ["폭풍", "여객선"]),
        ("gbk", ["暴风雨", "渡轮"]),
    ],
)
def test_a_code_page_is_told(rows, encoding, keywords):
    assert words(rows("a.csv", f"id,keywords\n1,{'|'.join(keywords)}\n".encode(encoding))) == [keywords]


def test_ambiguous_bytes_are_refused_with_their_readings(rows):
    with pytest.raises(UsageError, match=r"could be .*Windows-1250 \(mąka\).*--encoding"):
        rows("a.csv", "keywords\nmąka|chleb\n".encode("cp1250"))
    assert words(rows("a.csv", encoding="cp1250")) == [["mąka", "chleb"]]


@pytest.mark.parametrize(
    ("encoding", "other", "count"), [("utf-8", "cp1252", 1), ("utf-8", "cp1252", 300), ("cp1252", "utf-8", 9)]
)
def test_a_damaged_line_garbles_no_other(rows, encoding, other, count):
    bad, *good = rows("a.csv", "keywords\nnaïve\n".encode(other) + "café|crème\n".encode(encoding) * count)
    assert words(good) == [["café", "crème"]] * count and "the line is not valid" in bad.problem


def test_an_accent_far_into_a_file_decides_its_encoding(rows):
    for encoding in ("utf-8", "cp1252"):
        assert words(rows("a.txt", ("x" * 99 + "\n").encode() * 900 + "café".encode(encoding)))[-1] == ["café"]


def test_a_line_in_another_encoding_is_one_error_row(rows):
    first, bad = rows("a.txt", "café\n".encode() + b"cr\xe8me\n", encoding="utf-8")
    assert words([first]) == [["café"]] and "not valid utf-8" in bad.problem


def test_lists_as_data_frames_print_them(rows):
    [row] = rows("a.csv", "keywords,avoid,reference\n['storm' 'ferry'],['said' 'the'],\"['A storm, a ferry.']\"\n")
    assert words([row]) == [["storm", "ferry"]]
    assert (row.request().values.get("avoid", ()), row.request().references) == (
        ("said", "the"),
        ("A storm, a ferry.",),
    )


def test_floats_for_integers(rows, warnings, tmp_path):
    table = pa.table({"id": [101.0, None], "keyword1": ["sale", "rain"], "keyword2": [2024.0, None]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert parsed(rows("a.parquet")) == [("101", (("sale",), ("2024",))), ("1", (("rain",),))]
    assert words(rows("a.jsonl", '{"keywords": ["Web", 2.0]}')) == [["Web", "2.0"]] and not warnings
    unclear, meant = rows("a.csv", "keyword1,keyword2,max_words\nsale,2024.0,9.0\nWeb,['2.0'],9.0\n")
    assert "'2024.0' may be 2024" in unclear.problem and words([meant]) == [["Web", "2.0"]]
    [row] = rows("a.csv", "year,stars,note\n2024.0,5.0,NaN\n", template="{year}, {stars}{note}")
    assert row.request().instruction == "2024, 5.0"


def test_a_missing_value_is_never_a_keyword(rows):
    [quoted] = rows("a.csv", '"","keyword1","keyword2","max_words"\n"1","storm",NA,NA\n')
    assert words([quoted]) == [["storm"]] and quoted.request().values.get("max_words") is None
    content = "keyword1,keyword2,source,starts_with\nstorm,NaN,N/A,NaN\nNaN,,,\nstorm,NA,,\nstorm,,,None\n"
    good, *unclear = rows("a.csv", content, defaults={"instruction": "Write."})
    assert (words([good]), good.request().source, good.request().starts_with) == ([["storm"]], None, None)
    assert ["missing value" in row.problem for row in unclear] == [True] * 3


def test_decimal_commas(rows):
    *found, unclear = rows("a.csv", "keywords\nFlasche 0,75 l\nKabel, 1,5 m\nKabel,1,5 m\n")
    assert words(found) == [["Flasche 0,75 l"], ["Kabel", "1,5 m"]] and "one number or two" in unclear.problem


def test_an_ad_platforms_report(rows):
    content = '''Keyword,Match type\n[trail shoes],Exact\n"""hiking socks""",Phrase\n+rain +poncho,Broad\n'''
    content += "Total: Account, --\n"
    assert words(rows("a.csv", content)) == [["trail shoes"], ["hiking socks"], ["rain poncho"]]
    placeholder, unclear = rows("a.csv", "keywords\n[NAME]|C++\n[trail shoes]\n")
    assert words([placeholder]) == [["[NAME]", "C++"]] and "exact match" in unclear.problem


@pytest.mark.parametrize("options", [{"template": "Describe {Title}."}, {"defaults": {"instruction": "Write an ad."}}])
def test_a_row_with_nothing_to_write_about_fails(rows, options):
    product, variant = rows(
        "a.csv", "Title,Tags,Colour\nHat,Bath &amp; Body,Grey\n,,Navy\n", keywords=["Tags"], **options
    )
    assert words([product]) == [["Bath & Body"]] and "nothing to write about: the row leaves Tags" in variant.problem


def test_columns_of_one_name_come_through_unless_they_are_used(rows):
    [row] = rows("a.csv", "keywords,image,image\nmat,a.jpg,b.jpg\n")
    assert row.extra == {"image": "a.jpg", "image.1": "b.jpg"}
    with pytest.raises(UsageError, match="two columns are called 'avoid'"):
        rows("a.csv", "keywords,avoid,avoid\nmat,best,cheap\n")


def test_a_merged_cell_holds_for_each_of_its_rows(rows, tmp_path):
    book = openpyxl.Workbook()
    for row in (["keywords", "avoid"], ["sofa", "cheap"], ["desk"], ["lamp"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "a.xlsx")
    assert [row.request().values.get("avoid", ()) for row in rows("a.xlsx")] == [("cheap",), ("cheap",), ()]


@pytest.mark.parametrize("placeholder", [0, ""])
def test_a_formula_without_a_result_fails_its_row(rows, tmp_path, placeholder):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["keywords", "max_chars", "note"])
        sheet.write_column(1, 0, ["sofa", "desk"])
        for cell, result in {"B2": placeholder, "B3": 60, "C3": placeholder}.items():
            sheet.write_formula(cell, "=30*2", value=result)
    unknown, known = rows("a.xlsx")
    assert "max_chars (cell B2) holds a formula" in unknown.problem
    assert (known.request().values.get("max_chars"), known.extra) == (60, {"note": "=30*2"})


def test_a_line_of_text_is_split_as_a_cell_is(rows):
    found = rows("a.txt", '["storm", "ferry"]\nstorm; ferry\nstorm | ferry\n[storm, ferry]\nstorm，ferry\n')
    assert words(found) == [["storm", "ferry"]] * 5


def test_a_row_that_has_the_word_keywords_is_no_header(rows):
    found = rows("a.csv", "keywords\nstorm,ferry\nseo,keywords,ranking\nrain,boots\n")
    assert words(found) == [["storm", "ferry"], ["seo", "keywords", "ranking"], ["rain", "boots"]]


def test_quotes_in_tsv(rows):
    found = rows("a.tsv", 'id\tkeywords\n1\t"Jaws, shark\n2\tstorm\n3\tpizza, 12"\n4\t"rain\nboots"\n')
    assert words(found) == [['"Jaws', "shark"], ["storm"], ["pizza", '12"'], ["rain", "boots"]]


def test_cells_are_read_as_they_show(rows, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["keywords", "share", "max_chars"])
    cells = [(0.2, "0%"), (19.9, '"$"0.00'), (datetime.date(2026, 5, 1), "mmmm d, yyyy"), (0.5, "# ?/?"), ("#N/A", "@")]
    for number, (value, number_format) in enumerate(cells, 2):
        book.active.append([value, value, 1200])
        for cell, own in zip(book.active[number], (number_format, number_format, "#,##0"), strict=True):
            cell.number_format = own
    book.save(tmp_path / "a.xlsx")
    *found, fraction, failed = rows("a.xlsx")
    assert words(found) == [["20%"], ["$19.90"], ["May 1, 2026"]]
    assert (found[0].extra, found[0].request().values.get("max_chars")) == ({"share": 0.2}, 1200)
    assert failed.problem == "keywords holds #N/A, a formula's error"
    assert "the number format '# ?/?', which cannot be read" in fraction.problem


@pytest.mark.parametrize(
    ("column", "cell", "separator", "keywords"),
    [
        ("Tags", "rubber, waterproof", None, ["rubber", "waterproof"]),
        ("seo_keywords", "rubber|waterproof", None, ["rubber", "waterproof"]),
        ("Stichworte", "rubber; waterproof", None, ["rubber", "waterproof"]),
        ("Stichworte", "['rubber', 'waterproof']", None, ["rubber", "waterproof"]),
        ("Stichworte", "rubber, waterproof", ",", ["rubber", "waterproof"]),
        ("city", "Paris, Texas", None, ["Paris, Texas"]),
    ],
)
def test_a_column_of_lists_beside_a_column_of_names(rows, warnings, column, cell, separator, keywords):
    found = rows(
        "a.csv", f'Title,{column}\n"Boot, Red | Acme","{cell}"\n', keywords=["Title", column], separator=separator
    )
    assert words(found) == [["Boot, Red | Acme", *keywords]]
    assert ["--separator" in warning for warning in warnings] == [True] * (column == "city")


@pytest.mark.parametrize("name", ["plan.csv", "plan"])
def test_a_keyword_planners_export(rows, name):
    content = "Keyword Stats 2026-03-02\n1 May 2025 - 30 April 2026\nKeyword\tCurrency\nrain boots\tGBP\n"
    [row] = rows(name, content.encode("utf-16"))
    assert (words([row]), row.extra) == ([["rain boots"]], {"Keyword": "rain boots", "Currency": "GBP"})


def test_a_folder_of_requests_is_read_without_its_clutter(tmp_path, warnings):
    for name in ("a.csv", "README.md", "~$a.xlsx"):
        (tmp_path / name).write_text(CSV)
    assert find_requests([str(tmp_path)]) == [str(tmp_path / "a.csv")]
    assert "skipped README.md, ~$a.xlsx" in warnings[0]


def test_a_bound_may_group_its_thousands(rows):
    found = rows("a.tsv", "keywords\tmax_chars\nowl\t1,200\nowl\t1\xa0200\nowl\t1200.0\n")
    assert [row.request().values.get("max_chars") for row in found] == [1200] * 3


def test_an_empty_file_of_examples_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("keywords,text\n")
    with pytest.raises(UsageError, match="no examples in it"):
        read_examples([str(tmp_path / "a.csv")], Columns(), None)


@pytest.mark.engines
@pytest.mark.parametrize("name", ["windows.csv", "packed.jsonl.gz", "packed.csv.xz", "packed.csv.zst"])
def test_files_in_an_object_store(s3, name):
    storage.write_bytes(path := f"s3://bucket/requests/{name}", SAVED[name])
    assert parsed(read_rows([path], Columns())) == EXPECTED


def test_every_column_that_resembles_a_field_is_named_at_once(rows):
    names = ["avoid_words", "max_characters", "max_sentence", "start_with", "banned_words", "negative_keywords"]
    names += ["max_length", "ends_wth", "instructions"]
    with pytest.raises(UsageError) as refusal:
        rows("a.csv", f"keywords,{','.join(names)}\nstorm\n")
    assert re.findall("pass=(.*?)`", str(refusal.value)) == names
    [row] = rows("a.csv", None, *(f"pass={name}" for name in names))
    assert list(row.extra) == names and not row.problem
