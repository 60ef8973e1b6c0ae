"""A site of three hosts: Ray's head, which runs no work, and two nodes of one core. Beside them, a store and MLflow."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from keystitch import storage
from keystitch.config.validation import merge
from keystitch.errors import KeystitchError
from keystitch.runtime import machine
from keystitch.workflows.submission import Cluster
from support import corpora, servers
from support.hosts import SERVICES, STORE_PORT, Host, Service, make_bridge

STORE, MLFLOW = f"http://{SERVICES}:{STORE_PORT}", f"http://{SERVICES}:5000"
#: Ray ends on a node that has lost its head, and a service manager would start it again.
_SUPERVISED = ["sh", "-c", 'while :; do "$@"; sleep 2; done', "sh"]
#: Three hosts share the machine's cores, so Ray's processes start slowly, and its workers must not yield to the rest.
_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "400",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "400",
    "RAY_agent_register_timeout_ms": "400000",
    "RAY_worker_register_timeout_seconds": "400",
    "RAY_worker_niceness": "0",
}
#: `ray`, without the server for Ray Client. That ends a head which takes over 30 seconds to start, and has no switch.
_PROGRAM = "from ray.scripts import scripts; scripts.get_ray_client_dependency_error = ImportError; scripts.main()"
_RECIPE = {
    "corpus": "s3://bucket/corpus",
    "prepare": {"test": 4},
    "model": {"dropout": 0.1},
    "train": {"engine": "ray", "workers": 2, "max_steps": 120, "batch_tokens": 64, "checkpoint_every_steps": 10},
    "retrain": {"held_out_share": 0.05},
    "tracking": {"uri": MLFLOW},
}


@pytest.fixture(scope="session")
def installed_in():
    if not (folder := os.environ.get("KEYSTITCH_TEST_SITE")):
        pytest.skip("`make test-cluster` runs this, in a network of its own")
    return Path(folder)


@pytest.fixture(scope="session")
def folder(installed_in):
    make_bridge()
    (installed_in / "s").mkdir()
    return installed_in / "s"


def _store_works():
    """Its port opens before its volumes are there."""
    import boto3
    from botocore.config import Config

    client = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))
    with contextlib.suppress(Exception):
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="bucket")
        return client.put_object(Bucket="bucket", Key="ready", Body=b"ready")


@pytest.fixture(scope="session")
def store(folder):
    """SeaweedFS, with the bucket `bucket`, which has a corpus."""
    (folder / "store").mkdir()
    command = ["weed", "server", "-dir=store", f"-ip={SERVICES}", "-s3", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=30"]
    command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
    with machine.environment(**servers.S3_KEYS, AWS_ENDPOINT_URL=STORE):
        service = Service(command, folder / "store.log", lambda: servers.answers(f"{STORE}/status") and _store_works())
        service.start()
        storage.write_bytes("s3://bucket/corpus/a.txt", "\n".join(corpora.sentences(300)).encode())
        yield service
        service.kill()


@pytest.fixture(scope="session")
def mlflow(folder, installed_in, store):
    """On PostgreSQL, with its artifacts in the store."""
    not_root = ["unshare", "--user", "--map-user=1"]
    subprocess.run([*not_root, "initdb", "-A", "trust", "-U", "mlflow", folder / "postgres"], check=True)
    postgres, log = [*not_root, "postgres", "-D", folder / "postgres", "-k", folder], folder / "postgres.log"
    command = [installed_in / "venv/bin/mlflow", "server", "--host", SERVICES, "--port", 5000, "--workers", 1]
    command += ["--allowed-hosts", f"{SERVICES}:5000", "--artifacts-destination", "s3://bucket/mlflow"]
    command += ["--backend-store-uri", "postgresql+psycopg2://mlflow@127.0.0.1/postgres"]
    with servers.serving(postgres, log, lambda: "ready to accept connections" in log.read_text()):
        no_jobs = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        service = Service(command, folder / "mlflow.log", lambda: servers.answers(f"{MLFLOW}/health"), **no_jobs)
        yield service.start()
        service.kill()


@pytest.fixture(scope="session")
def recipe(folder):
    (folder / "tiny.yaml").write_text(yaml.safe_dump(merge(corpora.TINY, _RECIPE)))
    return folder / "tiny.yaml"


@pytest.fixture(scope="session")
def hosts(folder):
    return [Host(number, folder) for number in (1, 2, 3)]


class Site:
    def __init__(self, hosts, folder, recipe, store, mlflow):
        self.hosts, self.folder, self.recipe, self.store, self.mlflow = hosts, folder, recipe, store, mlflow
        self.head, self.address, self.tracking = hosts[0], f"http://{hosts[0].address}:8265", MLFLOW
        self.commands = []

    def boot(self, host):
        host.power_on()
        command = ["python", "-c", _PROGRAM, "start", "--block", "--disable-usage-stats"]
        command += [f"--node-ip-address={host.address}"]
        if host is self.head:
            command += ["--head", "--num-cpus=0", f"--dashboard-host={host.address}"]
        else:
            command += [f"--address={self.head.address}:6379", "--num-cpus=1"]
        command += ["--object-store-memory=100000000"]
        host.start([*_SUPERVISED, *command], "ray.log", **_RAY)

    def alive(self):
        """The addresses of the nodes that Ray counts on; None while the head does not answer."""
        with contextlib.suppress(KeystitchError, KeyError, ValueError):
            return {node["node_ip"] for node in Cluster.at(self.address).nodes()}

    def make_whole(self):
        for host in self.hosts:
            host.connect() if host.is_on else self.boot(host)
            servers.wait_for(self.alive, 600, pause=2)  # a node gives up on a head that is still starting
        servers.wait_for(lambda: self.alive() == {host.address for host in self.hosts}, 600, pause=2)

    def submit(self, name, *arguments):
        """Starts the wheel's `keystitch submit`. Its output goes to `name`.log."""
        command = ["keystitch", "submit", self.recipe, "--address", self.address, "--no-install", *arguments]
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(list(map(str, command)), cwd=self.folder, stdout=log, stderr=log)
        process.output = (self.folder / f"{name}.log").read_text
        self.commands.append(process)
        return process

    def end_jobs(self):
        while self.commands:
            self.commands[-1].kill()
            self.commands.pop().wait()
        with contextlib.suppress(KeystitchError):
            cluster = Cluster.at(self.address)
            for job in cluster.jobs():
                job["ended"] or cluster.stop(job["id"])


@pytest.fixture(scope="session")
def ray_site(hosts, folder, recipe, store, mlflow):
    site = Site(hosts, folder, recipe, store, mlflow)
    site.make_whole()
    yield site
    for host in hosts:
        host.power_off()


@pytest.fixture
def site(ray_site):
    ray_site.make_whole()
    yield ray_site
    ray_site.end_jobs()
