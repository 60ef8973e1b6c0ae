"""Which encoding a text file has. chardet ranks the readings, and a close call is left to the user."""

import itertools
import re

import regex

from keystitch.errors import UsageError
from keystitch.files import notices

NAME_IT = "name the encoding with --encoding (in a recipe, prepare.encoding)"
#: With one or two bytes to go by, a reading must lead by this share, and ordinary Western text gets this share on top.
#: Both shrink as the bytes become more.
_LEAD, _WESTERN_BONUS = 0.5, 2
#: Below this, chardet's confidences do not tell readings apart.
_LEAST_CONFIDENCE = 0.003
#: Rare letters, three accents in a row, or a sign in the place of a letter.
_NOT_WESTERN = re.compile(r"[^\0-\x7f\xa0-ÏÑ-Üß-ïñ-üœŒ‘’“”„–—…•€™]|[à-ü]{3}|[£¥¹²³¼½¾¯±¶¬][^\W\d]|[a-z][£¥¹¼¾¯±¶¿]")
#: Control characters, or a symbol or a letter of another script inside a Latin word.
_NOT_TEXT = regex.compile(r"(?V1)[\x80-\x9f\ufffd]|[a-z][[\p{Cyrl}\p{Grek}\p{Hebr}\p{S}‰]--[\0-\x7f®™°©´×€]]+[a-z]")


def is_utf8(content: bytes) -> bool:
    return "\ufffd" not in content.decode(errors="replace")


def _some_words(text: str) -> str:
    words = dict.fromkeys(word[:20] for word in re.split(r'[\t-\r ,;|"]', text) if not word.isascii())
    return ", ".join(itertools.islice(words, 4))


def find_encoding(path: str, sample: bytes) -> str:
    """Return the encoding of the file that `sample` comes from, or raise a `UsageError` that shows its readings."""
    import chardet

    # Mac Central European would win with `donít` for `don’t`.
    guesses = chardet.detect_all(sample, ignore_threshold=True, prefer_superset=True, exclude_encodings=["mac-latin2"])
    if (best := guesses[0]["encoding"]) is None:
        raise UsageError(f"{path}: not a text file. Unpack it, or save it as text, CSV, xlsx, JSON Lines or Parquet.")
    if best.lower().startswith("utf"):
        return best
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if 3 * sum(map(is_utf8, runs)) >= len(runs):
        return "utf-8"  # with damaged lines, each of which is reported
    doubt, western = min(1, 2 / sum(map(len, runs))), sample.decode("cp1252", "replace")
    readings: dict[str, tuple[float, str]] = {}
    for guess in guesses:
        text, weight = sample.decode(encoding := guess["encoding"] or best, "replace"), guess["confidence"]
        if text == western:
            encoding, weight = "Windows-1252", weight * (1 if _NOT_WESTERN.search(text) else 1 + _WESTERN_BONUS * doubt)
        if text not in readings and not _NOT_TEXT.search(text):
            readings[text] = max(weight, _LEAST_CONFIDENCE), encoding
    least = max((weight for weight, _ in readings.values()), default=0) / (1 + _LEAD * doubt)
    likely = {encoding: text for text, (weight, encoding) in readings.items() if weight >= least}
    shown = "; ".join(f"{encoding} ({_some_words(text)})" for encoding, text in itertools.islice(likely.items(), 6))
    if len(likely) != 1:
        raise UsageError(f"{path}: is not UTF-8, and could be {shown or 'damaged'}. Save it as UTF-8, or {NAME_IT}.")
    notices.warn(f"{path}: read as {shown}")
    return next(iter(likely))
