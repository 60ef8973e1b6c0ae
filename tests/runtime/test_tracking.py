import threading

import pytest

from keystitch.config.workflow import TrackingSettings
from keystitch.runtime import mlflow_client, tracking


@pytest.mark.engines
def test_an_outage_costs_a_warning_and_the_metrics_arrive_later(tmp_path, monkeypatch, capfd):
    with tracking.parent_run(TrackingSettings(), "run", str(tmp_path)) as run:
        with monkeypatch.context() as outage:
            outage.setattr(run.tracker.store, "log_batch", lambda *_, **__: 1 / 0)
            run.log_metrics({"loss": 2.0}, 1)
            run.log_settings({"corpus": "s3://user:secret@host/a", "server": {"extra_body": {"api_key": "a,b"}}})
        run.log_metrics({"loss": 1.0}, 2)
    assert capfd.readouterr().err.count("MLflow failed") == 1
    store = mlflow_client.client(run.tracker.uri)
    assert [point.value for point in store.get_metric_history(run.id, "loss")] == [2, 1]
    assert store.get_run(run.id).data.params == {"corpus": "s3://user:***@host/a", "server.extra_body.api_key": "***"}


@pytest.mark.engines
def test_a_call_that_is_refused_for_good_holds_up_no_other(tmp_path, capfd):
    with tracking.parent_run(TrackingSettings(wait_minutes=0), "run", str(tmp_path)) as run:
        run.log_settings({"beam": 1})
        run.log_settings({"beam": 2})
        run.log_metrics({"loss": 1.0})
    assert "MLflow refused a record" in capfd.readouterr().err
    assert mlflow_client.client(run.tracker.uri).get_run(run.id).data.metrics == {"loss": 1.0}


@pytest.mark.engines
def test_system_metrics_go_on_after_an_outage(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.02")
    sampled, log_metrics = threading.Semaphore(0), tracking.Run.log_metrics
    monkeypatch.setattr(tracking.Run, "log_metrics", lambda *given: (log_metrics(*given), sampled.release()))
    with tracking.parent_run(TrackingSettings(), "run", str(tmp_path)) as run, monkeypatch.context() as outage:
        outage.setattr(run.tracker.store, "log_batch", lambda *_, **__: 1 / 0)
        assert all(sampled.acquire(timeout=60) for _ in range(3))
    history = run.tracker.store.get_metric_history(run.id, "system/system_memory_usage_megabytes")
    assert [point.step for point in history][:3] == [1, 2, 3] and history[0].value > 0


@pytest.mark.parametrize("alias", ["latest", "v2", "my alias", "a.b", ""])
def test_an_alias_that_mlflow_refuses_is_refused_before_any_work(cli, tmp_path, alias):
    from mlflow.exceptions import MlflowException
    from mlflow.utils import validation

    with pytest.raises(MlflowException):
        validation._validate_alias_name(alias)
        validation._validate_alias_name_reserved(alias)
    (tmp_path / "a.txt").write_text("text")
    status, _, err = cli("run", "laptop-scratch", "--out", "x", "--set=corpus=a.txt", f"--set=tracking.alias='{alias}'")
    assert status == 2 and "tracking.alias" in err and not (tmp_path / "x").exists()
