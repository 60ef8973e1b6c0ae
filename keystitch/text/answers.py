"""Finding the answer in a chat model's reply, without the reasoning, control tokens, chatter and quotes around it.

`protected` always means the request's keywords, `starts_with` and `ends_with`. These are the user's own
text, so they are never read as a tag, a quotation mark or chatter. A preamble that only quotes them is still removed.
"""

from collections.abc import Collection, Iterable, Iterator

import regex

_REASONING = r"(?:seed:)?(?:think|thinking|thoughts?|reasoning|reflection|analysis|scratchpad)"
_REASONING_START = regex.compile(
    rf"(?i)[<◁]{_REASONING}[>▷]|(?-i:\[THINK\])|<\|(?:begin_of_thought|start_thinking)\|>|<\|channel\|?>"
    r"|^Here is my thought process:"
)
_REASONING_END = regex.compile(
    rf"(?i)[<◁]/{_REASONING}[>▷]|\[/THINK\]|<\|(?:end_of_thought|end_thinking)\|>"
    r"|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal|Here is my response:"
)
#: The special tokens of the common chat templates.
CONTROL_TOKEN = regex.compile(
    r"<[|｜][^\s<>]+>|<[^\s<>|]+\|>|\[\|\w+\|\]|\[/?(?:INST|SYSTEM_PROMPT|TOOL_\w+|EOS)\]"
    r"|</?(?i:(?:seed:)?(?:s|think|[be]os|eo[dt]|pad|unk|end)|\w+_of_(?:turn|text|sentence)|endoftext|im_end|\w+_token)>"
)
_TURN_START = regex.compile(
    rf"\s*(?:<s>|<bos>|(?:{CONTROL_TOKEN.pattern})(?:assistant|model)\b"
    r"|<\|(?:begin_of_(?:text|solution|box)|START_RESPONSE)\|>)"
)
#: A terminal's escape sequences, and every control character but the tab and the line feed.
_CONTROL_CHARACTERS = regex.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)|[^\P{Cc}\t\n]")

_ASSENT = (
    r"(?:sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|all right|no problem|got it|understood"
    r"|you['’]re right|(?:I apologi[sz]e|(?:my )?apologies|(?:I['’]m )?sorry) (?:for|about) (?:the|that|my)\b"
    r"[^.!\n]{0,40}|(?:I['’]d be |I would be |I['’]m )?(?:happy|glad) to help(?: with that)?"
    r"|I can (?:help with|do) that|gerne?|natürlich|klar|bien sûr|¡?claro|¡?por supuesto|certo"
    r"|当然(?:可以)?|好的)[!.,！，。]\s*"
)
_HERE_IS = (
    r"(?:(?:here|below)(?:['’]s| is| are)|I(?:['’]ve| have) (?:re)?written|how about"
    r"|(?:I can|I['’]ll|I will|let me|(?:I['’]d be |I['’]m )?happy to) (?:help you )?(?:write|create|craft|give you)"
    r"|hier (?:ist|sind)|voici|aquí (?:tienes|está)|aqui está|ecco)\b(?! (?:why|how|what|to)\b)"
)
#: Names for a piece of writing that copy hardly ever uses of itself, and those that it sometimes does.
_WRITING = (
    r"(?:sentence|paragraph|text|description|headline|tagline|slogan|caption|blurb|rewrite|revision|response|attempt"
    r"|translation|Satz|\w*beschreibung|phrase|texte|frase|oración|texto|descripción|descrizione)s?"
)
_MAYBE_WRITING = (
    r"(?:version|draft|copy|option|example|answer|story|poem|post|e-?mail|letter|summary|title|ad|line|one)"
)
_NOUN_ENDS = (
    r"(?=[:.,]| (?:\w+ing|with|that|which|for|about|of|in|based|you (?:asked|requested)|mit|für|avec|con|qu[ei])\b)"
)
_WORDS = r"(?: [\w'’,-]+){0,6}? "
#: The rest of an introduction. Its colon is preferred, since a quoted keyword may hold a full stop.
_REST = r"(?:[^\n:]{0,300}:(?=\s*\n)|[^\n]{0,300}?(?::|[.!](?!\S)|(?=\n)))"
_PREAMBLE = regex.compile(
    rf"(?i)(?:{_ASSENT}){{0,3}}\**+(?:{_HERE_IS}{_WORDS}{_WRITING}{_NOUN_ENDS}{_REST}"
    rf"|(?:{_HERE_IS}{_WORDS}{_MAYBE_WRITING}\b[^\n:]*|here (?:you go|it is)):(?=\**\s*\n)"
    r"|[^\n:.]{0,80}\b(?:us(?:es|ing)|with|includ\w+|contain\w+) (?:\w+ ){1,3}(?:key)?words\b[^\n:]*:(?=\s*\n)"
    r"|(?:以下是|这是)[^\n：]*(?:句子|文案|描述)[^\n：]*：)\**"
    rf"|(?:{_ASSENT}){{1,3}}(?:{_HERE_IS}[^\n:.]*|here (?:you go|it is)):"
    rf"|(?:{_ASSENT}){{1,3}}(?<=\n)|(?:sure(?: thing)?|certainly)!"
    # A label counts only where it is the reply's one label.
    r"|(?:[^\n:.]{0,40}\b(?:sentence|description|paragraph|headline|tagline|slogan)\b[^\n:]{0,200}:\**(?=\s*\n)"
    r"|[*#]{0,4} ?(?:(?:final |product |revised )?(?:answer|sentence|description|headline)"
    r"|text|response|output|assistant)\**:\**(?=\s))(?!(?s:.*)\n[*# ]*\w[\w ]{0,20}:)"
)
_CHANGES = (
    r"(?:adjust|change[sd]|revis|tweak|modif|rewrit|rephras|edits|alternative|variation"
    r"|another (?:one|version|sentence)|other (?:versions|options)|different (?:tone|style|version)|shorter|longer"
    r"|anything else|(?:more|further) help|this works|like me to)"
)
_OFFER = (
    r"(?:I )?hope (?:this|that) (?:helps|works|meets your \w+|is what you\b[^.!\n]*)[.!]*"
    rf"|(?:(?:please |just )?let me know|feel free to|would you like|do you want|is there)\b(?=[^.!?\n]*{_CHANGES})"
    r"[^.!?\n]*[.!?]*|(?:would you like|do you want|want) me to\b[^.!?\n]*\?"
    r"|[(\[](?:(?:word|character) count: \d+|\d+ (?:words|characters|chars))[^)\]\n]*[)\]]"
)
_COMMENT = (
    r"(?:word|character) count\**:|explanation\**:|(?:key)?words used\**:|(?:note\**:\** )?(?:"
    r"(?:this|the) (?:sentence|text|description|headline) (?:above )?(?:uses|includes|contains|incorporates|meets)\b"
    r"|I(?:['’]ve| have)? (?:used|included|incorporated|kept|avoided)\b[^.\n]*\b(?:(?:key)?words?|characters?)\b)"
)
_CLOSING = regex.compile(
    rf"(?i)(?:\n|(?<=[.!?\"”*]) )(?:[ \n*]{{0,8}}(?:{_OFFER})\**){{1,4}}[^\w\n]*$"
    rf"|\n[(*]*(?:{_COMMENT})(?s:.*)"
)
_RULE = regex.compile(r"^[-*_]{3,80}\n|\n[-*_]{3,80}$")
_WRAPPED = regex.compile(r"(?s)```\w*\n(?<text>(?:(?!```).)*)```|<(answer|response|output|final)>(?<text>.*)</\2>")
_QUOTES = ('""', "“”", "„“", "„”", "«»", "»«", "「」", "『』", "''", "‘’", "``", "**")
#: An apostrophe and the sign for inches close no quotation.
_NO_QUOTE = regex.compile(r"(?<=\w)['’](?=\w)|(?<=\ws)['’](?= )|(?<=\d)[\"”]")

_APOLOGY = (
    r"(?:(?:I['’]m |I am )?(?:\w+ )?sorry|I apologi[sz]e|unfortunately|I['’]m afraid)[^.!\n]{0,40}?[,.]? (?:but )?"
)
_CANNOT = r"I(?: can['’]?t| cannot| can not| won['’]t| will not|(?:['’]m| am) (?:unable|not able|not allowed) to) "
_REFUSAL = regex.compile(
    rf"(?i){_APOLOGY}{_CANNOT}(?:write|generate|create|compose|produce|comply|assist|do that)\b"
    rf"|(?:{_APOLOGY})?{_CANNOT}(?:(?:help|assist|comply)(?: you)? with (?:that|this|your)(?: request|[.,]|$)"
    r"|(?:fulfill?|complete) (?:that|this|your) request|(?:help (?:you )?)?(?:write|create|generate|produce|provide) "
    rf"(?:that|this|such|about|(?:an? |any |the )?(?:[\w-]+ ){{0,2}}(?:content|{_WRITING}))\b)"
    r"|as an? (?:AI(?: language model| assistant| model)?|(?:large )?language model), I\b"
    r"|I (?:must (?:respectfully )?decline (?:this|that|your) request|(?:do not|don['’]t) feel comfortable writing)"
)
_MAX_LAYERS = 32
#: Marks that models write in each other's place.
_LOOKALIKES = ("'’‘ʼ", '"“”″', "-‐‑‒–−", " \xa0\u202f\u2009")
_PLAIN_MARKS = {ord(mark): marks[0] for marks in _LOOKALIKES for mark in marks}
_PLAIN_WORD, _INSIDE_WORD = regex.compile(r"\p{Ll}*|[.,:!?]+"), regex.compile(r"(?<=\w)\w")


def _places(text: str, phrase: str) -> Iterator[tuple[int, int]]:
    """A pattern for each phrase would do too, but compiling it costs more than all else in a row."""
    start = -1
    while (start := text.find(phrase, start + 1)) >= 0:
        yield start, start + len(phrase)


def _masked(reply: str, protected: Iterable[str]) -> str:
    """Overwrite the protected strings with letters. Plain words and stops stay, since every preamble has some."""
    for phrase in sorted(protected, key=len, reverse=True):
        for start, end in () if _PLAIN_WORD.fullmatch(phrase) else _places(reply, phrase):
            if not (_INSIDE_WORD.match(reply, start) or _INSIDE_WORD.match(reply, end)):
                reply = reply[:start] + "x" * len(phrase) + reply[end:]
    return reply


def _turn(reply: str) -> tuple[int, int]:
    """Return the span that follows the reasoning and precedes the first control token."""
    start = max((tag.end() for tag in _REASONING_END.finditer(reply)), default=0)
    if not reply[start:].strip() and _REASONING_START.search(reply):  # the answer may stand before the reasoning
        start = 0
    while header := _TURN_START.match(reply, start):
        start = header.end()
    tags = [*CONTROL_TOKEN.finditer(reply, start), *_REASONING_START.finditer(reply, start)]
    return start, min((tag.start() for tag in tags if tag[0] != "<s>"), default=len(reply))  # <s> is HTML too


def _is_quoted(text: str) -> bool:
    """Return whether the first and the last mark are one pair, and not the ends of two quotations."""
    marks = text[0] + text[-1]
    if len(text) < 3 or marks not in _QUOTES:
        return False
    inner = _NO_QUOTE.sub("", text[1:-1])
    if marks == "**":
        return "*" not in inner.strip("*") and not text[1].isspace()
    places = [at for at, character in enumerate(inner) if character in marks]
    return not places or (len(places) % 2 == 0 and inner[places[0] - 1] in " ([")


def _inner_span(text: str) -> tuple[int, int]:
    """Return the span that is left when the outermost layer of `text` is removed."""
    if text != text.strip():
        return len(text) - len(text.lstrip()), len(text.rstrip()) or len(text)
    if chatter := _PREAMBLE.match(text) or _CLOSING.search(text) or _RULE.search(text):
        return (0, chatter.start()) if chatter.start() else (chatter.end(), len(text))
    if wrapped := _WRAPPED.fullmatch(text):
        return wrapped.span("text")
    quoted = text.removesuffix(".")
    return (1, len(quoted) - 1) if quoted and _is_quoted(quoted) else (0, len(text))


def answer_span(reply: str, protected: Iterable[str] = ()) -> tuple[int, int]:
    """Return where the answer starts and ends in `reply`. The span is empty if the reply has no answer."""
    masked = _masked(reply, protected)
    start, end = _turn(masked)
    for _ in range(_MAX_LAYERS):
        low, high = _inner_span(masked[start:end])
        if (low, high) == (0, end - start):
            return start, end
        start, end = start + low, start + high
    return start, start  # a model that loops on its chatter has given no answer


def has_reasoning(reply: str) -> bool:
    """Return whether `reply` has reasoning in it. An empty block is how templates turn reasoning off."""
    opening, closing = _REASONING_START.search(reply), _REASONING_END.search(reply)
    thought = reply[opening.end() if opening else 0 : closing.start() if closing else None]
    return bool((opening or closing) and thought.strip())


def without_control_characters(reply: str) -> str:
    """Remove escape sequences and control characters. One that breaks a line becomes a line feed."""
    return reply if reply.isprintable() else _CONTROL_CHARACTERS.sub("", regex.sub(r"\r\n?|[\v\f\x85]", "\n", reply))


def with_own_marks(text: str, protected: Collection[str]) -> str:
    """Where a phrase is written with other apostrophes, hyphens or spaces, put its own in. The length is kept."""
    plain = text.translate(_PLAIN_MARKS)
    for phrase in protected:
        for written in {text[start:end] for start, end in _places(plain, phrase.translate(_PLAIN_MARKS))}:
            text = text if written in protected else text.replace(written, phrase)
    return text


def is_refusal(text: str, protected: Iterable[str] = ()) -> bool:
    """Return whether the model declines to write. A refusal may well quote every keyword."""
    return _REFUSAL.match(_masked(text.strip(), protected)) is not None
