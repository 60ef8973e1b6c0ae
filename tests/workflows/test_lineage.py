import json

import pytest

from keystitch import UsageError, storage
from keystitch.config.workflow import TrackingSettings
from keystitch.files import summaries
from keystitch.models import loading
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import tracking
from keystitch.workflows import lineage, stages
from support.corpora import tiny_data, tiny_recipe, write_jsonl

pytestmark = pytest.mark.engines
SETTINGS = TrackingSettings(wait_minutes=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A store with a trained model and an output of it."""
    folder, recipe = tmp_path_factory.mktemp("lineage"), tiny_recipe(train={"max_steps": 1})
    data, out = tiny_data(folder), str(folder / "out.csv")
    with tracking.parent_run(SETTINGS, "tiny", str(folder)) as run:
        stages.train(run, recipe, data, str(folder / "model"), "shop.copy", overwrite=False)
        decoding = GenerationConfig.choose(str(folder / "model"), None, {})
        stages.generate(run, recipe, [data.requests("test")], out, decoding, overwrite=False)
    return folder


def test_an_output_leads_back_to_its_corpus(folder, monkeypatch):
    [found], unknown = lineage.trace(str(folder / "out.csv"), SETTINGS)
    assert (found["version"], found["aliases"], unknown) == ("models:/shop.copy/1", ["latest-run"], [])
    assert found["data_digest"] == json.loads((folder / "data/manifest.json").read_text())["fingerprint"]
    corpus = str(folder / "corpus.txt")
    assert found["corpus"] == [{"path": corpus, "digest": storage.file_digest(corpus)}]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    for target in (found["model"], str(folder / "model"), "models:/shop.copy@latest-run"):
        assert [one["training_run"] for one in lineage.trace(target, SETTINGS)[0]] == [found["training_run"]]
    with pytest.raises(UsageError, match="has no registered version"):  # another store's version of that number
        lineage.trace(f"models:/shop.copy/1#{'0' * 16}", SETTINGS)


def test_a_version_of_an_earlier_release_is_traced_and_kept(folder, random_model, monkeypatch):
    model = loading.resolve(random_model())
    with tracking.parent_run(SETTINGS, "earlier", str(folder)) as run:  # as 5cbf48e logged it
        store = run.tracker.store
        with run.child("prepare") as prepare:
            prepare.log_settings({"corpus": ("ads/*.txt",), "data_fingerprint": "d"})
        store.log_artifacts(run.id, str(model.folder), "model/data/bundle")
        store.create_registered_model("earlier")
        tags = {"fingerprint": "a" * 16, "data_fingerprint": "d", "method": "single-pass"}
        store.create_model_version("earlier", f"{store.get_run(run.id).info.artifact_uri}/model", run.id, tags)
    rows = [{"text": "A", "model": name} for name in (f"model#{'a' * 16}", "some-server's")]
    [found], unknown = lineage.trace(write_jsonl(folder / "mixed.jsonl", rows), SETTINGS)
    assert (found["training_run"], found["logged_model"], unknown) == (run.id, None, ["some-server's"])
    assert "ads/*.txt" in lineage.describe(found)[-1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.tracker.uri)
    assert loading.resolve("models:/earlier/1").description == model.description


def test_scores_belong_to_the_logged_model_and_an_update_logs_its_counts(folder, capfd):
    summary = summaries.read_summary(out := str(folder / "out.csv"))
    with tracking.parent_run(SETTINGS, "later", str(folder)) as run:
        with run.child("elsewhere") as other:  # a model that this store lacks holds nothing up
            stages.log_scores(
                other, {"bleu": 1.0}, summary | {"model": "models:/absent/3", "job": summary["job"] | {"model": "b"}}
            )
        stages.log_scores(run, {"bleu": 31.0}, summary)
        decoding = GenerationConfig.choose(str(folder / "model"), None, {})
        stages.log_output(run, tiny_recipe(), ["-"], out, summary | {"update": {"kept": 7, "changed": 1}}, decoding)
    store = run.tracker.store
    [logged] = store.search_logged_models([run.tracker.experiment])
    scores = [(one.value, one.dataset_digest) for one in logged.metrics if one.key == "bleu"]
    assert scores == [(31, summary["job"]["requests"])] and "MLflow" not in capfd.readouterr().err
    assert store.get_run(other.id).data.metrics == {"bleu": 1}
    assert store.get_run(run.id).data.metrics.items() >= {"update.kept": 7, "update.changed": 1}.items()
