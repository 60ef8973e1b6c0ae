"""The corpora of the relation tasks, as their makers and as users write them."""

import json
import random

import pytest

from keystitch import UsageError
from keystitch.files import dataset
from keystitch.pipelines.job import prepare
from keystitch.pipelines.tasks import supervision
from keystitch.pipelines.tasks.treebanks import PERSONAL
from support import tasks
from support.corpora import read_jsonl, shared, tiny_recipe, write_jsonl, write_lines

CAT = tasks.conllu(
    ("The", "DET", 2, "det"), ("cat", "NOUN", 3, "nsubj"), ("sleeps", "VERB", 0, "root"), ("now", "ADV", 3, "advmod")
)
FACT = ["Dunmoor", "riverName", "Isk"]
PLAIN_FACT = ["Dunmoor", "river name", "Isk"]


@pytest.fixture
def prepared(tmp_path):
    """The data set of `corpus/`, whose test files the test has written, and its test requests."""
    training = {
        "dependency-placement": lambda: write_lines(tmp_path / "corpus/train.conllu", CAT),
        "other": lambda: write_jsonl(
            tmp_path / "corpus/train.jsonl", [{"relations": [["A", "b", "C"]], "source": "A.", "reference": "A b C."}]
        ),
    }

    def call(task, **settings):
        training.get(task, training["other"])()
        settings = {"min_words": 1, "validation": 0} | settings
        data = prepare(tiny_recipe(task=task, corpus=str(tmp_path / "corpus"), prepare=settings), str(tmp_path / "out"))
        return data, read_jsonl(data.requests("test"))

    return call


def test_a_treebank_with_ranges_and_empty_nodes(prepared, tmp_path):
    words = tasks.conllu(
        ("Dogs", "NOUN", 4, "nsubj"),
        ("do", "AUX", 4, "aux"),
        ("n't", "PART", 4, "advmod"),
        ("bark", "VERB", 0, "root", "SpaceAfter=No"),
        (".", "PUNCT", 4, "punct"),
    )
    blank = "\t_" * 8
    rows = ["# text = Dogs don't bark.", words[0], f"2-3\tdon't{blank}", *words[1:4], f"4.1\tbark{blank}", *words[4:]]
    write_lines(tmp_path / "corpus/test.conllu", rows)
    data, [request] = prepared("dependency-placement")
    assert (request["relations"], request["reference"]) == ([["bark", "nsubj", "Dogs"]], "Dogs don't bark.")
    [graph] = dataset.read_graphs(data.row_groups("test", "graph_shards")[0])
    assert [graph.text[slice(*arc.dependent)] for arc in graph.arcs] == ["Dogs", "do", "n't", "bark", "."]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([CAT[0].rpartition("\t")[0], *CAT[1:]], "does not have ten columns"),
        ([*CAT[:-1], *CAT], "Is a blank line missing?"),
        ([CAT[0].replace("\t2\t", "\t9\t"), *CAT[1:]], "word 1 has no valid head"),
    ],
)
def test_a_broken_tree_is_named_and_the_rest_are_kept(prepared, tmp_path, rows, cause):
    write_lines(tmp_path / "corpus/test.conllu", [*(row.replace("cat", "dog") for row in CAT), *rows])
    data, requests = prepared("dependency-placement")
    [problem] = data.manifest["problems"]
    assert len(requests) == 1 and problem.startswith("test.conllu, line 6: ") and cause in problem


@pytest.mark.parametrize("text", ["Call 713-555-0100.", "Write to bo@example.org.", "It is at 12 Alder Bay Road."])
def test_personal_details_are_found(text):
    assert PERSONAL.search(text) and not PERSONAL.search("In 1998-2004, 12 roads cost $1,200 @ 5%.")


@pytest.mark.slow
def test_ewt_gives_the_papers_table_7(tmp_path):
    corpus = f"{shared('data/ewt')}/*.conllu.xz"
    settings = {"max_words": 200, "test": 0.01, "validation": 0.01}
    data = prepare(tiny_recipe(task="dependency-placement", corpus=corpus, prepare=settings), str(tmp_path / "out"))
    counts = [data.manifest["splits"][split]["examples"] for split in ("train", "dev", "test")]
    assert counts == pytest.approx([10_119, 1_454, 1_407], rel=0.03)


TEXTS = ["Dunmoor lies on the Isk.", "The Isk runs through Dunmoor."]
FACT_FILES = {
    "xml": {
        "test.xml": [
            "<benchmark><entry><modifiedtripleset><mtriple>Dunmoor | riverName | Isk</mtriple></modifiedtripleset>",
            *(f"<lex>{text}</lex>" for text in TEXTS),
            "</entry></benchmark>",
        ]
    },
    "linearised": {
        "test.source": ["<H> Dunmoor <R> river name <T> Isk"],
        "test.target": TEXTS[:1],
        "test.target2": TEXTS[1:],
    },
    "json": {"test.jsonl": [json.dumps({"triples": [FACT], "texts": TEXTS})]},
    "table": {"test.csv": ["Triples,Text", *(f"Dunmoor | riverName | Isk,{text}" for text in TEXTS)]},
}


@pytest.mark.parametrize("files", FACT_FILES.values(), ids=FACT_FILES)
def test_each_form_of_facts_gives_an_example_per_reference(prepared, tmp_path, files):
    for name, lines in files.items():
        write_lines(tmp_path / "corpus" / name, lines)
    data, [request] = prepared("data-to-text")
    assert (request["relations"], sorted(request["reference"])) == ([PLAIN_FACT], TEXTS)
    assert data.manifest["splits"]["test"]["pairs"] == 2


def test_a_webedit_record(prepared, tmp_path):
    record = {
        "triple": [["@@ROOT@@", ["@@ROOT@@"], "Alder_Bay"], ["Alder_Bay", ["river", "name"], "Isk"]],
        "draft": [["Alder_Bay", "is", "led", "by", "Bo_Lund", "."]],
        "revised": [["Alder_Bay", "lies", "on", "the", "Isk", "."]],
    }
    write_jsonl(tmp_path / "corpus/test.jsonl", [record, record | {"triple": [7]}])
    data, [request] = prepared("fact-editing")
    assert request["relations"] == [["Alder Bay", "river name", "Isk"]]
    assert (request["source"], request["reference"]) == (
        "Alder Bay is led by Bo Lund .",
        ["Alder Bay lies on the Isk ."],
    )
    assert request["entities"] == ["Alder Bay", "Bo Lund", "Isk"] and "WebEdit's shape" in data.manifest["problems"][0]


def test_edits_are_derived_in_both_directions(prepared, tmp_path):
    tasks.write_webnlg(tmp_path / "corpus")
    requests = prepared("fact-editing", test=100)[1]
    edits = {(len(row["relations"]), row["source"].count("."), row["reference"][0].count(".")) for row in requests}
    assert edits == {(2, 1, 2), (1, 2, 1)}


@pytest.mark.parametrize(
    ("task", "files", "message"),
    [
        ("dependency-placement", {"test.conllu": ["A plain sentence."]}, "line 1: not CoNLL-U"),
        ("data-to-text", {"test.xml": ["<benchmark><entry>"]}, "not valid XML"),
        ("data-to-text", {"test.csv": ["triples,comment", "a b c,x"]}, "no column 'reference'"),
        ("fact-editing", FACT_FILES["xml"], "enriched WebNLG only"),
        ("summarization", {"test.source": ["A text."]}, "no file of references"),
        ("summarization", {"test.source": ["One.", "Two."], "test.target": ["One."]}, "test.target: ends at line 1"),
    ],
)
def test_a_file_that_cannot_be_read_stops_the_job(prepared, tmp_path, task, files, message):
    for name, lines in files.items():
        write_lines(tmp_path / "corpus" / name, lines)
    with pytest.raises(UsageError, match=message):
        prepared(task)


def test_a_test_text_is_dropped_from_the_training_files(prepared, tmp_path):
    write_lines(tmp_path / "corpus/all.source", ["The first text.", "The second text."])
    write_lines(tmp_path / "corpus/all.target", ["First.", "Second."])
    write_jsonl(tmp_path / "corpus/usual.jsonl", [{"text": "The first text.", "summaries": ["First.", "One."]}])
    data, [request] = prepared("summarization", test_files=["usual.*"])
    assert sorted(request["reference"]) == ["First.", "One."] and data.manifest["dropped"]["held_out"] == 1


def test_distant_supervision_labels_pairs_within_a_sentence_and_adds_a_deletion():
    text = "Dunmoor lies on the banks of the Isk. Bo Lund is the mayor."
    whole, cut = supervision.graphs(text, [PLAIN_FACT, ["Dunmoor", "leader", "Bo Lund"]], "en", random.Random(0))

    def arcs(graph):
        return {(graph.text[slice(*head)], label, graph.text[slice(*tail)]) for head, label, tail in graph.arcs}

    assert arcs(whole) == {tuple(PLAIN_FACT), ("Isk", "", "Dunmoor")}
    assert arcs(cut) == {("Dunmoor", "", "Isk")} and len(cut.text.split()) <= 5
