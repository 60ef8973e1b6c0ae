"""Language codes, such as `de`, `pt-BR` and `zh_Hant`."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import babel


@functools.lru_cache(maxsize=256)
def locale(code: str) -> "babel.Locale":
    """Return the conventions of a language. Raise ValueError if the code names none."""
    import babel

    try:
        return babel.Locale.parse(code.replace("-", "_"))
    except (ValueError, babel.UnknownLocaleError):
        raise ValueError(f"{code!r} is not a known language code. Give one such as en, de, pt-BR or zh-Hant.") from None


def language_name(code: str) -> str:
    """Return the language's name in English, with the script or the region if the code has one."""
    return locale(code).get_display_name("en") or code


def base_language(code: str) -> str:
    """Return the code without its script or region: `pt` for `pt-BR`."""
    return code.replace("-", "_").partition("_")[0].lower()
