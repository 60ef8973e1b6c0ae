"""What each training worker does, in this process or under Ray Train."""

from dataclasses import dataclass

from keystitch import bundle, storage
from keystitch.dataset import Dataset
from keystitch.settings import Recipe
from keystitch.training import batches, loop, models
from keystitch.training.checkpoints import FOLDER, Checkpoints, State
from keystitch.training.team import Team


@dataclass(frozen=True)
class Assignment:
    """Workers talk to the driver through files, so that either side can be restarted."""

    recipe: Recipe
    data: Dataset
    out: str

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
        recipe = self.recipe
        tokenizer = None if recipe.model.pretrained else storage.read_bytes(self.tokenizer_path).decode()
        trainee = models.build_trainee(recipe, self.data.manifest["settings"]["method"], tokenizer)
        state = loop.fit(trainee, self.data, recipe.train, recipe.seed, Checkpoints(self.out), team, self._report)
        if not team.leads:
            return
        result = {
            "steps": state.step,
            "epochs": state.epochs,
            "pairs": state.pairs,
            "pairs_too_long": state.too_long,
            "best_step": state.best_step or state.step,
            "best_validation_loss": state.best_loss,
            "seconds": state.seconds,
            "cpu_seconds": state.cpu_seconds,
            "padding_share": 1 - state.tokens / state.padded_tokens,
        }
        history = {"format_version": bundle.FORMAT_VERSION, "points": state.history}
        storage.write_json(storage.join(self.out, bundle.HISTORY), history)
        models.export(trainee, recipe, self.data, batches.token_counts(self.data, trainee.layout), result, self.out)
