from types import SimpleNamespace

import pytest

from keystitch.models import loading, registry

pytestmark = pytest.mark.engines


class UnityCatalog:
    """Follows MLflow's `UcModelRegistryStore`: models cannot be searched by a filter, and searches give no tags."""

    def __init__(self):
        self.models, self.versions = {}, []

    def get_registered_model(self, name):
        from mlflow.exceptions import RestException

        if name not in self.models:
            raise RestException({"error_code": "RESOURCE_DOES_NOT_EXIST"})
        return self.models[name]

    def create_registered_model(self, name):
        self.models[name] = SimpleNamespace(aliases={})

    def search_model_versions(self, filter_string):
        from mlflow.entities.model_registry.model_version_search import ModelVersionSearch

        assert " and " not in filter_string
        return [ModelVersionSearch("", one.version, 0) for one in self.versions]

    def get_model_version(self, name, version):
        return self.versions[int(version) - 1]

    def get_model_version_by_alias(self, name, alias):
        return self.get_model_version(name, self.models[name].aliases[alias])

    def create_model_version(self, name, source, run_id, tags, model_id):
        self.versions.append(SimpleNamespace(version=str(len(self.versions) + 1), tags=tags))
        return self.versions[-1]

    def set_registered_model_alias(self, name, alias, version):
        self.models[name].aliases[alias] = version

    def create_logged_model(self, *_):
        return SimpleNamespace(model_id="m-1", artifact_location="dbfs:/model")

    finalize_logged_model = log_model_artifacts = log_outputs = set_logged_model_tags = create_logged_model

    def get_run(self, run_id):
        return SimpleNamespace(info=SimpleNamespace(experiment_id="1"))


def test_a_model_is_registered_once_in_unity_catalog(random_model, monkeypatch):
    monkeypatch.setattr("mlflow.pyfunc.save_model", lambda *_, **__: None)
    store, name, model = UnityCatalog(), "main.shop.copy", loading.resolve(random_model())
    model.description["data_fingerprint"] = "data"
    assert registry.aliased(store, name, "champion") is None
    assert [registry.register(store, "run", model, name, "champion") for _ in range(2)] == ["1", "1"]
    model.description["decode"] = {"beam": 2}
    assert registry.register(store, "run", model, name, "challenger") == "2"
    assert registry.aliased(store, name, "champion").version == "1"
