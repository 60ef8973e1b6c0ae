"""Keywords in, fluent text that is guaranteed to contain them out.

The names in `__all__` are the whole public API; every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from keystitch.errors import KeystitchError, UsageError

if TYPE_CHECKING:
    from keystitch.inference.generator import Generator
    from keystitch.text.relations import RelationIdentifier, RelationQuery

__version__ = "0.1.0"
__all__ = ["Generator", "KeystitchError", "RelationIdentifier", "RelationQuery", "UsageError", "__version__"]


def __getattr__(name: str) -> Any:
    if name == "Generator":  # imports torch, which takes seconds
        from keystitch.inference.generator import Generator

        return Generator
    if name in ("RelationIdentifier", "RelationQuery"):
        from keystitch.text import relations

        return getattr(relations, name)
    raise AttributeError(f"module 'keystitch' has no attribute {name!r}")
