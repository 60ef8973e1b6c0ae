"""The backends' speed, and checks of training and every method, on a GPU. `make test-gpu` runs this by its path."""

import functools
import math
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast
from unittest import mock

import torch
import typer

import keystitch
from keystitch.config.methods import METHODS, RELATION_METHOD, pair_format_of, trained_as
from keystitch.config.recipe import Recipe
from keystitch.files.recipes import load_recipe
from keystitch.inference.engines.local import LocalEngine
from keystitch.models import bundle
from keystitch.pipelines.job import prepare
from keystitch.training.job import train

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from benchmarks import backend_race, options, output
from benchmarks.timing import wall_time
from support import corpora, models, tasks

HALVES = ("bfloat16", "float16")
#: So many rows are also decoded on the CPU. In float32, only a tie may part the two devices' texts.
_COMPARED, _LEAST_SAME = 4, 0.75

Table = dict[str, dict[str, float]]


class Scale(NamedTuple):
    rows: int
    recipe: dict[str, Any]
    chat: dict[str, float]
    race: dict[str, int]
    """What the model of the race has otherwise than `chat`."""
    race_rows: int


#: On a GPU: the paper's Transformer base, and the layers of SmolLM2-360M.
SCALES = {
    "cuda": Scale(
        256,
        {
            "model": {"scratch": {"layers": 6, "width": 512, "heads": 8, "feed_forward_width": 2048}},
            "train": {"batch_tokens": 8192, "max_steps": 80, "warmup_steps": 20, "learning_rate": 3e-4},
            "decode": {"beam": 5, "max_tokens": 24},
        },
        {
            "hidden_size": 960,
            "intermediate_size": 2560,
            "num_hidden_layers": 32,
            "num_attention_heads": 15,
            "num_key_value_heads": 5,
            "initializer_range": 0.02,
        },
        {"vocab_size": 49152},
        8192,
    ),
    "cpu": Scale(
        4,
        {"train": {"learning_rate": 1e-2}},
        {},
        {
            "vocab_size": 1024,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
        4,
    ),
}


class Checks:
    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder, self.scale = device, folder, SCALES[device]
        self.training: Table = {}
        self.decoding: Table = {}
        self.failures: list[str] = []

    def _recipe(self, method: str, precision: str) -> Recipe:
        corpus = corpora.write_lines(self.folder / "corpus.txt", corpora.sentences(1200))
        changes: dict[str, Any] = {"method": method, "corpus": corpus}
        if method == RELATION_METHOD:
            changes |= {"task": "dependency-placement", "corpus": tasks.write_treebank(self.folder / "treebank")}
            changes |= tasks.settings(self.folder / "encoder")
        if pair_format_of(method).has_classifier:
            changes |= {"classifier": {"encoder": models.save_encoder(self.folder / "encoder")}}
            changes |= {"by_method": {method: {"decode": {"beam": 1, "mcmc_steps": 3}}}}
        placed = self.scale.recipe["train"] | {"device": self.device, "precision": precision}
        return corpora.tiny_recipe(**changes | self.scale.recipe | {"train": placed})

    def train(self, method: str, precision: str) -> str:
        recipe, out = self._recipe(method, precision), str(self.folder / f"{method}-{precision}")
        record = train(recipe, prepare(recipe, str(self.folder / method)), out)["training"]
        before, after = bundle.read_history(out)[0]["validation_loss"], record["best_validation_loss"]
        self.training[f"{method}, {precision}"] = {
            "pairs_per_second": record["pairs"] / record["seconds"],
            "loss_before": before,
            "loss_after": after,
        }
        if not math.isfinite(after) or after >= before:
            self.failures.append(f"training {method} in {precision} did not lower the loss")
        return out

    def _waits_per_step(self, generator: keystitch.Generator, requests: list[dict[str, Any]]) -> float:
        """Return how often the host waits for the GPU in a step."""
        decoder = cast(LocalEngine, generator._engine).scheduler.decoder
        with mock.patch.object(decoder, "step", wraps=decoder.step) as step:
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                generator.generate(requests)
                torch.cuda.set_sync_debug_mode("default")
            return sum("synchronizing" in str(warning.message) for warning in caught or ()) / step.call_count

    def decode(self, method: str, model: str, requests: list[dict[str, Any]]) -> None:
        def load(device: str, precision: str) -> keystitch.Generator:
            return keystitch.Generator.load(
                model, method=method, backend="torch", device=device, precision=precision, max_tokens=24, verify=False
            )

        exact = [row["text"] for row in load("cpu", "float32").generate(requests[:_COMPARED])]
        for precision in ("float32", *HALVES):
            name, generator = f"{method}, {precision}", load(self.device, precision)
            waits = {"waits_per_step": self._waits_per_step(generator, requests[:16])} if self.device == "cuda" else {}
            seconds, rows = wall_time(functools.partial(generator.generate, requests))
            same = sum(row["text"] == text for row, text in zip(rows, exact, strict=False)) / len(exact)
            self.decoding[name] = {"rows_per_second": len(rows) / seconds, "same_as_cpu_percent": 100 * same, **waits}
            if failed := next((row["error"] for row in rows if row["error"]), None):
                self.failures.append(f"{name}: {failed}")
            elif METHODS[method].guarantees_keywords and not all(
                keystitch.check({"keywords": request["keywords"]}, row["text"])["satisfied"]
                for request, row in zip(requests, rows, strict=True)
            ):
                self.failures.append(f"{name}: a text lacks a keyword")
            if precision == "float32" and same < _LEAST_SAME:
                self.failures.append(f"{name}: only {same:.0%} of the texts are those of the CPU")

    def run(self) -> None:
        trained = {}
        for method in dict.fromkeys([RELATION_METHOD, *(trained_as(m) for m in METHODS if METHODS[m].pair_format)]):
            for precision in HALVES if self.device == "cuda" else HALVES[:1]:  # a CPU cannot train in float16
                trained[method] = self.train(method, precision)
        chat = models.save_chat_model(self.folder / "chat", **self.scale.chat)
        plain = [{"keywords": text.rstrip(".").split()[1::3]} for text in corpora.sentences(self.scale.rows)]
        related = [
            {"keywords": [who], "relations": [[verb, "nsubj", who], [verb, "obj", whom]]}
            for _, who, verb, whom in tasks.clauses()[: self.scale.rows]
        ]
        for method, spec in METHODS.items():
            if spec.identifier == "required":
                self.decode(method, trained[RELATION_METHOD], related)
            else:
                self.decode(method, trained[trained_as(method)] if spec.pair_format else chat, plain)


def gpu(
    device: Annotated[
        Literal["cuda", "cpu"], typer.Option(help="cpu takes the same path with tiny networks.")
    ] = "cuda",
    only: Annotated[Literal["race", "checks"] | None, typer.Option(help="Run only this part.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A chat model for the race, in place of the one that is built.")
    ] = None,
    settings: options.Settings = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each table as one line of JSON.")] = False,
) -> None:
    """Race plain vLLM, vLLM with a grammar and both our backends. Then check and time training and every method.

    It downloads nothing. `--set vllm.KEY=VALUE` gives vLLM an argument.
    """
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("No check has run: PyTorch sees no GPU. `--device cpu` runs them with the CPU in its place.")
    with tempfile.TemporaryDirectory() as scratch:
        checks, scale = Checks(device, Path(scratch)), SCALES[device]
        if only != "checks":
            model = model or backend_race.save_model(Path(scratch, "race"), scale.chat | scale.race)
            speeds = backend_race.race(model, device, scale.race_rows, load_recipe(None, settings or ()).vllm)
            output.table("Backends", speeds, as_json=as_json)
            ours = {name: row["satisfied %"] for name, row in speeds.items() if name.startswith("keystitch")}
            checks.failures += [
                f"{name}: {share}% of rows succeed" for name, share in ours.items() if float(share) < 99
            ]
        if only != "race":
            checks.run()
            output.table("Training", checks.training, as_json=as_json)
            output.table("Decoding", checks.decoding, as_json=as_json)
    sys.exit("\n".join(checks.failures) or 0)


if __name__ == "__main__":
    options.run(gpu, sys.argv[1:], sys.argv[0])
