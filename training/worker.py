"""What each training worker does, in this process or under Ray Train."""

from dataclasses import dataclass
from typing import Any

from keystitch import bundle, storage
from keystitch.dataset import Dataset
from keystitch.settings import Recipe
from keystitch.training import companions, loop, models, parts
from keystitch.training.checkpoints import FOLDER, Checkpoints, State
from keystitch.training.team import Team


@dataclass(frozen=True)
class Assignment:
    """Workers talk to the driver through files, so that either side can be restarted."""

    recipe: Recipe
    data: Dataset
    out: str
    part: parts.Part = parts.GENERATOR

    @property
    def tokenizer_path(self) -> str:
        return storage.join(self.out, FOLDER, "tokenizer.json")

    @property
    def progress_path(self) -> str:
        return storage.join(self.out, FOLDER, "progress.json")

    @property
    def failure_path(self) -> str:
        return storage.join(self.out, FOLDER, "failure.json")

    def _report(self, state: State) -> None:
        done = loop.share_done(state, self.recipe.train)
        storage.write_json(self.progress_path, {"done": done, "points": state.history})

    def work(self, team: Team) -> None:
        recipe, data = self.recipe, self.data
        tokenizer = storage.read_bytes(self.tokenizer_path).decode() if storage.exists(self.tokenizer_path) else None
        if self.part == parts.GENERATOR:
            trainee = models.build_trainee(recipe, data.manifest["settings"]["method"], tokenizer)
            if result := self._fit(trainee.course(data, recipe.train.label_smoothing), team):
                models.export(trainee, recipe, data, result, self.out)
            return
        companion = companions.build(self.part.kind, recipe, data, tokenizer, team.device)
        if result := self._fit(companion.course(), team):
            result |= companion.export(storage.join(self.out, parts.WEIGHTS))
            content = {"format_version": bundle.FORMAT_VERSION, "training": result}
            storage.write_json(storage.join(self.out, parts.RESULT), content)

    def _fit(self, course: loop.Course, team: Team) -> dict[str, Any] | None:
        """The result, on the leading worker."""
        state = loop.fit(course, self.recipe.train, self.recipe.seed, Checkpoints(self.out), team, self._report)
        nodes = set(team.gather(team.node))
        if not team.leads:
            return None
        history = {"format_version": bundle.FORMAT_VERSION, "points": state.history}
        storage.write_json(storage.join(self.out, bundle.HISTORY), history)
        return {
            "steps": state.step,
            "epochs": state.epochs,
            "pairs": state.pairs,
            "pairs_too_long": state.too_long,
            "best_step": state.best_step or state.step,
            "best_validation_loss": state.best_loss,
            "workers": team.size,
            "nodes": len(nodes),
            "seconds": state.seconds,
            "cpu_seconds": state.cpu_seconds,
            "padding_share": 1 - state.tokens / state.padded_tokens,
        }
