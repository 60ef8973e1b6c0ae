"""Nothing is lost, mixed or stale: one owner for a folder, and finished means whole."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load_file, save_file

from keystitch import Generator, UsageError, storage
from keystitch.models import bundle
from keystitch.storage import claims
from keystitch.training.job import train
from support.corpora import TINY, sentences, tiny_data, tiny_recipe, write_jsonl, write_lines
from support.models import ARCHITECTURES


@pytest.fixture
def commands(tmp_path, random_model):
    write_jsonl(tmp_path / "in.jsonl", [{"keywords": [f"word{number}"]} for number in range(6)])
    corpus = write_lines(tmp_path / "corpus.txt", sentences(1200))
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY | {"corpus": corpus, "tracking": {"enabled": False}}))
    return {
        "generate": ["generate", "in.jsonl", "--model", random_model(), "--shard-rows", 2],
        "prepare": ["prepare", corpus, "--recipe", "tiny.yaml"],
        "train": ["train", "--data", "data", "--recipe", "tiny.yaml"],
        "run": ["run", "tiny.yaml"],
    }


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and claims.LEASE not in path.parts)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize(
    ("name", "out", "folder"),
    [
        ("generate", "a.csv", ".a.csv.keystitch"),
        *((name, "a", "a") for name in ("generate", "prepare", "train", "run")),
    ],
)
def test_a_second_command_says_who_has_the_folder_and_changes_nothing(
    cli, commands, tmp_path, monkeypatch, name, out, folder
):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 3)
    tiny_data(tmp_path) if name == "train" else None
    before = contents(tmp_path)
    with claims.exclusively(str(tmp_path / folder), print):
        status, _, err = cli(*commands[name], "--out", out, *["--overwrite"] * (name != "run"))
    assert status == 1 and "is at work, so this command has changed nothing" in err and "process " in err
    assert contents(tmp_path) == before


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20 if path.suffix == ".safetensors" else 40] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [Path.unlink, cut_off, flip_a_bit])
def test_a_damaged_shard_of_an_output_is_named_and_alone_made_again(cli, commands, tmp_path, harm):
    cli(*commands["generate"], "--out", "out")
    rows, before = pq.read_table(tmp_path / "out").drop_columns("score"), contents(tmp_path / "out")
    harm(tmp_path / "out/part-000001.parquet")
    status, _, err = cli("evaluate", "out")
    assert status == 2 and "part-000001.parquet" in err
    status, _, err = cli(*commands["generate"][:-2], "--out", "out")
    assert status == 0 and "part-000001.parquet" in err
    assert pq.read_table(tmp_path / "out").drop_columns("score") == rows
    changed = {path.name for path, content in contents(tmp_path / "out").items() if before[path] != content}
    assert changed == {"part-000001.parquet", "_summary.json", "_ledger.jsonl.gz"}


def test_an_output_without_receipts_is_counted_and_made_again_whole(cli, commands, tmp_path):
    cli(*commands["generate"], "--out", "out")
    summary = json.loads((tmp_path / "out/_summary.json").read_text())
    del summary["receipts"], summary["shard_rows"]
    (tmp_path / "out/_summary.json").write_text(json.dumps(summary))
    assert "up to date" in cli(*commands["generate"], "--out", "out").err
    cut_off(tmp_path / "out/part-000002.parquet")
    assert "has 4 readable rows, not 6" in cli(*commands["generate"][:-2], "--out", "out").err
    assert pq.read_table(tmp_path / "out")["row"].to_pylist() == list(range(6))


@pytest.mark.parametrize(
    ("name", "harm"), [("train/train-00001.parquet", flip_a_bit), ("test.requests.jsonl", Path.unlink)]
)
def test_a_damaged_data_set_is_refused_and_repaired(cli, commands, tmp_path, name, harm):
    cli(*commands["prepare"], "--out", "data")
    before = contents(tmp_path / "data")
    harm(tmp_path / "data" / name)
    status, _, err = cli(*commands["train"], "--out", "model")
    assert status == 2 and name in err
    status, _, err = cli(*commands["prepare"], "--out", "data")
    assert status == 0 and name in err
    after, intact = contents(tmp_path / "data"), tmp_path / "data/train/train-00000.parquet"
    assert {path: content for path, (content, _) in after.items()} == {
        path: content for path, (content, _) in before.items()
    }
    assert after[intact] == before[intact]


def test_an_output_is_stale_once_its_weights_are_replaced(cli, commands, tmp_path, random_model):
    model = shutil.copytree(random_model(), tmp_path / "model")
    command = [*commands["generate"], "--model", model, "--out", "out"]
    assert cli(*command).status == 0
    path = model / "generator/model.safetensors"
    save_file({name: -weight for name, weight in load_file(path).items()}, path, {"format": "pt"})
    status, _, err = cli(*command)
    assert status == 2 and "weights was" in err


def test_an_output_from_before_a_setting_existed_is_stale_under_it(cli, commands, tmp_path):
    cli(*commands["generate"], "--out", "out")
    owner = json.loads((tmp_path / "out/_job.json").read_text())
    del owner["job"]["decode"]["grounded"], owner["job"]["weights"]
    (tmp_path / "out/_job.json").write_text(json.dumps(owner))
    assert "up to date" in cli(*commands["generate"], "--out", "out").err
    assert "grounded was None" in cli(*commands["generate"], "--out", "out", "--grounded").err


def without_a_tensor(path):
    tensors = {name: weight.clone() for name, weight in load_file(path).items()}
    del tensors[missing := max(name for name in tensors if "layers" in name)]
    save_file(tensors, path, {"format": "pt"})
    return missing


def test_weights_that_lack_a_tensor_are_refused(tmp_path, random_model):
    model = shutil.copytree(random_model("llama"), tmp_path / "model")
    with pytest.raises(UsageError, match=without_a_tensor(model / "generator/model.safetensors")):
        Generator.load(model)


@pytest.mark.hub
def test_so_is_such_an_adapter(tmp_path):
    model = shutil.copytree(bundle.STARTER_FOLDER, tmp_path / "model")
    storage.write_json(str(model / bundle.FILE), bundle.read_description(str(model)) | {"checksums": {}})
    with pytest.raises(UsageError, match=without_a_tensor(model / "adapter/adapter_model.safetensors")):
        Generator.load(model)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_data(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("generator/model.safetensors", flip_a_bit),
        ("generator/tokenizer.json", Path.unlink),
        ("datastore.safetensors", flip_a_bit),
    ],
)
def test_a_damaged_model_is_refused_and_saved_again_from_its_checkpoint(data, tmp_path, name, harm):
    recipe = tiny_recipe(model={"datastore_sentences": 5})
    first, checkpoints = train(recipe, data, str(tmp_path)), contents(tmp_path / "checkpoints/step-000000006")
    harm(tmp_path / name)
    with pytest.raises(UsageError, match=f"is damaged: .*{name}"):
        Generator.load(tmp_path)
    if name.startswith("generator"):
        with pytest.raises(UsageError, match=f"{name}.*--overwrite"):
            train(recipe, data, str(tmp_path))
    assert train(recipe, data, str(tmp_path), overwrite=True) == first
    assert contents(tmp_path / "checkpoints/step-000000006") == checkpoints
    assert Generator.load(tmp_path).generate([["storm"]])[0]["text"]


def test_a_damaged_auxiliary_network_is_not_copied_into_the_model_again(tmp_path, auxiliary_settings):
    classifier = auxiliary_settings["predictor"] | {"train": {"max_steps": 2}}
    recipe, model = tiny_recipe(method="mcmc", classifier=classifier), tmp_path / "model"
    first = train(recipe, data := tiny_data(tmp_path, method="mcmc"), str(model))
    for folder in ("classifier", "training/classifier/network"):
        flip_a_bit(next((model / folder).glob("*.safetensors")))
    with pytest.raises(UsageError, match="classifier"):
        Generator.load(model)
    assert train(recipe, data, str(model), overwrite=True)["checksums"] == first["checksums"]


@pytest.mark.parametrize("name", [bundle.STARTER, bundle.CHAT_STARTER])
def test_the_shipped_models_have_checksums(name):
    description = bundle.read_description(folder := str(bundle.shipped_folder(name)))
    assert description["checksums"] == bundle.checksums(folder, description["parts"].values())


def test_a_large_file_from_the_hub_is_checked_once_and_again_after_it_changes(tmp_path, monkeypatch):
    content = bytes(1 << 24)
    storage.write_bytes(str(blob := tmp_path / "blobs" / hashlib.sha256(content).hexdigest()), content)
    (tmp_path / "model.safetensors").symlink_to(blob)
    model, before = bundle.Bundle("example/model", tmp_path).checked(), blob.stat()
    with monkeypatch.context() as patch:
        patch.delattr(storage, "checksum")
        model.checked()
    flip_a_bit(blob)
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UsageError, match=r"does not match its checksum\. Delete that file"):
        model.checked()


@pytest.mark.parametrize("out", ["here/s.csv", "soft.csv", "hard.csv", "./in/../in/s.csv"])
@pytest.mark.parametrize("role", ["requests", "examples"])
def test_an_output_that_reaches_an_input_is_refused(cli, tmp_path, chat_model, out, role):
    write_lines(tmp_path / "other.txt", ["ferry"])
    write_lines(path := tmp_path / "in/s.csv", ["keywords,text", "storm,A storm."])
    os.symlink("in", "here")
    os.symlink("in/s.csv", "soft.csv")
    os.link("in/s.csv", "hard.csv")
    inputs, before = [path] if role == "requests" else ["other.txt", "--examples", path], contents(tmp_path)
    status, _, err = cli("generate", *inputs, "--model", chat_model, "--out", out, "--overwrite")
    assert status == 2 and "in/s.csv: is an input" in err and contents(tmp_path) == before


def test_so_is_a_folder_whose_shards_are_the_input(cli, commands, tmp_path):
    cli(*commands["generate"], "--out", "out")
    os.symlink("out", "link")
    before = contents(tmp_path / "out")
    for source, out in (("link", "out"), ("out", "link")):
        status, _, err = cli("generate", source, *commands["generate"][2:], "--out", out, "--overwrite")
        assert status == 2 and "is an input" in err and contents(tmp_path / "out") == before


@pytest.mark.parametrize("start", ["link", "link/generator"])
def test_training_never_replaces_the_model_that_it_starts_from(data, tmp_path, start):
    train(tiny_recipe(), data, str(tmp_path / "model"))
    (tmp_path / "link").symlink_to("model")
    before = contents(tmp_path / "model")
    with pytest.raises(UsageError, match="replace"):
        train(tiny_recipe(model={"pretrained": str(tmp_path / start)}), data, str(tmp_path / "model"), overwrite=True)
    assert contents(tmp_path / "model") == before


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_saved_model_is_the_one_that_was_validated(data, tmp_path, random_model, architecture):
    def losses(start, out):
        recipe = tiny_recipe(model={"pretrained": start}, train={"learning_rate": 3e-2})
        train(recipe, data, str(tmp_path / out))
        return [
            point["validation_loss"] for point in bundle.read_history(str(tmp_path / out)) if "validation_loss" in point
        ]

    reported = losses(random_model(architecture, None), "first")[-1]
    assert losses(str(tmp_path / "first"), "second")[0] == pytest.approx(reported, abs=1e-4)


def test_a_passing_error_of_the_store_is_not_absence(cli, commands, monkeypatch):
    command = [*commands["generate"], "--out", "memory://flaky/out"]
    info = MemoryFileSystem.info

    def unavailable(self, path, **options):
        if path.endswith("requests-000001.jsonl") or (outage and "receipts" in path):
            outage.append(path)
            raise OSError(errno.EBUSY, "Service Unavailable")
        return info(self, path, **options)

    with monkeypatch.context() as patch:
        outage, opening = [], MemoryFileSystem._open
        patch.setattr(MemoryFileSystem, "info", unavailable)
        patch.setattr(
            MemoryFileSystem,
            "_open",
            lambda self, path, mode="rb", **rest: (
                unavailable(self, path)
                if mode == "rb" and "requests-000001" in path
                else opening(self, path, mode, **rest)
            ),
        )
        status, _, err = cli(*command)
    assert status == 1 and "Service Unavailable" in err
    assert storage.exists("memory://flaky/out/_work/receipts/000000.json")
    assert cli(*command).status == 0


def test_one_file_that_has_lost_rows_is_pointed_out(cli, commands, tmp_path):
    cli(*commands["generate"], "--out", "out.jsonl")
    write_lines(tmp_path / "out.jsonl", (tmp_path / "out.jsonl").read_text().split("\n")[:4])
    assert "has 4 rows, and its job wrote 6" in cli("evaluate", "out.jsonl", "--language-model", "none").err
