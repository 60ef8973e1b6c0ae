"""From a decoder's output to log-probabilities: of each hypothesis's likeliest tokens, and of those that it watches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from keystitch.inference.runner.architectures import Network
from keystitch.inference.runner.kernels import MakeLinear, Transform

_BLOCK = 64
_CACHED_FLOATS = 500_000
_LEAST = -1e30


def _top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, but faster on a CPU: the best `count` entries lie in the `count` blocks with the best maxima."""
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
    watched: list[list[float]]
    _all: Tensor
    _shift: Tensor
    _tokens: Tensor

    def whole(self, row: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Every token's log-probability, and the tokens."""
        return (self._all[row] - self._shift[row]).cpu().numpy(), self._tokens.cpu().numpy()

    def ranked(self, row: int, depth: int | None) -> Iterator[tuple[float, int]]:
        """Tokens from the likeliest down, to `depth` or to the last."""
        yield from zip(self.top_values[row], self.top_tokens[row], strict=True)
        values, places = self._all[row].topk(min(depth or len(self._tokens), len(self._tokens)))
        given = set(self.top_tokens[row])
        deeper = zip((values - self._shift[row]).tolist(), self._tokens[places].tolist(), strict=True)
        yield from ((value, token) for value, token in deeper if token not in given)


class Head:
    """The output layer.

    `set_aside` is a token that is left out of the softmax, so that watching it gives its log-odds. With a `shortlist`,
    only those tokens are ranked; watched ones are scored whether they are on it or not.
    """

    def __init__(
        self, network: Network | None, make: MakeLinear, set_aside: int | None, shortlist: Tensor | None = None
    ) -> None:
        self.network, self.set_aside = network, set_aside
        self.project: Transform = lambda logits: logits  # without a network of ours, the decoder gives logits
        self.tokens: Tensor | None = None
        self.columns: Tensor | None = None  # with a shortlist: each token's column, or -1
        if network is None:
            return
        weight, bias = network.output_weight, network.output_bias
        tokens = torch.arange(len(weight), device=weight.device)
        if shortlist is not None:
            everything, tokens = tokens, shortlist.to(weight.device)
            self.columns = torch.full_like(everything, -1).index_copy_(0, tokens, everything[: len(tokens)])
        self.tokens = functional.pad(tokens, (0, -len(tokens) % _BLOCK), value=-1)
        self.real = len(tokens)
        self.project = make(weight[self.tokens], bias[self.tokens] if bias is not None and bias.any() else None)

    def _unlisted(self, features: Tensor, tokens: Tensor) -> Tensor:
        assert self.network
        logits = (self.network.output_weight[tokens] @ features[:, :, None])[:, :, 0].float()
        return logits if self.network.output_bias is None else logits + self.network.output_bias[tokens]

    def __call__(self, features: Tensor, watched: Sequence[Sequence[int]], count: int) -> Scores:
        width = max(1, max(map(len, watched)))
        tokens = torch.tensor([[*row, *[-1] * (width - len(row))] for row in watched], device=features.device)
        logits = self.project(features).float()
        if self.tokens is None:
            self.tokens, self.real = torch.arange(logits.shape[1], device=logits.device), logits.shape[1]
        columns = tokens if self.columns is None else self.columns[tokens]
        picked = logits.gather(1, columns.clamp(0))
        logits[:, self.real :] = _LEAST
        if self.set_aside is not None:
            logits[:, self.set_aside if self.columns is None else self.columns[self.set_aside]] = _LEAST
        values, places = _top(logits, count)
        # A few rows at a time stay in a CPU's cache.
        rows = max(1, _CACHED_FLOATS // logits.shape[1]) if logits.is_cpu else len(logits)
        parts = zip(logits.split(rows), places[:, :1].split(rows), strict=True)
        total = values[:, :1] - torch.cat([part.log_softmax(1).gather(1, best) for part, best in parts])
        if self.columns is not None:
            unlisted = (columns < 0) & (tokens >= 0)
            picked = torch.where(unlisted, self._unlisted(features, tokens), picked)
            total = torch.cat((total, picked.masked_fill(~unlisted, _LEAST)), 1).logsumexp(1, keepdim=True)
        tops, watched_values = (values - total).tolist(), (picked - total).tolist()
        return Scores(tops, self.tokens[places].tolist(), watched_values, logits, total, self.tokens)
