"""What each training worker does, in this process or under Ray Train."""

from dataclasses import dataclass
from typing import Any

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.files.dataset import Dataset
from keystitch.models import bundle
from keystitch.training import auxiliary, loop, models, parts, sharding
from keystitch.training.checkpoints import FOLDER, Checkpoints, State
from keystitch.training.process_group import ProcessGroup


@dataclass(frozen=True)
class WorkerJob:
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

    def _report(self, state: State) -> None:
        done = loop.share_done(state, self.recipe.train)
        storage.write_json(self.progress_path, {"done": done, "seconds": state.seconds, "points": state.history})

    def work(self, process_group: ProcessGroup) -> None:
        recipe, data = self.recipe, self.data
        tokenizer = storage.read_bytes(self.tokenizer_path).decode() if storage.exists(self.tokenizer_path) else None
        if self.part == parts.GENERATOR:
            self._train_generator(tokenizer, process_group)
            return
        network = auxiliary.build(self.part.kind, recipe, data, tokenizer, process_group.device)
        if result := self._fit(network.train_spec(), process_group):
            result |= network.export(storage.join(self.out, parts.WEIGHTS))
            checksums = bundle.checksums(self.out, [parts.WEIGHTS])
            content = {"format_version": bundle.FORMAT_VERSION, "training": result, "checksums": checksums}
            storage.write_json(storage.join(self.out, parts.RESULT), content)

    def _train_generator(self, tokenizer: str | None, process_group: ProcessGroup) -> None:
        recipe, data = self.recipe, self.data
        generator = models.build_generator(recipe, data.manifest["settings"]["method"], tokenizer)
        if recipe.train.is_sharded:
            train_spec = generator.sharded_spec(data, recipe.train, process_group)
        else:
            train_spec = generator.train_spec(data, recipe.train.label_smoothing)
        result = self._fit(train_spec, process_group)
        if train_spec.is_sharded:
            sharding.unshard(train_spec.objective)
        if result:
            models.export(generator, recipe, data, result, self.out)
        elif train_spec.is_sharded:
            models.lend_slices(generator)

    def _fit(self, train_spec: loop.TrainSpec, process_group: ProcessGroup) -> dict[str, Any] | None:
        """Train, and return the result on the leading worker and None on the others."""
        checkpoints = Checkpoints(self.out)
        state = loop.fit(train_spec, self.recipe.train, self.recipe.seed, checkpoints, process_group, self._report)
        nodes = set(process_group.gather(process_group.node))
        if not process_group.is_leader:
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
            "workers": process_group.size,
            "nodes": len(nodes),
            "seconds": state.seconds,
            "cpu_seconds": state.cpu_seconds,
            "padding_share": 1 - state.tokens / state.padded_tokens,
        }
