"""The ways in which units, currencies and months are written, from the Unicode CLDR through babel."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

from keystitch.text import languages

#: The unit of a number that has none that we know. It may count something: `2 ports`.
NO_UNIT = ""
CURRENCIES = ("USD", "EUR", "GBP", "JPY", "CNY", "INR", "CAD", "AUD", "NZD", "CHF", "SEK", "PLN", "BRL", "MXN", "KRW")
#: CLDR has many more, whose names are mostly ordinary words in a description: `drop`, `point`, `stone`, `cup`.
_CLDR_UNITS = {
    "length": "kilometer meter centimeter millimeter micrometer nanometer mile yard foot inch",
    "area": "square-meter square-centimeter square-foot square-inch hectare acre",
    "volume": "liter centiliter milliliter gallon quart pint fluid-ounce cubic-meter cubic-centimeter cubic-foot",
    "mass": "tonne kilogram gram milligram microgram pound ounce carat",
    "duration": "year month week day hour minute second millisecond",
    "digital": "terabyte gigabyte megabyte kilobyte",
    "electric": "ampere milliampere volt ohm",
    "power": "kilowatt watt horsepower",
    "energy": "kilocalorie kilojoule kilowatt-hour",
    "frequency": "gigahertz megahertz kilohertz hertz",
    "speed": "kilometer-per-hour mile-per-hour",
    "temperature": "celsius fahrenheit",
    "graphics": "pixel megapixel pixel-per-inch dot-per-inch",
    "concentr": "percent karat",
    "light": "lumen",
}
#: Common spellings that CLDR lacks, and those that have more than one meaning.
_OTHER_SPELLINGS = {
    "celsius": "C|°|degree|degrees|degrees C|Celsius|Grad",
    "fahrenheit": "F|°|degree|degrees|degrees F|Fahrenheit",
    "inch": '"|″|”',
    "kilogram": "kilo|kilos|kgs",
    "gram": "gr",
    "pound": "lbs",
    "ounce": "oz",
    "fluid-ounce": "oz|ounce|ounces|fl. oz",
    "liter": "l|ltr",
    "hour": "h|H|hrs",
    "minute": "mins",
    "second": "secs",
    "watt": "w",
    "volt": "v",
    "ampere": "amp|amps",
    "karat": "ct|carat|carats",
    "kilocalorie": "cal|calorie|calories",
    "kilometer-per-hour": "kph|kmh",
    "square-meter": "sqm|sq m",
    "gigabyte": "gig|gigs",
    "milliampere-hour": "mAh|milliamp hour|milliamp hours|milliampere hour|milliampere hours",
    "watt-hour": "Wh|watt hour|watt hours",
    "decibel": "dB|decibel|decibels",
    "am": "am|a.m",
    "pm": "pm|p.m",
    "GBP": "quid|pounds sterling",
    "INR": "Rs",
    "USD": "US$|bucks",
}
_LETTER = "A-Za-zÀ-ÖØ-öø-ɏͰ-ԯ"


def _normalise(spelling: str) -> str:
    """Return the form under which a spelling is looked up. A single letter keeps its case: `5G` is no weight."""
    spelling = " ".join(spelling.replace("-", " ").split()).rstrip(".")
    return spelling if len(spelling) == 1 else spelling.lower()


def _spellings(language: str) -> Iterator[tuple[str, str]]:
    """Yield each spelling with its unit. Facts are often in another language than the text, so several are read."""
    from babel.numbers import get_currency_name, get_currency_symbol
    from babel.units import format_unit

    for code in dict.fromkeys([language, "en", "en_GB", "de", "fr", "es"]):
        locale, is_main = languages.locale(code), code in (language, "en")
        for count in (1, 2, 5):  # for the plural forms
            for kind, units in _CLDR_UNITS.items():
                for unit in units.split():
                    for length in ("long", "short")[: 1 + is_main]:
                        written = format_unit(count, f"{kind}-{unit}", length, locale=locale)  # type: ignore[arg-type]
                        yield written.replace(str(count), "", 1), unit
                        if locale.language == "de" and written.endswith(("e", "er")):  # the dative: `in 3 Jahren`
                            yield written.replace(str(count), "", 1) + "n", unit
            for currency in CURRENCIES if is_main else ():
                name, symbol = get_currency_name(currency, count, locale), get_currency_symbol(currency, locale)
                signs = [sign for sign in symbol if unicodedata.category(sign) == "Sc"]
                for spelling in (currency, name, get_currency_name(currency, count, "en").split()[-1], symbol, *signs):
                    yield spelling, currency
    for unit, spellings in _OTHER_SPELLINGS.items():
        yield from ((spelling, unit) for spelling in spellings.split("|"))


def _any_of(spellings: Iterable[str]) -> str:
    """Return a pattern for the longest of the spellings that is not the start of a longer word."""
    patterns = (
        re.escape(one) if len(one) == 1 else "(?i:" + re.escape(one).replace(r"\ ", r"[\s-]") + ")"
        for one in sorted(spellings, key=len, reverse=True)
    )
    return f"(?:{'|'.join(patterns)})(?!(?<=[{_LETTER}])[{_LETTER}])"


class Units:
    """The units of one language. A month is a unit too, named `month 5`, of the day or the year beside it."""

    def __init__(self, language: str) -> None:
        self._units: defaultdict[str, set[str]] = defaultdict(set)
        for spelling, unit in _spellings(language):
            for form in (spelling, unicodedata.normalize("NFKC", spelling)):
                self._units[_normalise(form)].add(unit)
        self._units.pop("", None)
        self._months = {
            _normalise(name): f"month {month}"
            for code in ("de", "en", language)
            for context in ("format", "stand-alone")
            for width in ("abbreviated", "wide")
            for month, name in languages.locale(code).months[context][width].items()
        }
        currencies = [spelling for spelling, units in self._units.items() if units.issubset(CURRENCIES)]
        signs = _any_of(one for one in currencies if len(one) <= 3 and one not in ("won", "yen"))
        months = f"(?!may|march|mar\\b){_any_of(self._months)}"
        self._after = re.compile(rf"[*_]*\+?[^\S\n]?[-‐‑]?({_any_of(self._units)})")
        self._currency_before = re.compile(rf"(?<![{_LETTER}])({signs})\.?[^\S\n]?\Z")
        self._month_after = re.compile(rf"(?:st|nd|rd|th|er|[.,])? (?:of |de )?({months})")
        self._month_before = re.compile(rf"(?<![{_LETTER}])({months})[.,]? (?:the |of |de )?\Z")
        self.leading_words = {word for one in self._units for word in re.findall(r"[^\W_]+(?=[\W_])", one)}
        """The words with which a longer spelling may start, such as `square`."""

    def after(self, text: str, position: int) -> tuple[set[str], int]:
        """Return what the unit that follows `position` may mean, and where it ends."""
        if not (match := self._after.match(text, position)):
            return set(), position
        return set(self._units.get(_normalise(match[1]), ())), match.end()

    def currency_before(self, text: str, position: int) -> tuple[set[str], int]:
        """Return what the currency that precedes `position` may mean, and where it starts."""
        if not (match := self._currency_before.search(text, max(0, position - 6), position)):
            return set(), position
        return set(self._units.get(_normalise(match[1]), ())), match.start()

    def months_beside(self, text: str, start: int, end: int) -> set[str]:
        matches = self._month_after.match(text, end), self._month_before.search(text, max(0, start - 20), start)
        return {self._months.get(_normalise(match[1]), NO_UNIT) for match in matches if match}


@functools.lru_cache(maxsize=16)
def of(language: str) -> Units:
    return Units(language)
