import bz2
import gzip
import json
import lzma
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keystitch import KeystitchError, UsageError
from keystitch.files import dataset
from keystitch.pipelines import blocks, runners, steps
from keystitch.pipelines.job import prepare
from keystitch.storage import threads
from keystitch.text.pairs import show
from support.corpora import read_jsonl, sentences, tiny_data, tiny_recipe, write_jsonl, write_lines
from support.servers import wait_for

ALL_FOR_TRAINING = {"test": 0, "validation": 0}


@pytest.fixture
def run(tmp_path):
    def call(corpus, out="data", method="k2s", seed=0, beam_options=(), overwrite=False, **settings):
        recipe = tiny_recipe(corpus=str(corpus), method=method, seed=seed, prepare=settings)
        return prepare(recipe, str(tmp_path / out), beam_options=beam_options, overwrite=overwrite)

    return call


def pairs(data, split="train"):
    tables = (pq.read_table(f"{data.folder}/{shard['path']}") for shard in data.manifest["shards"][split])
    return [(show(source), show(target)) for table in tables for source, target in dataset.table_to_pairs(table)]


def texts(data, split="train"):
    return [target.removesuffix(" [eos]") for _, target in pairs(data, split)]


def test_counts_add_up_and_splits_are_apart(run, tmp_path):
    lines = sentences(100)
    corpus = write_lines(tmp_path / "a.txt", [*lines, *lines[:30], "Too short.", "word " * 200, "it is of the"])
    data = run(corpus, deduplicate=True, test=10, validation=0.1)
    manifest, splits = data.manifest, [texts(data, split) for split in dataset.SPLITS]
    assert (manifest["read"], manifest["kept"]) == (133, 100)
    assert manifest["dropped"] == {"duplicate": 30, "no_keywords": 1, "too_long": 1, "too_short": 1}
    assert sorted(text for split in splits for text in split) == sorted(lines)
    assert [manifest["splits"][split]["examples"] for split in dataset.SPLITS] == list(map(len, splits))
    assert sorted(row["reference"] for row in read_jsonl(f"{data.folder}/test.requests.jsonl")) == sorted(splits[0])
    shard = pq.ParquetFile(f"{data.folder}/{manifest['shards']['train'][0]['path']}")
    assert shard.metadata.row_group(0).column(0).compression == "ZSTD"


def test_kept_duplicates_stay_in_one_split_and_the_seed_chooses_it(run, tmp_path):
    corpus = write_lines(tmp_path / "a.txt", sentences(40) * 3)
    data = run(corpus)
    assert data.manifest["kept"] == 120
    assert sum(len(set(texts(data, split))) for split in dataset.SPLITS) == 40
    assert set(texts(run(corpus, "other", seed=1), "test")) != set(texts(data, "test"))


def test_staged_has_a_pair_more_than_keywords(run, tmp_path):
    data = run(write_lines(tmp_path / "a.txt", sentences(40)), method="staged", train=5)
    requests = read_jsonl(f"{data.folder}/test.requests.jsonl")
    assert (
        len(pairs(data, "test"))
        == data.manifest["splits"]["test"]["pairs"]
        == sum(len(row["keywords"]) + 1 for row in requests)
    )
    assert data.manifest["dropped"] == {"not_sampled": 19}


def test_every_format_gives_the_same_data(run, tmp_path):
    lines = [*sentences(30), "Zoë’s café opened beside the harbour."]
    text = "".join(f"{line}\n" for line in lines)
    files = {
        "a.gz": gzip.compress(text.encode()),
        "a.txt.xz": lzma.compress(text.encode()),
        "a.bz2": bz2.compress(text.encode()),
        "windows.txt": text.replace("\n", " \r\n\r\n").encode("cp1252"),
        "wide.txt": text.replace("ë", "e\u0308").encode("utf-16"),
        "coloured.txt": text.replace("The", "\x1b[1;32mThe\x1b[0m").encode(),
        "a.jsonl": "".join(json.dumps({"Text": line}) + "\n" for line in lines).encode(),
        "a.csv": ("id;sentence\n" + "".join(f"1;{line}\n" for line in lines)).encode("utf-8-sig"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    pq.write_table(pa.table({"text": lines}), tmp_path / "a.parquet")
    write_lines(tmp_path / "parts/1.txt", lines[20:])
    write_lines(tmp_path / "parts/deep/2.txt", lines[:20])
    expected = pairs(run(write_lines(tmp_path / "plain.txt", lines), **ALL_FOR_TRAINING))
    for number, name in enumerate([*files, "a.parquet", "parts", "parts/**/*.txt"]):
        assert pairs(run(tmp_path / name, f"data-{number}", **ALL_FOR_TRAINING)) == expected, name


def test_documents_are_split_and_tokens_are_joined(run, tmp_path):
    lines = ["Dr. Lee opened the harbour", "school on Monday. The mayor praised her work."]
    data = run(write_lines(tmp_path / "a.txt", lines), unit="document", **ALL_FOR_TRAINING)
    assert sorted(texts(data)) == ["Dr. Lee opened the harbour school on Monday.", "The mayor praised her work."]
    corpus = write_lines(tmp_path / "b.txt", ["The mayor 's plan ( a bridge ) costs $ 5 ."])
    assert texts(run(corpus, "b", detokenize=True, **ALL_FOR_TRAINING)) == ["The mayor's plan (a bridge) costs $5."]


def test_a_corpus_with_its_own_keywords_and_source(run, tmp_path):
    rows = [
        {"text": "Warm boots for the long winter.", "keywords": ["long winter", "warm"], "source": "shoes"},
        {"text": "Light sandals for the beach.", "keywords": "sandals; snow"},
    ]
    data = run(write_jsonl(tmp_path / "a.jsonl", rows), **ALL_FOR_TRAINING)
    assert pairs(data) == [("shoes [source] [key] Warm [key] long winter", "Warm boots for the long winter. [eos]")]
    assert data.manifest["dropped"] == {"keyword_not_found": 1}


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize("closing", ["", '"'])
def test_a_table_whose_quotes_are_text(run, tmp_path, name, closing):
    first, second, third = sentences(3)
    lines = [f'"{first}', second, third + closing]
    rows = ["id\tsentence\tvotes", *(f"{number}\t{line}\t2" for number, line in enumerate(lines))]
    assert sorted(texts(run(write_lines(tmp_path / name, rows), **ALL_FOR_TRAINING))) == sorted(lines)


def test_prose_is_no_table_and_a_table_without_a_header_is_refused(run, tmp_path, capfd):
    lines = ["Call, text, or write to the mayor", *sentences(3)]
    assert sorted(texts(run(write_lines(tmp_path / "a.txt", lines), **ALL_FOR_TRAINING))) == sorted(lines)
    assert "warning" not in capfd.readouterr().err
    with pytest.raises(UsageError, match=r"b\.txt: is a table with tabs, but has no 'text' column"):
        run(write_lines(tmp_path / "b.txt", [f"7\t{line}" for line in lines]), "b", **ALL_FOR_TRAINING)


def test_a_folder_is_read_without_its_clutter(run, tmp_path, capfd):
    clutter = ["LICENSE", "README.md", "Thumbs.db", "uv.lock", "~$notes.xlsx"]
    for name in clutter:
        write_lines(tmp_path / "corpus" / name, ["Permission is hereby granted to any person."])
    (tmp_path / "corpus/a.txt").write_bytes("The café opened beside the château.".encode("cp1252"))
    assert texts(run(tmp_path / "corpus", **ALL_FOR_TRAINING)) == ["The café opened beside the château."]
    err = capfd.readouterr().err
    assert err.count(f"skipped {', '.join(clutter)}.") == err.count("read as Windows-1252 (café, château.)") == 1
    assert run(tmp_path / "corpus/LICENSE", "named", **ALL_FOR_TRAINING).manifest["kept"] == 1


def test_chinese_is_cut_into_words(run, tmp_path, monkeypatch):
    corpus = write_lines(tmp_path / "a.txt", ["台风过后，渡轮被取消了。", "农民今年卖出了更多的苹果。", "你好。"])
    data = run(corpus, language="zh", **ALL_FOR_TRAINING)
    assert (data.manifest["kept"], data.manifest["dropped"]) == (2, {"too_short": 1})
    assert {len(word) for source, _ in pairs(data) for word in source.split() if word != "[key]"} == {2}
    monkeypatch.setitem(sys.modules, "icu4py.breakers", None)
    with pytest.raises(UsageError, match=r"\.\[segment\]"):
        run(corpus, "bare", language="zh")
    spaced = write_lines(tmp_path / "b.txt", ["台风 过后 ， 渡轮 被 取消 了 。"])
    assert run(spaced, "spaced", language="zh", **ALL_FOR_TRAINING).manifest["kept"] == 1


@pytest.mark.parametrize("language", ["en", "ko", "zh"])
def test_own_keywords_need_neither_stop_words_nor_a_segmenter(run, tmp_path, monkeypatch, language):
    monkeypatch.setitem(sys.modules, "icu4py.breakers", None)
    rows = [
        {"text": "台风过后，渡轮被取消了。", "keywords": ["渡轮"]},
        {"text": "태풍 때문에 배가 오늘 취소되었습니다.", "keywords": ["태풍"]},
    ]
    assert run(write_jsonl(tmp_path / "a.jsonl", rows), language=language, **ALL_FOR_TRAINING).manifest["kept"] == 2


def test_a_language_without_stop_words_needs_own_keywords(run, tmp_path):
    with pytest.raises(UsageError, match=r"no stop words for 'ko'\. Give the corpus a keywords column"):
        run(write_lines(tmp_path / "a.txt", ["태풍 때문에 배가 오늘 취소되었습니다."]), language="ko")


def test_broken_input_is_counted_or_named(run, tmp_path, capfd):
    lines = [json.dumps({"text": line}) for line in sentences(30)]
    data = run(write_lines(tmp_path / "a.jsonl", [*lines[:2], '{"text": "cut', *lines[2:]]))
    assert data.manifest["dropped"] == {"unreadable": 1}
    assert "a.jsonl, line 3: not valid JSON" in capfd.readouterr().err
    (tmp_path / "cut.gz").write_bytes(gzip.compress("\n".join(sentences(1200)).encode())[:-200])
    with pytest.raises(UsageError, match=r"cut\.gz: the archive is cut off"):
        run(tmp_path / "cut.gz", "cut")
    with pytest.raises(UsageError, match=r"no manifest\.json"):
        dataset.Dataset.open(str(tmp_path / "cut"))
    with pytest.raises(UsageError, match=r"no sentence is left to train on.*1 too_short"):
        run(write_lines(tmp_path / "short.txt", ["Hello."]), "short")


def test_a_rerun_keeps_finished_work_and_never_mixes(run, tmp_path, monkeypatch):
    corpus, build = write_lines(tmp_path / "a.txt", sentences(40)), steps.Steps.build
    with monkeypatch.context() as patch, pytest.raises(KeystitchError, match="division by zero"):
        patch.setattr(steps.Steps, "build", lambda self, shard: 1 / 0 if shard.split == "train" else build(self, shard))
        run(corpus)
    assert not (tmp_path / "data/manifest.json").exists()
    with monkeypatch.context() as patch:
        patch.delattr(blocks, "write_blocks")
        assert run(corpus).manifest["kept"] == 40
    write_lines(tmp_path / "a.txt", sentences(41))
    with pytest.raises(UsageError, match="--overwrite"):
        run(corpus)
    assert run(corpus, overwrite=True).manifest["kept"] == 41


def test_a_wrong_beam_option_is_refused(run, tmp_path):
    with pytest.raises(UsageError, match="--direct_workers: Beam has no such option"):
        run(write_lines(tmp_path / "a.txt", sentences(40)), beam_options=["--direct_workers=2"])


def test_losses_are_said_and_losing_most_stops_the_job(run, tmp_path, capfd):
    corpus = write_lines(tmp_path / "a.txt", [*sentences(100), *(f"{n} " + "word " * 200 for n in range(300))])
    with pytest.raises(UsageError, match=r"75% .* 300 of 400 texts .* prepare\.max_words.* prepare\.max_loss=1"):
        run(corpus)
    run(corpus, max_loss=1, train=10_000_000)
    err = " ".join(capfd.readouterr().err.split())
    assert "300 of 400 texts were left out (300 too_long)" in err
    assert "prepare.train asks for 10,000,000 texts, but the corpus leaves only 84" in err


def test_a_small_sample_does_not_hide_that_most_keywords_are_missing(run, tmp_path):
    rows = [
        {"text": text, "keywords": ["zebra" if n % 4 else text.split()[1]]} for n, text in enumerate(sentences(400))
    ]
    with pytest.raises(UsageError, match="must contain its row's keywords"):
        run(write_jsonl(tmp_path / "a.jsonl", rows), train=40)


@pytest.mark.parametrize("task", ["keywords", "instructions"])
def test_a_text_keeps_its_line_breaks(tmp_path, task):
    rows = [{"keywords": ["Thanks", "flat"], "text": "\nDear Ann,  \r\n\r\n\r\nThanks for it.\u2028 - Ships  flat\n"}]
    recipe = tiny_recipe(task=task, corpus=write_jsonl(tmp_path / "a.jsonl", rows), prepare=ALL_FOR_TRAINING)
    data = prepare(recipe, str(tmp_path / "data"))
    [pair] = dataset.read_pairs(data.row_groups("train")[0])
    assert [piece.text for piece in pair.target] == [" Dear Ann,\n\n", "Thanks", " for it.\n- Ships", " flat", ""]
    assert data.manifest["with_line_breaks"] == 1


@pytest.mark.engines
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_cancels_a_remote_job(program, tmp_path, stop):
    from apache_beam.runners.portability import local_job_service

    started, cancelled = threading.Event(), threading.Event()

    class Service(local_job_service.LocalJobServicer):
        """Beam's own job service, whose jobs never end."""

        def create_beam_job(self, *arguments):
            job = super().create_beam_job(*arguments)
            job.run, job.cancel = started.set, cancelled.set
            return job

    service = Service(str(tmp_path))
    with runners._on_loopback():
        port = service.start_grpc_server()
    try:
        options = ["--runner=PortableRunner", f"--job_endpoint=localhost:{port}", "--environment_type=PROCESS"]
        options += ['--environment_config={"command": "true"}']
        corpus = write_lines(tmp_path / "a.txt", sentences(40))
        process = program("prepare", corpus, "--out=data", "--", *options)
        wait_for(started.is_set, process=process)
        next(line for line in process.stderr if "interrupt cancels" in line)
        process.send_signal(stop)
        assert process.wait() == 130 and cancelled.is_set()
    finally:
        service.stop(0)


@pytest.mark.engines
def test_the_result_does_not_depend_on_the_workers(run, tmp_path, monkeypatch):
    corpus = write_lines(tmp_path / "a.txt", sentences(1200))
    one = run(corpus, "one", method="staged")
    monkeypatch.setattr(steps, "_SMALLEST_STRIPE_BYTES", 20_000)
    two = run(corpus, "two", method="staged", beam_options=["--direct_num_workers=2"])
    assert two.manifest == one.manifest
    assert len(one.manifest["shards"]["train"]) > 1
    for path in Path(one.folder).rglob("*.parquet"):
        assert path.read_bytes() == Path(two.folder, path.relative_to(one.folder)).read_bytes()


@pytest.mark.engines
def test_a_beam_worker_does_not_import_torch():
    code = "import sys, keystitch.pipelines.job; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.engines
def test_the_local_runner_listens_on_loopback_only(tmp_path):
    heard = set()

    def listen():
        sockets = psutil.Process().net_connections("tcp")
        heard.update(one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN)

    with threads.in_background(listen, 0.2):
        tiny_data(tmp_path, beam_options=["--direct_num_workers=1"])
    assert heard and heard <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
