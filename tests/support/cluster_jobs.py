"""Watching the jobs of `tests/cluster` from outside, through the bucket that their hosts share."""

import pyarrow.parquet as pq

from keystitch import storage
from keystitch.runtime import mlflow_client
from support.corpora import sentences

PATIENCE_SECONDS = 900


def dated_sentences(years):
    """Distinct sentences, 80 kB for each year."""
    return [f"{text[:-1]} in {1900 + year}." for text in sentences(1200) for year in years]


def succeed(command):
    assert command.wait(PATIENCE_SECONDS) == 0, command.output()
    return command.output()


def rows(name):
    found = []
    for path in storage.expand([f"s3://bucket/{name}"]):
        with storage.reading(path) as file:
            found += pq.read_table(file, columns=["row", "keywords", "text"]).to_pylist()
    return found


def receipts(name):
    return storage.children(f"s3://bucket/{name}/_work/receipts")


def is_training(model):
    steps = [name for name in storage.children(f"s3://bucket/{model}/checkpoints") if name.startswith("step-")]
    return steps and max(steps) >= "step-000000020"


def logged_runs(site, name):
    """The stages of the latest run of this name, with their states."""
    store = mlflow_client.client(site.tracking)
    runs = store.search_runs([store.get_experiment_by_name("keystitch").experiment_id])
    parent = next(run for run in runs if run.info.run_name == name)
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    return sorted((run.info.run_name, run.info.status) for run in children)
