import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from keystitch.config.methods import build_pairs
from keystitch.files import dataset
from keystitch.files.recipes import load_recipe
from keystitch.pipelines import splits
from keystitch.pipelines.job import Inputs, prepare, prepare_by_file
from keystitch.pipelines.splits import canonical
from keystitch.text.pairs import Example, Hints
from keystitch.workflows import held_out
from keystitch.workflows.series import Series
from support.corpora import read_jsonl, sentences, tiny_recipe, write_jsonl, write_lines

STORED = Path(__file__).parents[1] / "stored"


def learnt(data, split):
    pairs = (pair for group in data.row_groups(split) for pair in dataset.read_pairs(group))
    return [canonical(held_out._text_of(pair)) for pair in pairs]


def apart(data):
    test, validation, train = (set(learnt(data, split)) for split in dataset.SPLITS)
    return test and train and not test & train and not validation & (test | train)


def prepared(tmp_path, rows, task="instructions", **sizes):
    recipe = tiny_recipe(task=task, corpus=write_jsonl(tmp_path / "a.jsonl", rows), prepare=sizes)
    return prepare(recipe, str(tmp_path / "data"))


@pytest.mark.parametrize(
    "variant",
    [
        "DON’T MISS “THE CAFÉ” — IT IS 20% OFF!",
        "Donʼt  miss\u00a0the cafe\u0301 -\nit is 20 % off",
        "Ｄｏｎ＇ｔ miss the café™, it is ２０％ off 🎉",
        '<p class="x">Don&#39;t <b>miss</b> the caf&eacute;,<br/>it is 20%&nbsp;off.</p><!-- old -->',
        "# Don't **miss** [the café](https://example.com/a), it is _20%_ o\u200bff.",
    ],
)
def test_texts_are_the_same_to_a_reader(variant):
    assert canonical(variant) == canonical("Don't miss the café, it is 20% off.")
    assert canonical(variant) != canonical("Don't miss the café, it is 30% off.")


@pytest.mark.parametrize("task", ["keywords", "instructions", "summarization"])
def test_variants_of_a_text_share_a_split_whatever_their_source(tmp_path, task):
    forms = [str, str.upper, lambda text: text.rstrip(".")]
    rows = [
        {"source": f"{n} {k}", "text": form(text)}
        for n, text in enumerate(sentences(60))
        for k, form in enumerate(forms)
    ]
    data = prepared(tmp_path, rows, task)
    assert apart(data) and data.manifest["kept"] == 180 and len(set(learnt(data, "test"))) == 8


def test_a_source_stays_whole_though_it_shares_a_text_with_another(tmp_path):
    texts = sentences(150)
    rows = [{"source": f"item {n}", "text": text} for n in range(60) for text in (texts[n], texts[100 + n // 2])]
    data = prepared(tmp_path, rows)
    sources = {row["source"] for row in read_jsonl(data.requests("test"))}
    assert apart(data) and (len(sources), len(learnt(data, "test"))) == (16, 32)


@pytest.mark.parametrize("sources", [1, 2])
def test_a_constant_source_does_not_fall_into_one_split(tmp_path, sources):
    data = prepared(tmp_path, [{"source": f"shop {n % sources}", "text": one} for n, one in enumerate(sentences(60))])
    assert [size["examples"] for size in data.manifest["splits"].values()] == [8, 8, 44]


def test_a_text_that_every_source_has_does_not_chain_them_together():
    draws = np.random.default_rng(0)
    texts, groups = draws.integers(splits.HASHES, size=3000), draws.integers(splits.HASHES, size=1000).repeat(3)
    texts[::3] = texts[0]
    places = splits.positions(texts, groups)
    assert len(set(places[::3])) == 1 and (places[1::3] == places[2::3]).all()
    assert np.mean(places[1::3] < splits.HASHES / 10) == pytest.approx(0.1, abs=0.03)


def next_round(series):
    inputs = Inputs.of(series.recipe, series.folder)
    return prepare_by_file(series.recipe, inputs, series.path("data"), held_out.ledger_of(series))[0]


def test_no_text_of_a_series_ever_changes_its_split(tmp_path):
    def series(share):
        recipe = tiny_recipe(task="instructions", corpus=str(tmp_path / "corpus"), retrain={"held_out_share": share})
        return Series.of(recipe, str(tmp_path / "series"))

    texts = sentences(300)
    write_jsonl(tmp_path / "corpus/a.jsonl", [{"source": f"a {n}", "text": texts[n]} for n in range(200)])
    first = next_round(series(None))
    test, train = set(learnt(first, "test")), set(learnt(first, "train"))
    assert 25 < len(test) < 55  # a fifth of so small a corpus
    again = [{"source": f"b {n // 2}", "text": texts[n].upper()} for n in range(200)]
    write_jsonl(tmp_path / "corpus/a.jsonl", again)
    write_jsonl(tmp_path / "corpus/b.jsonl", [{"source": f"c {n}", "text": texts[n]} for n in range(200, 300)])
    second = next_round(series(0.4))
    assert apart(second) and test < set(learnt(second, "test")) and train < set(learnt(second, "train"))


def test_rows_that_were_deleted_from_a_delta_table_are_not_trained_on(tmp_path):
    import deltalake

    texts, table = sentences(60), str(tmp_path / "table")
    deltalake.write_deltalake(table, pa.table({"text": texts, "n": range(60)}))
    recipe = tiny_recipe(corpus=table)
    series = Series.of(recipe, str(tmp_path / "series"))
    assert next_round(series).manifest["kept"] == 60
    deltalake.DeltaTable(table).delete("n >= 40")
    for data in (next_round(series), prepare(recipe, str(tmp_path / "data"))):
        assert {text for split in dataset.SPLITS for text in learnt(data, split)} == set(map(canonical, texts[:40]))


def test_a_stored_series_keeps_its_frozen_set_out_of_training(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "5cbf48e/retraining", tmp_path / "old"))
    series = Series.of(load_recipe("series.yaml"), None)
    frozen = [row["reference"] for row in read_jsonl(series.path("frozen.jsonl"))]
    trained = set(learnt(dataset.Dataset.open(series.path("data")), "train"))
    more = write_lines(tmp_path / "more.txt", [*(text.lower()[:-1] for text in frozen), *sentences(200)])
    series = Series.of(load_recipe("series.yaml", changes={"corpus": [*series.recipe.corpus, more]}), None)
    series.claim()
    data = next_round(series)
    assert apart(data) and set(map(canonical, frozen)) <= set(learnt(data, "test"))
    assert trained - set(map(canonical, frozen)) <= set(learnt(data, "train"))
    assert [row["reference"] for row in read_jsonl(series.path("frozen.jsonl"))] == frozen


@pytest.mark.parametrize("method", ["single-pass", "staged", "k2s", "infill", "mcmc"])
def test_a_training_text_is_recovered_from_the_pairs_of_every_method(method):
    example = Example.from_spans("The storm kept the ferry in port.", [(4, 9), (19, 24)], "Weather")
    assert f" {example.text}" in map(held_out._text_of, build_pairs(method, example, Hints(7)))


def test_a_stored_data_set_is_kept_but_never_mended_under_other_rules(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(STORED / "5cbf48e", tmp_path / "old"))
    recipe, stored = load_recipe("chat.yaml", ["corpus=corpus.jsonl"]), dataset.Dataset.open("data").manifest
    assert prepare(recipe, "data").manifest == stored and "an earlier release" in capfd.readouterr().err
    Path("data", stored["shards"]["train"][0]["path"]).unlink()
    again = prepare(recipe, "data")
    assert apart(again) and again.manifest["kept"] == stored["kept"]
    assert again.manifest["fingerprint"] != stored["fingerprint"] and prepare(recipe, "data") == again
