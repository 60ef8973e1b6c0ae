"""The LSTM editor with attention and copying (RESEAL, appendix C.3.2), as a Transformers architecture."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from keystitch.models.networks import EDITOR_TYPE

#: What a place scores for following on from the last token, before training says otherwise.
_FOLLOWING = 3.0


class EditorConfig(transformers.PreTrainedConfig):
    model_type = EDITOR_TYPE

    vocab_size: int = 1
    embedding_width: int = 300
    width: int = 300
    dropout: float = 0.0
    teacher_forcing: float = 1.0
    table_token_id: int = 0
    """The draft lies before this token, and the table after it."""
    eos_token_id: int = 0
    decoder_start_token_id: int = 0
    is_encoder_decoder: bool = True


@dataclass
class _Cache:
    state: tuple[Tensor, ...]
    last: Tensor  # (rows, 1): the token before the next input

    def reorder_cache(self, rows: Tensor) -> None:
        self.state, self.last = tuple(part[:, rows] for part in self.state), self.last[rows]


@dataclass
class _Output:
    logits: Tensor
    cache: _Cache


class _BothWays(nn.Module):
    """A bidirectional LSTM over each row's own stretch. Unlike a packed one, it gets a CPU's fast kernels."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.forwards, self.backwards = (nn.LSTM(inputs, width // 2, batch_first=True) for _ in range(2))

    def forward(self, embedded: Tensor, inside: Tensor) -> Tensor:
        start, length = inside.int().argmax(1, keepdim=True), inside.sum(1, keepdim=True)
        steps = torch.arange(max(1, int(length.max())), device=inside.device)
        rows = torch.arange(len(inside), device=inside.device)[:, None]
        offsets = torch.arange(inside.shape[1], device=inside.device) - start

        def read(lstm: nn.LSTM, order: Tensor, back: Tensor) -> Tensor:
            return lstm(embedded[rows, order.clamp(0, inside.shape[1] - 1)])[0][rows, back.clamp(0, len(steps) - 1)]

        both = (
            read(self.forwards, start + steps, offsets),
            read(self.backwards, start + length - 1 - steps, length - 1 - offsets),
        )
        return torch.cat(both, 2) * inside[:, :, None]


class _Encoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.table_token = config.table_token_id
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_width)
        self.dropout = nn.Dropout(config.dropout)
        self.text, self.table = (_BothWays(config.embedding_width + 1, config.width) for _ in range(2))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        present = attention_mask.bool()
        in_table = ((input_ids == self.table_token).cumsum(1) > 0) & present
        in_text = present & ~in_table
        # Whether the other side has a token is what tells a missing fact from an unsupported one.
        on_other_side = (in_table[:, :, None] != in_table[:, None]) & present[:, None]
        shared = ((input_ids[:, :, None] == input_ids[:, None]) & on_other_side).any(2, keepdim=True)
        embedded = torch.cat((self.dropout(self.embedding(input_ids)), shared), 2)
        return (self.text(embedded, in_text) + self.table(embedded, in_table),)


class Editor(transformers.PreTrainedModel):
    """Its logits are log-probabilities, over writing a token and copying it from the draft or the table."""

    config_class = EditorConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.width
        self.encoder, self.dropout = _Encoder(config), nn.Dropout(config.dropout)
        self.start = nn.Linear(width, 2 * width)
        self.decoder = nn.LSTM(config.embedding_width, 2 * width, batch_first=True)
        self.query = nn.Linear(2 * width, width + 2)
        self.mix = nn.Linear(3 * width, config.embedding_width)
        self.write = nn.Linear(config.embedding_width, config.vocab_size + 1)  # the last output chooses to copy
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keep PyTorch's own initial weights, which suit an LSTM."""

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return self.encoder

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embedding

    def _decode(
        self, source: Tensor, present: Tensor, encoded: Tensor, tokens: Tensor, cache: _Cache | None
    ) -> _Output:
        if cache is None:
            start = self.start(encoded.sum(1) / present.sum(1, keepdim=True)).tanh()[None]
            cache = _Cache((start, torch.zeros_like(start)), torch.full_like(tokens[:, :1], -1))
        states, state = self.decoder(self.dropout(self.encoder.embedding(tokens)), cache.state)
        query, trust = self.query(states).split([encoded.shape[2], 2], 2)
        # Copying mostly goes on where it was, so a place scores for following the last token, and the last two.
        earlier = functional.pad(source, (2, 0), value=self.config.decoder_start_token_id)[:, None]
        follows_one = tokens[:, :, None] == earlier[..., 1:-1]
        follows_two = follows_one & (torch.cat((cache.last, tokens[:, :-1]), 1)[:, :, None] == earlier[..., :-2])
        scores = query @ encoded.mT + _FOLLOWING * (
            (1 + trust[..., :1]) * follows_one + (1 + trust[..., 1:]) * follows_two
        )
        attention = scores.float().masked_fill(~present[:, None], -1e9).softmax(2)
        logits = self.write(
            self.dropout(self.mix(torch.cat((states, attention.to(encoded.dtype) @ encoded), 2)).tanh())
        ).float()
        copying = logits[..., -1:].sigmoid()
        written = (1 - copying) * logits[..., :-1].softmax(2)
        mixed = written.scatter_add(2, source[:, None].expand_as(attention), copying * attention)
        return _Output((mixed + 1e-20).log(), _Cache(state, tokens[:, -1:]))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        decoder_input_ids: Tensor,
        encoder_outputs: tuple[Tensor] | None = None,
        cache: _Cache | None = None,
        use_cache: bool = False,
    ) -> _Output:
        (encoded,) = encoder_outputs or self.encoder(input_ids, attention_mask)
        decode = functools.partial(self._decode, input_ids, attention_mask.bool(), encoded)
        tokens = decoder_input_ids
        if self.training and self.config.teacher_forcing < 1:  # scheduled sampling, in two passes
            with torch.no_grad():
                own = torch.cat((tokens[:, :1], decode(tokens, None).logits.argmax(2)[:, :-1]), 1)
            tokens = torch.where(
                torch.rand(tokens.shape, device=tokens.device) < self.config.teacher_forcing, tokens, own
            )
        return decode(tokens, cache)


transformers.AutoConfig.register(EDITOR_TYPE, EditorConfig)
transformers.AutoModelForSeq2SeqLM.register(EditorConfig, Editor)
