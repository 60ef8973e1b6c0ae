"""Serving a command on a cron expression, with Prefect."""

import contextlib
import datetime
import importlib.util
import os
import socket
import subprocess
import sys
import time
import urllib.request
import zoneinfo
from collections.abc import Iterator

from keystitch import storage
from keystitch.errors import KeystitchError, UsageError
from keystitch.runtime import console, machine
from keystitch.storage import cache

_QUIET = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_START_SECONDS = 300


def _answers(api: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{api}/health", timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def _own_server(name: str) -> Iterator[None]:
    """On loopback. Its history outlives it, in the cache."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    api, home = f"http://127.0.0.1:{port}/api", cache.cache_folder() / "prefect" / storage.fingerprint(name)
    home.mkdir(parents=True, exist_ok=True)
    with machine.environment(**_QUIET, PREFECT_API_URL=api, PREFECT_HOME=str(home)), machine.no_children_left():
        command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
        server, deadline = subprocess.Popen(command, stdin=subprocess.DEVNULL), time.monotonic() + _START_SECONDS
        console.say("no PREFECT_API_URL is set, so a Prefect server starts on this machine")
        while not _answers(api):
            if server.poll() is not None or time.monotonic() > deadline:
                raise KeystitchError("Prefect's server did not start")
            time.sleep(1)
        yield


def serve(name: str, arguments: list[str], cron: str, timezone: str) -> None:
    """Run `keystitch ARGUMENTS` at each tick, one at a time, until interrupted."""
    if importlib.util.find_spec("prefect") is None:
        raise UsageError("scheduling needs Prefect. In a clone, run `pip install '.[schedule]'`.")
    import cronsim

    try:
        cronsim.CronSim(cron, datetime.datetime.now(zoneinfo.ZoneInfo(timezone)))
    except cronsim.CronSimError as error:
        raise UsageError(f"--cron {cron!r}: {error}. It has five fields, as in '0 3 * * 1'.") from error
    except (zoneinfo.ZoneInfoNotFoundError, ValueError) as error:
        raise UsageError(f"--timezone {timezone}: no such zone. They are named like Europe/Paris.") from error
    with contextlib.nullcontext() if os.environ.get("PREFECT_API_URL") else _own_server(f"{os.getcwd()}/{name}"):
        from prefect.deployments.runner import EntrypointType
        from prefect.schedules import Cron

        from keystitch.flows import retrain

        api = os.environ["PREFECT_API_URL"]
        console.say(f"{name}: retraining at '{cron}' ({timezone}); runs are shown at {api.removesuffix('/api')}")
        try:
            retrain.serve(
                name,
                schedule=Cron(cron, timezone=timezone),
                parameters={"arguments": arguments, "folder": os.getcwd()},
                limit=1,
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        except (RuntimeError, OSError) as error:
            raise UsageError(f"{api}: Prefect cannot be used there ({error})") from error
