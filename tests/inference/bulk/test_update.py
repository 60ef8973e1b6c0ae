import json
import random
import shutil
import threading
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keystitch import storage
from keystitch.files import decisions
from keystitch.files.records import data_files
from keystitch.files.summaries import read_summary
from support.catalogues import asked, change_csv, read_csv, varied, write_csv
from support.stand_in import serving

NAMES = ["Kettle", "Lamp", "Mug", "Parka", "Rug", "Tent"]
PRODUCTS = [{"id": f"00{number}", "keywords": name, "stock": "4"} for number, name in enumerate(NAMES)]


@pytest.fixture
def shop(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with serving(varied) as server:

        def run(*options, rows=None, out="out.csv", status=0):
            if rows or not Path("in.csv").exists():
                write_csv("in.csv", rows or PRODUCTS)
            job = ["--server", server.url, "--model", "tiny", "--instruction", "Describe it.", "--out", out]
            result = cli("generate", "in.csv", *job, *options)
            assert result.status == status, result.err
            return result

        server.run = run
        yield server


def rows_of(out="out.csv"):
    files = data_files([str(out)])
    return [record.values for path in files for record in decisions.read_output(path, None)]


def texts_of(out="out.csv"):
    return {
        next(name for name in (*NAMES, "Vase") if name in str(row["keywords"])): row["text"] for row in rows_of(out)
    }


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.xlsx", "out.parquet", "out", "out.delta"])
def test_only_new_and_changed_rows_are_written(shop, out):
    shop.run(out=out)
    before, _ = texts_of(out), asked(shop)
    rows = [{**row, "stock": "9"} for row in reversed(PRODUCTS[1:])] + [{"id": "7", "keywords": "Vase"}]
    rows[0]["keywords"] = "Tent, green"
    assert "--update" in shop.run(rows=rows, out=out, status=2).err
    assert "1 new, 1 changed; 4 kept" in shop.run("--update", out=out).err
    after = texts_of(out)
    assert asked(shop) == ["Tent", "Vase"] and "green" in after["Tent"]
    assert list(after) == [*NAMES[:0:-1], "Vase"] and all(after[name] == before[name] for name in NAMES[1:5])
    assert rows_of(out)[1]["stock"] == "9" and read_summary(storage.absolute(out))["update"]["deleted"] == 1
    assert "up to date" in shop.run(out=out).err
    shop.run("--update", out=out)
    assert not asked(shop) and texts_of(out) == after


def test_rows_without_ids_are_known_by_their_content(shop):
    rows = [{"keywords": name} for name in (*NAMES, "Mug")]
    shop.run("--update", rows=rows)
    before = sorted(row["text"] for row in rows_of())
    change_csv("out.csv", {"1": {"review": "approved"}})
    asked(shop)
    shop.run("--update", rows=rows[::-1])
    assert not asked(shop) and sorted(row["text"] for row in rows_of()) == before
    shop.run("--update", "--instruction", "Praise it.")
    assert "Lamp" not in asked(shop) and [row["review"] for row in rows_of()].count("approved") == 1


def test_rows_that_share_an_id_keep_their_own_texts_and_reviews(shop):
    rows = [{"id": "same", "keywords": name} for name in NAMES]
    shop.run(rows=rows)
    before, _ = texts_of(), asked(shop)
    change_csv("out.csv", {'["Rug"]': {"review": "rejected"}}, "keywords")
    shop.run("--update", rows=rows[::-1])
    assert asked(shop) == ["Rug"] and [name for name in NAMES if texts_of()[name] != before[name]] == ["Rug"]


def test_a_new_rule_revises_only_the_texts_that_break_it(shop):
    shop.write = lambda words, prefix, body: f"A {'cheap' if words[0] in NAMES[:3] else 'good'} {words[0]}."
    shop.run()
    change_csv("out.csv", {"000": {"review": "Approved"}})
    shop.write, _ = lambda words, *rest: f"A fair {words[0]}.", asked(shop)
    listed = shop.run("--update", "--avoid", "cheap", "--dry-run").out
    assert [line[:16] for line in listed.splitlines()] == ["001, text: avoid", "002, text: avoid"] and not shop.calls
    result = shop.run("--update", "--avoid", "cheap")
    assert "2 to revise (avoid 2); 4 kept" in result.err and "000: kept, but avoid" in result.err
    assert "A cheap Mug." in json.dumps(shop.calls) and asked(shop) == ["Lamp", "Mug"]
    assert [row["text"].split()[1] for row in rows_of()] == ["cheap", "fair", "fair", "good", "good", "good"]
    assert rows_of()[0]["warning"].startswith("avoid") and "1 kept with a warning" in result.out
    change_csv("out.csv", {"000": {"review": ""}})
    shop.run("--update", "--avoid", "cheap")
    assert asked(shop) == ["Kettle"] and not rows_of()[0]["warning"]


def test_a_failed_row_is_tried_again_and_a_failed_revision_keeps_its_draft(shop):
    shop.run()
    before = texts_of()
    shop.run("--update", rows=[{**PRODUCTS[0], "max_chars": "3"}, *PRODUCTS[1:]], status=3)
    assert rows_of()[0]["rejected_text"] == before["Kettle"] and asked(shop)
    assert "1 failed before" in shop.run("--retry-failed", rows=PRODUCTS).err
    assert texts_of() == before and not asked(shop)


def as_excel_saves_it(changes):
    """A German Excel: sorted, with semicolons, in Windows-1252, and without the ids' zeros."""
    rows = [row | changes.get(row["id"], {}) | {"id": int(row["id"])} for row in read_csv("out.csv")]
    write_csv(
        "out.csv", [row | {"score": row["score"].replace(".", ",")} for row in rows[::-1]], "cp1252", delimiter=";"
    )


def test_reviews_survive_excel(shop):
    shop.write = lambda *call: varied(*call).replace("The", "The café’s Łódź")
    shop.run()
    before, _ = texts_of(), asked(shop)
    edit = "=A lamp that I wrote myself."
    as_excel_saves_it(
        {
            "000": {"review": "approved", "By": "Ann"},
            "001": {"text": f"'{edit}"},
            "002": {"review": "rejected", "note": "Say that it is tall"},
            "003": {"text": ""},
        }
    )
    rows = [{**PRODUCTS[0], "source": "It is red."}, *PRODUCTS[1:]]
    assert "1 approved" in shop.run("--update", "--no-grounded", rows=rows).err
    assert "Say that it is tall" in json.dumps(shop.calls) and asked(shop) == ["Mug", "Parka"]
    for _ in range(2):
        kettle, lamp, mug, *_ = rows_of()
        assert [name for name in NAMES if texts_of()[name] != before[name]] == ["Lamp", "Mug", "Parka"]
        assert (kettle["review"], kettle["By"], kettle["warning"]) == ("approved", "Ann", "its row has changed")
        assert lamp["text"] == edit and lamp["warning"].startswith("keywords")
        assert (mug["review"], mug["note"]) == (None, "Say that it is tall")
        shop.run("--update", "--no-grounded")
        assert not asked(shop)


def test_a_workbook_and_a_folder_are_reviewed_in_place(shop):
    shop.run(out="out.xlsx")
    book = openpyxl.load_workbook("out.xlsx")
    book.active.cell(3, [cell.value for cell in book.active[1]].index("review") + 1, "rejected")
    book.save("out.xlsx")
    shop.run(out="out")
    table = pq.read_table(part := "out/part-000000.parquet")
    verdicts = pa.array([None, "rejected", *[None] * 4])
    pq.write_table(table.set_column(table.schema.get_field_index("review"), "review", verdicts), part)
    for out in ("out.xlsx", "out"):
        before, _ = texts_of(out), asked(shop)
        assert "--update" in shop.run(out=out, status=2).err
        shop.run("--update", out=out)
        assert asked(shop) == ["Lamp"] and texts_of(out)["Lamp"] != before["Lamp"]


def test_an_old_copy_brings_its_news_and_undoes_nothing(shop):
    shop.run()
    shutil.copy("out.csv", "monday.csv")
    change_csv("out.csv", {"000": {"review": "approved"}})
    shop.run("--update", rows=[PRODUCTS[0], {**PRODUCTS[1], "keywords": "Lamp, tall"}, *PRODUCTS[2:]])
    tuesday, _ = texts_of(), asked(shop)
    change_csv("monday.csv", {"001": {"review": "rejected"}, "002": {"text": "My Mug."}})
    write_csv("out.csv", read_csv("monday.csv")[:4])
    assert "1 about texts that have since been replaced" in shop.run("--update").err
    assert not asked(shop) and texts_of() == tuesday | {"Mug": "My Mug."} and rows_of()[0]["review"] == "approved"


def test_a_file_of_decisions_counts_once(shop):
    shop.run()
    rows, _ = rows_of(), asked(shop)
    made = [{name: row[name] for name in ("text_id", "id", "text")} for row in rows]
    lines = [made[0] | {"review": "rejected", "note": "Shorter"}, made[1] | {"text": "My Lamp.", "review": "approved"}]
    Path("decisions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for expected in (["Kettle"], []):
        shop.run("--update", "--reviews", "decisions.jsonl")
        assert asked(shop) == expected and (rows_of()[1]["text"], rows_of()[1]["review"]) == ("My Lamp.", "approved")


def test_a_text_comes_back_with_its_row_for_a_week_and_an_edited_one_for_good(shop, monkeypatch):
    monkeypatch.setattr("keystitch.files.ledger._REMEMBERED_ABSENCES", 1)
    shop.run()
    change_csv("out.csv", {"000": {"text": "My Kettle."}})
    shop.run("--update", rows=PRODUCTS[3:])
    assert list(texts_of()) == NAMES[3:] and asked(shop) == NAMES
    shop.run("--update", rows=PRODUCTS[2:])
    shop.run("--update", rows=PRODUCTS)
    assert texts_of()["Kettle"] == "My Kettle." and asked(shop) == ["Lamp"]


def test_the_users_own_note_and_review_stay_theirs(shop):
    shop.run(rows=[row | {"Review": "rejected", "note": "fragile"} for row in PRODUCTS])
    change_csv("out.csv", {"002": {"text_review": "rejected"}})
    asked(shop)
    shop.run("--update")
    assert asked(shop) == ["Mug"] and {(row["Review"], row["note"]) for row in rows_of()} == {("rejected", "fragile")}


def test_what_cannot_be_understood_changes_nothing(shop):
    Path("mine.csv").write_text("name,text\nKettle,My own.\n")
    assert "no output of keystitch" in shop.run("--update", out="mine.csv", status=2).err
    shop.run(out="mine.csv", status=2)
    shop.run()
    change_csv("out.csv", {"001": {"review": "maybe"}})
    before = Path("out.csv").read_bytes()
    assert "line 3: review is 'maybe'" in shop.run("--update", status=2).err
    assert Path("out.csv").read_bytes() == before and "My own." in Path("mine.csv").read_text()


def test_a_copy_without_its_records_is_adopted(shop):
    shop.run()
    change_csv("out.csv", {"000": {"text": "The Kettle is cheap."}, "001": {"review": "rejected"}})
    shutil.copy("out.csv", "copy.csv")
    asked(shop)
    shop.run("--update", "--avoid", "cheap", out="copy.csv")
    assert asked(shop) == ["Lamp"] and rows_of("copy.csv")[0]["warning"].startswith("avoid")


def test_an_edit_that_is_saved_during_the_update_is_kept(shop):
    shop.run()
    shop.write = lambda *call: change_csv("out.csv", {"000": {"text": "My Kettle."}}) or varied(*call)
    asked(shop)
    shop.run("--update", rows=[*PRODUCTS, {"id": "7", "keywords": "Vase"}])
    assert asked(shop) == ["Vase"] and texts_of()["Kettle"] == "My Kettle."


def test_a_stopped_update_leaves_the_output_and_pays_once_although_the_input_moves_on(shop):
    shop.run()
    before, _ = Path("out.csv").read_bytes(), asked(shop)
    rows = [row | {"keywords": f"{row['keywords']}, new"} for row in PRODUCTS]
    shop.run("--update", "--max-calls", 4, rows=rows, status=1)
    assert Path("out.csv").read_bytes() == before
    shop.run("--update", rows=[{"id": "7", "keywords": "Vase"}, *rows[::-1]])
    assert asked(shop) == [*NAMES, "Vase"]


def test_an_unfinished_job_is_updated_from_its_saved_rows(shop):
    shop.run("--max-calls", 4, status=1)
    shop.run("--update", rows=PRODUCTS[::-1])
    assert asked(shop) == NAMES and all(texts_of().values())


@pytest.mark.parametrize("out", ["out.csv", "out"])
def test_an_update_that_dies_at_any_write_loses_nothing(shop, monkeypatch, out):
    class Died(BaseException):
        pass

    shop.run(out=out)
    made = [{name: row[name] for name in ("text_id", "text")} for row in rows_of(out)]
    lines = [made[0] | {"text": "My Kettle."}, made[1] | {"review": "rejected"}, made[2] | {"review": "approved"}]
    Path("decisions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    before, _, check = texts_of(out), asked(shop), storage.fences.check
    for allowed in range(0, 100, 3):
        left = iter(range(allowed))

        def dying(left=left):
            is_the_job = threading.current_thread() is threading.main_thread()  # others renew and release the lease
            if is_the_job and storage.fences.current() and next(left, None) is None:
                raise Died
            check()

        with monkeypatch.context() as patch:
            patch.setattr("keystitch.storage.files.fences", type("", (), {"check": staticmethod(dying)}))
            try:
                shop.run("--update", "--reviews", "decisions.jsonl", rows=random.sample(PRODUCTS, 6), out=out)
                break
            except Died:
                assert len(rows_of(out)) == len(NAMES)
    after = texts_of(out)
    assert 9 < allowed < 99 and set(asked(shop)) == {"Lamp"} and after["Lamp"] != before["Lamp"]
    assert after == before | {"Kettle": "My Kettle.", "Lamp": after["Lamp"]}
    assert [row["review"] for row in rows_of(out) if row["review"]] == ["approved"]


@pytest.mark.parametrize("out", ["out.csv", "out"])
def test_near_duplicates_are_written_again_and_what_is_left_is_marked(shop, out):
    def lazy(words, prefix, body):
        is_first = "something different" not in json.dumps(body) and words[0] in ("Kettle", "Lamp", "Mug")
        return (
            f"Our {words[0]} is just right for every day."
            if is_first or words[0] == "Mug"
            else varied(words, prefix, body)
        )

    shop.write, shop.dialect = lazy, "plain"
    assert "0 failed, 1 near-duplicates" in shop.run(out=out).out
    kettle, lamp, mug, *_ = rows_of(out)
    assert "just right" in kettle["text"] and "just right" not in lamp["text"] and "just right" in mug["text"]
    assert [row["warning"] for row in rows_of(out)] == [None, None, "near-duplicate of 000", None, None, None]
    asked(shop)
    shop.run("--update", rows=PRODUCTS[1:], out=out)
    assert not asked(shop) and not any(row["warning"] for row in rows_of(out))


@pytest.mark.parametrize(
    ("out", "expected"),
    [("served.csv", []), ("served", []), ("one-failed", ["w7"]), ("half-served", ["w10", "w11", "w8", "w9"])],
)
def test_an_earlier_releases_output_is_updated(cli, tmp_path, out, expected):
    stored = Path(__file__).parents[2] / "stored/5cbf48e"
    requests = "requests.csv" if out.startswith("served") else "plain.csv"
    for name in (out, f".{out}.keystitch", requests):
        if (stored / name).exists():
            (shutil.copytree if (stored / name).is_dir() else shutil.copy)(stored / name, tmp_path / name)
    rows = read_csv(requests)
    rows[2]["keywords"] = "w99, ferry"
    write_csv(requests, rows[::-1])
    with serving() as server:
        job = ["generate", requests, "--server", server.url, "--model", "tiny", "--column", "pass=min_sentences"]
        result = cli(*job, "--out", out, "--update")
        assert result.status == 0 and asked(server) == sorted([*expected, "w99"]), result.err
    assert [row["text"].split()[2] for row in rows_of(out)] == [row["keywords"].split(",")[0] for row in rows[::-1]]
