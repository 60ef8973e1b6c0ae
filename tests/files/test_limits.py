"""Small files that stand for gigabytes. They are read by a process that would be killed before it could expand one."""

import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.corpora import read_jsonl, write_lines

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
import pyarrow
pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # the default one reserves a gigabyte
from keystitch.errors import UsageError
from keystitch.files.recipes import load_recipe
from keystitch.files.requests import Columns, read_rows
for path in sys.argv[1:]:
    try:
        print(load_recipe(path) if path.endswith(".yaml") else sum(1 for _ in read_rows([path], Columns())))
    except UsageError as error:
        print(error)
"""
SHEET = '<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main">{}</worksheet>'
STRINGS = '<sst xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><si><t>keywords</t></si>{}</sst>'
STRINGS_TYPE = (
    '<Override PartName="/xl/strings.xml" '
    'ContentType="application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"/>'
)


def capped(*paths):
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def workbook(path, texts, cells, reference=""):
    """A sheet with a row for each of `cells`, which are indices into `texts`."""
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path) as empty:
        parts = {name: empty.read(name).decode() for name in empty.namelist()}
    rows = (f'<row{reference * bool(cell + 1)}><c t="s"><v>{cell + 1}</v></c></row>' for cell in (-1, *cells))
    parts["xl/worksheets/sheet1.xml"] = SHEET.format(f'<dimension ref="A1"/><sheetData>{"".join(rows)}</sheetData>')
    parts["xl/strings.xml"] = STRINGS.format("".join(f"<si><t>{text}</t></si>" for text in texts))
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", f"{STRINGS_TYPE}</Types>")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book:
        for name, content in parts.items():
            book.writestr(name, content)
    return path


def parquet(path, column, **options):
    pq.write_table(pa.table({"keywords": column}), path, compression="zstd", store_schema=False, **options)
    return path


@pytest.mark.engines
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_what_expands_to_gigabytes_is_refused(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 5000, pa.int32()), ["a" * 1_000_000])
    aliases = ["a0: &a0 [x, x]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))]
    merges = ["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}" for n in range(12))]
    limits = {
        parquet(tmp_path / "texts.parquet", repeated): "expands to more than 128,000,000 bytes",
        parquet(tmp_path / "list.parquet", pa.ListArray.from_arrays([0, 5000], repeated)): "expands to more than",
        parquet(tmp_path / "rows.parquet", pa.nulls(20_000_000), row_group_size=1 << 25): "expands to more than",
        workbook(tmp_path / "packed.xlsx", ["a" * 20_000_000], [0]): "the limit for its size is 16,000,000",
        workbook(tmp_path / "shared.xlsx", ["a" * 1_000_000], [0] * 5000): "more than 160,000,000 characters",
        workbook(tmp_path / "far.xlsx", ["a"], [0], ' r="2000000000"'): "a sheet may have 1,048,576 rows",
        write_lines(tmp_path / "aliases.yaml", aliases): "aliases expand to more than 200,000 characters",
        write_lines(tmp_path / "merges.yaml", merges): "aliases expand",
        write_lines(tmp_path / "cycle.yaml", ["corpus: &a [*a]"]): "aliases expand",
    }
    for (path, limit), message in zip(limits.items(), capped(*limits), strict=True):
        assert message.startswith(str(path)) and limit in message


@pytest.mark.engines
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_large_files_are_read_under_the_same_cap(tmp_path):
    odd = ["keywords", "a" + " " * 500_000 + "b|c", "['" + r"\'" * 300_000, "a|" + "“b|" * 100_000]
    paths = [
        workbook(tmp_path / "a.xlsx", [f"storm {n}" for n in range(1000)], [*range(1000)] * 200),
        write_lines(tmp_path / "a.csv", odd),
    ]
    assert capped(*paths) == ["200000", "3"]


@pytest.mark.parametrize("depth", [30, 600, 50_000])
def test_a_deeply_nested_cell_is_one_error_row(cli, random_model, tmp_path, depth):
    deep = "[" * depth + "1" + "]" * depth
    rows = ["keywords,avoid,relations", f"{deep},,", f"storm,{deep},", f"storm,,{deep}", "ferry,,"]
    requests = write_lines(tmp_path / "a.csv", rows)
    assert cli("generate", requests, "--model", random_model(), "--out", "out.jsonl", "--max-words", 3).status == 3
    assert [row["error_code"] for row in read_jsonl(tmp_path / "out.jsonl")] == [*["invalid_request"] * 3, None]
