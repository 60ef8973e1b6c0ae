"""Loading a bundle's generator, for training and for decoding. Transformers takes seconds to import, so that waits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from keystitch.errors import UsageError, first_line
from keystitch.models import loading
from keystitch.models.bundle import Bundle
from keystitch.models.vocabulary import Vocabulary
from keystitch.text.pairs import EOS, KEPT, KEYWORD, START, TEXT, Piece

_HIDDEN_DROPOUTS = ("dropout", "dropout_rate", "resid_pdrop", "embd_pdrop", "attn_pdrop")


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("device is cuda, but PyTorch finds no GPU here")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Layout:
    """How a model takes a pair: what surrounds the source, and what its decoder starts from."""

    vocabulary: Vocabulary
    encoder_decoder: bool
    first_token: int
    """The decoder's first input; for a decoder-only model, the token in front of the prompt."""
    max_positions: int

    @classmethod
    def of(cls, config: Any, vocabulary: Vocabulary) -> "Layout":
        first = config.decoder_start_token_id if config.is_encoder_decoder else config.bos_token_id
        positions = getattr(config, "max_position_embeddings", None) or 4096
        return cls(
            vocabulary, config.is_encoder_decoder, vocabulary.tags[EOS.kind] if first is None else first, positions
        )

    def ids(self, pieces: Sequence[Piece]) -> list[int]:
        tags, encode = self.vocabulary.tags, self.vocabulary.encode
        texts = (TEXT, KEYWORD, KEPT)
        return [token for kind, text in pieces for token in (encode(text) if kind in texts else [tags[kind]])]

    def frame(self, source: list[int]) -> tuple[list[int], int]:
        """What is read before decoding starts, and the token from which the target's first is predicted."""
        if self.encoder_decoder:
            return [*source, self.vocabulary.tags[EOS.kind]], self.first_token
        return [self.first_token, *source], self.vocabulary.tags[START.kind]


def _set_dropout(config: Any, rate: float) -> None:
    hidden = [name for name in _HIDDEN_DROPOUTS if hasattr(config, name)]
    for name in hidden:
        setattr(config, name, rate)
    for name in ("attention_dropout", "activation_dropout"):
        if hasattr(config, name):  # Llama has no other dropout
            setattr(config, name, min(getattr(config, name), rate) if hidden else rate)


def weights_folder(bundle: Bundle) -> Path:
    """Where the full weights and the tokenizer are: in the bundle, or in the hub model under its adapter."""
    if folder := bundle.part("generator"):
        return folder
    base = bundle.description["base"]
    return loading.download_from_hub(base["name"], base["revision"])


def read_config(folder: Path) -> Any:
    import transformers

    from keystitch.models import editor

    editor.register()
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"{folder}: not a model that Transformers knows ({first_line(error)})") from error


def tokenizer_json(folder: Path) -> str:
    if (folder / "tokenizer.json").exists():
        return (folder / "tokenizer.json").read_text(encoding="utf-8")
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # without its files, it is made empty
            return str(tokenizer.backend_tokenizer.to_str())
    except (OSError, ValueError, ImportError, AttributeError, TypeError):
        pass
    raise UsageError(f"{folder}: no tokenizer.json, and Transformers could not make one")


def make_room(model: Any, tags: dict[str, int]) -> None:
    """Give the model a row for each tag."""
    if max(tags.values()) >= model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(max(tags.values()) + 1, mean_resizing=False)


def _check_none_missing(names: Collection[str]) -> None:
    if names:
        raise ValueError(f"its weights lack {len(names)} of its tensors, such as {min(names)}")


def load_pretrained(kind: Any, folder: Path, *, optional: tuple[str, ...] = (), **options: Any) -> Any:
    """Transformers gives random values to tensors that a file lacks. Here only those that start `optional` may lack."""
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
    )
    _check_none_missing([name for name in report["missing_keys"] if not name.startswith(optional)])
    return model


def load_generator(bundle: Bundle, *, dropout: float = 0.0, keep_adapter: bool = False) -> Any:
    """The Transformers model in float32. An adapter is merged in, unless it is to be trained further."""
    import transformers
    from safetensors import SafetensorError, safe_open

    transformers.logging.disable_progress_bar()
    folder = weights_folder(bundle)
    config = read_config(folder)
    _set_dropout(config, dropout)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if not any(folder.glob("*.safetensors")):
        raise UsageError(f"{bundle.reference}: no safetensors weights. Pickled ones are never loaded; convert them.")
    try:
        model = load_pretrained(kind, folder, config=config)
        if adapter := bundle.part("adapter"):
            import peft

            make_room(model, bundle.description["tags"])
            model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=keep_adapter, torch_device="cpu")
            expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            with safe_open(adapter / "adapter_model.safetensors", "pt") as saved:
                _check_none_missing(expected.keys() - set(saved.keys()))
            model = model if keep_adapter else model.merge_and_unload()
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UsageError(f"{bundle.reference}: cannot be loaded as a generator ({first_line(error)})") from error
    return model.eval()


def end_token(config: Any) -> int:
    token = config.eos_token_id
    if token is None:
        raise UsageError(f"{config.name_or_path}: the model has no end token, so it cannot finish a text")
    return int(token[0] if isinstance(token, list) else token)


def new_tagger(model: Any, start: Bundle | None) -> torch.nn.Module:
    """From the encoder's state at an entity to whether the text keeps it. It has the weights of `start`, if any."""
    from safetensors.torch import load_file

    tagger = torch.nn.Sequential(
        torch.nn.LayerNorm(width := model.config.hidden_size, elementwise_affine=False), torch.nn.Linear(width, 1)
    )
    if start and (path := start.part("tagger")):
        tagger.load_state_dict(load_file(path))
    return tagger
