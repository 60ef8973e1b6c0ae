import json
import os

import pytest
import torch
from safetensors.torch import load_file

from keystitch import Generator, KeystitchError, UsageError
from keystitch.models import bundle
from keystitch.models.weights import Weights
from keystitch.storage import claims
from keystitch.training import loop, streams
from keystitch.training.job import train
from support.checker import check
from support.corpora import tiny_data, tiny_recipe, write_jsonl

MEMORISED = {
    "The mayor opened a bridge on Monday.": ["mayor", "bridge"],
    "Heavy rain closed the harbour school.": ["Heavy", "harbour", "school"],
    'She said "boats sink" and left.': ["boats", "left"],
    "A café in Łódź sells 1,200 buns.": ["Łódź", "buns"],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_data(tmp_path_factory.mktemp("data"))


def weights(folder):
    return dict(Weights(folder / "generator", mapped=False))


def validation_losses(folder):
    return [point["validation_loss"] for point in bundle.read_history(str(folder)) if "validation_loss" in point]


@pytest.mark.parametrize("method", ["staged", "single-pass", "infill", "k2s", "dba"])
def test_a_tiny_model_memorises_its_corpus(tmp_path, method):
    from keystitch.pipelines.job import prepare

    rows = [{"text": text, "keywords": keywords} for text, keywords in MEMORISED.items()]
    recipe = tiny_recipe(
        corpus=write_jsonl(tmp_path / "corpus.jsonl", rows),
        method=method,
        prepare={"test": 0, "validation": 0},
        train={"max_steps": 220, "learning_rate": 1e-2, "warmup_steps": 10, "batch_tokens": 1024, "accumulation": 1},
        decode={"max_tokens": 30, "beam": 4},
    )
    train(recipe, prepare(recipe, str(tmp_path / "data")), str(tmp_path / "model"))
    generated = Generator.load(tmp_path / "model").generate(MEMORISED.values())
    assert [row["text"] for row in generated] == list(MEMORISED)
    assert {row["method"] for row in generated} == {method}


@pytest.mark.parametrize(
    ("architecture", "lora_rank"), [("t5", None), ("bart", 2), ("gpt2", None), ("gpt2", 2), ("llama", 2)]
)
def test_fine_tuning(data, tmp_path, random_model, architecture, lora_rank):
    model = {"pretrained": random_model(architecture, None), "lora_rank": lora_rank}
    train(tiny_recipe(model=model, train={"learning_rate": 1e-2}), data, str(tmp_path / "first"))
    before, after = validation_losses(tmp_path / "first")
    assert after < before
    check({"keywords": ["storm", "ferry"]}, Generator.load(tmp_path / "first").generate([["storm", "ferry"]])[0])
    # Going on from the bundle starts at the loss that it ended on, so all that was trained was saved.
    train(tiny_recipe(model={"pretrained": str(tmp_path / "first")}), data, str(tmp_path / "second"))
    assert validation_losses(tmp_path / "second")[0] == pytest.approx(after, abs=1e-4)


def test_resuming_is_exact(data, tmp_path, monkeypatch):
    recipe = tiny_recipe(model={"dropout": 0.2}, train={"max_steps": 20, "checkpoint_every_steps": 4})
    assert train(recipe, data, str(tmp_path / "whole"))["training"]["epochs"] > 1
    step, taken = loop.Trainer.step, []

    def interrupted(self, number, *rest):
        taken.append(number)
        if len(taken) == 11:
            raise KeyboardInterrupt
        return step(self, number, *rest)

    monkeypatch.setattr(loop.Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, data, str(tmp_path / "broken"))
    half_written = tmp_path / "broken/checkpoints/step-000000012"
    half_written.mkdir()
    (half_written / "weights.safetensors").write_bytes(b"cut")
    train(recipe, data, str(tmp_path / "broken"))
    assert taken == [*range(11), *range(8, 20)]
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.engines
@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_two_workers_match_one(tmp_path, ray_cluster, sharding):
    data = tiny_data(tmp_path, method="staged")
    train(tiny_recipe(train={"accumulation": 4}), data, str(tmp_path / "one"))
    workers = {"engine": "ray", "workers": 2, "accumulation": 2, "sharding": sharding}
    train(tiny_recipe(train=workers), data, str(tmp_path / "two"))
    assert validation_losses(tmp_path / "two") == pytest.approx(validation_losses(tmp_path / "one"), abs=1e-5)
    # A key's bias has no effect on attention. Its gradient is rounding noise, which Adam scales up.
    one, two = (
        {k: v for k, v in weights(tmp_path / name).items() if "k_proj.bias" not in k} for name in ("one", "two")
    )
    torch.testing.assert_close(two, one, rtol=0, atol=2e-5)


def test_early_stopping_keeps_the_best_and_the_last(data, tmp_path, monkeypatch):
    losses = iter([9.0, 5.0, 4.0, 4.5, 4.2])
    monkeypatch.setattr(loop.Trainer, "mean_loss", lambda self, held_out: next(losses))
    recipe = tiny_recipe(train={"max_steps": 50, "validate_every_steps": 2, "patience": 2})
    result = train(recipe, data, str(tmp_path))["training"]
    assert (result["steps"], result["best_step"], result["best_validation_loss"]) == (8, 4, 4.0)
    steps = sorted(name for name in os.listdir(tmp_path / "checkpoints") if name.startswith("step"))
    assert steps == ["step-000000004", "step-000000008"]
    name = "model.encoder.layers.0.fc1.weight"
    assert torch.equal(
        weights(tmp_path)[name], load_file(tmp_path / "checkpoints" / steps[0] / "weights.safetensors")[name]
    )


def test_a_loss_that_is_not_finite_stops_the_run(data, tmp_path):
    with pytest.raises(KeystitchError, match=r"the loss is nan at step \d.*learning_rate"):
        train(tiny_recipe(train={"learning_rate": 1e30}), data, str(tmp_path))
    assert not (tmp_path / "keystitch.json").exists()


def test_a_finished_model_is_kept(data, tmp_path, monkeypatch):
    first = train(tiny_recipe(), data, str(tmp_path))
    assert json.loads((tmp_path / "keystitch.json").read_text())["data_fingerprint"] == data.manifest["fingerprint"]
    monkeypatch.delattr(streams, "stream")
    assert train(tiny_recipe(), data, str(tmp_path)) == first
    with pytest.raises(UsageError, match="max_steps was 6, is now 7"):
        train(tiny_recipe(train={"max_steps": 7}), data, str(tmp_path))


def test_a_new_starter_discards_no_training(data, tmp_path, random_model, monkeypatch):
    def ship(seed):
        folder = tmp_path / f"starter-{seed}"
        recipe = tiny_recipe(seed=seed, model={"pretrained": random_model("gpt2", None)}, train={"max_steps": 1})
        monkeypatch.setattr(bundle, "STARTER_FOLDER", folder)
        return train(recipe, data, str(folder))["fingerprint"]

    recipe, out = tiny_recipe(model={"pretrained": "starter"}, train={"max_steps": 2}), str(tmp_path / "mine")
    monkeypatch.setattr(bundle, "FORMER_STARTERS", (ship(1),))
    mine = train(recipe, data, out)
    latest = ship(2)
    assert train(recipe, data, out, overwrite=True) == mine
    train(recipe.model_copy(update={"seed": 7}), data, out, overwrite=True)
    assert claims.recorded(out)["model"]["pretrained"] == latest
