"""Finding the model that a reference names: a folder, a hub name, a URI or a registry's entry."""

import functools
import os
from pathlib import Path

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.models import bundle
from keystitch.models.bundle import FILE, Bundle
from keystitch.storage.cache import cache_folder, caching

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
#: A change on the hub must not change the texts of a user who names no model.
_PINNED_REVISIONS = {
    DEFAULT_MODEL: "31b70e2e869a7173562077fd711b654946d38674",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",  # stored jobs name it
}
_ADAPTER_CONFIG = "adapter_config.json"
_HUB_FILES = ["*.json", "*.safetensors", "*.model", "merges.txt", "chat_template.jinja"]
#: Repositories hold the same weights again for other runtimes. Mistral's copy is `consolidated.safetensors`.
_OTHER_RUNTIMES = ["onnx/*", "coreml/*", "openvino/*", "original/*", "metal/*", "consolidated*"]


def download_from_hub(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Return the model's folder in the hub's cache. Weights are only fetched as safetensors, and code never is."""
    from huggingface_hub import snapshot_download

    revision = revision or _PINNED_REVISIONS.get(name)
    wanted = [pattern for pattern in _HUB_FILES if weights or pattern != "*.safetensors"]
    fetch = functools.partial(
        snapshot_download, name, revision=revision, allow_patterns=wanted, ignore_patterns=_OTHER_RUNTIMES
    )
    try:
        folder = Path(fetch(local_files_only=True))
        if (folder / FILE).exists() or {"config.json", "tokenizer.json", "model.safetensors"} <= set(
            os.listdir(folder)
        ):
            return folder
    except (OSError, ValueError):
        pass
    try:
        return Path(fetch())
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UsageError(f"{name}: no such folder, and the model hub did not give it ({first_line(error)})") from error


def _download_from_storage(uri: str) -> Path:
    marker = next(
        (name for name in (FILE, "config.json", _ADAPTER_CONFIG) if storage.exists(storage.join(uri, name))), None
    )
    if marker is None and storage.exists(storage.join(uri, "model", FILE)):  # the output of `keystitch run`
        return _download_from_storage(storage.join(uri, "model"))
    if marker is None:
        raise UsageError(f"{uri}: no {FILE} or config.json, so it is not a model")
    if marker == FILE:
        names = [*bundle.read_description(uri)["parts"].values(), FILE]
    else:
        names = [
            name
            for name in storage.children(uri)
            if name.endswith((".json", ".safetensors", ".model", ".txt", ".jinja"))
        ]
    stamps = list(map(storage.file_digest, storage.expand(storage.join(uri, name) for name in names)))
    folder = cache_folder() / "models" / storage.fingerprint([uri, stamps])
    with caching(folder) as partial:
        for name in names if partial else []:
            storage.copy(storage.join(uri, name), f"{partial}/{storage.name(name)}")
    return folder


def _merged(name: str, adapter: Path) -> Bundle:
    """Return the model that a PEFT adapter makes of its base. They are merged once, into this machine's cache."""
    from keystitch.models import export  # imports torch, which takes seconds

    config = storage.read_json(str(adapter / _ADAPTER_CONFIG))
    if not isinstance(named := config.get("base_model_name_or_path"), str) or not named:
        raise UsageError(f"{name}: its {_ADAPTER_CONFIG} names no base model")
    base = Path(named).absolute() if os.path.isdir(named) else download_from_hub(named, config.get("revision"))
    return Bundle(name, export.merged_folder(name, adapter, Bundle(named, base).checked().folder))


def resolve(reference: storage.Location, *, weights: bool = True) -> Bundle:
    """Return the model at a folder, a hub name, a URI or `models:/name@alias`, downloading it if need be.

    Without `weights`, a plain model on the hub comes with only its configuration and its tokenizer.
    """
    name = os.fspath(reference)
    if name.startswith("models:/"):
        from keystitch.models.registry import download_version

        name, folder = download_version(name)
    elif shipped := bundle.shipped_folder(name):
        folder = shipped
    elif not storage.is_local(storage.absolute(name)):
        folder = _download_from_storage(name)
    elif os.path.exists(storage.absolute(name)):
        name = storage.absolute(name)
        folder = Path(name)
    elif name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise UsageError(f"{name}: no such folder")
    else:
        folder = download_from_hub(name, weights=weights)
        if not weights and any((folder / marker).exists() for marker in (FILE, _ADAPTER_CONFIG)):
            folder = download_from_hub(name)
    if (folder / FILE).exists():
        return Bundle(name, folder, bundle.read_description(str(folder))).checked()
    if (folder / "config.json").exists():
        return Bundle(name, folder).checked()
    if (folder / _ADAPTER_CONFIG).exists():
        return _merged(name, folder)
    if (folder / "model" / FILE).exists():  # the output of `keystitch run`
        return resolve(folder / "model")
    raise UsageError(f"{name}: no {FILE} or config.json, so it is not a model, or its training has not finished")
