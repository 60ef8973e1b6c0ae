"""Checkpoints: weights, the optimiser and the run's state. `state.json` is written last, and marks one as whole."""

import contextlib
import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from keystitch import storage
from keystitch.errors import UsageError

FORMAT_VERSION = 1
FOLDER = "checkpoints"
_STATE, _WEIGHTS, _OPTIMIZER = "state.json", "weights.safetensors", "optimizer.safetensors"

Weights = dict[str, torch.nn.Parameter]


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

    def save(self, state: State, weights: Weights, optimizer: torch.optim.Optimizer) -> None:
        """Write the last checkpoint, then drop the earlier ones but the best."""
        moments = {f"{name}/{key}": value for name in weights for key, value in optimizer.state[weights[name]].items()}
        checksums = {_STATE: storage.fingerprint(vars(state))}
        for name, tensors in ((_WEIGHTS, weights), (_OPTIMIZER, moments)):
            content = save({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()})
            storage.write_bytes(self._path(state.step, name), content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        record = {"format_version": FORMAT_VERSION, **vars(state), "checksums": checksums}
        storage.write_json(self._path(state.step, _STATE), record)
        # Never a later one: a worker that was cut off may wake up after its successor has gone further.
        for step in (step for step in self._steps() if step < state.step and step != state.best_step):
            storage.remove(self._path(step, _STATE))
            storage.remove(self._path(step))

    def _damaged(self, step: int, name: str) -> UsageError:
        return UsageError(f"{self._path(step, name)}: is damaged. Remove its folder to go on without it.")

    def _state(self, step: int) -> tuple[State, dict[str, str]]:
        """Return a checkpoint's state and its checksums, which earlier releases did not record."""
        saved = storage.read_versioned(self._path(step, _STATE), FORMAT_VERSION)
        del saved["format_version"]
        checksums = saved.pop("checksums", {})
        if checksums.get(_STATE) not in (None, storage.fingerprint(saved)):
            raise self._damaged(step, _STATE)
        return State(**{item.name: saved[item.name] for item in dataclasses.fields(State)}), checksums

    def _tensors(self, step: int, name: str) -> dict[str, torch.Tensor]:
        content = storage.read_bytes(self._path(step, name))
        if self._state(step)[1].get(name) in (None, hashlib.sha256(content).hexdigest()):
            with contextlib.suppress(SafetensorError):
                return load(content)
        raise self._damaged(step, name)

    @torch.no_grad()
    def load_weights(self, step: int, weights: Weights) -> None:
        saved = self._tensors(step, _WEIGHTS)
        for name, weight in weights.items():
            weight.copy_(saved[name])

    def restore(self, weights: Weights, optimizer: torch.optim.Optimizer) -> State:
        """Load the last whole checkpoint, if there is one."""
        step = max((step for step in self._steps() if storage.exists(self._path(step, _STATE))), default=None)
        if step is None:
            return State()
        self.load_weights(step, weights)
        indices = {name: index for index, name in enumerate(weights)}
        content = optimizer.state_dict()
        for key, value in self._tensors(step, _OPTIMIZER).items():
            name, _, moment = key.rpartition("/")
            if name in indices:  # the first release also trained Marian's fixed positions
                content["state"].setdefault(indices[name], {})[moment] = value.clone()
        optimizer.load_state_dict(content)
        return self._state(step)[0]
