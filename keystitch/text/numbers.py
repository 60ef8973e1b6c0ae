"""The numbers in a text, for texts that may state none beside those of their request."""

from collections.abc import Collection, Iterable

import regex

_NUMBER = regex.compile(r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
_OPEN_NUMBER = regex.compile(r"(?r)\d[\d,.]*$")
#: `one` is left out, since it is a pronoun more often than a count.
_UNITS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety hundred"
_WORDS = {
    **{word: str(value) for value, word in enumerate(f"{_UNITS} eighteen nineteen".split(), 2)},
    **{word: str(10 * value) for value, word in enumerate(_TENS.split(), 2)},
    **{word: str(1000**power) for power, word in enumerate(("thousand", "million", "billion"), 1)},
}


def _in_digits(text: str) -> list[str]:
    return [number.replace(",", "") for number in _NUMBER.findall(text)]


def stated(texts: Iterable[str]) -> frozenset[str]:
    """In digits with no commas, whether the texts have them so or as English words."""
    text = "\n".join(texts)
    words = regex.findall(r"\p{L}+", text.lower())
    return frozenset([*_in_digits(text), *(_WORDS[word] for word in words if word in _WORDS)])


def unstated_words(numbers: Collection[str]) -> tuple[str, ...]:
    return tuple(word for word, digits in _WORDS.items() if digits not in numbers)


def invented(text: str, numbers: Collection[str]) -> str | None:
    """The first number in digits that is not among `numbers`."""
    return next((number for number in _in_digits(text) if number not in numbers), None)


def may_go_on(text: str, numbers: Collection[str]) -> bool:
    """Whether `text` invents no number, or would invent none with more digits at its end."""
    if not invented(text, numbers):
        return True
    last = _OPEN_NUMBER.match(text)
    if last is None or invented(text[: last.start()], numbers):
        return False
    return any(number.startswith(last[0].replace(",", "")) for number in numbers)
