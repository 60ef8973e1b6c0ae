"""Training on several workers, which are plain processes here. `test_job.py` runs them under Ray."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from keystitch import Generator, UsageError
from keystitch.config.train import TrainSettings
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import load_recipe
from keystitch.models import bundle, deferred, loading, networks
from keystitch.training import loop, models, ray_driver
from keystitch.training.checkpoints import Checkpoints
from keystitch.training.job import train
from support import gloo
from support.checker import check
from support.corpora import tiny_data, tiny_recipe
from support.models import ARCHITECTURES, save_gemma3

pytestmark = pytest.mark.engines
STORED = Path(__file__).parents[1] / "stored"
ALONE = {"accumulation": 2}
SHARDED = {"engine": "ray", "workers": 2, "sharding": "fsdp"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    monkeypatch.setattr(ray_driver, "run_on_ray", gloo.run_job)


def weights(folder):
    """A key's bias has no effect on attention. Its gradient is rounding noise, which Adam scales up."""
    saved = networks.load_generator(loading.resolve(folder)).state_dict()
    return {name: weight for name, weight in saved.items() if not name.endswith(("k_proj.bias", "c_attn.bias"))}


def validation_losses(folder):
    return [point["validation_loss"] for point in bundle.read_history(str(folder)) if "validation_loss" in point]


def train_until_killed(recipe, data, out, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises((ProcessExitedException, ProcessRaisedException)):
        patch.setattr(ray_driver, "run_on_ray", functools.partial(gloo.run_job, killed_at=step))
        train(recipe, data, str(out))


@pytest.mark.parametrize(
    ("architecture", "lora_rank"),
    [
        ("llama", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(None, None), ("t5", None), ("gpt2", 2)]),
    ],
)
def test_it_learns_what_ddp_and_one_worker_do(data, tmp_path, random_model, architecture, lora_rank):
    model = {"pretrained": architecture and random_model(architecture, None), "lora_rank": lora_rank, "dropout": 0.1}
    steps = {"max_steps": 3, "batch_tokens": 100, "learning_rate": 3e-3}  # an odd number of validation batches
    train(tiny_recipe(model=model, train=steps | ALONE), data, str(one := tmp_path / "one"))
    sharded = steps | SHARDED | {"activation_checkpointing": True}
    train(tiny_recipe(model=model, train=sharded), data, str(two := tmp_path / "two"))
    train(tiny_recipe(model=model, train=steps | SHARDED | {"sharding": "none"}), data, str(ddp := tmp_path / "ddp"))
    for other in (two, ddp):
        assert validation_losses(other) == pytest.approx(validation_losses(one), abs=1e-4)
        torch.testing.assert_close(weights(other), weights(one), rtol=0, atol=1e-4)
    for name in ("config.json", "generation_config.json"):
        assert (two / "generator" / name).read_text() == (one / "generator" / name).read_text()
    check({"keywords": ["storm", "ferry"]}, Generator.load(two).generate([["storm", "ferry"]])[0])


@pytest.mark.slow
def test_it_resumes_exactly_after_a_kill_and_on_any_number_of_workers(data, tmp_path):
    def recipe(**changes):
        steps = {"max_steps": 4, "checkpoint_every_steps": 2, "batch_tokens": 64}
        return tiny_recipe(model={"dropout": 0.2}, train=steps | SHARDED | {"accumulation": 3} | changes)

    train(recipe(), data, str(tmp_path / "whole"))
    train_until_killed(recipe(), data, tmp_path / "killed", 3)
    others = {"three": {"workers": 3, "accumulation": 2}, "one": {"engine": "local", "workers": 1, "accumulation": 6}}
    for name, changes in {"same": {}, **others}.items():
        out = shutil.copytree(tmp_path / "killed", tmp_path / name)
        state = json.loads((out / "checkpoints/step-000000002/state.json").read_text())
        assert train(recipe(**changes), data, str(out))["training"]["seconds"] > state["seconds"]
        assert bundle.read_history(str(out))[: len(state["history"])] == state["history"]
        torch.testing.assert_close(weights(out), weights(tmp_path / "whole"), rtol=0, atol=2e-5 if changes else 0)


def test_a_worker_holds_its_share_of_the_state_in_mixed_precision(data, random_model):
    settings = SHARDED | {"precision": "bfloat16", "activation_checkpointing": True}
    recipe = tiny_recipe(model={"pretrained": random_model("llama", None)}, train=settings)

    def measure(process_group):
        generator = models.build_generator(recipe, "single-pass", None)
        whole = sum(weight.nbytes for weight in generator.model.parameters())
        assert all(deferred.is_deferred(one) for name, one in generator.model.named_parameters() if "proj" in name)
        spec = generator.sharded_spec(data, recipe.train, process_group)
        trainer = loop.Trainer(spec, recipe.train, 0, process_group)
        trainer.optimizer.zero_grad = lambda: None
        batches = spec.reader.cut(list(spec.reader.encode(data.row_groups("train")[0])), recipe.train)
        trainer.step(0, batches[:2], 1e-3)
        moments = [state[name] for state in trainer.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        held = [*moments, *(tensor for weight in spec.objective.parameters() for tensor in (weight, weight.grad))]
        assert sum(tensor.to_local().nbytes for tensor in held) == pytest.approx(4 * whole / 2, rel=0.01)

    gloo.run(measure, 2)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma3"])
def test_deferred_weights_are_those_of_the_whole_model(tmp_path, random_model, architecture):
    if architecture == "gemma3":
        save_gemma3(tmp_path, max_shard_size="20KB")
    start = loading.resolve(tmp_path if architecture == "gemma3" else random_model(architecture, None))
    model = networks.load_generator(start, defer=True)
    assert sum(map(deferred.is_deferred, model.parameters())) >= 8
    deferred.materialise(model)
    torch.testing.assert_close(model.state_dict(), networks.load_generator(start).state_dict(), rtol=0, atol=0)


def test_weights_that_cannot_be_read_by_layer_are_refused(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 8}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"builds .*experts.* from other tensors"):
        networks.load_generator(loading.resolve(tmp_path), defer=True)
    with pytest.raises(ValueError, match="needs precision"):
        TrainSettings(sharding="fsdp", precision="float16")


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(STORED / "5cbf48e", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


def test_an_adapter_is_merged_into_deferred_weights(released):
    start = loading.resolve(released / "adapter")
    deferred.materialise(model := networks.load_generator(start, defer=True))
    torch.testing.assert_close(model.state_dict(), networks.load_generator(start).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_an_adapter_on_a_hub_model_is_saved_alone_with_its_best_weights(released, monkeypatch):
    def run_job(job):
        def work(process_group):
            import huggingface_hub.constants as hub

            hub.HF_HUB_CACHE, hub.HF_HUB_OFFLINE = str(released / "hub"), True
            loop.Trainer.mean_loss = scripted()
            job.work(process_group)

        gloo.run(work, 2)

    def scripted():
        losses = iter([9.0, 5.0, 4.0, 4.5])
        return lambda *_: next(losses)

    monkeypatch.setattr(ray_driver, "run_on_ray", run_job)
    monkeypatch.setattr(loop.Trainer, "mean_loss", scripted())
    for name, workers in (("one", ALONE), ("two", SHARDED)):
        changes = {"train": workers | {"max_steps": 3, "validate_every_steps": 1, "warmup_steps": 1}}
        recipe, data = (
            load_recipe(str(released / "adapter.yaml"), changes=changes),
            Dataset.open(str(released / "data")),
        )
        assert train(recipe, data, str(released / name))["training"]["best_step"] == 2
    one, two = (load_file(released / name / "adapter/adapter_model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-5)


def test_a_released_checkpoint_is_restored_into_slices():
    recipe = load_recipe(str(STORED / "v1/recipe.yaml"), changes={"train": SHARDED})
    data, folder = Dataset.open(str(STORED / "v1/data")), STORED / "v1/model/checkpoints"

    def restore(process_group):
        generator = models.build_generator(recipe, recipe.method, (folder / "tokenizer.json").read_text())
        trainer = loop.Trainer(
            generator.sharded_spec(data, recipe.train, process_group), recipe.train, 0, process_group
        )
        assert Checkpoints(str(folder.parent)).restore(trainer.weights, trainer.optimizer).step == 2
        saved, moments = (load_file(folder / f"step-000000002/{name}.safetensors") for name in ("weights", "optimizer"))
        for name, weight in trainer.weights.items():
            assert weight.full_tensor().equal(saved[name])
            assert trainer.optimizer.state[weight]["exp_avg"].full_tensor().equal(moments[f"{name}/exp_avg"])

    gloo.run(restore, 2)


@pytest.mark.parametrize("damaged", [None, "index.json", "optimizer-2-of-2-0000.safetensors"])
def test_a_stored_sharded_checkpoint_resumes_on_one_worker(tmp_path, damaged):
    out = shutil.copytree(
        STORED / "v2-sharded", tmp_path / "model", ignore=shutil.ignore_patterns("generator", bundle.FILE)
    )
    recipe, data = (
        load_recipe(str(STORED / "v1/recipe.yaml"), changes={"train": ALONE}),
        Dataset.open(str(STORED / "v1/data")),
    )
    if damaged:
        path = out / "checkpoints/step-000000002" / damaged
        path.write_bytes(path.read_bytes().replace(b"0", b"1", 1))
        with pytest.raises(UsageError, match=f"{damaged}: is damaged"):
            train(recipe, data, str(out))
        return
    train(recipe, data, str(out))
    torch.testing.assert_close(weights(out), weights(STORED / "v2-sharded"), rtol=0, atol=0)
