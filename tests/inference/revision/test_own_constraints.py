"""A user's own constraint, which has only `violations`, on every engine and in `check`."""

import json
import re
import shutil

import pytest

import keystitch
from keystitch import Constraint, Generator, UsageError, Violation
from support.corpora import read_jsonl
from support.stand_in import serving

RULES = """
import re
import keystitch

class NoLetter(keystitch.Constraint):
    def violations(self, text):
        for match in re.finditer(r"\\w*LETTER\\w*", text):
            yield keystitch.Violation("letter", "a word has the letter LETTER", match.span())
"""


class Without(Constraint):
    def __init__(self, word):
        self.word = word

    def violations(self, text):
        for match in re.finditer(re.escape(self.word), text):
            yield Violation("without", f"it has {self.word}", match.span())

    def describe(self):
        return f"Do without {self.word}."


class Never(Constraint):
    def violations(self, text):
        return [Violation("never", "no text will do")]


def test_check_applies_it():
    verdict = keystitch.check(["storm"], "A storm!", constraints=[Without("!")])
    assert verdict["violations"] == [{"rule": "without", "message": "it has !", "span": [7, 8]}]
    assert keystitch.check({}, "A storm.", constraints=[Without("!")])["satisfied"]


@pytest.mark.parametrize("method", ["single-pass", "dba"])
def test_a_search_that_cannot_enforce_it_writes_again_without_the_passage(random_model, method):
    def text(*constraints):
        generator = Generator.load(random_model("t5", method), max_tokens=10, beam=1, constraints=constraints)
        return generator.generate([{"keywords": ["storm"], "min_words": 4}])[0]["text"]

    word = max((word for word in text().split() if "storm" not in word), key=len)
    assert word not in text(Without(word)) and "storm" in text(Without(word))


def test_a_row_fails_with_its_message_when_the_revisions_are_spent(random_model):
    generator = Generator.load(random_model(), max_tokens=6, revisions=2, constraints=[Never])
    [row] = generator.generate([["storm"]])
    assert (row["text"], row["error_code"]) == (None, "search_failed")
    assert row["error"] == "no text will do" and generator._writer.loop.revisions == 2


def test_a_server_is_told_of_it_and_asked_again():
    def shouts_once(words, prefix, body):
        return "We saw a storm." if len(body["messages"]) > 10 else "We saw a storm!"

    with serving(shouts_once, "plain") as server:
        [row] = Generator.load("tiny", server=server.url, constraints=[Without("!")]).generate([["storm"]])
    assert row["text"] == "We saw a storm." and "Do without !." in server.calls[-1]["messages"][-1]["content"]


def test_a_recipe_names_it_for_generate_and_for_check(cli, tmp_path):
    (tmp_path / "rules.py").write_text(RULES.replace("LETTER", "z"))
    (tmp_path / "r.yaml").write_text(f"decode: {{constraints: ['{tmp_path}/rules.py:NoLetter']}}")
    (tmp_path / "in.csv").write_text("keywords,text\nstorm,A lazy storm.\n")
    assert "letter at 2-6" in cli("check", "in.csv", "--recipe", "r.yaml").out
    assert cli("check", "in.csv", "--constraint", "rules.py:Missing").status == 2
    with serving(lambda words, prefix, body: "A lazy storm.", "plain") as server:
        result = cli("generate", "-k", "storm", "--recipe", "r.yaml", "--server", server.url, "--model", "tiny")
    assert result.status == 3 and "the letter z" in result.err


def test_a_job_is_not_resumed_under_a_changed_constraint(random_model, tmp_path):
    (tmp_path / "in.txt").write_text("storm\n")
    job = {"model": random_model(), "decode": {"max_tokens": 6}}
    assert keystitch.generate(tmp_path / "in.txt", tmp_path / "out", constraints=[Without("§")], **job)["rows"] == 1
    keystitch.generate(tmp_path / "in.txt", tmp_path / "out", constraints=[Without("§")], **job)
    with pytest.raises(UsageError, match="constraints was"):
        keystitch.generate(tmp_path / "in.txt", tmp_path / "out", constraints=[Without("¶")], **job)


def test_a_model_folder_cannot_name_code(random_model, tmp_path):
    folder = shutil.copytree(random_model(), tmp_path / "model")
    description = json.loads((folder / "keystitch.json").read_text())
    description.setdefault("decode", {})["constraints"] = [f"{tmp_path}/missing.py:Rule"]
    (folder / "keystitch.json").write_text(json.dumps(description))
    assert Generator.load(folder, max_tokens=6).generate([["storm"]])[0]["error"] is None


@pytest.mark.engines
def test_it_travels_to_rays_workers(ray_cluster, random_model, tmp_path):
    (tmp_path / "rules.py").write_text(RULES.replace("LETTER", "z"))
    (tmp_path / "in.txt").write_text("storm\nzebra\n")
    decode = {"max_tokens": 6, "revisions": 1, "constraints": [f"{tmp_path}/rules.py:NoLetter"]}
    keystitch.generate(
        tmp_path / "in.txt",
        tmp_path / "out.jsonl",
        model=random_model(),
        constraints=[Without("§")],
        decode=decode,
        generate={"engine": "ray", "actors": 1},
    )
    storm, zebra = read_jsonl(tmp_path / "out.jsonl")
    assert "z" not in storm["text"] and "the letter z" in zebra["error"]
