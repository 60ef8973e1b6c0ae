import json

import pytest

from keystitch import UsageError, storage
from keystitch.config.generate import GenerateSettings
from keystitch.inference.bulk import job as bulk
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import cluster
from keystitch.training import ray_driver
from keystitch.training.worker import WorkerJob
from support.corpora import tiny_data, tiny_recipe, write_jsonl

pytestmark = pytest.mark.engines


@pytest.mark.parametrize(("submitted_with", "threads"), [(None, 1), ({}, 8), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_rays_own_thread_limit_for_a_driver_is_not_the_users(monkeypatch, submitted_with, threads):
    import ray
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 16}}])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if submitted_with is not None:
        monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, json.dumps({"runtime_env": {"env_vars": submitted_with}}))
    assert cluster.divide(2, "cpu").threads == threads


def test_one_workers_error_does_not_leave_the_others_waiting(ray_cluster, tmp_path):
    class Failing(WorkerJob):
        def work(self, process_group):
            if process_group.rank:
                raise UsageError("only on the second worker")
            process_group.total(1.0)

    recipe = tiny_recipe(train={"engine": "ray", "workers": 2, "max_failures": 0})
    with pytest.raises(UsageError, match="only on the second worker"):
        ray_driver.run_on_ray(Failing(recipe, tiny_data(tmp_path), str(tmp_path / "model")))


def test_an_actor_that_cannot_use_its_gpu_says_so(ray_cluster, tmp_path, random_model, monkeypatch):
    import ray.data
    import torch

    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    map_batches = ray.data.Dataset.map_batches
    monkeypatch.setattr(cluster, "divide", lambda *_, **__: cluster.Share(1, 1, 1, 1))
    monkeypatch.setattr(ray.data.Dataset, "map_batches", lambda *args, num_gpus, **rest: map_batches(*args, **rest))
    requests = write_jsonl(tmp_path / "in.jsonl", [{"keywords": ["a"]}])
    with pytest.raises(UsageError, match="finds no GPU"):
        bulk.generate(
            [requests],
            str(tmp_path / "out"),
            GenerationConfig.choose(random_model(), None, {}),
            GenerateSettings(engine="ray"),
        )


def test_rays_storage_never_creates_a_bucket(s3):
    ray_driver._ray_storage("s3://bucket/run")["storage_filesystem"].create_dir("other/run")
    assert not storage.exists("s3://other")


def test_a_gpu_that_only_ray_counts_is_not_used(ray_cluster, monkeypatch):
    """Ray reports Apple Silicon as one GPU."""
    import ray
    import torch

    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    nodes = [node | {"Resources": node["Resources"] | {"GPU": 1}} for node in ray.nodes()]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    assert cluster.divide(1, "auto").gpus == 0
    with pytest.raises(UsageError, match="no GPU that it can use"):
        cluster.settled("cuda")
    monkeypatch.setattr(cluster, "_torch_has_gpu", lambda: True)
    assert cluster.divide(1, "auto").gpus == 1


def test_a_worker_that_needs_several_gpus_gets_them_on_one_node(monkeypatch, capfd):
    import ray

    monkeypatch.setattr(cluster, "is_embedded", lambda: False)
    nodes = [{"Alive": True, "Resources": {"CPU": 8, "GPU": count}} for count in (4, 3)]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    share = cluster.divide(None, "cuda", may_share_gpus=True, gpus_each=2)
    assert (share.workers, share.gpus) == (3, 2)
    assert cluster.divide(None, "cuda", gpus_wanted=5, gpus_each=2).workers == 2
    share = cluster.divide(None, "cpu", gpus_each=2)
    assert (share.workers, share.gpus) == (16, 0)
    with pytest.raises(UsageError, match="3 workers of 2 GPUs each need more than the 4 GPUs given"):
        cluster.divide(3, "cuda", gpus_wanted=4, gpus_each=2)
    assert not capfd.readouterr().err
    cluster.divide(None, "cuda", gpus_each=6)
    assert "6 GPUs are needed in groups of 6 and the cluster has 0" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("gigabytes", "workers", "cpus", "memory"),
    [([256], 16, 1, 1 / 16), ([33], 4, 4, 1 / 4), ([4], 1, 16, 1), ([17, 256], 4, 8, 1 / 2)],
)
def test_a_node_gets_no_more_copies_of_a_model_than_its_memory_holds(monkeypatch, gigabytes, workers, cpus, memory):
    import ray

    nodes = [{"Alive": True, "Resources": {"CPU": 16, "memory": size * 1e9}} for size in gigabytes]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    share = cluster.divide(None, "cpu", bytes_each=8 * 10**9)
    assert (share.workers, share.cpus, share.memory) == (workers, cpus, memory)
    assert cluster.divide(16, "cpu", bytes_each=8 * 10**9).workers == 16
