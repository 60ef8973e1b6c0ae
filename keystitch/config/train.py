"""Settings of the networks and of their training."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic import model_validator as validator

from keystitch.config.base import Device, Dropout, Settings, Share


class ScratchSettings(Settings):
    vocabulary_size: Annotated[int, Field(ge=300)] = 32_000
    """Most tokens of the byte-level BPE that is trained on the corpus."""
    layers: PositiveInt = 6
    """In the encoder, and in the decoder."""
    width: PositiveInt = 512
    """Size of the hidden state."""
    heads: PositiveInt = 8
    """Attention heads."""
    feed_forward_width: PositiveInt = 2048
    """Size of the feed-forward layer."""

    @validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width is not a multiple of heads")
        return self


class EditorSettings(Settings):
    embedding_width: PositiveInt = 300
    """Size of a token's embedding."""
    width: Annotated[int, Field(ge=2, multiple_of=2)] = 300
    """State of the table encoder and of the text encoder. The decoder's is twice this."""
    teacher_forcing: Share = 1.0
    """Share of the decoder's inputs that are the reference's tokens; the others are its own predictions."""


class ModelSettings(Settings):
    pretrained: str | None = "google-t5/t5-small"
    """Where training starts: a hub name, a Transformers folder or a keystitch model such as `starter`. `null` trains
    the paper's Transformer from scratch."""
    lora_rank: PositiveInt | None = None
    """Train a LoRA adapter of this rank. Unset, every weight is trained, or the adapter that `pretrained` has."""
    chat_template: bool = True
    """Where `pretrained` has one, `single-pass` keeps it and gives the request in words. Otherwise it uses tags."""
    dropout: Dropout = 0.1
    """Dropout of the hidden states."""
    datastore_sentences: Annotated[int, Field(ge=0, le=5_000_000)] = 0
    """Keep up to this many training sentences in the model, as a [datastore](methods.md#the-datastore) for
    `single-pass`. A change trains nothing."""
    architecture: Literal["transformer", "editor"] = "transformer"
    """Of a model from scratch. `editor` is the LSTM with attention and copying, for `fact-editing`."""
    scratch: ScratchSettings = ScratchSettings()
    editor: EditorSettings = EditorSettings()


class TrainSettings(Settings):
    engine: Literal["ray", "local"] = "ray"
    """`local` runs one worker in this process, without Ray."""
    workers: PositiveInt = 1
    """Data-parallel workers, each with one GPU or a share of the cores."""
    sharding: Literal["none", "fsdp"] = "none"
    """`fsdp` divides the generator's weights, gradients and optimiser state among the workers. With `none`, each
    worker holds them all."""
    activation_checkpointing: bool = False
    """Compute each of the generator's layers again in the backward pass, which saves memory and costs time."""
    device: Device = "auto"
    """`auto` takes GPUs where there are any."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is `bfloat16` on a GPU that has it, and otherwise `float32`. On a CPU, `bfloat16` is faster only with
    AVX-512 BF16 or AMX. T5 and Gemma overflow in `float16`."""
    max_failures: NonNegativeInt = 2
    """Times that lost workers are restarted from the last checkpoint."""
    batch_tokens: PositiveInt = 1024
    """Tokens in one worker's batch, padding included, on the longer of its source and target sides."""
    pack: bool = False
    """Give a decoder-only generator each batch as one sequence, in which prompts share their common start."""
    accumulation: PositiveInt = 1
    """Batches that each worker adds up for one step."""
    max_pair_tokens: PositiveInt = 512
    """Longer pairs are left out, and counted."""
    learning_rate: PositiveFloat = 5e-4
    """Peak rate of AdamW."""
    schedule: Literal["linear", "inverse-sqrt"] = "linear"
    """After warm-up. `linear` reaches zero at the nearest of the limits below."""
    warmup_steps: NonNegativeInt = 20
    """Steps over which the rate rises to its peak."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.98)
    """Adam's decay rates."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    label_smoothing: Share = 0.0
    """Of the training loss; validation loss has none."""
    clip_norm: PositiveFloat = 1.0
    """Largest norm of the gradient."""
    epochs: PositiveFloat = 1.0
    """Limit: passes over the training pairs."""
    max_steps: PositiveInt | None = None
    """Limit: optimiser steps."""
    max_minutes: PositiveFloat | None = None
    """Limit: time spent in steps. A run that it ends is not reproducible."""
    max_cpu_minutes: PositiveFloat | None = None
    """Limit: processor time spent in steps, over all workers and threads. Not reproducible either."""
    validate_every_steps: PositiveInt | None = 500
    """Unset, validation comes after each epoch. It also comes before the first step and after the last."""
    validation_pairs: PositiveInt = 1000
    """Most pairs to validate on."""
    patience: PositiveInt | None = None
    """Stop after this many validations without a new best."""
    checkpoint_every_steps: PositiveInt = 500
    """A checkpoint is also written at each validation."""

    @validator(mode="after")
    def _check(self) -> Self:
        if self.engine == "local" and self.workers > 1:
            raise ValueError("several workers need engine: ray")
        if self.sharding == "fsdp" and self.precision == "float16":
            raise ValueError("sharding: fsdp needs precision: bfloat16 or float32")
        return self

    @property
    def is_sharded(self) -> bool:
        """One worker has nobody to share with."""
        return self.sharding == "fsdp" and self.workers > 1

    def changed(self, changes: Self) -> Self:
        """These settings, under those that `changes` states."""
        return self.model_copy(update={name: getattr(changes, name) for name in changes.model_fields_set})


class EncoderSettings(Settings):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A pretrained BERT-family model: a hub name or a folder."""
    width: PositiveInt = 256
    """Size of the layers above the encoder."""
    dropout: Dropout = 0.1
    """Dropout in those layers."""
    rate_factor: PositiveFloat = 8.0
    """Those layers learn at this many times `learning_rate`."""
    train: TrainSettings = TrainSettings()
    """Changes to `train` for this part."""


class LstmSettings(Settings):
    width: PositiveInt = 300
    """Size of the embeddings and of the LSTM's state."""
    layers: PositiveInt = 1
    """Of the LSTM."""
    hidden_width: PositiveInt = 512
    """Hidden layer of the two MLPs, for heads and for tails."""
    arc_width: PositiveInt = 300
    """Their output, which the biaffine classifier reads."""
    dropout: Dropout = 0.5
    """Dropout of the embeddings and the states."""
    train: TrainSettings = TrainSettings()
    """Changes to `train` for this part."""


class IdentifierSettings(Settings):
    trained: str | None = None
    """A keystitch model whose identifier is taken as it is. `summarization` needs one, for its parser."""
    guide: bool = True
    """Beside a parser, also train the LSTM, as a faster guide for the search."""
    parser: EncoderSettings = EncoderSettings()
    lstm: LstmSettings = LstmSettings()
