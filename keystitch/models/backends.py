"""Whether local weights run in vLLM or in our own engine. Deciding that imports neither."""

import importlib.metadata
import math
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet

from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import METHODS
from keystitch.config.vllm import DECODE_SETTINGS, PARALLEL_ARGUMENTS
from keystitch.errors import UsageError
from keystitch.runtime import console

if TYPE_CHECKING:
    from keystitch.models.decoding import GenerationConfig

#: The range of the extra `vllm`.
VLLM_VERSIONS = SpecifierSet(">=0.36,<0.37")
_PROCESS_BYTES = 1_000_000_000


def _search_setting(decoding: "GenerationConfig") -> str | None:
    """Return a setting of our own search that the user has changed from the method's and the model's defaults."""
    of_method = DecodeSettings(**decoding.spec.defaults).model_dump(mode="json")
    of_model = decoding.bundle.description.get("decode", {})
    stated = decoding.settings.model_dump(mode="json", exclude=set(DECODE_SETTINGS))
    changed = (name for name, value in stated.items() if value != of_method[name] and value != of_model.get(name, ...))
    return next(changed, None)


def _unsupported(decoding: "GenerationConfig") -> str | None:
    """Return why vLLM cannot run this model, method or setting on any machine, or None if it can."""
    bundle, spec = decoding.bundle, METHODS[decoding.method]
    is_trained_chat = "chat" in bundle.description and decoding.method == bundle.method
    if not (spec.takes_instruction or is_trained_chat):
        return f"it cannot run {decoding.method} with this model. It runs guided, and trained chat models"
    if decoding.can_retrieve and decoding.settings.datastore_weight:
        return "it cannot draw on the model's datastore"
    if decoding.settings.precision == "int8":
        return "int8 is our own engine's. Set vllm.quantization instead"
    if (bundle.folder / "adapter_config.json").exists():
        return "it cannot load a folder that has both weights and an adapter. `keystitch export` merges them"
    if name := _search_setting(decoding):
        return f"{name} is a setting of our own search"
    return None


def installed_vllm() -> str | None:
    """Return vLLM's version."""
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def _not_installed() -> str | None:
    if (version := installed_vllm()) is None:
        return "it is not installed. Install keystitch[vllm]"
    if not VLLM_VERSIONS.contains(version, prereleases=True):
        return f"its version is {version}, and keystitch needs {VLLM_VERSIONS}"
    return None


def _gpus() -> int:
    import torch

    return torch.cuda.device_count()  # which, unlike `is_available`, still lets vLLM fork a process that uses CUDA


def _refuse(cause: str | None) -> None:
    if cause:
        raise UsageError(f"the backend cannot be vllm: {cause}")


def check(decoding: "GenerationConfig") -> None:
    """Refuse `backend: vllm` for what it cannot run. The machine is not asked, since workers may be elsewhere."""
    if decoding.settings.backend == "vllm":
        _refuse(_unsupported(decoding))


def uses_vllm(decoding: "GenerationConfig", device: str, *, one_text: bool, has_identifier: bool) -> bool:
    """Settle the backend on the machine that loads the weights. For one text, vLLM's start does not pay."""
    backend = decoding.settings.backend
    if backend == "torch" or (backend == "auto" and one_text and not decoding.vllm):
        return False
    cause = "it cannot use a relation identifier" if has_identifier else _unsupported(decoding) or _not_installed()
    if backend == "vllm":
        _refuse(cause)
        if device != "auto" and (device == "cuda") != bool(_gpus()):
            _refuse(f"it takes a GPU where there is one, and otherwise the CPU, so device cannot be {device} here")
        return True
    cause = cause or ("there is no GPU to run it on" if device == "cpu" or not _gpus() else None)
    if cause and decoding.vllm:
        console.warn(f"vLLM and its settings are not used: {cause}")
    return not cause


def may_use_vllm(decoding: "GenerationConfig") -> bool:
    """Return whether a job is to be laid out for vLLM. Its driver cannot know what the workers' machines will find."""
    backend, has_weights = decoding.settings.backend, decoding.for_workers() is not None
    is_likely = backend == "auto" and (decoding.vllm or not _not_installed())
    return has_weights and bool(backend == "vllm" or is_likely) and not _unsupported(decoding)


def gpus_per_copy(decoding: "GenerationConfig") -> int:
    """Return how many GPUs one copy of the model takes, which is more than one under vLLM's parallelism."""
    return math.prod(decoding.vllm.get(name, 1) for name in PARALLEL_ARGUMENTS) if may_use_vllm(decoding) else 1


def needs_of_a_copy(decoding: "GenerationConfig") -> tuple[int, int]:
    """Return its GPUs, and its bytes on cores. Twice the files hold 16-bit weights in float32, or int8 and caches."""
    from keystitch.models import networks

    stored = sum(file.stat().st_size for file in networks.weights_folder(decoding.bundle).glob("*.safetensors"))
    return gpus_per_copy(decoding), _PROCESS_BYTES + 2 * stored
