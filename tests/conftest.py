import functools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

# Set before any library reads them. The tests must not call out, nor use a developer's own cluster or store.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", OMP_NUM_THREADS="1", AWS_EC2_METADATA_DISABLED="true")
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL", "AWS_PROFILE"):
    os.environ.pop(name, None)

pytest.register_assert_rewrite("support.checker")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of a test's id. Workers must collect the same ids, and gzip and zip data hold the time."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a process, for its fixtures' sake, and so do all that need the one Ray cluster."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if "ray_cluster" in item.fixturenames else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["KEYSTITCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _copied_mlflow_stores(tmp_path_factory):
    """A new SQLite store is a copy of an empty one, since MLflow's migrations take seconds for each."""
    from keystitch.runtime import mlflow_client

    empty, client = tmp_path_factory.mktemp("mlflow") / "empty.db", mlflow_client.client

    def from_copy(uri):
        path = Path(uri.removeprefix("sqlite:///"))
        if uri.startswith("sqlite:///") and path.parent.is_dir() and not path.exists():
            client(f"sqlite:///{empty}").search_experiments()
            shutil.copyfile(empty, path)
        return client(uri)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlflow_client, "client", from_copy)
        yield


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """The folder of a tiny model: a bundle for `method`, or a plain Transformers folder without one."""
    from support import models

    @functools.cache
    def folder(architecture="marian", method="single-pass"):
        path = tmp_path_factory.mktemp(f"{architecture}-{method}")
        models.save_bundle(path, architecture, method) if method else models.save_transformers(path, architecture)
        return str(path)

    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from support import models

    return models.save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def ray_cluster():
    """One embedded cluster for all the tests that need Ray."""
    from keystitch.runtime import cluster

    with cluster.session():
        cluster.connect(None)
        yield


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process, in `tmp_path`."""
    from keystitch.__main__ import run

    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capfd.readouterr()
        return Result(run(list(map(str, arguments))), *capfd.readouterr())

    return call


@pytest.fixture
def program(tmp_path):
    """Starts the command line as a process of its own, in `tmp_path`."""
    started = []

    def hear_ctrl_c():
        """A test run that a script starts in the background ignores it, and its children would too."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def start(*arguments):
        command = [sys.executable, "-m", "keystitch", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(
            subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, preexec_fn=hear_ctrl_c, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


@pytest.fixture(scope="session")
def auxiliary_settings(tmp_path_factory):
    from support import tasks

    return tasks.settings(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def placement_model(tmp_path_factory, auxiliary_settings):
    """The folder of a dependency-placement model, whose parser and guide have learnt the made-up treebank."""
    from keystitch.pipelines.job import prepare
    from keystitch.training.job import train
    from support import corpora, tasks

    folder = tmp_path_factory.mktemp("placement")
    recipe = corpora.tiny_recipe(
        task="dependency-placement", corpus=tasks.write_treebank(folder / "corpus"), **auxiliary_settings
    )
    train(recipe, prepare(recipe, str(folder / "data")), str(folder / "model"))
    return str(folder / "model")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """`s3://bucket` leads to a server on loopback. Gives the variables that say so."""
    from keystitch.runtime import machine
    from support import servers

    with servers.s3(tmp_path_factory.mktemp("s3")) as variables, machine.environment(**variables):
        yield variables


class Site(NamedTuple):
    address: str
    tracking: str
    folder: Path
    """Has the servers' logs, and `remote.yaml`, a tiny recipe for this site."""
    scratch: str


@pytest.fixture(scope="session")
def site(tmp_path_factory, s3):
    """Two Ray nodes, an object store with a corpus in it, and an MLflow server."""
    import yaml

    from keystitch import storage
    from support import corpora, servers

    folder, port = tmp_path_factory.mktemp("site"), servers.free_port()
    with (
        tempfile.TemporaryDirectory(prefix="ray") as scratch,
        servers.mlflow(folder, port),
        servers.ray_nodes(folder, scratch, s3) as address,
    ):
        storage.write_bytes("s3://bucket/corpus/a.txt", "\n".join(corpora.sentences(200)).encode())
        own = {"name": "remote", "corpus": "s3://bucket/corpus", "tracking": {"uri": f"http://127.0.0.1:{port}"}}
        (folder / "remote.yaml").write_text(yaml.safe_dump(corpora.TINY | own))
        yield Site(address, own["tracking"]["uri"], folder, scratch)
