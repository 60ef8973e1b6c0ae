import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.catalogues import asked, change_csv, read_csv, varied, write_csv
from support.stand_in import serving

RECIPE = """
decode: {grounded: false}
fields:
  SEO Title: {instruction: Write a title., source: "{Body (HTML)}", keywords: ["{Title}"], form: phrase, max_chars: 90}
  SEO Description: {instruction: "Go on from: {SEO Title}", keywords: ["{Title}"]}
"""
SHOPIFY = (
    "Handle,Title,Body (HTML),SEO Title,SEO Description,Variant SKU,Image Src\r\n"
    'hat,Hat,"<p>Ribbed &amp; warm.</p>\n<ul><li>Wool</li></ul>",,,007,a.jpg\r\n'
    "hat,,,,,008,b.jpg\r\n"
    "hat,,,,,,c.jpg\r\n"
    'scarf,Scarf,<p>Long.</p>,"My own Scarf",, =1+1 ,d.jpg\r\n'
    "sock,Sock,<p>Thick.</p>,,,009,e.jpg"
)
MAGENTO = Path(__file__).parents[4] / "shared/data/shop/magento-apparel.csv.xz"


@pytest.fixture
def shop(cli, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    Path("recipe.yaml").write_text(RECIPE)
    Path("in.csv").write_bytes(SHOPIFY.encode())
    with serving(varied, "plain") as server:

        def run(*options, source="in.csv", out="out.csv", recipe="recipe.yaml", status=0):
            job = ["--server", server.url, "--model", "tiny", "--recipe", recipe, *(["--out", out] if out else [])]
            result = cli("generate", source, *job, *options)
            assert result.status == status, result.err
            return result

        server.run = run
        yield server


def sheet(name="out.review.csv"):
    return {(row["id"], row["field"]): row for row in read_csv(name)}


def without_new_texts(content, encoding="utf-8"):
    for row in sheet().values():
        for form in (f'"{row["text"]}"', row["text"]) if row["method"] != "input" else ():
            content = content.replace(form.encode(encoding), b"")
    return content


def test_an_export_comes_back_with_only_its_fields_filled(shop, cli):
    result = shop.run()
    assert "5 rows, 6 texts, 0 failed" in result.out and "2 of 5 rows are variants" in result.err
    assert without_new_texts(Path("out.csv").read_bytes()) == SHOPIFY.encode()
    hat, _, _, scarf, _ = read_csv("out.csv")
    prompts = [call["messages"][-1]["content"] for call in shop.calls]
    assert any("Ribbed & warm.\nWool" in one for one in prompts) and scarf["SEO Title"] == "My own Scarf"
    assert all(any(f"Go on from: {row['SEO Title']}" in one for one in prompts) for row in (hat, scarf))
    assert asked(shop) == ["Hat", "Hat", "Scarf", "Sock", "Sock"] and "up to date" in shop.run().err
    assert cli("check", "out.csv", "--recipe", "recipe.yaml").out == "6 of 6 texts keep their constraints\n"
    assert "--recipe" in cli("check", "out.csv").err


@pytest.mark.parametrize(
    ("encoding", "delimiter", "end"), [("cp1252", ";", "\r\n"), ("utf-8-sig", ",", "\r"), ("utf-16", "\t", "\n")]
)
def test_the_encoding_the_separator_and_the_line_ends_stay(shop, encoding, delimiter, end):
    lines = ["Spring export", "", "Title|Body (HTML)|SEO Title|SEO Description", "Café|Crème brûlée façon élégante||"]
    content = (end.join(lines).replace("|", delimiter) + end).encode(encoding)
    Path("in.csv").write_bytes(content)
    shop.write = lambda *call: varied(*call).replace(",", " ≤" if call[2]["temperature"] == 0 else "")
    shop.run()
    assert (
        without_new_texts(Path("out.csv").read_bytes(), encoding.replace("16", "16-le").removesuffix("-sig")) == content
    )
    assert [("Café" in row["text"], "≤" in row["text"]) for row in sheet().values()] == [
        (True, encoding != "cp1252")
    ] * 2


EXPORTS = {
    "woo.csv": '\ufeffID,Type,SKU,Name,Description,Parent\n1,variable,t,Tee,"A\\, b",\n2,variation,t-s,"Tee - S",,t\n',
    "magento.csv": "sku,store_view_code,name,description,meta_title,configurable_variations\n"
    'T-S,,Tee-S,Soft.,,\nT,,Tee,Soft.,,"sku=T-S,size=S"\nT,de,,Weich.,,\n',
    "feed.txt": 'id\ttitle\timage\timage\tdescription\nA1\tTee\ta.jpg\tb.jpg\t"Slim" fit, 12" long\n',
}


@pytest.mark.parametrize("name", EXPORTS)
def test_the_shipped_recipe_fills_each_shops_products_and_no_variant(shop, name):
    Path(name).write_text(EXPORTS[name])
    shop.write = lambda *call: (
        varied(*call).replace(",", "")[:50]
        if "title" in str(call[2]["messages"][-1])
        else varied(*call)[:-1] + " all year round, indoors and out."
    )
    shop.run("--no-grounded", source=name, out=(out := f"out{name[-4:]}"), recipe="seo")
    assert set(asked(shop)) == {"Tee"} and len(sheet()) == 2
    for before, after in zip(EXPORTS[name].splitlines(), Path(out).read_text().splitlines(), strict=True):
        assert without_new_texts(after.encode()).decode().startswith(before)


def test_a_real_export_has_texts_only_for_its_products(shop):
    if not MAGENTO.exists():
        pytest.skip("needs the shared data")
    lines = shop.run("--update", "--dry-run", source=MAGENTO, recipe="seo").out.splitlines()
    assert len(lines) == 2 * 147 and lines[0] == "MH01, meta_title: new"


def test_the_next_export_has_our_texts_and_the_shops_own_changes(shop):
    shop.run()
    change_csv("out.review.csv", {("hat", "SEO Description"): {"review": "approved"}}, ("id", "field"))
    rows, before, _ = read_csv("out.csv"), sheet(), asked(shop)
    rows[0]["Body (HTML)"], rows[4]["SEO Description"] = "<p>Now in silk.</p>", "The shop's Sock."
    write_csv("in.csv", rows)
    assert "--update" in shop.run(status=2).err
    for expected in (["Hat"], []):  # the second export still has the older title
        shop.run("--update")
        hat, *_, sock = read_csv("out.csv")
        assert asked(shop) == expected and hat["SEO Title"] != rows[0]["SEO Title"]
        assert (hat["SEO Description"], sock["SEO Description"]) == (rows[0]["SEO Description"], "The shop's Sock.")
    assert sheet()["hat", "SEO Description"]["warning"] == "its row has changed"
    assert sheet()["sock", "SEO Title"] == before["sock", "SEO Title"]


def test_edits_count_in_the_sheet_and_in_the_filled_file(shop):
    shop.run()
    change_csv("out.review.csv", {("scarf", "SEO Title"): {"review": "rejected"}}, ("id", "field"))
    change_csv("out.csv", {"sock": {"SEO Description": "My Sock."}}, "Handle")
    asked(shop)
    for expected in (["Scarf", "Scarf"], []):
        shop.run("--update")
        *_, scarf, sock = read_csv("out.csv")
        assert asked(shop) == expected and scarf["SEO Title"].startswith("The Scarf")
        assert sock["SEO Description"] == sheet()["sock", "SEO Description"]["text"] == "My Sock."


def test_a_failed_field_loses_no_other(shop):
    Path("recipe.yaml").write_text(RECIPE + '  Tip: {keywords: ["{Title}"]}\n')
    shop.write = lambda words, *call: (
        "No." if "Write a title" in str(call[1]) and "Hat" in words else varied(words, *call)
    )
    assert "1 failed" in shop.run("--set", "server.calls_per_row=1", status=3).out
    hat = read_csv("out.csv")[0]
    assert (hat["SEO Title"], hat["SEO Description"]) == ("", "") and "Hat" in hat["Tip"]
    assert "needs SEO Title" in sheet()["hat", "SEO Description"]["error"]
    shop.write, _ = varied, asked(shop)
    shop.run("--update")
    assert asked(shop) == ["Hat", "Hat"] and all(row["text"] for row in sheet().values())


def test_a_count_gives_texts_that_differ_and_check_holds_a_sheet_to_that(shop, cli):
    Path("recipe.yaml").write_text('fields: {Bullet: {keywords: ["{Title}"], count: 3, max_words: 12}}')
    shop.write = lambda words, *call: varied(words, *call) if "too much like" in str(call[1]) else f"A {words[0]}."
    shop.run()
    rows = read_csv("out.csv")
    assert len({rows[0][f"Bullet {number}"] for number in (1, 2, 3)}) == 3 and not rows[1]["Bullet 1"]
    rows[0]["Bullet 3"], rows[3]["Bullet 2"] = "a Hat", "Nothing."
    write_csv("theirs.csv", rows)
    status, out, _ = cli("check", "theirs.csv", "--recipe", "recipe.yaml", "--json")
    broken = [
        (one["id"], one["field"], fault["rule"])
        for one in map(json.loads, out.splitlines())
        for fault in one["violations"]
    ]
    assert status == 3 and broken == [("hat", "Bullet 3", "differs"), ("scarf", "Bullet 2", "keywords")]


@pytest.mark.parametrize(("filled", "written"), [("revise", ["Scarf"]), ("replace", ["Hat", "Scarf", "Sock"])])
def test_a_filled_cell_is_changed_only_when_asked_and_then_only_once(shop, filled, written):
    field = {"instruction": "Describe.", "source": "{Body (HTML)}", "avoid": ["long"], "filled": filled}
    Path("recipe.yaml").write_text(
        json.dumps({"fields": {"Body (HTML)": field | {"grounded": False, "keywords": ["{Title}"]}}})
    )
    write_csv(
        "in.csv",
        [
            {"Handle": name, "Title": name, "Body (HTML)": f"<p>A <b>{word}</b> {name}.</p>"}
            for name, word in (("Hat", "warm"), ("Scarf", "long"), ("Sock", "thick"))
        ],
    )
    shop.write = lambda *call: varied(*call).replace(" for ", " & < 1 kg for ")
    shop.run()
    rows = read_csv("out.csv")
    assert asked(shop) == written == [row["Title"] for row in rows if "&amp; &lt; 1 kg" in row["Body (HTML)"]]
    assert all("<b>" in row["Body (HTML)"] for row in rows if row["Title"] not in written)
    write_csv("in.csv", rows)
    shop.run("--update")
    assert not asked(shop) and read_csv("out.csv") == rows


def test_other_formats_keep_their_columns_and_types(shop):
    table = pa.table({"row": pa.array([7], pa.int16()), "Title": ["Hat"], "Body (HTML)": ["Warm."], "error": ["none"]})
    pq.write_table(table, "in.parquet")
    shop.run(source="in.parquet", out="out.parquet")
    filled = pq.read_table("out.parquet")
    assert filled.drop_columns(["SEO Title", "SEO Description"]).equals(table)
    shop.run(source="in.parquet", out="book.xlsx")
    header, row = openpyxl.load_workbook("book.xlsx").active.values
    assert dict(zip(header, row, strict=True)) == filled.to_pylist()[0]


def test_a_sample_and_the_prompts_are_shown_without_an_output(shop):
    assert "Go on from: [SEO Title]" in shop.run("--show-prompt", out=None).out and not shop.calls
    result = shop.run("--sample", 1, out=None)
    assert [json.loads(line)["field"] for line in result.out.splitlines()] == ["SEO Title", "SEO Description"]
    assert "All 6 would take" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "fields.Tip={instruction: '{Colour}'}"], "needs a column or earlier field 'Colour'"),
        (["--set", "fields.Tip={source: '{Title}'}"], "needs an instruction or keywords"),
        (["--set", "fields.Tip={instruction: Go., max_chars: few}"], "max_chars must be a whole number"),
        (["--template", "{Title}"], "--template is for a job with one text a row"),
        (["--out", "folder"], "Name a file"),
        (["--out", "in.csv"], "is an input"),
    ],
)
def test_a_mistake_stops_the_job_before_any_call(shop, options, message):
    assert message in shop.run(*options, status=2).err and not shop.calls
