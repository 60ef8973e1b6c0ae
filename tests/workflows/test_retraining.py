import json
import shutil

import pytest
import yaml

from keystitch import Generator, UsageError, storage
from keystitch.config.validation import merge
from keystitch.files import dataset
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import SHIPPED, load_recipe
from keystitch.inference.bulk.shards import Shards
from keystitch.models import registry
from keystitch.pipelines.splits import canonical
from keystitch.runtime import mlflow_client
from keystitch.workflows import promotion, retraining, series
from support.corpora import TINY, read_jsonl, sentences, write_lines
from support.servers import kill, wait_for

TEXT = sentences(400)
ALWAYS, NEVER = ([{"metric": "satisfaction", key: limit}] for key, limit in (("at_least", 100), ("min_change", 1)))


def test_every_recipe_needs_enough_rows(tmp_path):
    mine = write_lines(tmp_path / "mine.yaml", ["extends: laptop"])
    assert {load_recipe(name).retrain.min_rows for name in (mine, None, *map(str, SHIPPED.glob("*.yaml")))} == {50}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("retrain.gates=[{metric: blue_4, at_least: 1}]", "Did you mean 'bleu_4'"),
        ("retrain.gates=[{metric: bleu_4, atleast: 1}]", "Did you mean 'at_least'"),
        ("retrain.gates=[{metric: bleu_4}]", "a gate needs at_least"),
        ("tracking.enabled=false", "needs tracking"),
        ("tracking.alias=champion", "before any gate"),
        ("corpus=absent.txt", "no such file"),
    ],
)
def test_a_wrong_setting_fails_before_any_work(tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        recipe = load_recipe(None, [f"corpus={write_lines(tmp_path / 'a.txt', TEXT)}", change])
        retraining.retrain(series.Series.of(recipe, str(tmp_path / "out")))
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    mlflow_client.client(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def retrain(cli, tmp_path, empty_store):
    own = {"folder": "series", "held_out_share": 0.3, "min_rows": 0, "gates": ALWAYS, "lease_seconds": 3}
    (tmp_path / "tiny.yaml").write_text(
        yaml.safe_dump(merge(TINY, {"name": "tiny", "corpus": "corpus", "retrain": own}))
    )
    write_lines(tmp_path / "corpus/a.txt", TEXT[:150])
    (tmp_path / "series").mkdir()
    shutil.copy(empty_store, tmp_path / "series")

    def call(*arguments):
        status, out, err = cli("retrain", "tiny.yaml", "--json", *arguments)
        assert status == 0, err
        return json.loads(out)

    return call


def champion(tmp_path):
    return str(
        registry.aliased(mlflow_client.client(f"sqlite:///{tmp_path}/series/mlflow.db"), "tiny", "champion").version
    )


def trained_on(tmp_path):
    pairs = (
        pair
        for group in Dataset.open(f"{tmp_path}/series/data").row_groups("train")
        for pair in dataset.read_pairs(group)
    )
    return {"".join(piece.text for piece in pair.target).strip() for pair in pairs}


def held_out(tmp_path, name):
    return {row["reference"] for row in read_jsonl(tmp_path / "series" / name)}


@pytest.mark.engines
def test_rounds_follow_the_corpus(retrain, cli, tmp_path):
    _, out, err = cli("retrain", "tiny.yaml", "--json", "--set=retrain.min_rows=400")  # there is no champion to keep
    first = json.loads(out)
    assert err.index("raise retrain.held_out_share") < err.index("train:")
    frozen, seen = held_out(tmp_path, "frozen.jsonl"), trained_on(tmp_path)
    assert (first["outcome"], first["champion"], champion(tmp_path)) == ("promoted", None, "1")
    (tmp_path / "corpus/a.txt").rename(tmp_path / "corpus/old.txt")
    assert retrain() == {"outcome": "unchanged", "round": 1}

    write_lines(
        tmp_path / "corpus/b.txt", [*TEXT[150:300], *(text.upper().rstrip(".") for text in frozen)]
    )  # the held-out sentences come again
    second = retrain()
    new = held_out(tmp_path, "rounds/00002/new.jsonl")
    assert (second["outcome"], second["prepared_files"], champion(tmp_path)) == ("promoted", ["b.txt"], "2")
    assert [list(second["scores"][name]) for name in ("frozen", "new")] == [["champion", "challenger"]] * 2
    assert seen < trained_on(tmp_path) and new and new <= set(TEXT[150:300])
    assert frozen == held_out(tmp_path, "frozen.jsonl")
    assert not set(map(canonical, frozen | new)) & set(map(canonical, trained_on(tmp_path)))
    losses = [
        json.loads((tmp_path / f"series/rounds/0000{n}/model/history.json").read_text())["points"][0] for n in (1, 2)
    ]
    assert losses[1]["validation_loss"] < losses[0]["validation_loss"]  # it went on from the champion

    (tmp_path / "corpus/old.txt").unlink()
    status, out, err = cli("retrain", "tiny.yaml", "--set=retrain.min_rows=400")
    assert status == 0 and out.startswith(f"postponed: only {len(frozen)} rows are held out") and "train:" not in err
    assert not (tmp_path / "series/rounds/00003/model").exists()
    third = retrain(f"--set=retrain={json.dumps({'gates': NEVER, 'start': 'afresh'})}")
    assert [gate["interval"] for gate in third["gates"]] == [[0, 0]]
    assert (third["outcome"], third["prepared_files"], champion(tmp_path)) == ("rejected", [], "2")
    assert not seen & trained_on(tmp_path) and len(list((tmp_path / "series/data/parts").iterdir())) == 1
    store = mlflow_client.client(f"sqlite:///{tmp_path}/series/mlflow.db")
    assert str(store.get_registered_model("tiny").aliases["challenger"]) == "3"
    assert "needs a change of at least 1" in store.get_model_version("tiny", "3").tags["keystitch.verdict"]

    assert "would undo the held-out sets" in cli("retrain", "tiny.yaml", "--set=seed=1").err
    assert cli("rollback", "tiny.yaml").status == 0 and champion(tmp_path) == "1"
    assert (
        "replaced no other" in cli("rollback", "tiny.yaml").err
        and "it has 1, 2, 3" in cli("rollback", "tiny.yaml", "--to=9").err
    )
    assert retrain()["outcome"] == "unchanged" and champion(tmp_path) == "1"


@pytest.mark.slow
def test_a_call_yields_to_a_live_one_and_takes_over_from_a_killed_one(retrain, program, tmp_path):
    process = program(
        "retrain", "tiny.yaml", "--set=train={max_steps: 1000000, epochs: 1000000}", "--set=retrain.lease_seconds=8"
    )
    wait_for((tmp_path / "series/frozen.jsonl").exists, process=process)
    assert retrain()["outcome"] == "busy"
    kill(process)
    assert (retrain()["outcome"], champion(tmp_path)) == ("promoted", "1")


@pytest.mark.slow
def test_a_crash_before_the_alias_moves_is_made_good(retrain, cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(retraining, "carry_out", lambda *_: 1 / 0)
        retrain()
    assert (retrain()["outcome"], champion(tmp_path)) == ("unchanged", "1")

    # A bulk job that is under way keeps its version when the alias moves on.
    uri, generate = f"sqlite:///{tmp_path}/series/mlflow.db", Shards.generate
    bulk = ["generate", write_lines(tmp_path / "r.txt", ["a", "b"]), "--shard-rows=1", f"--set=tracking.uri={uri}"]
    bulk += ["--model", "models:/tiny@champion", "--out", "out.jsonl"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Shards, "generate", lambda self, shard, *rest: 1 / 0 if shard else generate(self, shard, *rest))
        cli(*bulk)
    assert (retrain("--force")["outcome"], champion(tmp_path)) == ("promoted", "2")
    assert cli(*bulk).status == 0
    assert {row["model"].partition("#")[0] for row in read_jsonl(tmp_path / "out.jsonl")} == {"models:/tiny/1"}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert Generator.load("models:/tiny@champion").generate([["a"]])[0]["model"].startswith("models:/tiny/2#")


class Rounds:
    """A series with approval, whose rounds train nothing and end as the test says."""

    def __init__(self, folder):
        self.series = series.Series.of(load_recipe(None, ["name=tiny", "retrain.approval=true"]), str(folder))
        self.store = mlflow_client.client(f"sqlite:///{folder}/mlflow.db")
        self.store.create_registered_model("tiny")
        self.series.claim()

    def aliases(self):
        return {alias: int(version) for alias, version in self.store.get_registered_model("tiny").aliases.items()}

    def hold(self, outcome, version=None):
        number, champion = len(list(self.series.decisions())) + 1, self.aliases().get("champion")
        version = version or self.store.create_model_version("tiny", "unused").version
        decision = {"format_version": 1, "round": number, "outcome": outcome, "gates": []}
        decision |= {"challenger": str(version), "champion": champion and str(champion)}
        storage.write_json(self.series.round_path(number, series.DECISION), decision)
        with self.series.exclusively() as lease:
            promotion.carry_out(self.series, self.store, lease, decision)

    def promote(self, version=None):
        return promotion.promote(self.series, version and str(version))


@pytest.fixture
def rounds(tmp_path, empty_store):
    shutil.copy(empty_store, tmp_path)
    (rounds := Rounds(tmp_path)).hold("promoted")
    return rounds


@pytest.mark.engines
def test_a_waiting_challenger_outlasts_a_rejected_one_and_is_promoted_once(rounds):
    rounds.hold("waiting")
    rounds.hold("rejected")
    assert rounds.aliases() == {"champion": 1, "challenger": 2}
    with pytest.raises(UsageError, match=r"version 3 of tiny did not pass the gates\. Waiting: 2"):
        rounds.promote(3)
    rounds.promote()
    tags = rounds.store.get_model_version("tiny", "2").tags
    assert rounds.aliases() == {"champion": 2} and tags["keystitch.replaced"] == "1" and tags["keystitch.approved"]
    assert promotion.rollback(rounds.series, None) == ("2", "1")
    with pytest.raises(UsageError, match="promoted already"):
        rounds.promote(2)


@pytest.mark.engines
def test_of_two_waiting_challengers_only_the_named_one_is_promoted(rounds):
    rounds.hold("waiting")
    rounds.hold("waiting")
    with pytest.raises(UsageError, match="versions 2 and 3 of tiny are waiting"):
        rounds.promote()
    assert rounds.aliases() == {"champion": 1, "challenger": 3}
    rounds.promote(2)
    with pytest.raises(UsageError, match="passed over"):
        rounds.promote()
    assert rounds.aliases() == {"champion": 2}


@pytest.mark.engines
def test_a_challenger_whose_verdict_no_longer_holds_cannot_be_promoted(rounds):
    rounds.hold("waiting")
    rounds.hold("rejected", version=2)  # The same weights have met stricter gates.
    with pytest.raises(UsageError, match="did not pass"):
        rounds.promote(2)
    assert rounds.aliases() == {"champion": 1}
    rounds.hold("waiting")
    promotion.rollback(rounds.series, "2")
    with pytest.raises(UsageError, match="compared with an earlier champion"):
        rounds.promote()


@pytest.mark.slow
def test_with_approval_a_round_waits_for_promote(retrain, cli, tmp_path):
    approval = "--set=retrain.approval=true"
    first = retrain(approval)
    assert (first["outcome"], first["champion"]) == ("waiting", None)
    assert cli("promote", "tiny.yaml", approval).out == "version 1 of tiny is the champion\n"
    write_lines(tmp_path / "corpus/b.txt", TEXT[150:300])
    out = cli("retrain", "tiny.yaml", approval).out
    assert out.startswith("waiting: version 2") and out.endswith(f"promote tiny.yaml {approval} --version 2\n")
    page = (tmp_path / "series/rounds/00002/report.html").read_text()
    assert page.count("<th>champion</th><th>challenger</th>") == 2 and min(held_out(tmp_path, "frozen.jsonl")) in page
    assert retrain() == {"outcome": "unchanged", "round": 2, "waiting": "2"}  # even with approval switched off
    assert champion(tmp_path) == "1"
    assert cli("promote", "tiny.yaml", approval, "--version=2").status == 0 and champion(tmp_path) == "2"


@pytest.mark.slow
def test_prefect_runs_a_round_on_schedule(retrain, program, tmp_path):
    process = program("schedule", "tiny.yaml", "--cron", "* * * * *")
    server = next(line for line in process.stderr if "runs are shown at" in line).split()[-1]

    def completed():
        import httpx

        runs = httpx.post(f"{server}/api/flow_runs/filter", json={}, timeout=60).json()
        assert not [run for run in runs if run["state_type"] in ("FAILED", "CRASHED")]
        return [run for run in runs if run["state_type"] == "COMPLETED" and run["auto_scheduled"]]

    wait_for((tmp_path / "series/rounds/00001/decision.json").exists, 400, process)
    assert wait_for(completed) and champion(tmp_path) == "1"


def test_a_wrong_schedule_fails_at_once(cli, tmp_path):
    arguments = ["schedule", "laptop", f"--set=corpus={write_lines(tmp_path / 'a.txt', TEXT)}", "--cron"]
    assert "five fields" in cli(*arguments, "61 * * * *").err
    assert "no such zone" in cli(*arguments, "0 3 * * *", "--timezone", "Mars/Olympus").err
