"""Each test really kills or breaks something, and compares the outcome with that of an unbroken run."""

import json
import shutil
import subprocess
import sys
import threading

import psutil
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import load_file

from keystitch import UsageError
from keystitch.config.validation import merge
from keystitch.files.dataset import Dataset
from keystitch.runtime import mlflow_client
from keystitch.storage import cache
from support import servers
from support.corpora import TINY, read_jsonl, sentences, tiny_data, write_lines
from support.servers import kill, wait_for

pytestmark = pytest.mark.engines


def succeed(result):
    assert result.status == 0, result.err
    return result


def kill_ray_process(title, once):
    """When `once()` holds, a thread kills one of this test run's own Ray workers. Gives a list of the killed."""
    killed = []

    def watch():
        wait_for(once)
        for process in psutil.Process().children(recursive=True):
            if not killed and process.is_running() and "".join(process.cmdline()[:1]).startswith(title):
                process.kill()
                killed.append(process)

    threading.Thread(target=watch, daemon=True).start()
    return killed


@pytest.fixture
def bulk(cli, tmp_path, random_model):
    """The arguments of a bulk job, and the rows of an unbroken run of it."""
    requests = write_lines(tmp_path / "requests.txt", [" ".join(text.split()[1:3]) for text in sentences(400)])
    arguments = ["generate", requests, "--model", random_model(), "--temperature", 1, "--shard-rows", 20]
    succeed(cli(*arguments, "--out", "whole.jsonl"))
    return arguments, [(row["id"], row["text"]) for row in read_jsonl(tmp_path / "whole.jsonl")]


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}


def committed(out):
    """The shards that have a receipt."""
    parts = [out / f"part-{path.stem}.parquet" for path in out.glob("_work/receipts/*.json")]
    return {path: path.stat().st_mtime_ns for path in parts}


def texts(out):
    return [(row["id"], row["text"]) for row in pq.read_table(out).to_pylist()]


def test_bulk_generation_survives_a_killed_actor(cli, tmp_path, bulk, ray_cluster):
    (arguments, expected), out, early = bulk, tmp_path / "out", {}
    killed = kill_ray_process("ray::MapWorker", lambda: early.update(committed(out)) or len(early) >= 2)
    succeed(cli(*arguments, "--out", out, "--actors", 2))
    assert killed and len(early) < 20
    assert texts(out) == expected and early.items() <= stamps(out, "part-*").items()


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_bulk_generation_resumes_after_its_driver_is_killed(cli, program, tmp_path, bulk, random_model, engine):
    (arguments, expected), out = bulk, tmp_path / "out"
    process = program(*arguments, "--out", out, "--engine", engine)
    wait_for(lambda: len(committed(out)) >= 2, process=process)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_for(lambda: not [one for one in family if one.is_running() and one.status() != psutil.STATUS_ZOMBIE])
    early = committed(out)
    assert len(early) < 20 and "has not finished" in cli("evaluate", out).err
    other = write_lines(tmp_path / "other.txt", ["storm"])
    for change in (["--model", random_model("t5")], ["--seed", 1], [other]):
        assert "--overwrite" in cli(*arguments, *change, "--out", out).err
    succeed(cli(*arguments, "--out", out))
    assert texts(out) == expected and early.items() <= stamps(out, "part-*").items()


@pytest.fixture
def training(cli, tmp_path):
    """The arguments of a training run of under one epoch, and the weights of an unbroken one."""
    data = tiny_data(tmp_path, sentences(1200), method="staged")
    train = {"max_steps": 200, "batch_tokens": 64, "accumulation": 2, "checkpoint_every_steps": 10}
    recipe = merge(TINY, {"train": train, "model": {"dropout": 0.1}, "tracking": {"enabled": False}})
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    arguments = ["train", "--data", data.folder, "--recipe", "tiny.yaml"]
    succeed(cli(*arguments, "--out", "whole"))
    assert json.loads((tmp_path / "whole/keystitch.json").read_text())["training"]["epochs"] < 1
    return arguments, load_file(tmp_path / "whole/generator/model.safetensors")


def has_checkpoint(out):
    return any(out.glob("checkpoints/step-*/state.json"))


def test_training_survives_a_killed_worker(cli, tmp_path, training, ray_cluster):
    (arguments, expected), out = training, tmp_path / "out"
    killed = kill_ray_process("ray::RayTrainWorker", lambda: has_checkpoint(out))
    succeed(cli(*arguments, "--out", out, "--set", "train={engine: ray, workers: 2, accumulation: 1}"))
    assert killed
    torch.testing.assert_close(load_file(out / "generator/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_training_resumes_after_its_driver_is_killed(cli, program, tmp_path, training, engine):
    (arguments, expected), out = training, tmp_path / "out"
    process = program(*arguments, "--out", out, f"--set=train.engine={engine}")
    wait_for(lambda: has_checkpoint(out), process=process)
    kill(process)
    assert not (out / "keystitch.json").exists()
    half_written = out / "checkpoints/step-000000199"
    half_written.mkdir()
    (half_written / "weights.safetensors").write_bytes(b"cut")
    succeed(cli(*arguments, "--out", out))
    torch.testing.assert_close(load_file(out / "generator/model.safetensors"), expected, rtol=0, atol=0)


def test_a_killed_prepare_leaves_no_data_set_and_keeps_its_work(cli, program, tmp_path):
    lines = [f"{text} It was the case of number {count}." for count in range(8) for text in sentences(1000)]
    arguments, out = ["prepare", write_lines(tmp_path / "corpus.txt", lines)], tmp_path / "out"
    process = program(*arguments, "--out", out)
    wait_for(lambda: list(out.glob("_work/receipts/train-*.json")), process=process)
    kill(process)
    with pytest.raises(UsageError, match="not a finished data set"):
        Dataset.open(str(out))
    parts = [out / f"train/{path.stem}.parquet" for path in out.glob("_work/receipts/train-*.json")]
    early = {path: path.stat().st_mtime_ns for path in parts}
    for name in ("out", "whole"):
        succeed(cli(*arguments, "--out", name, "--", "--direct_running_mode=in_memory"))
    assert early.items() < stamps(out, "train/*").items()
    assert pq.read_table(out / "train").equals(pq.read_table(tmp_path / "whole/train"))


@pytest.mark.slow
def test_training_goes_on_while_the_mlflow_server_is_dead(program, tmp_path):
    data, port, out = tiny_data(tmp_path), servers.free_port(), tmp_path / "out"
    train = {"max_steps": 400, "validate_every_steps": 50, "checkpoint_every_steps": 5}
    tracking = {"uri": f"http://someone:{servers.SECRET}@127.0.0.1:{port}"}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(merge(TINY, {"train": train, "tracking": tracking})))
    with servers.mlflow(tmp_path, port):
        process = program("train", "--data", data.folder, "--recipe", "tiny.yaml", "--out", out)
        wait_for(lambda: has_checkpoint(out), process=process)
    warning = next(line for line in process.stderr if "MLflow" in line)
    assert "the work goes on" in warning
    wait_for((out / "keystitch.json").exists, process=process)
    with servers.mlflow(tmp_path, port):
        output = "".join(process.communicate())
        assert process.returncode == 0 and "did not get everything" not in output
        store = mlflow_client.client(f"http://127.0.0.1:{port}")
        [run] = store.search_runs([store.get_experiment_by_name("keystitch").experiment_id], "run_name = 'train'")
        losses = store.get_metric_history(run.info.run_id, "validation_loss")
    assert (run.info.status, sorted(point.step for point in losses)) == ("FINISHED", list(range(0, 401, 50)))
    logs = [path.read_text() for path in (cache.cache_folder() / "logs").iterdir()]
    assert servers.SECRET not in "".join([warning, output, *logs])


def test_a_full_disk_is_named_and_costs_no_earlier_result(cli, tmp_path, bulk):
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size={}k none disk"
    if not shutil.which("unshare") or subprocess.run([*private, "sh", "-c", mount.format(4)], cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    arguments, expected = bulk
    script = f'{mount.format(300)} && "$@" --out disk/out; status=$?; cp -a disk/out .; exit $status'
    command = [*private, "sh", "-c", script, "sh", sys.executable, "-m", "keystitch", *map(str, arguments)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and "disk/out/" in last and last.endswith("No space left on device"), result.stderr
    early = committed(tmp_path / "out")
    assert 0 < len(early) < 20 and "Traceback" not in result.stderr
    succeed(cli(*arguments, "--out", "out"))
    assert texts(tmp_path / "out") == expected and early.items() <= stamps(tmp_path / "out", "part-*").items()
