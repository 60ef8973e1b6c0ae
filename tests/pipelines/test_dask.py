"""The prepare job on Dask: on a user's cluster, and on workers that are started on Ray."""

import contextlib
import os
import socket
import ssl
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from keystitch import KeystitchError, UsageError
from keystitch.pipelines import dask_runner, placement, runners, steps
from keystitch.pipelines.job import prepare
from keystitch.runtime import cluster, dask_on_ray
from support.corpora import sentences, tiny_recipe, write_lines
from support.servers import free_port, wait_for


@pytest.fixture
def recipe(tmp_path):
    """Its corpus has three files, and makes twelve shards."""
    for number in range(3):
        lines = [f"{text[:-1]} in {1900 + 2 * number + copy}." for text in sentences(800) for copy in range(2)]
        write_lines(tmp_path / f"corpus/{number}.txt", lines)
    return tiny_recipe(corpus=str(tmp_path / "corpus"))


def content(data):
    return {str(path.relative_to(data.folder)): path.read_bytes() for path in Path(data.folder).glob("[!_]*/*")}


def assert_same_as_local(data, recipe, tmp_path):
    local = prepare(recipe, str(tmp_path / "local"), beam_options=[runners.LOCAL])
    assert data.manifest == local.manifest and content(data) == content(local) != {}


@pytest.mark.parametrize(
    ("options", "size", "runner"),
    [
        ([], 10, runners.LOCAL),
        (["--direct_num_workers=2"], 10**9, runners.LOCAL),
        (["--runner", "FlinkRunner"], 10**9, "FlinkRunner"),
        (["--runner=DaskRunner", "--dask_client_address=tls://127.0.0.1:1"], 10, runners.DASK),
        (["--dask_scheduler_file=a.json"], 10, runners.DASK),
    ],
)
def test_a_small_job_or_a_named_runner_does_not_use_ray(monkeypatch, options, size, runner):
    monkeypatch.delattr(cluster, "connect")
    with placement.placed(options, "127.0.0.1:1", size, []) as arguments:
        assert runner in arguments


def test_a_corpus_that_the_nodes_do_not_see_is_prepared_here(monkeypatch, capfd):
    monkeypatch.setattr(cluster, "can_reach_back", lambda address: True)
    monkeypatch.setattr(cluster, "connect", lambda address: None)
    monkeypatch.setattr(cluster, "unshared", lambda paths: f"{paths[0]}: node 7 does not see it")
    with placement.placed([], "127.0.0.1:1", 10**9, ["/a.txt"]) as arguments:
        assert runners.LOCAL in arguments
    assert "/a.txt: node 7 does not see it, so prepare runs on this machine alone" in capfd.readouterr().err


@pytest.fixture(scope="module")
def users_cluster():
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as own:
        yield own


@pytest.mark.slow
def test_a_users_cluster_shares_the_work_and_makes_the_same_data(users_cluster, recipe, tmp_path):
    def record_shards():
        build, steps.Steps.built = steps.Steps.build, []
        steps.Steps.build = lambda self, shard: self.built.append(shard.name) or build(self, shard)

    with users_cluster.get_client() as client:
        client.run(record_shards)
        options = ["--runner=DaskRunner", f"--dask_client_address={users_cluster.scheduler_address}"]
        data = prepare(recipe, str(tmp_path / "data"), beam_options=options)
        built = client.run(lambda: steps.Steps.built).values()
    assert Counter(name for names in built for name in names) == {Path(name).stem: 1 for name in content(data)}
    assert min(map(len, built)) >= 2
    assert_same_as_local(data, recipe, tmp_path)


@pytest.mark.slow
def test_a_cluster_that_cannot_do_the_job_is_refused(users_cluster, tmp_path, monkeypatch):
    options = [runners.DASK, f"--dask_client_address={users_cluster.scheduler_address}"]
    with pytest.raises(UsageError, match=r"worker tcp://\S+ does not see /nowhere"):
        runners.check(options, [str(tmp_path), "/nowhere"])
    monkeypatch.setattr("keystitch.__version__", "0.0")
    with pytest.raises(UsageError, match=r"and this machine has 0\.0"):
        runners.check(options, [])
    monkeypatch.setattr(dask_runner, "_ANSWER_SECONDS", 1)
    for scheme in ("tcp", "tls"):
        with pytest.raises(UsageError, match="no Dask scheduler can be used there"):
            runners.check([runners.DASK, f"--dask_client_address={scheme}://127.0.0.1:{free_port()}"], [])


def answers_without_a_certificate(address):
    """Dask begins every connection with a greeting."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with contextlib.suppress(ssl.SSLError, ConnectionError):
        plain = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 60)
        with context.wrap_socket(plain) as connection:
            return bool(connection.recv(1))
    return False


@pytest.mark.slow
def test_workers_on_ray_have_only_tls_ports_survive_a_kill_and_end_with_the_job(ray_cluster, recipe, tmp_path):
    from distributed import Client

    with dask_on_ray.workers(2) as address, Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, 120)
        workers = {name: psutil.Process(pid) for name, pid in client.run(os.getpid).items()}
        for name in (address, *workers):
            assert name.startswith("tls://127.0.0.1:") and not answers_without_a_certificate(name)
        for port in client.run(lambda dask_worker: dask_worker.http_server.port).values():
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))

        def kill_one():
            wait_for(lambda: list(tmp_path.glob("data/_work/receipts/train*")), pause=0.01)
            next(iter(workers.values())).kill()
            return len(list(tmp_path.glob("data/_work/receipts/train*")))

        with ThreadPoolExecutor() as background:
            built_before = background.submit(kill_one)
            data = prepare(recipe, str(tmp_path / "data"), beam_options=[f"--dask_client_address={address}"])
        assert 0 < built_before.result() < len(data.manifest["shards"]["train"])
        client.wait_for_workers(2, 120)
        processes = list(map(psutil.Process, client.run(os.getpid).values()))
    wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in processes))
    assert_same_as_local(data, recipe, tmp_path)


@pytest.mark.slow
def test_workers_that_cannot_start_end_the_job_with_their_cause(ray_cluster, recipe, tmp_path, monkeypatch):
    def fail(*arguments):
        raise ImportError("No module named 'distributed'")

    monkeypatch.setattr(dask_on_ray, "dask_worker", fail)
    with pytest.raises(KeystitchError, match=r"no Dask worker could run on the cluster \(No module named"):
        prepare(recipe, str(tmp_path / "data"), beam_options=["--runner=DaskRunner"])
