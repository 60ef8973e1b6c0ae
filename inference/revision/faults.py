"""Signs that a chat model's text is no answer: an echo of its prompt, a refusal, a loop, or the wrong language."""

from collections.abc import Iterator

import regex

from keystitch.constraints.base import Violation
from keystitch.requests import examples
from keystitch.requests.request import Request
from keystitch.text import answers, languages, sentences

RULE = "not_an_answer"

_WORD = regex.compile(r"[\p{L}\p{N}]+")
#: A few words three times in a row, a long word twice, or a sentence twice.
_LOOP = regex.compile(
    r"(?i)\b(\w+(?:\W+\w+){0,5})(?:\W+\1\b){2}|\b(\p{L}{5,}),? \2\b|(?<!\S)(\p{Lu}[^.!?\n]{15,200}[.!?])\s+\3"
)
#: Our own labels and system message, and talk about the request.
_ABOUT_THE_TASK = regex.compile(
    r"(?im)\b(?:use these words|careful writer|text alone|the (?:given|following|provided) (?:words?|text|facts)"
    r"|(?:a|the|this) meta description|I(?:['’]m| am) (?:here to|an AI)|(?:please|could you) provide)\b"
    r"|\b(?:the|this|that) (?:paragraph|sentence) (?:reads|provides|adheres|uses)\b|\bspecified word count\b"
    r"|copy this draft|^(?:facts|length|end with):"
)
#: Keywords such as `and` are then strung together, or named, and not used. Where `a` is banned, `an` stands in for it.
_WORD_SALAD = regex.compile(
    r"\b(?:(?:[Tt]he|an) (?:the|an?|and|as|at|but|by|for|if|is|it|of|or|that|to|was|with)|a (?:the|an?)"
    r"|an [bcdfgjklmnpqrstvw][chlprt]?[aeiou][a-z]+"
    r"|(?i:(and|as|at|but|by|for|from|if|of|or|was|with) \1))\b(?![-'’.]\w)"
)
#: A model leaves out a space to fit a bound.
_RUN_TOGETHER = regex.compile(r"(?<= )(?:[Aa]nd|[Ff]or|in|of|[Tt]he|to|[Ww]ith)\p{Lu}\p{Ll}+\b(?!\()")
_TASK = regex.compile(r"[^.:!?\n]*")
#: A text with this many words of a built-in example, none of them from its request, has been taken from it.
_BORROWED_WORDS, _BORROWED_RUN = 3, 5
_COMMON = frozenset(("the", "and", "has", "they", "does", "not", "out", "with", "befor", "near", "for", "that", "our"))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _features(text: str) -> tuple[set[str], set[tuple[str, ...]]]:
    """Return the beginnings of a text's content words, and its runs of words."""
    words = _words(text)
    runs = zip(*(words[start:] for start in range(_BORROWED_RUN)), strict=False)
    return {word[:5] for word in words if len(word) > 2} - _COMMON, set(runs)


_EXAMPLES = [_features(example.references[0]) for example in (*examples.GENERAL, *examples.COPY, *examples.PHRASES)]


def _borrows(text: str, given: str) -> bool:
    """A run of words counts only with a number of the example's, since the wording is there to be imitated."""
    (stems, runs), (own_stems, _) = _features(text), _features(given)
    numbers = {word for word in _words(text) if word.isdigit()}.difference(_words(given))
    return any(
        len(stems & shown - own_stems) >= _BORROWED_WORDS or any(numbers.intersection(run) for run in runs & shown_runs)
        for shown, shown_runs in _EXAMPLES
    )


def answer_faults(request: Request, text: str) -> Iterator[Violation]:
    """Yield why `text` does not answer the request. Nothing that the request itself dictates counts."""
    dictated = "\n".join(request.dictated).casefold()
    given = "\n".join(filter(None, [dictated, request.source, request.instruction, request.draft])).casefold()
    quotable = dictated + (request.source or "").casefold()
    if answers.is_refusal(text, request.dictated):
        yield Violation(RULE, "the model refused")
    task = _TASK.match(request.instruction or "")[0].strip()
    is_checked = len(task.split()) > 1 and task.casefold() not in quotable
    if is_checked and (echo := regex.search(rf"\b{regex.escape(task)}\b", text, regex.IGNORECASE)):
        yield Violation(RULE, "the text repeats the instruction", echo.span())
    for match in _ABOUT_THE_TASK.finditer(text):
        if match[0].casefold() not in quotable:
            yield Violation(RULE, f"the text talks about its task ({match[0]!r})", match.span())
    if (loop := _LOOP.search(text)) and loop[0].casefold() not in given:
        yield Violation(RULE, f"the text repeats itself ({loop[0][:40]!r})", loop.span())
    is_english = request.language.startswith("en") and sentences.ENGLISH_WORD.search(text)
    if is_english and (salad := _WORD_SALAD.search(text)) and salad[0].casefold() not in quotable:
        yield Violation(RULE, f"the text is not grammatical ({salad[0]!r})", salad.span())
    if (joined := _RUN_TOGETHER.search(text)) and joined[0].casefold() not in given:
        yield Violation(RULE, f"the text lacks a space ({joined[0]!r})", joined.span())
    if _borrows(text, given):
        yield Violation(RULE, "the text is taken from the prompt's example")
    if "language" in request.settings:
        own = regex.sub("|".join(map(regex.escape, request.dictated)), "", text)
        if not languages.may_be_in(own, request.language):
            yield Violation(RULE, f"the text is not in {languages.language_name(request.language)}")
