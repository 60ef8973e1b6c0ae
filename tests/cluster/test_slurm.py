"""The `sbatch` script on a real Slurm: a controller on the first host, and the other two as its nodes."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import corpora
from support.cluster_jobs import dated_sentences
from support.servers import wait_for

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "infra/slurm/keystitch.sbatch"
SETTINGS = """
ClusterName=test
SlurmctldHost={head.name}({head.address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MessageTimeout=60
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation={head.home}/state
SlurmdSpoolDir={head.home}/spool
SlurmctldPidFile={head.home}/slurmctld.pid
SlurmdPidFile={head.home}/slurmd.pid
NodeName={nodes[0].name} NodeAddr={nodes[0].address} CPUs=1
NodeName={nodes[1].name} NodeAddr={nodes[1].address} CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(hosts, folder, monkeypatch):
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if Path("/proc/self/uid_map").read_text().split()[2] == "1":
        pytest.skip("Slurm needs the machine's real root")
    head, *nodes = hosts
    (folder / "slurm.conf").write_text(SETTINGS.format(head=head, nodes=nodes))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    for host in hosts:
        host.power_off()
        host.power_on()
        host.start(["slurmctld" if host is head else "slurmd", "-D"], "slurm.log")
    idle = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
    try:
        wait_for(lambda: subprocess.run(idle, capture_output=True, text=True).stdout.strip() == "2", pause=1)
        yield nodes
    finally:
        for host in hosts:
            host.power_off()


def test_a_recipe_runs_across_an_allocation_and_leaves_no_ray_behind(slurm, folder, recipe):
    corpus = corpora.write_lines(folder / "corpus.txt", dated_sentences(range(4)))
    own = {"HOME": str(slurm[0].home), "KEYSTITCH_CACHE": f"{slurm[0].home}/cache"}
    command = ["sbatch", "--wait", "--nodes=2", "--output=sbatch.log", SCRIPT, "run", recipe, "--out=slurm run"]
    command += [f"--set=corpus={corpus}", "--set=tracking.enabled=false", "--set=train.max_steps=10"]
    command += ["--set=train.sharding=fsdp"]
    variables = os.environ | own | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    status = subprocess.run(command, cwd=folder, env=variables, timeout=1200).returncode
    assert status == 0, (folder / "sbatch.log").read_text()
    assert "starting 2 Dask workers" in (folder / "sbatch.log").read_text()
    assert json.loads((folder / "slurm run/model/keystitch.json").read_text())["training"]["nodes"] == 2
    assert (folder / "slurm run/report.html").exists()
    wait_for(lambda: not [line for node in slurm for line in node.commands() if "ray" in line], pause=1)
