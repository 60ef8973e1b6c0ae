"""What differs between writing systems: which have spaces, which words elide, and which characters are never seen."""

import regex

#: Chinese, Japanese, Thai and the like. Without spaces there are no word edges to see, so any occurrence counts.
UNSPACED = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Script=Yi}\p{Line_Break=Complex_Context}]"
#: A character of a word, in the scripts whose words have edges.
WORD = rf"(?:(?!{UNSPACED})[\p{{L}}\p{{N}}\p{{M}}])"
#: Soft hyphens, zero-width spaces and joiners, marks of direction. Variation selectors and tags belong to an emoji.
INVISIBLE = r"(?:(?=\p{Cf})(?![\U000E0020-\U000E007F])\p{Default_Ignorable_Code_Point})"
NO_BREAK_SPACES = "\xa0\u202f"
#: A word of French, Italian or Catalan that has lost its vowel, with its apostrophe. `can'` and `O'` are none.
ELISION = (
    r"(?i:\b(?:[cdjlmnst]|\p{L}*qu|(?:a|be|co|da|de|ne|que|su)ll|(?:alc|ciasc|ness|qualc)?un"
    r"|anch|buon|co[ms]|dov|grand|mezz|quest|sant|senz|tutt)['’])"
)
#: What an elision stands before: a vowel, a mute h, or an abbreviation.
AFTER_ELISION = r"[aeiouyhà-æè-ïò-öø-ýÿœ\p{Lu}]"

#: Thai parts its clauses by spaces. Chinese and Japanese have none at all, and their punctuation brings its own room.
_NEVER_SPACED = r"(?![·])[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]|(?=\p{P})[\p{ea=F}\p{ea=W}]"
_SETS_CLOSE, _SETS_SOLID = regex.compile(f"{_NEVER_SPACED}|{UNSPACED}"), regex.compile(_NEVER_SPACED)
_ELIDES = regex.compile(f"(?<={ELISION})")
_ALSO_PRINTED = regex.compile(f"[{NO_BREAK_SPACES}\u200c\u200d]")
_INVISIBLE = regex.compile(INVISIBLE)
_TRIMMED = rf"(?:[\s\x1c-\x1f]|{INVISIBLE})*"
_LEADING, _TRAILING = regex.compile(_TRIMMED), regex.compile(f"(?r){_TRIMMED}")


def visible(text: str) -> str:
    return text if text.isascii() else _INVISIBLE.sub("", text)


def trim(text: str) -> str:
    """Without the spaces and the invisible characters around it."""
    if text.isascii():
        return text.strip()
    return text[_LEADING.match(text).end() : _TRAILING.match(text).start()]


def is_printable(text: str) -> bool:
    """As `str.isprintable`, which refuses French's no-break spaces and the joiners that spell Persian and Hindi."""
    return text.isprintable() or _ALSO_PRINTED.sub("", text).isprintable()


def needs_no_space(word: str) -> bool:
    """Whether `word` may follow any text directly."""
    return _SETS_CLOSE.match(word) is not None


def invites_no_space(text: str) -> bool:
    """Whether a word may follow `text` directly, since it ends in an elision or in a script without spaces."""
    return needs_no_space(text[-1:]) or (text.endswith(("'", "’")) and _ELIDES.match(text, len(text)) is not None)


def forbids_space(text: str, word: str) -> bool:
    """Whether a space between the two would be a misprint."""
    return bool(_SETS_SOLID.match(text[-1:]) and _SETS_SOLID.match(word))
