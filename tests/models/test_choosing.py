import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from keystitch.errors import UsageError
from keystitch.models import loading
from keystitch.models.decoding import DEFAULT_MODEL, GenerationConfig


@pytest.fixture
def hub(monkeypatch, chat_model):
    """Records what is asked of the hub, which has only a tiny chat model."""
    calls = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **options: calls.append((name, options)) or chat_model
    )
    return calls


@pytest.mark.parametrize(
    "option",
    [
        "--method=dba",
        "--method=single-pass",
        "--set=method=staged",
        "--set=decode.keyword_credit=1",
        "--set=decode.shortlist=300",
        "--set=decode.use_guide=false",
        "--recipe=compare",
    ],
)
def test_what_the_default_model_cannot_use_is_an_error_that_names_the_starter(cli, hub, option):
    status, _, err = cli("generate", "-k", "tea", option)
    assert status == 2 and "--model starter" in " ".join(err.split())


def test_the_default_model_is_fetched_at_a_fixed_commit(hub):
    assert GenerationConfig.choose(None, None, {"beam": 2}).bundle.reference == DEFAULT_MODEL
    assert {(name, len(options["revision"])) for name, options in hub} == {(DEFAULT_MODEL, 40)}


def test_a_second_copy_of_the_weights_is_not_downloaded(hub):
    loading.resolve("mistralai/Mistral-7B-Instruct-v0.3")
    wanted = ["config.json", "model-00001-of-00003.safetensors", "model.safetensors.index.json"]
    patterns = {name: hub[0][1][name] for name in ("allow_patterns", "ignore_patterns")}
    files = [*wanted, "consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin"]
    assert list(filter_repo_objects(files, **patterns)) == wanted


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [("dba", "keyword_credit", 0), ("single-pass", "mcmc_steps", 9), ("single-pass", "draft_first", False)],
)
def test_a_setting_that_the_method_would_ignore_is_an_error(random_model, method, name, value):
    with pytest.raises(UsageError, match=f"{name} has no effect on {method}"):
        GenerationConfig.choose(random_model(), method, {name: value})


def test_a_models_own_recipe_serves_its_other_methods():
    assert GenerationConfig.choose("starter", "dba", {"keyword_credit": 2}).method == "dba"
