"""A model as a plain Transformers folder, which other tools can load and serve."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, cast

import filelock
import torch
from tokenizers import AddedToken, Tokenizer

from keystitch import storage
from keystitch.config.methods import pair_format_of
from keystitch.errors import UsageError
from keystitch.models import chat, networks
from keystitch.models.bundle import FILE, Bundle, ModelDescription
from keystitch.models.cards import model_card
from keystitch.storage.cache import cache_folder, caching
from keystitch.text.pairs import END, EOS

_CONFIG, _CARD, _TEMPLATE, _TOKENIZER_CONFIG = (
    "config.json",
    "README.md",
    "chat_template.jinja",
    "tokenizer_config.json",
)
#: Beside the weights, these are all that an export writes or replaces.
_FILES = (_CONFIG, _CARD, _TEMPLATE, _TOKENIZER_CONFIG, "tokenizer.json", "generation_config.json")
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@torch.no_grad()
def _remove_end_mark(model: Any, mark: int) -> None:
    """A chat model's end mark is no token of its tokenizer, and any other decoder would write it before a keyword.

    Among the other tokens, the model was trained to predict the plain text.
    """
    if mark == len(table := model.get_output_embeddings().weight) - 1:
        model.resize_token_embeddings(mark)
    else:  # it has a spare row of a padded table, which gets the mean logit
        table[mark] = table[:mark].mean(0)


def _write_tokenizer(source: Path, tags: dict[str, int], config: Any, folder: Path) -> dict[str, str]:
    """Write the tokenizer, with a token for each tag that has none. Return the token of each tag."""
    tokenizer = Tokenizer.from_str(networks.tokenizer_json(source))
    for name in sorted((name for name in tags if tokenizer.id_to_token(tags[name]) is None), key=tags.__getitem__):
        tokenizer.add_special_tokens([AddedToken(f"<keystitch:{name}>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    if (source / _TOKENIZER_CONFIG).exists():
        shutil.copyfile(source / _TOKENIZER_CONFIG, folder / _TOKENIZER_CONFIG)
    else:
        ids = {"eos_token": networks.end_token(config), "pad_token": getattr(config, "pad_token_id", None)}
        special = {name: tokenizer.id_to_token(token) for name, token in ids.items() if token is not None}
        (folder / _TOKENIZER_CONFIG).write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}))
    if template := chat.read_template(source):
        (folder / _TEMPLATE).write_text(template, encoding="utf-8")
    return {name: str(tokenizer.id_to_token(token)) for name, token in tags.items()}


def _write(bundle: Bundle, folder: Path, tokenizer_folder: Path | None = None) -> None:
    source = networks.weights_folder(bundle)
    if networks.read_config(source).model_type == networks.EDITOR_TYPE:
        raise UsageError(f"{bundle.reference}: the editor is our own architecture, which Transformers cannot load")
    model, tags = networks.load_generator(bundle), dict(bundle.description["tags"]) if bundle.method else {}
    if "chat" in bundle.description:
        _remove_end_mark(model, tags.pop(END.kind))
        model.generation_config.eos_token_id = sorted({tags.pop(EOS.kind), *chat.declared_end_tokens(source)})
    elif bundle.method and pair_format_of(bundle.method).end_mark:
        model.generation_config.suppress_tokens = [tags[END.kind]]
    model.save_pretrained(folder)
    tokens = _write_tokenizer(tokenizer_folder or source, tags, model.config, folder)
    (folder / _CARD).write_text(model_card(bundle, model.config.is_encoder_decoder, tokens), encoding="utf-8")


def export(bundle: Bundle, out: str, *, overwrite: bool = False) -> list[str]:
    """Write the folder, with `config.json` last, and return the names of its files."""
    out = storage.absolute(out)
    if storage.exists(out) and not storage.is_folder(out):
        raise UsageError(f"{out}: is a file, and a model is a folder")
    present = storage.children(out)
    sources = [str(bundle.folder), str(networks.weights_folder(bundle))]
    if FILE in present or storage.inside([out], [*sources, *[bundle.reference] * ("://" in bundle.reference)]):
        raise UsageError(f"{out}: is, or lies in, a model of its own. Give another --out.")
    if present and not overwrite:
        raise UsageError(f"{out}: is not empty. Add --overwrite to replace the model in it.")
    earlier = [name for name in present if name in _FILES or _WEIGHTS.fullmatch(name)]
    with tempfile.TemporaryDirectory() as scratch:
        _write(bundle, Path(scratch))
        for name in sorted(earlier, key=lambda name: name != _CONFIG):
            storage.remove(storage.join(out, name))
        names = sorted((file.name for file in Path(scratch).iterdir()), key=lambda name: (name == _CONFIG, name))
        for name in names:
            storage.copy(f"{scratch}/{name}", storage.join(out, name))
    return names


def _cached_export(bundle: Bundle, tokenizer_folder: Path | None = None) -> Path:
    """Return the model's export in this machine's cache. Of several workers, only one makes it."""
    folder = (
        cache_folder() / "exports" / storage.fingerprint([bundle.weights_fingerprint, bundle.description.get("base")])
    )
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"), caching(folder) as partial:
            if partial:
                _write(bundle, partial, tokenizer_folder)
    return folder


def plain_folder(bundle: Bundle) -> Path:
    """Return a folder of the model that vLLM can load."""
    return _cached_export(bundle) if bundle.description else bundle.folder


def merged_folder(name: str, adapter: Path, base: Path) -> Path:
    """Return a plain folder of `base` with a PEFT adapter merged in. A tokenizer beside the adapter comes first."""
    description = cast(ModelDescription, {"parts": {"generator": str(base), "adapter": "."}, "tags": {EOS.kind: 0}})
    return _cached_export(
        Bundle(name, adapter, description), adapter if (adapter / "tokenizer.json").exists() else base
    )
