"""Loading a bundle's generator, for training and for decoding. Transformers takes seconds to import, so that waits."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.models import deferred, loading, weights
from keystitch.models.bundle import Bundle
from keystitch.models.vocabulary import Vocabulary
from keystitch.text.pairs import EOS, KEPT, KEYWORD, START, TEXT, Piece

EDITOR_TYPE = "keystitch-editor"
_HIDDEN_DROPOUTS = ("dropout", "dropout_rate", "resid_pdrop", "embd_pdrop", "attn_pdrop")
_IN_LAYER = re.compile(r"\.\d+\.")
#: Where Transformers, compressed-tensors and MLX record in `config.json` that the weights are quantised.
QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("device is cuda, but PyTorch finds no GPU here")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether this is a GPU with bfloat16. `auto` never falls back to float16, in which many models overflow."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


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
        """Return the prompt to prefill, and the token from which the target's first token is predicted."""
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
    """Return the folder of the full weights and the tokenizer. For an adapter, that is its base model's."""
    if folder := bundle.part("generator"):
        return folder
    base = bundle.description["base"]
    return Bundle(base["name"], loading.download_from_hub(base["name"], base["revision"])).checked().folder


def read_config(folder: Path) -> Any:
    """Return the model's configuration. For a model that also reads images, it is that of the text model."""
    import transformers
    from huggingface_hub.errors import StrictDataclassError

    if storage.read_json(str(folder / "config.json")).get("model_type") == EDITOR_TYPE:
        from keystitch.models import editor  # noqa: F401 - it registers itself, and takes seconds to import
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, StrictDataclassError) as error:
        raise UsageError(f"{folder}: not a model that Transformers knows ({first_line(error)})") from error
    if config.is_encoder_decoder or (text := getattr(config, "text_config", None)) is None:
        return config
    for name in ("eos_token_id", *QUANTISATION_KEYS):
        if (value := getattr(config, name, None)) is not None:
            setattr(text, name, value)
    return text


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


def _check_tensors(problem: str, names: Collection[str]) -> None:
    if names:
        raise ValueError(f"{len(names)} of its tensors {problem}, such as {min(names)}")


def _dequantise_or_refuse(config: Any) -> None:
    """Transformers can widen FP8 weights as it loads them. Other formats need kernels of their own."""
    for stated in filter(None, (getattr(config, name, None) for name in QUANTISATION_KEYS)):
        method = stated.get("quant_method", "an unnamed method") if isinstance(stated, dict) else stated
        if method != "fp8":
            advice = "Take the model that they were made from, or serve this one and give --server"
            raise ValueError(f"its weights are quantised with {method}. {advice}")
        stated["dequantize"] = True


def load_pretrained(
    kind: Any, folder: Path, *, optional: tuple[str, ...] = (), config: Any = None, **options: Any
) -> Any:
    """Load a model in float32, or raise a `ValueError` if it would not be the model that was saved.

    Transformers itself fills missing tensors with random values and drops unexpected ones. Here a tensor may only be
    missing if its name starts with one of `optional`.
    """
    _dequantise_or_refuse(config := config or read_config(folder))
    options |= {"use_safetensors": True, "trust_remote_code": False, "ignore_mismatched_sizes": True}
    try:
        model, report = kind.from_pretrained(
            None if "state_dict" in options else folder,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    except (ImportError, RuntimeError, SafetensorError) as error:
        raise ValueError(first_line(error)) from error
    _check_tensors("are missing", [name for name in report["missing_keys"] if not name.startswith(optional)])
    _check_tensors("do not have the shape in config.json", [name for name, *_ in report["mismatched_keys"]])
    _check_tensors("have no place in the model that config.json describes", weights.needed(report["unexpected_keys"]))
    return model


def _load_deferred(kind: Any, folder: Path, config: Any) -> Any:
    """Load a model but for the matrices of its layers, which are deferred."""
    import transformers

    if any(getattr(config, name, None) for name in QUANTISATION_KEYS):
        raise ValueError("its weights are quantised, so train.sharding cannot read them a layer at a time")
    stored = weights.Weights(folder, mapped=False)

    def read(name: str) -> torch.Tensor:
        return stored[name].float()

    names = [name for name in stored if weights.needed([name]) or not _IN_LAYER.search(name)]
    later = {name for name in names if _IN_LAYER.search(name) and len(stored.shape(name)) > 1}
    tensors = {name: deferred.placeholder(stored.shape(name)) if name in later else stored[name] for name in names}
    options: dict[str, Any] = {"state_dict": tensors}
    if (folder / "generation_config.json").exists():
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)
    # Transformers renames tensors as it loads them, so a placeholder is recognised by its address.
    addresses = {tensors[name].data_ptr(): name for name in later}
    model = load_pretrained(kind._model_mapping[type(config)], folder, config=config, **options)
    for key, weight in model.state_dict(keep_vars=True).items():
        if (name := addresses.get(weight.data_ptr())) and isinstance(weight, torch.nn.Parameter):
            deferred.defer(weight, functools.partial(read, name))
        elif weight.isnan().any():
            raise ValueError(f"Transformers builds {key} from other tensors, so train.sharding cannot read it")
    return model


def load_generator(bundle: Bundle, *, dropout: float = 0.0, keep_adapter: bool = False, defer: bool = False) -> Any:
    """Return the Transformers model in float32. An adapter is merged in, unless it is to be trained further.

    With `defer`, the layers' weights are not read yet, as `keystitch.models.deferred` describes.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    folder = weights_folder(bundle)
    config = read_config(folder)
    _set_dropout(config, dropout)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if not any(folder.glob("*.safetensors")):
        raise UsageError(f"{bundle.reference}: no safetensors weights. Pickled ones are never loaded; convert them.")
    try:
        if defer:
            model = _load_deferred(kind, folder, config)
        else:
            model = load_pretrained(kind, folder, config=config, key_mapping=weights.TEXT_MODEL_NAMES)
        model._weight_conversions = None  # or it would be saved under the names that were just mapped away
        if adapter := bundle.part("adapter"):
            import peft

            make_room(model, bundle.description["tags"])
            model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=keep_adapter, torch_device="cpu")
            expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            with safe_open(adapter / "adapter_model.safetensors", "pt") as saved:
                _check_tensors("are missing", expected.keys() - set(saved.keys()))
            model = model if keep_adapter else deferred.merge_adapter(model)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"{bundle.reference}: cannot be loaded as a generator ({first_line(error)})") from error
    return model.eval()


def end_token(config: Any) -> int:
    token = config.eos_token_id
    if token is None:
        raise UsageError(f"{config.name_or_path}: the model has no end token, so it cannot finish a text")
    return int(token[0] if isinstance(token, list) else token)


def new_tagger(model: Any, start: Bundle | None) -> torch.nn.Module:
    """Build the layer that predicts whether a text keeps an entity. It has the weights of `start`, if any."""
    tagger = torch.nn.Sequential(
        torch.nn.LayerNorm(width := model.config.hidden_size, elementwise_affine=False), torch.nn.Linear(width, 1)
    )
    if start and (path := start.part("tagger")):
        tagger.load_state_dict(load_file(path))
    return tagger
