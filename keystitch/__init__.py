"""Keywords in, fluent text that is guaranteed to contain them out.

The names in `__all__` are the whole public API; every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keystitch.errors import KeystitchError, UsageError

if TYPE_CHECKING:
    from keystitch.api import evaluate, generate, prepare, retrain, run, train
    from keystitch.constraints.base import Constraint, Violation
    from keystitch.inference.generator import Generator
    from keystitch.inference.processor import KeywordLogitsProcessor
    from keystitch.requests.checking import check
    from keystitch.text.relations import RelationIdentifier, RelationQuery

__version__ = "0.3.1"
__all__ = [
    "Constraint",
    "Generator",
    "KeystitchError",
    "KeywordLogitsProcessor",
    "RelationIdentifier",
    "RelationQuery",
    "UsageError",
    "Violation",
    "__version__",
    "check",
    "evaluate",
    "generate",
    "prepare",
    "retrain",
    "run",
    "train",
]

#: Imported when they are first asked for, since some take seconds.
_MODULES = {
    **dict.fromkeys(("prepare", "train", "generate", "evaluate", "run", "retrain"), "api"),
    "Generator": "inference.generator",
    "KeywordLogitsProcessor": "inference.processor",
    "check": "requests.checking",
    **dict.fromkeys(("Constraint", "Violation"), "constraints.base"),
    **dict.fromkeys(("RelationIdentifier", "RelationQuery"), "text.relations"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'keystitch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"keystitch.{_MODULES[name]}"), name)
