import json
import shutil
import urllib.request
from pathlib import Path

import pandas
import pytest

from keystitch import pyfunc
from keystitch.models import loading, registry
from keystitch.runtime import mlflow_client
from support import servers
from support.checker import check

REQUESTS = [
    {"id": "a", "keywords": ["storm", "ferry"], "sku": "x1"},
    {"id": "b", "keywords": ["storm"], "max_words": "many", "sku": "x2"},
    {"id": "c", "keywords": ["rain"], "max_words": 9, "sku": "x3"},
]


@pytest.fixture
def stored_model(tmp_path):
    """The first release's model. It was trained for two steps, so its texts would not pass verification."""
    folder = shutil.copytree(Path(__file__).parent / "stored/v1/model", tmp_path / "stored")
    description = json.loads((folder / "keystitch.json").read_text())
    description["decode"]["verify"] = False
    (folder / "keystitch.json").write_text(json.dumps(description))
    return str(folder)


def assert_answered(rows):
    assert [(row["id"], row["error_code"]) for row in rows] == [("a", None), ("b", "invalid_request"), ("c", None)]
    assert rows[1]["text"] is None and rows[1]["score"] is None
    for request, row in zip(REQUESTS[::2], rows[::2], strict=True):
        check(request, row)


def test_a_frame_gives_a_frame_and_a_list_a_list(stored_model):
    model = pyfunc._load_pyfunc(stored_model)
    assert_answered(model.predict(pandas.DataFrame(REQUESTS)).to_dict("records"))
    assert_answered(model.predict(REQUESTS))


@pytest.mark.parametrize("task", ["data-to-text", "fact-editing", "summarization"])
def test_the_input_example_suits_the_models_task(task):
    folder = str(Path(__file__).parent / "stored/v1-relations" / task)
    [code] = pyfunc._load_pyfunc(folder).predict(registry._example(loading.resolve(folder)))["error_code"]
    assert code != "invalid_request"


@pytest.mark.engines
@pytest.mark.parametrize("inputs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_registered_model_is_served_over_http(stored_model, tmp_path, inputs):
    import mlflow

    uri, port = f"sqlite:///{tmp_path}/mlflow.db", servers.free_port()
    store = mlflow_client.client(uri)
    run = store.create_run(store.create_experiment("served", (tmp_path / "artifacts").as_uri())).info
    registry.register(store, run.run_id, loading.resolve(stored_model), "tiny", "champion", inputs=inputs)
    [folder] = (tmp_path / "artifacts").glob("models/*/artifacts")
    signature = mlflow.models.Model.load(folder).signature
    assert "text" in signature.outputs.input_names() and bool(signature.inputs) == inputs

    def post(content):
        body, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{url}/invocations", body, headers), timeout=120) as reply:
            return json.load(reply, parse_constant=pytest.fail)["predictions"]

    url = f"http://127.0.0.1:{port}"
    command = [servers.BIN / "mlflow", "models", "serve", "-m", "models:/tiny@champion", "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", port]
    with servers.serving(command, tmp_path / "log", lambda: servers.answers(f"{url}/ping"), MLFLOW_TRACKING_URI=uri):
        for form in ("dataframe_records", "inputs"):
            assert_answered(rows := post({form: REQUESTS}))
            assert rows[0].get("sku") == (None if inputs else "x1")
        [row] = post(json.loads((folder / "serving_input_example.json").read_text()))
        check({"keywords": ["economy", "jobs"]}, row)
