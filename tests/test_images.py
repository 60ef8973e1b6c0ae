"""The Dockerfile's CPU and Beam targets, built with buildah and run with no network but loopback.

Set KEYSTITCH_TEST_BUILD to options for `buildah build`, such as `--build-arg BASE=ours`, or to nothing.
"""

import json
import os
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml

from support.corpora import TINY, sentences, write_lines

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture
def inside(tmp_path):
    """Builds a target and runs a script in it, as the image's user, in `tmp_path`."""
    if not shutil.which("buildah") or "KEYSTITCH_TEST_BUILD" not in os.environ:
        pytest.skip("needs buildah, and KEYSTITCH_TEST_BUILD set to its options, if any")
    name = f"keystitch-test-{uuid.uuid4().hex[:8]}"
    tmp_path.chmod(0o777)

    def run(target, script):
        options = ["--layers", "--file=infra/Dockerfile", f"--target={target}", f"--tag={name}"]
        options += shlex.split(os.environ["KEYSTITCH_TEST_BUILD"])
        subprocess.run(["buildah", "build", *options, "."], cwd=ROOT, check=True)
        subprocess.run(["buildah", "from", "--pull-never", f"--name={name}", name], check=True)
        offline = ["unshare", "--net", "sh", "-c", 'ip link set dev lo up && exec "$@"', "sh"]
        # Beam's job service gives its workers the host's name, which must resolve with no network.
        command = ["buildah", "run", "--isolation=chroot", "--hostname=localhost"]
        command += [f"--volume={tmp_path}:/job", "--workingdir=/job", name]
        subprocess.run([*offline, *command, "bash", "-ec", f"id -u > user; {script}"], check=True)
        assert (tmp_path / "user").read_text() == "1000\n"

    yield run
    for removal in ("rm", "rmi"):
        subprocess.run(["buildah", removal, name], capture_output=True)


def test_the_beam_image_is_a_worker_for_prepare(inside, tmp_path):
    """The pool is the one that Beam's launcher starts for `--worker_pool`."""
    write_lines(tmp_path / "corpus.txt", sentences(1200))
    script = """
        trap 'kill $(jobs -p)' EXIT
        python -m apache_beam.runners.portability.local_job_service_main --port 8099 2> service.log &
        python -m apache_beam.runners.worker.worker_pool_main --service_port 50000 2> pool.log &
        for port in 8099 50000; do
            timeout 300 bash -c "until : < /dev/tcp/127.0.0.1/$port; do sleep 1; done 2> /dev/null"
        done
        keystitch prepare corpus.txt --out data -- --runner=PortableRunner --job_endpoint=127.0.0.1:8099 \
            --environment_type=EXTERNAL --environment_config=127.0.0.1:50000 --sdk_location=container
    """
    inside("beam", script)
    assert json.loads((tmp_path / "data/manifest.json").read_text())["kept"] == 1200
    assert "sdk_worker" in (tmp_path / "pool.log").read_text()


def test_the_cpu_image_runs_every_stage(inside, tmp_path):
    write_lines(tmp_path / "corpus.txt", sentences(300))
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY | {"corpus": "corpus.txt"}))
    inside("cpu", "keystitch run tiny.yaml --out run --set train.engine=ray --set generate.engine=ray")
    summary = json.loads((tmp_path / "run/output/_summary.json").read_text())
    assert (summary["rows"], summary["failed"]) == (8, 0) and (tmp_path / "run/report.html").exists()
