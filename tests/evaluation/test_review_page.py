"""The page for reviewers, in a real browser."""

import html
import json
import shutil

import pytest

from keystitch.workflows.review import write_review
from support.corpora import write_jsonl, write_lines
from support.stand_in import obedient, serving

pytestmark = pytest.mark.slow

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
HOSTILE = [
    "</script><script>window.hacked = 1</script>",
    '"><img src=x onerror="window.hacked = 1">',
    "</textarea></template><svg onload=window.hacked=1><!--",
    "{{ 7 * 7 }} ${window.hacked = 1} &amp; &lt;b&gt;",
    "__proto__",
    "=cmd|' /C calc'!A0",
    "w" * 5000,
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens an output's page. The page may raise no error, and may ask for no other file."""
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith(".review.html") or trouble.append(request.url))

    def show(output):
        output = write_jsonl(tmp_path / "out.jsonl", output) if isinstance(output, list) else str(output)
        page.goto(f"file://{write_review(output, None, 1000)[0]}")
        page.wait_for_selector("article")
        return page

    yield show
    page.context.close()
    assert not trouble


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def save(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return [json.loads(line) for line in path.read_text().splitlines()]


def catalogue(count):
    rows = [
        {"id": f"P{at}", "keywords": ["Parka"], "source": "A grey Parka.", "text": "A Parka."} for at in range(count)
    ]
    rows[1] |= {"text": "😀 A cashmere Parka."}
    rows[2] |= {"text": None, "rejected_text": "A Parka with a", "error": "it did not end", "error_code": "cut_off"}
    return rows


def test_it_opens_on_failed_and_doubtful_rows_and_can_be_filtered(show):
    page = show(catalogue(120))
    assert (texts(page, ".id"), texts(page, "article mark")) == (["P2", "P1"], ["a", "cashmere"])
    assert texts(page, "article .facts") == ["A grey Parka."] * 2
    page.select_option("#cause", "new words")
    assert texts(page, ".id") == ["P1"]
    page.select_option("#cause", "")
    page.select_option("#status", "all")
    page.click("#next")
    assert (texts(page, "#range"), texts(page, ".id")[0]) == (["Rows 51 to 100 of 120"], "P50")
    page.fill("#search", "p119")
    assert texts(page, ".id") == ["P119"]


def test_decisions_outlive_the_tab_and_only_changes_are_saved(show, tmp_path):
    page = show(catalogue(3))
    page.select_option("#status", "all")
    first, second, third = page.locator("article").all()
    first.get_by_text("Approve").dblclick()  # The second click undoes the first.
    second.get_by_text("Edit").click()
    second.get_by_label("Text").fill("A grey Parka.")
    third.get_by_text("Reject").click()
    third.get_by_label("Note").fill("Finish it.")
    page.reload()
    page.select_option("#verdict", "rejected")
    assert texts(page, ".id") == ["P2"]
    assert save(page, tmp_path / "decisions.jsonl") == [
        {"id": "P1", "text": "A grey Parka.", "review": "", "note": ""},
        {"id": "P2", "text": None, "review": "rejected", "note": "Finish it."},
    ]


def test_hostile_cells_stay_text(show, tmp_path):
    names = ("id", "field", "instruction", "text", "note", "text_id", "warning")
    rows = [dict.fromkeys(names, cell) | {"keywords": [cell[:50]]} for cell in HOSTILE]
    rows = [row | {"source": f"<p>{html.escape(row['text'])}</p>"} for row in rows]  # Facts are read as HTML.
    rows += [{"keywords": ["a"], "text": None, "source": "A.", "error": cell, "error_code": cell} for cell in HOSTILE]
    rows += [{"keywords": ["a"], "text": "a \u202egnp.exe\x00 \u2028", "warning": "w"}]
    page = show(rows)
    page.select_option("#status", "all")
    assert texts(page, ".text")[: len(HOSTILE)] == texts(page, ".facts")[: len(HOSTILE)] == HOSTILE
    assert texts(page, ".findings")[len(HOSTILE) : -1] == HOSTILE
    assert texts(page, ".text")[-1] == "a [U+202E]gnp.exe[U+0000] \u2028"
    for button in page.locator(".approve:enabled").all():
        button.click()
    saved = save(page, tmp_path / "decisions.jsonl")
    assert [one["text"] for one in saved] == [*HOSTILE, rows[-1]["text"]]
    assert page.evaluate("[window.hacked, document.querySelectorAll('img, svg').length]") == [None, 0]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_saved_decisions_reach_a_shops_export_through_an_update(show, cli, tmp_path):
    write_lines(tmp_path / "shop.csv", ["Handle,Title,Blurb", "a,Anorak,", "b,Boot,", "c,Cap,"])
    write_lines(tmp_path / "shop.yaml", ["fields: {Blurb: {keywords: ['{Title}']}}"])

    def write(words, prefix, body):
        return (
            f"A warmer {words[0]} for winter." if "Say warmer." in json.dumps(body) else obedient(words, prefix, body)
        )

    with serving(write) as server:
        job = ["generate", "shop.csv", "--recipe=shop.yaml", "--out=filled.csv", "--server", server.url, "--model=tiny"]
        assert cli(*job).status == 0
        page = show(tmp_path / "filled.csv")
        first, second, third = page.locator("article").all()
        first.get_by_text("Approve").click()
        second.get_by_text("Edit").click()
        second.get_by_label("Text").fill('=Our "Boot", café-proof.')
        third.get_by_text("Reject").click()
        third.get_by_label("Note").fill("Say warmer.")
        save(page, tmp_path / "decisions.jsonl")
        assert cli(*job, "--update", "--reviews", "decisions.jsonl").status == 0
    page = show(tmp_path / "filled.csv")
    assert texts(page, ".text") == ["We saw Anorak.", '=Our "Boot", café-proof.', "A warmer Cap for winter."]
    assert texts(page, "[aria-pressed=true]") == ["Approve"] and page.is_disabled("#save")
    assert "A warmer Cap for winter." in (tmp_path / "filled.csv").read_text()
