"""Checkpoints: weights, the optimiser and the run's state. `state.json` is written last, and marks one as whole."""

import contextlib
import dataclasses
import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.training.process_group import ProcessGroup

FORMAT_VERSION = 1
#: Of a checkpoint in which each worker has written its own slices of the tensors.
SHARDED_FORMAT_VERSION = 2
FOLDER = "checkpoints"
_STATE, _INDEX = "state.json", "index.json"
_WEIGHTS, _OPTIMIZER = "weights", "optimizer"

Weights = dict[str, torch.nn.Parameter]
Tensors = dict[str, Any]


@dataclass
class State:
    """All that a run needs to go on, beside tensors. The schedule and the random draws follow from it."""

    step: int = 0
    position: tuple[int, int, int] = (0, 0, 0)
    epochs: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    pairs: int = 0
    too_long: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    best_step: int = 0
    best_loss: float | None = None
    validations_since_best: int = 0
    loss_scaler: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoints:
    out: str

    def _path(self, step: int, *names: str) -> str:
        return storage.join(self.out, FOLDER, f"step-{step:09}", *names)

    def _steps(self) -> list[int]:
        names = storage.children(storage.join(self.out, FOLDER))
        return [int(name.removeprefix("step-")) for name in names if name.startswith("step-")]

    def _write_whole(self, step: int, groups: dict[str, Tensors]) -> dict[str, str]:
        checksums = {}
        for group, tensors in groups.items():
            content = save({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()})
            storage.write_bytes(self._path(step, name := f"{group}.safetensors"), content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        return checksums

    def _write_slices(self, step: int, groups: dict[str, Tensors], workers: ProcessGroup) -> dict[str, str]:
        from keystitch.training import shard_files

        index: dict[str, shard_files.Index] = {}
        checksums: dict[str, str] = {}
        for group, tensors in groups.items():
            prefix = f"{group}-{workers.rank + 1}-of-{workers.size}"
            index[group], written = shard_files.save(tensors, self._path(step), prefix)
            checksums |= written
        if workers.is_leader:
            storage.write_json(self._path(step, _INDEX), index)
        return checksums | {_INDEX: storage.fingerprint(index)}

    def save(
        self, state: State, weights: Weights, optimizer: torch.optim.Optimizer, sharded_over: ProcessGroup | None = None
    ) -> None:
        """Write the last checkpoint, then drop the earlier ones but the best.

        One worker saves whole weights. Sharded ones are saved by all the workers together.
        """
        moments = {f"{name}/{key}": value for name in weights for key, value in optimizer.state[weights[name]].items()}
        groups = {_WEIGHTS: weights, _OPTIMIZER: moments}
        if sharded_over:
            version, checksums = SHARDED_FORMAT_VERSION, self._write_slices(state.step, groups, sharded_over)
            if not sharded_over.is_leader:
                return
        else:
            version, checksums = FORMAT_VERSION, self._write_whole(state.step, groups)
        checksums[_STATE] = storage.fingerprint(vars(state))
        record = {"format_version": version, **vars(state), "checksums": checksums}
        storage.write_json(self._path(state.step, _STATE), record)
        # Never a later one: a worker that was cut off may wake up after its successor has gone further.
        for step in (step for step in self._steps() if step < state.step and step != state.best_step):
            storage.remove(self._path(step, _STATE))
            storage.remove(self._path(step))

    def _damaged(self, step: int, name: str) -> UsageError:
        return UsageError(f"{self._path(step, name)}: is damaged. Remove its folder to go on without it.")

    def _state(self, step: int) -> tuple[State, dict[str, str]]:
        """Return a checkpoint's state and its checksums, which earlier releases did not record."""
        saved = storage.read_versioned(self._path(step, _STATE), SHARDED_FORMAT_VERSION)
        del saved["format_version"]
        checksums = saved.pop("checksums", {})
        if checksums.get(_STATE) not in (None, storage.fingerprint(saved)):
            raise self._damaged(step, _STATE)
        return State(**{item.name: saved[item.name] for item in dataclasses.fields(State)}), checksums

    @contextlib.contextmanager
    def _opened(self, step: int, checksums: dict[str, str], name: str) -> Iterator[Any]:
        """Yield a file whose tensors are read as they are needed. One in an object store is first copied to disk."""
        with contextlib.ExitStack() as stack:
            if not storage.is_local(path := self._path(step, name)):
                copy = storage.join(stack.enter_context(tempfile.TemporaryDirectory()), name)
                storage.copy(path, path := copy)
            if storage.damage(path, None, checksums.get(name)):
                raise self._damaged(step, name)
            try:
                yield stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise self._damaged(step, name) from error

    def _load(self, step: int, group: str, targets: Callable[[list[str]], Tensors]) -> None:
        """Fill the tensors that `targets` gives for the saved names, however either side is sharded."""
        from keystitch.training import shard_files

        checksums = self._state(step)[1]
        open_file = functools.partial(self._opened, step, checksums)
        if _INDEX not in checksums:
            with open_file(name := f"{group}.safetensors") as file:
                whole = shard_files.index_of(name, file)
                shard_files.load(targets(list(whole)), whole, lambda _: contextlib.nullcontext(file))
            return
        index = storage.read_json(self._path(step, _INDEX))
        if storage.fingerprint(index) != checksums[_INDEX]:
            raise self._damaged(step, _INDEX)
        shard_files.load(targets(list(index[group])), index[group], open_file)

    def load_weights(self, step: int, weights: Weights) -> None:
        self._load(step, _WEIGHTS, lambda _: weights)

    def restore(self, weights: Weights, optimizer: torch.optim.Optimizer) -> State:
        """Load the last whole checkpoint, if there is one."""
        step = max((step for step in self._steps() if storage.exists(self._path(step, _STATE))), default=None)
        if step is None:
            return State()

        def moments(keys: list[str]) -> Tensors:
            made = {}
            for key in keys:
                name, _, moment = key.rpartition("/")
                if (weight := weights.get(name)) is not None:  # the first release also trained Marian's fixed positions
                    empty = torch.zeros((), device=weight.device) if moment == "step" else torch.zeros_like(weight)
                    made[key] = optimizer.state[weight][moment] = empty
            return made

        self.load_weights(step, weights)
        self._load(step, _OPTIMIZER, moments)
        return self._state(step)[0]
