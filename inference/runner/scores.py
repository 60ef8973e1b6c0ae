"""From a decoder's output to log-probabilities: of each hypothesis's likeliest tokens, and of any extra ones."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


def _top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Do `topk` faster on a CPU. The best `count` entries lie in the `count` blocks with the best maxima."""
    if logits.shape[1] % _BLOCK or logits.shape[1] < 4 * count * _BLOCK:
        return logits.topk(min(count, logits.shape[1]))
    blocks = logits.unflatten(1, (-1, _BLOCK))
    best = blocks.amax(2).topk(count).indices
    values, places = blocks[torch.arange(len(best), device=best.device)[:, None], best].flatten(1).topk(count)
    return values, best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK


@dataclass(frozen=True)
class Scores:
    """One step's log-probabilities, a row per hypothesis. All that a step usually needs leaves the device at once."""

    top_values: list[list[float]]
    top_tokens: list[list[int]]
    extra_logprobs: list[list[float]]
    _all: Tensor
    _shift: Tensor
    _tokens: NDArray[np.int64]

    @functools.cached_property
    def _on_host(self) -> tuple[Tensor, Tensor]:
        """Fetch the whole batch's logits when a row first needs them, so a step waits at most twice."""
        if self._all.is_cpu:
            return self._all, self._shift
        both = torch.cat((self._all, self._shift), 1).cpu()
        return both[:, :-1], both[:, -1:]

    def whole(self, row: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return every token's log-probability, and the tokens."""
        logits, shift = self._on_host
        return (logits[row] - shift[row]).numpy(), self._tokens

    def ranked(self, row: int, depth: int | None) -> Iterator[tuple[float, int]]:
        """Yield tokens from the likeliest down, to `depth` or to the last."""
        yield from zip(self.top_values[row], self.top_tokens[row], strict=True)
        values, places = _top(self._all[row : row + 1], depth or len(self._tokens))
        given = set(self.top_tokens[row])
        deeper = zip((values[0] - self._shift[row]).tolist(), self._tokens[places[0].tolist()].tolist(), strict=True)
        yield from ((value, token) for value, token in deeper if token not in given)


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

    def __call__(self, features: Tensor, extra_token_ids: Sequence[Sequence[int]], count: int) -> Scores:
        width = max(1, max(map(len, extra_token_ids)))
        padded = np.array([[*row, *[-1] * (width - len(row))] for row in extra_token_ids], np.int64)
        tokens = send(torch.from_numpy(padded), features)
        logits = capped(self.project(features).float(), self.cap)
        if self.tokens is None:
            self.tokens, self.real = np.arange(logits.shape[1]), logits.shape[1]
        columns = tokens if self.columns is None else self.columns[tokens]
        picked = logits.gather(1, columns.clamp(0))
        logits[:, self.real :] = _LEAST
        if self.set_aside is not None:
            logits[:, self.set_aside] = _LEAST
        values, places = _top(logits, count)
        # A few rows at a time stay in a CPU's cache.
        rows = max(1, _CACHED_FLOATS // logits.shape[1]) if logits.is_cpu else len(logits)
        parts = zip(logits.split(rows), places[:, :1].split(rows), strict=True)
        total = values[:, :1] - torch.cat([part.log_softmax(1).gather(1, best) for part, best in parts])
        if self.columns is not None:
            unlisted = (columns < 0) & (tokens >= 0)
            picked = torch.where(unlisted, self._unlisted(features, tokens), picked)
            total = torch.cat((total, picked.masked_fill(~unlisted, _LEAST)), 1).logsumexp(1, keepdim=True)
        # The step's one wait for the device. A float32 holds a column's number exactly.
        fetched = torch.cat((values - total, places.float(), picked - total), 1).cpu().numpy()
        if np.isnan(fetched[:, 0]).any():
            cause = "Its weights are damaged, or it overflows in float16 and needs bfloat16 or float32."
            raise UsageError(f"the model's logits are not numbers. {cause}")
        tops, top_columns, extra = np.split(fetched, [values.shape[1], 2 * values.shape[1]], 1)
        top_tokens = self.tokens[top_columns.astype(np.int64)]
        return Scores(tops.tolist(), top_tokens.tolist(), extra.tolist(), logits, total, self.tokens)
