"""Jobs from an installed wheel on three hosts. Each fault strikes in mid-job, and must leave no trace in the result."""

import time

import pytest

from keystitch import storage
from keystitch.runtime import mlflow_client
from support.cluster_jobs import PATIENCE_SECONDS, is_training, logged_runs, receipts, rows, succeed
from support.corpora import sentences
from support.servers import wait_for

pytestmark = pytest.mark.slow

ROWS, SHARD_ROWS = 400, 10
#: Longer than the store's and MLflow's clients try by themselves.
OUTAGE_SECONDS = 45


def train(site, name, *options):
    return site.submit(name, f"--out=s3://bucket/{name}", f"--set=name={name}", *options)


def generate(site, name):
    options = ["--requests=s3://bucket/requests.txt", "--model=models:/unbroken@latest-run"]
    return site.submit(name, f"--out=s3://bucket/{name}", *options, "--", "--shard-rows", SHARD_ROWS, "--temperature=1")


def weights(model):
    return storage.fingerprint(storage.read_bytes(f"s3://bucket/{model}/generator/model.safetensors").hex())


@pytest.fixture(scope="module")
def unbroken_weights(ray_site):
    ray_site.make_whole()
    succeed(train(ray_site, "unbroken"))
    return weights("unbroken/model")


@pytest.fixture(scope="module")
def unbroken_rows(ray_site, unbroken_weights):
    requests = [" ".join(text.split()[1:3]) for text in sentences(ROWS)]
    storage.write_bytes("s3://bucket/requests.txt", "\n".join(requests).encode())
    succeed(generate(ray_site, "unbroken-texts"))
    return rows("unbroken-texts")


def test_a_run_trains_on_two_hosts_and_is_tracked(site, unbroken_weights):
    training = storage.read_json("s3://bucket/unbroken/model/keystitch.json")["training"]
    assert (training["nodes"], training["steps"]) == (2, 120)
    assert logged_runs(site, "unbroken") == [
        (name, "FINISHED") for name in ("evaluate", "generate", "prepare", "train")
    ]


def test_a_bulk_job_answers_every_row_once(site, unbroken_rows):
    assert [row["row"] for row in unbroken_rows] == list(range(ROWS))
    assert all(keyword in row["text"] for row in unbroken_rows for [keyword] in row["keywords"])


def test_a_dry_run_checks_the_cluster_and_submits_nothing(site):
    assert "300 read" in succeed(train(site, "dry", "--dry-run"))
    command = train(site, "dry", "--dry-run", "--set=train.device=cuda")
    assert command.wait(PATIENCE_SECONDS) == 2 and "needs 2 GPUs, and the cluster has 0" in command.output()
    assert not storage.children("s3://bucket/dry")


def test_a_folder_of_one_host_is_refused(site):
    command = site.submit("alone", f"--out={site.head.home}/run", "--no-check")
    assert command.wait(PATIENCE_SECONDS) == 2 and "Every node needs the same storage" in command.output()


# A fault takes the site, the command that follows the job, and a way to submit it again. It returns a command.


def lose_a_host(site, command, again):
    """For good, so that the job must make do with the other."""
    site.hosts[1].power_off()
    return command


def cut_a_host_off(site, command, again):
    """Until Ray has given it up. It comes back with its workers where they were."""
    host = site.hosts[2]
    host.cut_off()
    wait_for(lambda: host.address not in (site.alive() or [host.address]), PATIENCE_SECONDS, pause=1)
    host.connect()
    return command


def restart(service):
    service.kill()
    time.sleep(OUTAGE_SECONDS)
    service.start()


def restart_the_store(site, command, again):
    restart(site.store)
    return command


def restart_mlflow(site, command, again):
    restart(site.mlflow)
    return command


def restart_the_head(site, command, again):
    site.head.power_off()
    site.make_whole()
    assert command.wait(PATIENCE_SECONDS) == 1 and "Submit it again" in command.output(), command.output()
    return again()


FAULTS = [lose_a_host, cut_a_host_off, restart_the_store, restart_mlflow, restart_the_head]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bulk_job_has_the_rows_of_an_unbroken_one(site, unbroken_rows, fault):
    name = f"texts-{fault.__name__}"
    command = generate(site, name)
    early = wait_for(lambda: (done := receipts(name))[6:] and done, PATIENCE_SECONDS, command, pause=0.2)
    parts = [f"s3://bucket/{name}/part-{receipt.removesuffix('.json')}.parquet" for receipt in early]
    stamps = [storage.filesystem(path).modified(path) for path in parts]
    assert len(receipts(name)) < ROWS / SHARD_ROWS - 5
    succeed(fault(site, command, lambda: generate(site, name)))
    assert rows(name) == unbroken_rows
    assert [storage.filesystem(path).modified(path) for path in parts] == stamps


@pytest.mark.parametrize("fault", FAULTS)
def test_training_ends_at_the_weights_of_an_unbroken_run(site, unbroken_weights, fault):
    name = f"run-{fault.__name__}"
    command = train(site, name)
    wait_for(lambda: is_training(f"{name}/model"), PATIENCE_SECONDS, command, pause=0.2)
    assert not storage.exists(f"s3://bucket/{name}/model/history.json")
    succeed(fault(site, command, lambda: train(site, name)))
    assert weights(f"{name}/model") == unbroken_weights
    assert logged_runs(site, name) == logged_runs(site, "unbroken")


def test_a_round_of_retraining_waits_for_mlflow_and_promotes_its_model(site):
    command, model = train(site, "series", "--stage=retrain"), "series/rounds/00001/model"
    wait_for(lambda: is_training(model), PATIENCE_SECONDS, command, pause=0.2)
    site.mlflow.kill()
    wait_for(lambda: "waiting up to" in command.output(), PATIENCE_SECONDS, command, pause=1)
    site.mlflow.start()
    assert "promoted: version 1 of series" in succeed(command)
    assert mlflow_client.client(site.tracking).get_model_version_by_alias("series", "champion").version == "1"
