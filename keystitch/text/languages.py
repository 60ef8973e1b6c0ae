"""Language codes, such as `de`, `pt-BR` and `zh_Hant`."""

import functools
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import babel

#: The lead in log-likelihood by which one language is clearly likelier than another.
_CLEAR_LEAD = 10.0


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


def may_be_in(text: str, code: str) -> bool:
    """Return False only if `text` is clearly likelier in another language. A few words are seldom clear."""
    import py3langid

    scores = dict(py3langid.rank(text))
    return max(scores.values()) - scores.get(base_language(code), math.inf) < _CLEAR_LEAD


def is_english(text: str, code: str) -> bool:
    """Return whether `text` is English, in a job whose language is `code` or has not been given."""
    return base_language(code) == "en" and may_be_in(text, "en")
