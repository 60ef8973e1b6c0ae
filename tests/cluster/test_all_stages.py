"""One corpus goes through every stage on three hosts, and a host is switched off for good in each.

Each test goes on from the one before it, and compares the cluster's result with that of an unbroken local run.
"""

import pytest

from keystitch import api, storage
from keystitch.config.workflow import TrackingSettings
from keystitch.files.dataset import Dataset
from keystitch.runtime import mlflow_client
from keystitch.workflows import lineage
from support.cluster_jobs import PATIENCE_SECONDS, dated_sentences, is_training, logged_runs, receipts, rows, succeed
from support.corpora import sentences
from support.servers import wait_for

pytestmark = pytest.mark.slow

OUT, CORPUS, REQUESTS = "s3://bucket/whole", "s3://bucket/whole-corpus", "s3://bucket/whole-requests.csv"
MODEL, ROWS, SHARD_ROWS = "models:/whole@latest-run", 400, 10
SETTINGS = {"corpus": CORPUS, "name": "whole", "train.sharding": "fsdp", "train.max_steps": 60}
UNTRACKED = {"tracking": {"enabled": False}}


def until(condition, command):
    return wait_for(condition, PATIENCE_SECONDS, command, pause=0.2)


def run(site, log):
    return site.submit(log, f"--out={OUT}", *(f"--set={key}={value}" for key, value in SETTINGS.items()))


def test_prepare(site, tmp_path):
    for part in range(4):
        lines = dated_sentences(range(6 * part, 6 * part + 6))
        storage.write_bytes(f"{CORPUS}/{part}.txt", "\n".join(lines).encode())
    command, nodes = run(site, "whole-prepare"), site.hosts[1:]
    until(lambda: any(name.startswith("train-") for name in receipts("whole/data")), command)
    until(lambda: all(node.uses_store("ray::dask") for node in nodes), command)
    nodes[0].power_off()
    assert not storage.exists(f"{OUT}/data/manifest.json")
    until(lambda: storage.exists(f"{OUT}/data/manifest.json"), command)
    until(lambda: not any("ray::dask" in line for line in nodes[1].commands()), command)
    local = api.prepare(CORPUS, tmp_path / "data", recipe=site.recipe, **UNTRACKED)
    data = Dataset.open(f"{OUT}/data")
    assert data.manifest == local.manifest and not data.damage()  # a manifest has the checksum of every file


def test_sharded_training(site, tmp_path):
    command, nodes = run(site, "whole-train"), site.hosts[1:]
    until(lambda: is_training("whole/model"), command)
    assert all(any("RayTrainWorker" in line for line in node.commands()) for node in nodes)
    nodes[1].power_off()
    assert not storage.exists(f"{OUT}/model/history.json")
    assert "prepare: up to date" in succeed(command)
    same_batches = {"engine": "local", "workers": 1, "accumulation": 2, "max_steps": SETTINGS["train.max_steps"]}
    local = api.train(f"{OUT}/data", tmp_path / "model", recipe=site.recipe, train=same_batches, **UNTRACKED)
    ours, unbroken = storage.read_json(f"{OUT}/model/keystitch.json")["training"], local.description["training"]
    assert (ours["workers"], ours["steps"], ours["pairs"]) == (2, unbroken["steps"], unbroken["pairs"])
    assert ours["best_validation_loss"] == pytest.approx(unbroken["best_validation_loss"], abs=1e-3)
    assert logged_runs(site, "whole") == [(name, "FINISHED") for name in ("evaluate", "generate", "prepare", "train")]


def write_requests(keywords):
    lines = [f"{number},{one}" for number, one in enumerate(keywords)]
    storage.write_bytes(REQUESTS, "\n".join(["id,keywords", *lines]).encode())


def generate_and_lose(site, node, log, work, shards, *options):
    """`work` is the folder in which the job does that many `shards`."""
    options = [f"--requests={REQUESTS}", f"--model={MODEL}", "--", f"--shard-rows={SHARD_ROWS}", *options]
    command = site.submit(log, "--out=s3://bucket/whole-texts", *options)
    until(lambda: len(receipts(work)) > 4 and node.uses_store("ray::"), command)
    node.power_off()
    assert len(receipts(work)) < shards
    succeed(command)
    return rows("whole-texts")


def generate_here(site, name):
    how = {"engine": "local", "shard_rows": SHARD_ROWS}
    with mlflow_client.using(site.tracking):
        api.generate(REQUESTS, f"s3://bucket/{name}", model=MODEL, recipe=site.recipe, generate=how, **UNTRACKED)
    return rows(name)


KEYWORDS = [text.split()[1] for text in sentences(ROWS)]


def test_bulk_generation(site):
    write_requests(KEYWORDS)
    written = generate_and_lose(site, site.hosts[1], "whole-generate", "whole-texts", ROWS / SHARD_ROWS)
    assert len(written) == ROWS and written == generate_here(site, "whole-unbroken")
    [origin], _ = lineage.trace("s3://bucket/whole-texts", TrackingSettings(uri=site.tracking))
    assert sorted(file["path"] for file in origin["corpus"]) == storage.expand([CORPUS])


def test_an_update(site):
    """Four rows of five get another keyword."""
    before = rows("whole-texts")
    keywords = [text[:-1].split()[-1] if row % 5 else KEYWORDS[row] for row, text in enumerate(sentences(ROWS))]
    write_requests(keywords)
    batch, changed = "whole-texts/_work/batches/000000", ROWS * 4 // 5
    after = generate_and_lose(site, site.hosts[2], "whole-update", batch, changed / SHARD_ROWS, "--update")
    assert [row["row"] for row in after] == list(range(ROWS))
    assert all(keyword in row["text"] for keyword, row in zip(keywords, after, strict=True))
    assert after[::5] == before[::5]
    assert storage.read_json("s3://bucket/whole-texts/_summary.json")["update"]["kept"] == ROWS - changed
