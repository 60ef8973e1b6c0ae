import pytest

from keystitch.config.workflow import TrackingSettings
from keystitch.runtime import mlflow_client, tracking


@pytest.mark.engines
def test_an_outage_costs_a_warning_and_the_metrics_arrive_later(tmp_path, monkeypatch, capfd):
    with tracking.parent_run(TrackingSettings(), "run", str(tmp_path)) as run:
        with monkeypatch.context() as outage:
            outage.setattr(run.tracker.store, "log_batch", lambda *_, **__: 1 / 0)
            run.log_metrics({"loss": 2.0}, 1)
            run.log_settings({"corpus": "s3://user:secret@host/a"})
        run.log_metrics({"loss": 1.0}, 2)
    assert capfd.readouterr().err.count("MLflow failed") == 1
    store = mlflow_client.client(run.tracker.uri)
    assert [point.value for point in store.get_metric_history(run.id, "loss")] == [2, 1]
    assert store.get_run(run.id).data.params == {"corpus": "s3://user:***@host/a"}
