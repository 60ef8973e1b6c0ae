import pytest

from keystitch import UsageError
from keystitch.files.recipes import SHIPPED, load_recipe


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_shipped_recipes_load(name):
    assert load_recipe(name).name != "keystitch"


def test_the_paper_recipes_have_its_settings():
    for recipe in map(load_recipe, ("paper-one-billion-word", "paper-news")):
        train = recipe.train
        assert (recipe.method, recipe.model.pretrained, recipe.prepare.keywords.extractor) == ("staged", None, "yake")
        assert (train.learning_rate, train.warmup_steps, train.batch_tokens, train.workers) == (3e-4, 4000, 8192, 6)
        assert (recipe.decode.beam, recipe.decode.length_penalty) == (5, 2)


def test_extending_and_overriding(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: laptop-scratch\ntrain: {max_steps: 7}\nprepare: {language: no}\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ncorpus: a.txt\n")
    recipe = load_recipe(str(tmp_path / "mine.yaml"), ["train.learning_rate=1e-4"])
    assert (recipe.method, recipe.corpus, recipe.prepare.language) == ("staged", ("a.txt",), "no")
    assert (recipe.train.max_steps, recipe.train.learning_rate, recipe.train.batch_tokens) == (7, 1e-4, 512)


def test_changes_by_method():
    changes = ["by_method.k2s.train.accumulation=4", "by_method.dba.decode.beam=9", "decode.seed=2", "train.epochs=3"]
    recipe = load_recipe(None, changes)
    assert [recipe.train_settings(method).accumulation for method in ("k2s", "dba", "staged")] == [4, 4, 1]
    assert recipe.train_settings("k2s").epochs == 3
    assert (recipe.decode_changes("dba"), recipe.decode_changes("k2s")) == ({"seed": 2, "beam": 9}, {"seed": 2})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {learnig_rate: 1}", "unknown key 'train.learnig_rate'. Did you mean 'learning_rate'"),
        ("by_method: {k2s: {decode: {beem: 1}}}", "unknown key 'by_method.k2s.decode.beem'. Did you mean 'beam'"),
        ("train: {workers: 0}", "train.workers: Input should be greater than 0"),
        ("prepare: {min_words: 9, max_words: 8}", "min_words is above max_words"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is given twice"),
        ("train: [", "line 1"),
        ("- a", "a mapping of settings"),
        ("extends: bad.yaml", "extends itself"),
        ("extends: labtop", "Did you mean 'laptop'"),
    ],
)
def test_a_bad_recipe_names_the_cause(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(UsageError, match=message):
        load_recipe(str(tmp_path / "bad.yaml"))


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("decode.discourage=cheap", ["cheap"]),
        ("decode.avoid=2024", ["2024"]),
        ("corpus=a.txt", ["a.txt"]),
        ("compare=dba", ["dba"]),
        ("beam_options=--runner=FlinkRunner", ["--runner=FlinkRunner"]),
        ("prepare.test_files=b*", ["b*"]),
        ("generate.requests=a.csv", ["a.csv"]),
        ("by_method.dba.decode.discourage=cheap", ["cheap"]),
        ("retrain.gates={metric: bleu_4, at_least: 1}", [{"metric": "bleu_4", "at_least": 1}]),
    ],
)
def test_one_value_for_a_list_setting_is_a_list_of_one(assignment, expected):
    value = load_recipe(None, [assignment]).model_dump(mode="json", exclude_unset=True)
    for key in assignment.partition("=")[0].split("."):
        value = value[key]
    assert value == expected
