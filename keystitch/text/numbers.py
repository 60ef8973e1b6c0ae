"""Whether the numbers of a text are among those that its facts state."""

import functools
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction

import regex

from keystitch.text import quantities
from keystitch.text.quantities import Quantity, Reading, Value
from keystitch.text.units import CURRENCIES, NO_UNIT

#: Words by which facts state a number, though in a text they are too often something else.
_IMPLIED = {"single": 1, "dual": 2, "double": 2, "twin": 2, "pair": 2, "triple": 3, "quad": 4, "hexa": 6, "octa": 8}
#: What stands between numbers that share a unit: `5-11 kg`, `116 x 62 mm`.
_SHARES_UNIT = re.compile(r" ?(?:[-–—/x×*]|to|by|or|and|bis) ?|, ")
_COUNTS_SOMETHING = re.compile(r"[ -]?(?!(?:and|or|to|for|per|with|each|only)\b)[^\W\d]")
_PRICE_LABEL = re.compile(r"(?i)pri[cxj]|pre[icçz]|cost|fee|msrp|rrp|amount|total|usd|eur|gbp|[$€£]")
_WORD_BEFORE = re.compile(r"([A-Za-z]+)[ -]?\Z")
_FINISHED_WORD = re.compile(r"(?<![^\W\d_])[^\W\d_]++(?=.)", re.DOTALL)
#: After these words a number may still gain a part, a unit or a month: `1st of May`, `two and a half`.
_OPEN_WORDS = quantities.JOINING_WORDS | {"a", "of", "de", "st", "nd", "rd", "th", "er", "in", "am", "k", "b", "bn"}
_MAY_NUMBER_AN_ITEM = re.compile(rf"{quantities.ITEM_NUMBER}[.)]?")
_DIGITS = re.compile(r"\d+")
_LAST_DIGITS = regex.compile(r"(?r)(?:\d+[^\w\n]?){1,6}\Z")
#: No number reaches across this.
_LAST_SENTENCE_BREAK = regex.compile(r"(?r)(?<=[a-z]{4})[.!?] (?=[A-Z])")
_NO_MORE_DIGITS = re.compile(r"[.,]? ?(?!a)[^\W\d¼-¾⅐-⅞]|[.,] ")


def _significant(digits: str) -> str:
    """Return the digits that a value has however it is written: `0.5`, `5,000` and `5.00` all give `5`."""
    return "".join(str(int(digit)) for digit in digits if digit.isdecimal()).strip("0")


def _digit_forms(value: Value, unit: str) -> Iterator[str]:
    """Yield each run of digits that may be written on the way to this value."""
    if isinstance(value, str):
        yield value
        return
    value = abs(value)
    yield str(int(value * 10**40))
    for count in (value / scale for scale in (1, 100, 10**3, 10**6, 10**9)):  # `2½ million`
        if count.denominator in quantities.DENOMINATORS and (count > 1 or count == value):
            yield from map(str, (int(count), (count % 1).numerator, count.denominator))
    if unit.startswith("month "):
        yield unit


class Facts:
    """The numbers that some texts state.

    A number of another text is supported by one with the same value and sign, unless their units differ. A fact that
    counts something, such as `2 ports`, supports no unit. One that stands alone, such as `weight: 5`, supports any.
    """

    def __init__(self, texts: Iterable[str], language: str = "en") -> None:
        self._language = language
        self._readings: set[Reading] = set()
        self._with_any_unit: set[Value] = set()
        for text in texts:
            self._add(text)
        self._readings |= {(value, NO_UNIT) for value, _ in self._readings}
        self._digits = {_significant(form) for one in self._readings for form in _digit_forms(*one)}
        self._has_dates = any(unit.startswith("month ") for _, unit in self._readings)

    def unsupported(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the span of each number of `text` that the facts do not state, with its sign and its unit."""
        yield from dict.fromkeys((one.start, one.end) for one in self._unsupported(text))

    def is_lost(self, text: str) -> bool:
        """Return whether a text that is still being written has an unsupported number that nothing can put right."""
        if last := _LAST_SENTENCE_BREAK.search(text):
            if _has_unsupported(self, text[: last.end()]):
                return True
            text = text[last.end() :]
        return any(
            self._is_final(text, one) or not self._has_known_digits(text, one) for one in self._unsupported(text)
        )

    def _add(self, text: str) -> None:
        found = quantities.reader(self._language).read(text)
        shared: set[str] = set()
        for one, following in zip(reversed(found), [None, *reversed(found)], strict=False):
            own = {unit for _, unit in one.readings}
            is_joined = following and _SHARES_UNIT.fullmatch(text, one.end, following.start)
            shared = own | shared if is_joined and own == {NO_UNIT} else own
            if following and is_joined and {unit for _, unit in following.readings} == {NO_UNIT}:
                self._readings |= {(value, unit) for value, _ in following.readings for unit in own}  # `£20-25`
            for value, unit in one.readings:
                self._readings.update(_equivalents(value, unit))
                if unit != NO_UNIT or not one.is_claim:
                    continue
                self._readings |= {(value, other) for other in shared}
                if name := _WORD_BEFORE.search(text, max(0, one.start - 20), one.start):
                    self._readings.add((value, f"name {name[1].lower()}"))
                if shared == {NO_UNIT} and not _COUNTS_SOMETHING.match(text, one.end):
                    self._with_any_unit.add(value)
                    if _PRICE_LABEL.search(text, max(0, one.start - 20), one.start) or one.written[-3:-2] in (".", ","):
                        self._readings |= {(value, currency) for currency in CURRENCIES}
        words = re.findall(r"[a-z]+", text.lower())
        self._readings |= {(Fraction(_IMPLIED[word]), NO_UNIT) for word in words if word in _IMPLIED}

    def _supports(self, value: Value, unit: str) -> bool:
        if (value, unit) in self._readings:
            return True
        is_day = unit.startswith("month ") and isinstance(value, Fraction) and value <= 31
        return value in self._with_any_unit and not (is_day or unit in CURRENCIES or unit.startswith("name "))

    def _unsupported(self, text: str) -> Iterator[Quantity]:
        for one in quantities.reader(self._language).read(text):
            if one.is_claim and not any(self._supports(*reading) for reading in one.readings):
                yield one

    def _is_final(self, text: str, one: Quantity) -> bool:
        """Return whether a word has been finished after the number that cannot lead to more of it or of its unit."""
        reader = quantities.reader(self._language)
        words = (match[0].lower() for match in _FINISHED_WORD.finditer(text, one.value_end))
        return any(
            not (word in _OPEN_WORDS or word in reader.units.leading_words or reader.is_number_word(word))
            for word in words
        )

    def _has_known_digits(self, text: str, one: Quantity) -> bool:
        """Return whether the digits so far could be those of a fact, in any notation."""
        runs = _DIGITS.findall(one.written)
        if not runs or _MAY_NUMBER_AN_ITEM.fullmatch(text, one.start):
            return True
        if self._starts_digits(one.written, is_whole=bool(_NO_MORE_DIGITS.match(text, one.value_end))):
            return True
        if last := _LAST_DIGITS.match(text):  # what looks like several numbers may turn out to be one: `5:3`, `1 29`
            starts = (run.start() for run in _DIGITS.finditer(text, last.start(), one.value_end))
            if any(self._starts_digits(text[start:], is_whole=False) for start in starts):
                return True
        # What looks like one number may turn out to be several: `1,2,3`, `1/2.5`, `1.5.2026`.
        may_split = len(runs) > 1 and (self._has_dates or not re.fullmatch(r"\d+\.\d+", one.written))
        return may_split and self._starts_digits(runs[0], is_whole=True)

    def _starts_digits(self, written: str, *, is_whole: bool) -> bool:
        digits = _significant(written)
        if digits in self._digits or is_whole:
            return digits in self._digits
        with_last_zeros = _significant(written + "1")[:-1]
        return any(known.startswith(with_last_zeros) for known in self._digits)


@functools.lru_cache(maxsize=1024)
def _has_unsupported(facts: Facts, text: str) -> bool:
    """Remember the verdict on finished sentences, which all the candidates of a search share."""
    return any(facts.unsupported(text))


def _equivalents(value: Value, unit: str) -> Iterator[Reading]:
    """Yield a fact's reading, and what else it states."""
    yield value, unit
    if isinstance(value, str):
        if value.count(".") > 1 and len(value) < 20:
            yield Fraction(".".join(value.split(".")[:2])), unit  # version 4.4.2 is a version 4.4
    elif unit == "percent":
        yield abs(value), unit  # `-20%` is `20% off`
    elif unit in ("am", "pm"):
        yield value % 12 + 12 * (unit == "pm"), unit
