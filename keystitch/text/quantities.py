"""Read the numbers of a text, in digits or in words, each as a value with its sign and its unit."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from keystitch.text import languages, scripts, units
from keystitch.text.units import NO_UNIT

#: What has no one value stays a string: a version such as `4.4.2`, or `thousands`.
Value: TypeAlias = Fraction | str
Reading: TypeAlias = tuple[Value, str]

DENOMINATORS = (2, 3, 4, 8, 16)
_SAME_WIDTH_ASCII = str.maketrans("º˚．：／％＄￥－−‐‑⁄٫\xa0\u2009", "°°.:/%$¥----/.\u202f\u202f")
#: The number of an item in a list claims nothing.
ITEM_NUMBER = r"(?:\A1|(?<=\n)\d\d?)"
_DIGITS = r"""(?=[\d.¼-¾⅐-⅞])(?:
    (?P<item>ITEM[.)][ ])
  | (?P<iso_date>\d{4}[-/](?:0\d|1[0-2])[-/][0-3]\d(?!\d))
  | (?P<date>[0-3]?\d(?P<mark>[./-])[0-3]?\d(?P=mark)(?:19|20)\d\d(?!\d))
  | (?P<time>(?:[01]?\d|2[0-4]):[0-5]\d(?::00)?(?!\d))
  | (?P<fraction>(?:\d{1,9}[ ]?)?[¼-¾⅐-⅞]
      | (?<!/)(?:\d{1,9}[ -])?(?:1/[234]|2/3|3/4|[1357]/8|(?:1?[135]|[79])/16)(?![.,/]?\d))
  | (?P<grouped>[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}(?:,\d{3})*(?:\.\d+)?|(?:\.\d{3})+(?:,\d+)?)END
      | [1-9]\d{0,2}(?:(?:['’\u202f]|SPACE)\d{3})+(?:[.,]\d+)?END)
  | (?P<version>\d+(?:\.\d+){2,})
  | (?P<plain>(?<!\d,)\d+,\d+END|\d+(?:\.\d+)?|(?<![\w.)])\.\d+)
)""".replace("END", r"(?![.,]?\d)").replace("ITEM", ITEM_NUMBER)
#: In any language this full stop parts thousands, since a price has two decimals at most.
_THOUSANDS_OF_EUROS = re.compile(r"[1-9]\d{0,2}\.\d{3}\s?(?:€|EUR|Euro)")
_MAX_DIGITS = 40
_WORD = re.compile(r"[^\W\d_]+")
_WORD_LANGUAGES = ("da", "de", "en", "es", "fr", "it", "nl", "pt")  # those that text2num reads
#: The words that may stand inside a number: `a hundred and five`, `two point five`.
JOINING_WORDS = frozenset(["and", "point", "und", "komma", "et", "virgule", "y", "coma", "e", "virgola", "vírgula"])
_VAGUE = frozenset(["dozens", "hundreds", "thousands", "millions", "billions", "hunderte", "tausende", "milliers"])
_HALF = re.compile(r"(?i)half(?:[ -]an?(?= )|(?=[ -](?:price|off|the price)\b))")
_AND_A_HALF = re.compile(r"(?i)[ -]and[ -]a[ -]half\b")
_SCALE = re.compile(r"[ \u202f-]?([^\W\d_]{3,})|(bn|[kKMBm])(?![^\W\d])|([万萬億亿])")
_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9, "万": 10**4, "萬": 10**4, "億": 10**8, "亿": 10**8}
_SIGN = re.compile(r"(?:(?<![^\s(\[:=~/*])(?<![\d%] )[-–]|(?<![\w-])(?i:minus) )\Z")
#: The letters of a model's name, such as `IPX4`. The x of `4 x2` is none.
_NAME = re.compile(r"(?<![A-Za-z\d])(?!(?<=\d )[xX]\Z)[A-Za-z]+\Z")
_ENDS_CLAUSE = re.compile(r"[^\w -]|\Z| ?[x×] | \W")


class Quantity(NamedTuple):
    start: int
    end: int
    """The span includes the sign and the unit."""
    written: str
    value_end: int
    """The number itself as it is written, and where that ends."""
    readings: frozenset[Reading]
    """What it may mean: `5 pounds` is a weight or a price."""
    is_claim: bool = True
    """False for a word that is usually no number, such as `one` or `second`."""


class _Token(NamedTuple):
    """A word, as text2num wants it."""

    word: str

    def text(self) -> str:
        return self.word

    def nt_separated(self, previous: object) -> bool:
        return False

    def not_a_number_part(self) -> bool:
        return False


@functools.lru_cache(maxsize=1 << 16)
def _numbers_in(words: tuple[str, ...], language: str) -> list[tuple[int, int, Fraction, bool]]:
    """Return the first and last word of each number among `words`, its value, and whether it is an ordinal."""
    from text_to_num import find_numbers

    found = find_numbers([_Token(word) for word in words], language, 0)
    return [(one.start, one.end - 1, Fraction(str(one.value)), one.is_ordinal) for one in found]


class Reader:
    """Reads numbers by the conventions of one language, which decide only where the digits are ambiguous: `1.299`."""

    def __init__(self, language: str) -> None:
        from babel.numbers import get_decimal_symbol, get_group_symbol

        locale = languages.locale(language)
        self.units = units.of(language)
        self._decimal_mark = get_decimal_symbol(locale)
        self._digits = re.compile(
            _DIGITS.replace("SPACE", "[ ]" if get_group_symbol(locale).isspace() else "[ ](?=000)"), re.VERBOSE
        )
        self._language = locale.language if locale.language in _WORD_LANGUAGES else "en"
        self.is_number_word = functools.lru_cache(maxsize=1 << 16)(self._is_number_word)

    def read(self, text: str) -> list[Quantity]:
        """Return the quantities of `text` in order."""
        if (shown := scripts.visible(text)) != text:
            places = [place for place, character in enumerate(text) if scripts.visible(character)]
            return [
                one._replace(
                    start=places[one.start], end=places[one.end - 1] + 1, value_end=places[one.value_end - 1] + 1
                )
                for one in self.read(shown)
            ]
        text = text if text.isascii() else text.translate(_SAME_WIDTH_ASCII)
        found: list[Quantity] = []
        for one in sorted([*self._in_digits(text), *self._in_words(text)], key=lambda one: one.value_end):
            # The 2 of `5 cm2` and the `million` of `5 million` belong to the quantity before them.
            if not found or one.value_end > found[-1].end or one.start == found[-1].start:
                found.append(one)
        return found

    def _is_number_word(self, word: str) -> bool:
        word = word.lower()
        return word in _VAGUE or word in ("half", "dozen") or bool(_numbers_in((word,), self._language))

    def _in_digits(self, text: str) -> Iterator[Quantity]:
        for match in self._digits.finditer(text):
            written, (start, end) = match[0], match.span()
            if match["item"]:
                continue
            if match["version"] or len(written) > _MAX_DIGITS:
                yield Quantity(start, end, written, end, frozenset([(written, NO_UNIT)]))
            elif match["iso_date"] or match["date"]:
                yield from (Quantity(start, end, written, end, frozenset(one)) for one in _date_readings(written))
            elif match["time"]:
                meridiem, unit_end = self.units.after(text, end)
                yield Quantity(start, unit_end, written, end, frozenset(_time_readings(written, meridiem)))
            elif _THOUSANDS_OF_EUROS.match(text, start):
                yield self._quantity(text, start, end, Fraction(written.replace(".", "")))
            else:
                value = _fraction(written) if match["fraction"] else self._decimal(written, bool(match["grouped"]))
                yield self._quantity(text, start, end, value)

    def _decimal(self, written: str, is_grouped: bool) -> Fraction:
        marks = re.findall(r"\D", written)
        last = marks[-1] if marks else ""
        if is_grouped and (last not in ".," or marks.count(last) > 1 or (marks == [last] != [self._decimal_mark])):
            last = ""
        whole, _, part = written.rpartition(last) if last else (written, "", "")
        return Fraction(int(re.sub(r"\D", "", whole + part)), 10 ** len(part))

    def _in_words(self, text: str) -> Iterator[Quantity]:
        if not any(map(self.is_number_word, _WORD.findall(text))):
            return
        runs: list[list[re.Match[str]]] = []
        for word in _WORD.finditer(text):
            lower = word[0].lower()
            if lower in _VAGUE:
                yield Quantity(*word.span(), word[0], word.end(), frozenset([(lower, NO_UNIT)]))
            elif lower == "dozen":
                yield self._quantity(text, *word.span(), Fraction(12))
            elif half := _HALF.match(text, word.start()):
                one = self._quantity(text, *half.span(), Fraction(1, 2))
                is_claim = half[0].lower() == "half" or one.end > half.end()
                yield one._replace(readings=one.readings | {(Fraction(50), "percent")}, is_claim=is_claim)
            elif self.is_number_word(lower) or lower in JOINING_WORDS:
                if not runs or text[runs[-1][-1].end() : word.start()] not in (" ", "-"):
                    runs.append([])
                runs[-1].append(word)
        for run in runs:
            for first, last, value, is_ordinal in _numbers_in(tuple(word[0].lower() for word in run), self._language):
                one = self._quantity(text, run[first].start(), run[last].end(), value)
                is_idiom = one.end == one.value_end or text[one.start : one.end].lower() == "one day"
                yield one._replace(is_claim=value > 3 if is_ordinal else value not in (0, 1) or not is_idiom)

    def _quantity(self, text: str, start: int, value_end: int, value: Fraction) -> Quantity:
        """Read the sign, the currency, the scale and the unit around a value."""
        written, end = text[start:value_end], value_end
        currencies, low = self.units.currency_before(text, start)
        if not currencies and (name := _NAME.search(text, max(0, start - 20), start)):
            return Quantity(name.start(), end, written, end, frozenset([(value, f"name {name[0].lower()}")]))
        if sign := _SIGN.search(text, max(0, low - 6), low):
            value, low = -value, sign.start()
        if half := _AND_A_HALF.match(text, end):
            value, end = value + Fraction(1, 2), half.end()
        readings: set[Reading] = set()
        if (scale := _SCALE.match(text, end)) and (factor := self._factor(scale, bool(currencies))):
            if scale[2] in ("k", "K"):
                readings = {(value, "karat"), (value, "kelvin")}
            value, end = value * factor, scale.end()
        found, unit_end = self.units.after(text, end)
        if text[end:unit_end].lower() in (" in", "-in", " am") and not _ENDS_CLAUSE.match(text, unit_end):
            found.add(NO_UNIT)  # these are also ordinary words: `2 in stock`
        if currencies:
            found, unit_end = (found & currencies, unit_end) if found & currencies else (currencies, end)
        found = found or self.units.months_beside(text, start, end) or {NO_UNIT}
        return Quantity(low, unit_end, written, value_end, frozenset(readings | {(value, unit) for unit in found}))

    def _factor(self, scale: re.Match[str], is_money: bool) -> Fraction | int:
        """Return what the word or letter after a number multiplies it by, or 0 if it is no scale."""
        word = scale[scale.lastindex or 0]
        if not scale[1]:
            return _SCALES[word.lower()] if word != "m" or is_money else 0
        if word.lower() == "dozen":  # only after a word, so that a wrong digit is known at once
            return 0 if scale.string[scale.start() - 1].isdigit() else 12
        numbers = _numbers_in((word.lower(),), self._language)
        return next((one[2] for one in numbers if one[2] in (100, 10**3, 10**6, 10**9, 10**12) and not one[3]), 0)


def _fraction(written: str) -> Fraction:
    spelt = re.sub(r"[¼-¾⅐-⅞]", lambda sign: " " + unicodedata.normalize("NFKC", sign[0]).replace("⁄", "/"), written)
    return sum(map(Fraction, spelt.replace("-", " ").split()), Fraction(0))


def _date_readings(written: str) -> Iterator[list[Reading]]:
    """Yield the readings of a date's day, and then of its year. `05/01/2026` may be in May or in January."""
    first, second, third = map(int, re.findall(r"\d+", written))
    if first > 31:
        year, days = first, [(third, second)]
    else:
        year, days = third, [(first, second), (second, first)][: 1 if "." in written else 2]
    yield [(Fraction(day), f"month {month}") for day, month in days]
    yield [(Fraction(year), NO_UNIT), *((Fraction(year), f"month {month}") for _, month in days)]


def _time_readings(written: str, meridiem: set[str]) -> list[Reading]:
    """Read `17:30` as 5.30 with the unit `pm`, which is how `5.30 pm` is read."""
    hour, minute = map(int, written.split(":")[:2])
    if hour > 12 or written.startswith("0"):
        meridiem = {"pm" if 12 < hour < 24 else "am"}
    return [((hour % 12 or 12) + Fraction(minute, 100), unit) for unit in meridiem & {"am", "pm"} or ("am", "pm")]


@functools.lru_cache(maxsize=16)
def reader(language: str) -> Reader:
    return Reader(language)
