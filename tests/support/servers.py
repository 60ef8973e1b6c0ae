"""Real servers on loopback. Each is a process group of its own, and is ended by its id."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
import venv
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
SECRET = "made-up-secret-7f3a91"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "made-up-id", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=240, process=None, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, getattr(process, "output", process.communicate)()
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True


def kill(process):
    """With everything that it has started, and no chance to clean up."""
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()


@contextlib.contextmanager
def serving(command, log, ready, **variables):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | variables
    with open(log, "a") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, env=environment, cwd=log.parent, start_new_session=True
        )
    try:
        wait_for(lambda: ready() or process.poll() is not None, seconds=600, pause=0.2)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        kill(process)


@contextlib.contextmanager
def s3(folder):
    """Yields the variables that lead to it. It has the bucket `bucket`."""
    port = free_port()
    with serving([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], folder / "s3.log", lambda: listens(port)):
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")).close()
        yield S3_KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


def mlflow(folder, port):
    command = [BIN / "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{folder}/server.db", "--artifacts-destination", folder / "artifacts"]
    health = f"http://127.0.0.1:{port}/health"
    return serving(command, folder / "mlflow.log", lambda: answers(health), MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


def _thin_environment(folder):
    """This one's packages but openpyxl, through links. Ray copies its environment to install into it."""
    venv.create(folder / "venv", symlinks=True)
    (folder / "packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("openpyxl"):
            (folder / "packages" / entry.name).symlink_to(entry)
    [own] = folder.glob("venv/lib/*/site-packages")
    (own / "linked.pth").write_text(f"import site; site.addsitedir({str(folder / 'packages')!r})\n")
    return folder / "venv/bin"


@contextlib.contextmanager
def ray_nodes(folder, scratch, variables):
    """Two nodes of one core each. Yields the dashboard's address. `scratch` must be short, since sockets lie in it."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # stops the probe of cloud metadata
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    thin = _thin_environment(folder)
    own = {
        "PATH": os.pathsep.join([str(thin), str(BIN), os.environ["PATH"]]),
        "HOME": str(folder),
        "XDG_CACHE_HOME": cache,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    port, dashboard = free_port(), free_port()

    def node(number, *options):
        ports = ("dashboard-agent-listen", "dashboard-agent-grpc", "runtime-env-agent", "metrics-export")
        command = [thin / "python", BIN / "ray", "start", "--block", "--disable-usage-stats"]
        command += [f"--node-ip-address=127.0.0.{number}", f"--temp-dir={scratch}/{number}"]
        command += [
            "--num-cpus=1",
            "--object-store-memory=100000000",
            *(f"--{name}-port={free_port()}" for name in ports),
        ]
        command += [
            f"--min-worker-port={10000 + 2000 * number}",
            f"--max-worker-port={11999 + 2000 * number}",
            *options,
        ]
        log = folder / f"node-{number}.log"
        return serving(
            command, log, lambda: "Ray runtime started" in log.read_text(), PYTHONUNBUFFERED="1", **own, **variables
        )

    head = [
        "--head",
        f"--port={port}",
        f"--dashboard-port={dashboard}",
        "--dashboard-host=127.0.0.1",
    ]
    with node(2, *head), node(3, f"--address=127.0.0.2:{port}"):
        wait_for(lambda: listens(dashboard))
        yield f"http://127.0.0.1:{dashboard}"
