"""What a spreadsheet shows for a number or a date, as an English-language Excel does (ECMA-376, 18.8.31)."""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any, Self

_TOKEN = re.compile(r'(?i)"[^"]*"|[\\_*].|\[[^]]*\]|general|am/pm|y+|m+|d+|h+|s+|[0#?,.]*[0#?][0#?,.]*|.', re.DOTALL)
#: Excel shows these in the reader's own locale, which the file does not record.
_LOCAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


class Shown(str):
    """A formatted cell's text, with the value behind it. `is_exact` is false for a format that is not known here."""

    value: Any
    number_format: str
    is_exact: bool

    @classmethod
    def of(cls, value: Any, number_format: str) -> Self:
        try:
            text = _shown(value, _LOCAL.get(number_format, number_format))
        except (ValueError, ArithmeticError, AttributeError):
            text = None
        cell = cls(value if text is None else " ".join(text.split()))
        cell.value, cell.number_format, cell.is_exact = value, number_format, text is not None
        return cell


def _literal(token: str) -> str:
    if re.fullmatch(r"(?i)\[([<>=].*|h+|m+|s+)\]", token):  # a condition, or elapsed time
        raise ValueError
    if token[0] == "[":  # a currency, or else a colour
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return token[1:-1] if token[0] == '"' else token[1:] if token[0] == "\\" else "" if token[0] in "_*" else token


def _date(value: Any, tokens: list[str]) -> str:
    codes = [token.lower() for token in tokens if token[0].lower() in "ymdhs"]
    is_foreign = any(re.fullmatch(r"(?i)\[\$-(?!\w*09\]|F[48]00|en-|x-sys).*", token) for token in tokens)
    parts, at = [], 0
    for token in tokens:
        code, size = token.lower(), len(token)
        if code[0] not in "ymdhs":
            parts.append(("AM", "PM")[value.hour >= 12] if code == "am/pm" else _literal(token))
            continue
        is_minute = (at and codes[at - 1][0] == "h") or "".join(codes[at + 1 : at + 2]).startswith("s")
        at += 1
        if code[0] in "md" and size > 2:
            if is_foreign:
                raise ValueError
            name = calendar.month_name[value.month] if code[0] == "m" else calendar.day_name[value.weekday()]
            parts.append(name[:3] if size == 3 else name)
        elif code[0] == "y":
            parts.append(str(value.year)[-2 if size < 3 else 0 :])
        else:
            unit = {"m": "minute" if is_minute else "month", "d": "day", "h": "hour", "s": "second"}[code[0]]
            is_of_twelve = unit == "hour" and "am/pm" in map(str.lower, tokens)
            parts.append(str((value.hour - 1) % 12 + 1 if is_of_twelve else getattr(value, unit)).zfill(size))
    return "".join(parts)


def _number(value: Decimal, tokens: list[str]) -> str:
    slots = [at for at, token in enumerate(tokens) if re.fullmatch("[0#?,.]*[0#?][0#?,.]*", token)]
    parts = [f"{value:f}" if token.lower() in ("general", "@") else _literal(token) for token in tokens]
    if not slots:
        return "".join(parts)
    if {"/", "E", "e"} & set(tokens):  # a fraction, or an exponent
        raise ValueError
    pattern = "".join(tokens[at] for at in slots)
    whole, point, fraction = pattern.rstrip(",").partition(".")
    value = value.scaleb(2 * tokens.count("%") - 3 * (len(pattern) - len(pattern.rstrip(","))))
    rounded = value.quantize(Decimal(10) ** -len(fraction), ROUND_HALF_UP, Context(400))
    digits, _, decimals = f"{rounded:f}".partition(".")
    digits = digits.lstrip("0").zfill(whole.count("0"))
    digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits) if "," in whole else digits
    for at in reversed(slots[1:]):  # as in (000) 000-0000
        if point:
            raise ValueError
        digits, parts[at] = digits[: -len(tokens[at])], digits[-len(tokens[at]) :]
    parts[slots[0]] = digits + point + decimals.rstrip("0").ljust(fraction.count("0"), "0")
    return "".join(parts)


def _shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        sections.append([]) if token == ";" else sections[-1].append(token)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _date(value, sections[0])
    own = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    return "-" * (value < 0 and not own) + _number(abs(Decimal(f"{value:.15g}")), sections[own])
