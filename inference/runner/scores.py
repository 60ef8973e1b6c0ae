"""From a decoder's output to log-probabilities: of each hypothesis's likeliest tokens, and of any extra ones."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from keystitch.errors import UsageError
from keystitch.inference.runner.attention import send
from keystitch.inference.runner.kernels import Kernels, Transform
from keystitch.inference.runner.stacks import Network, capped

_BLOCK = 64
_CACHED_FLOATS = 500_000
_LEAST = -1e30
#: A penalty of this many nats bars a token. Infinity would not do, since it is multiplied by zero.
BARRED = 1e4


def _top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Do `topk` faster on a CPU. The best `count` entries lie in the `count` blocks with the best maxima."""
    if logits.shape[1] % _BLOCK or logits.shape[1] < 4 * count * _BLOCK:
        return logits.topk(min(count, logits.shape[1]))
    blocks = logits.unflatten(1, (-1, _BLOCK))
    best = blocks.amax(2).topk(count).indices
    values, places = blocks[torch.arange(len(best), device=best.device)[:, None], best].flatten(1).topk(count)
    return values, best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK


class _Logits:
    """A step's logits, which stay on the device unless a search asks for more than its likeliest tokens."""

    def __init__(self, logits: Tensor, totals: Tensor, tokens: NDArray[np.int64]) -> None:
        self.logits, self.totals, self.tokens = logits, totals, tokens

    @functools.cached_property
    def on_host(self) -> tuple[Tensor, Tensor]:
        """Fetch the whole batch's logits when a row first needs them, so that sampling waits only once more."""
        if self.logits.is_cpu:
            return self.logits, self.totals
        both = torch.cat((self.logits, self.totals), 1).cpu()
        return both[:, :-1], both[:, -1:]


class Scores(NamedTuple):
    """One step's log-probabilities, a row per hypothesis. All that a step usually needs leaves the device at once."""

    top_values: NDArray[np.float64]  # (hypotheses, count), likeliest first
    top_tokens: NDArray[np.int64]
    extra_logprobs: NDArray[np.float64]  # (hypotheses, extra tokens)
    rows: NDArray[np.int64]
    """Where each hypothesis is in `logits`."""
    logits: _Logits

    @property
    def vocabulary_size(self) -> int:
        return len(self.logits.tokens)

    def of(self, rows: NDArray[np.int64]) -> "Scores":
        return Scores(
            self.top_values[rows], self.top_tokens[rows], self.extra_logprobs[rows], self.rows[rows], self.logits
        )

    def whole(self, row: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return every token's log-probability, and the tokens."""
        logits, totals = self.logits.on_host
        return (logits[self.rows[row]] - totals[self.rows[row]]).numpy(), self.logits.tokens

    def ranked(self, rows: NDArray[np.int64], depth: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return these rows' likeliest tokens down to `depth`, as their log-probabilities and the tokens."""
        if depth <= self.top_values.shape[1]:
            return self.top_values[rows, :depth], self.top_tokens[rows, :depth]
        own = send(torch.from_numpy(self.rows[rows]), self.logits.logits)
        values, places = _top(self.logits.logits[own], depth)
        both = torch.stack((values - self.logits.totals[own], places.float())).cpu().numpy()
        return both[0].astype(np.float64), self.logits.tokens[both[1].astype(np.int64)]


class WordPenalty(NamedTuple):
    """Nats that are taken from the tokens that start a word, before a row's tokens are ranked."""

    nats: NDArray[np.float64]  # (hypotheses,)
    starts_word: NDArray[np.bool_]
    """For each token. It is the same at every step, and its last entry stands for any token beyond it."""


class Head:
    """The output layer.

    `set_aside` is a token that is left out of the softmax, so its extra score is its log-odds. With a `shortlist`,
    only those tokens are ranked; extra tokens are scored whether they are on it or not.
    """

    def __init__(
        self, network: Network | None, kernels: Kernels, set_aside: int | None, shortlist: Tensor | None = None
    ) -> None:
        self.set_aside, self.cap = set_aside, network.output_cap if network else None
        self.project: Transform = lambda logits: logits  # without a network of ours, the decoder gives logits
        self.tokens: NDArray[np.int64] | None = None
        self.columns: Tensor | None = None  # with a shortlist: each token's column, or -1
        self._starts_word: Tensor | None = None
        if network is None:
            return
        weight, bias = network.output_weight, network.output_bias
        tokens = torch.arange(len(weight))
        if shortlist is not None:
            everything, tokens = tokens, shortlist
            columns = torch.full_like(everything, -1).index_copy_(0, tokens, everything[: len(tokens)])
            self.set_aside = None if set_aside is None else int(columns[set_aside])
            self.columns, self.weight = columns.to(kernels.device), weight.to(kernels.device)
            self.bias = None if bias is None else bias.to(kernels.device)
        self.real, padded = len(tokens), functional.pad(tokens, (0, -len(tokens) % _BLOCK), value=-1)
        self.tokens = padded.numpy()
        rows = slice(None) if shortlist is None and len(padded) == len(weight) else padded
        self.project = kernels.linear([weight[rows]], bias[rows] if bias is not None and bias.any() else None)

    def _unlisted(self, features: Tensor, tokens: Tensor) -> Tensor:
        logits = (self.weight[tokens].to(features.dtype) @ features[:, :, None])[:, :, 0].float()
        return capped(logits if self.bias is None else logits + self.bias[tokens], self.cap)

    def _penalise(self, logits: Tensor, tokens: NDArray[np.int64], penalty: WordPenalty) -> None:
        if self._starts_word is None:
            flags = penalty.starts_word[np.minimum(tokens, len(penalty.starts_word) - 1)]
            self._starts_word = send(torch.from_numpy(flags).float(), logits)
        rows = penalty.nats.nonzero()[0]
        nats = send(torch.from_numpy(penalty.nats).float(), logits)
        if logits.is_cpu and 8 * len(rows) < len(logits):
            logits[rows] -= nats[rows, None] * self._starts_word
        else:
            logits.addcmul_(nats[:, None], self._starts_word, value=-1)

    def __call__(
        self, features: Tensor, extra_token_ids: NDArray[np.int64], count: int, penalty: WordPenalty | None = None
    ) -> Scores:
        """Score the `count` likeliest tokens of each row, and its extra tokens, among which -1 is padding."""
        tokens = send(torch.from_numpy(extra_token_ids), features)
        logits = capped(self.project(features).float(), self.cap)
        if self.tokens is None:
            self.tokens, self.real = np.arange(logits.shape[1]), logits.shape[1]
        columns = tokens if self.columns is None else self.columns[tokens]
        picked = logits.gather(1, columns.clamp(0))
        logits[:, self.real :] = _LEAST
        if self.set_aside is not None:
            logits[:, self.set_aside] = _LEAST
        # A few rows at a time stay in a CPU's cache.
        rows = max(1, _CACHED_FLOATS // logits.shape[1]) if logits.is_cpu else len(logits)
        column = self.real - 1 if self.set_aside == 0 else 0
        total = torch.cat([part[:, column] - part.log_softmax(1)[:, column] for part in logits.split(rows)])[:, None]
        if penalty and penalty.nats.any():
            self._penalise(logits, self.tokens, penalty)
        values, places = _top(logits, count)
        if self.columns is not None:
            unlisted = (columns < 0) & (tokens >= 0)
            picked = torch.where(unlisted, self._unlisted(features, tokens), picked)
            total = torch.cat((total, picked.masked_fill(~unlisted, _LEAST)), 1).logsumexp(1, keepdim=True)
        # The step's one wait for the device. A float32 holds a column's number exactly.
        fetched = torch.cat((values - total, places.float(), picked - total), 1).cpu().numpy()
        if np.isnan(fetched[:, 0]).any():
            cause = "Its weights are damaged, or it overflows in float16 and needs bfloat16 or float32."
            raise UsageError(f"the model's logits are not numbers. {cause}")
        tops, top_columns, extra = np.split(fetched.astype(np.float64), [values.shape[1], 2 * values.shape[1]], 1)
        top_tokens = self.tokens[top_columns.astype(np.int64)]
        return Scores(tops, top_tokens, extra, np.arange(len(tops)), _Logits(logits, total, self.tokens))
