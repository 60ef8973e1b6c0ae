"""The training loop: plain PyTorch, for one worker or many."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from keystitch.config.train import TrainSettings
from keystitch.errors import KeystitchError, UsageError
from keystitch.models import networks
from keystitch.training import streams
from keystitch.training.checkpoints import Checkpoints, State
from keystitch.training.process_group import ProcessGroup
from keystitch.training.streams import Batch, Position, Reader, SampledBatch

_POINT_SECONDS = 2
_POINTS_PER_DOUBLING = 200


@dataclass(frozen=True)
class TrainSpec:
    """What one network is to learn, and from what."""

    objective: torch.nn.Module
    """Takes a batch and returns its summed loss."""
    weights: dict[str, torch.nn.Parameter]
    reader: Reader
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    """The weights that learn at a multiple of the rate."""
    is_sharded: bool = False
    """Whether each worker has only its slices of the weights."""


def share_done(state: State, settings: TrainSettings) -> float:
    """Return how far the run is towards the nearest of its limits."""
    limits = [
        (state.epochs, settings.epochs),
        (state.step, settings.max_steps),
        (state.seconds / 60, settings.max_minutes),
        (state.cpu_seconds / 60, settings.max_cpu_minutes),
    ]
    return max(used / limit for used, limit in limits if limit)


def learning_rate(state: State, settings: TrainSettings) -> float:
    step, warmup = state.step + 1, max(settings.warmup_steps, 1)
    decay = math.sqrt(warmup / step) if settings.schedule == "inverse-sqrt" else 1 - share_done(state, settings)
    return settings.learning_rate * min(step / warmup, decay)


def mixed_type(settings: TrainSettings, device: torch.device) -> torch.dtype | None:
    if settings.precision == "float16" and device.type == "cpu":
        raise UsageError("train.precision: float16 needs a GPU")
    if settings.precision == "auto":
        return torch.bfloat16 if networks.has_bfloat16(device) else None
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(settings.precision)


@contextlib.contextmanager
def _kernels(mixed: torch.dtype | None, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if mixed and device.type == "cpu":
            if torch.is_grad_enabled():  # the fused attention kernel's backward pass would take a sixth of a step
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            # Autocast hands an LSTM to oneDNN even where that has no bfloat16 kernel.
            if torch.backends.mkldnn.is_available() and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
                stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        yield


@contextlib.contextmanager
def _autocast(mixed: torch.dtype | None, device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, mixed, enabled=mixed is not None), _kernels(mixed, device):
        yield


class Trainer:
    """The model with its optimiser: takes steps, and measures loss."""

    def __init__(self, train_spec: TrainSpec, settings: TrainSettings, seed: int, process_group: ProcessGroup) -> None:
        self.settings, self.seed, self.process_group = settings, seed, process_group
        self.objective, self.is_sharded = train_spec.objective.to(process_group.device), train_spec.is_sharded
        is_replicated = process_group.size > 1 and not self.is_sharded
        self.replica = DistributedDataParallel(self.objective, forward_sync_buffers=False) if is_replicated else None
        self.weights = train_spec.weights
        runs = itertools.groupby(
            self.weights, lambda name: train_spec.rate_factors.get(name, 1.0)
        )  # checkpoints keep the order
        groups = [{"params": [self.weights[name] for name in names], "factor": factor} for factor, names in runs]
        self.optimizer = torch.optim.AdamW(groups, betas=settings.betas, weight_decay=settings.weight_decay, fused=True)
        self.mixed = mixed_type(settings, process_group.device)
        self.scaler = torch.amp.GradScaler(process_group.device.type, enabled=self.mixed == torch.float16)

    def step(self, number: int, global_batch: Sequence[Batch], rate: float) -> float:
        """Take one optimiser step on all workers' batches, and return this worker's part of the summed loss."""
        self.objective.train()
        # DDP and FSDP average over workers, and the loss is to be an average over all their tokens.
        scale = self.process_group.size / sum(batch.target_tokens for batch in global_batch)
        local_batch = range(self.process_group.rank, len(global_batch), self.process_group.size)
        total = torch.zeros((), device=self.process_group.device)
        for index in local_batch:
            # Dropout depends on the batch alone, so there is no random state to save, nor to divide among workers.
            torch.manual_seed(int(np.random.SeedSequence([self.seed, number, index]).generate_state(1)[0]))
            with self.replica.no_sync() if self.replica and index != local_batch[-1] else contextlib.nullcontext():
                with _autocast(self.mixed, self.process_group.device):
                    loss = (self.replica or self.objective)(global_batch[index].tensors(self.process_group.device))
                with _kernels(self.mixed, self.process_group.device):  # checkpointed layers run again in here
                    self.scaler.scale(loss * scale).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), self.settings.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total.item()

    @torch.no_grad()
    def mean_loss(self, global_batch: Sequence[Batch]) -> float:
        self.objective.eval()
        with _autocast(self.mixed, self.process_group.device):
            local_batch = global_batch[self.process_group.rank :: self.process_group.size]
            loss = sum(self.objective(batch.tensors(self.process_group.device)).item() for batch in local_batch)
            if self.is_sharded and len(local_batch) * self.process_group.size < len(global_batch):
                self.objective(global_batch[0].tensors(self.process_group.device))  # the others need our slices
        return self.process_group.total(loss)[0] / sum(batch.target_tokens for batch in global_batch)


def _check_finite(loss: float, state: State, settings: TrainSettings) -> None:
    if not math.isfinite(loss):
        advice = f"Lower train.learning_rate (now {settings.learning_rate:g}), or raise train.warmup_steps."
        if settings.precision == "float16":
            advice = "Models such as T5 and Gemma overflow in float16. Set train.precision=auto."
        raise KeystitchError(f"the loss is {loss} at step {state.step}, so training stopped. {advice}")


def _advance(state: State, sampled: Sequence[SampledBatch], seconds: float, cpu_seconds: float) -> None:
    state.step += 1
    state.position, state.epochs = sampled[-1].next_position, sampled[-1].epochs
    state.seconds += seconds
    state.cpu_seconds += cpu_seconds
    for one in sampled:
        tokens, padded = one.batch.cells()
        state.tokens += tokens
        state.padded_tokens += padded
        state.pairs += len(one.batch.pairs)
        state.too_long += one.too_long


class _Curve:
    """Averages steps into the points of the history, more sparsely as the run grows."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._restart()

    def _restart(self) -> None:
        self.loss, self.tokens, self.pairs, self.seconds = 0.0, 0, self.state.pairs, self.state.seconds

    def add(self, loss: float, tokens: int, rate: float, *, force: bool) -> bool:
        self.loss += loss
        self.tokens += tokens
        seconds = self.state.seconds - self.seconds
        if not force and seconds < max(_POINT_SECONDS, self.state.seconds / _POINTS_PER_DOUBLING):
            return False
        point = {
            "step": self.state.step,
            "train_loss": self.loss / self.tokens,
            "learning_rate": rate,
            "pairs_per_second": (self.state.pairs - self.pairs) / seconds,
            "target_tokens_per_second": self.tokens / seconds,
        }
        self.state.history.append(point)
        self._restart()
        return True


def fit(
    train_spec: TrainSpec,
    settings: TrainSettings,
    seed: int,
    checkpoints: Checkpoints,
    process_group: ProcessGroup,
    report: Callable[[State], None],
) -> State:
    """Train from the last checkpoint to the end, and leave the best weights in the model."""
    trainer = Trainer(train_spec, settings, seed, process_group)
    sharded_over = process_group if train_spec.is_sharded else None
    holds_weights = process_group.is_leader or train_spec.is_sharded  # a replica's are the leader's
    state = checkpoints.restore(trainer.weights, trainer.optimizer)
    if state.loss_scaler:
        trainer.scaler.load_state_dict(state.loss_scaler)
    held_out = streams.validation_batches(train_spec.reader, settings)
    if held_out and not state.step:
        state.history.append({"step": 0, "validation_loss": trainer.mean_loss(held_out)})

    def is_over() -> bool:
        return share_done(state, settings) >= 1 or state.validations_since_best >= (settings.patience or math.inf)

    def validate() -> None:
        loss = trainer.mean_loss(held_out)
        _check_finite(loss, state, settings)
        state.history[-1]["validation_loss"] = loss
        state.validations_since_best += 1
        if state.best_loss is None or loss < state.best_loss:
            state.best_loss, state.best_step, state.validations_since_best = loss, state.step, 0

    source = streams.stream(train_spec.reader, settings, seed, Position(*state.position), process_group)
    curve = _Curve(state)
    while not is_over():
        started, cpu_started, epoch = time.perf_counter(), time.process_time(), int(state.epochs)
        sampled = list(itertools.islice(source, process_group.size * settings.accumulation))
        rate = learning_rate(state, settings)
        loss = trainer.step(state.step, [one.batch for one in sampled], rate)
        loss, seconds, cpu_seconds = process_group.total(
            loss, time.perf_counter() - started, time.process_time() - cpu_started
        )
        _advance(state, sampled, seconds / process_group.size, cpu_seconds)
        _check_finite(loss, state, settings)

        every = settings.validate_every_steps
        validates = is_over() or (state.step % every == 0 if every else int(state.epochs) > epoch)
        has_news = curve.add(loss, sum(one.batch.target_tokens for one in sampled), rate, force=validates)
        if validates and held_out:
            validate()
        if holds_weights and (validates or state.step % settings.checkpoint_every_steps == 0):
            state.loss_scaler = trainer.scaler.state_dict()
            checkpoints.save(state, trainer.weights, trainer.optimizer, sharded_over)
        if process_group.is_leader and has_news:
            report(state)
    if holds_weights and state.best_step not in (0, state.step):
        checkpoints.load_weights(state.best_step, trainer.weights)
    return state
