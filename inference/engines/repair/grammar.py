"""A request's keywords as a GBNF grammar, which llama.cpp, vLLM and SGLang can all enforce."""

import json
from collections.abc import Sequence

from keystitch.requests.request import Request
from keystitch.text import mentions

#: Words between two keywords. Without a bound, a model finishes its thought and then rambles.
_GAP_WORDS = 8


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _order(request: Request, draft: str) -> Sequence[int]:
    """A grammar for any order would grow with its factorial. So it is the draft's, and then what that lacks."""
    spans = request.locate(draft)
    indices = range(len(spans))
    return indices if request.ordered else sorted(indices, key=lambda index: spans[index] or (len(draft), 0))


def keyword_grammar(request: Request, draft: str) -> str:
    """It keeps to `max_words` too. The other constraints are left to the check."""
    edges = [request.starts_with or "", request.ends_with or ""]
    inside = mentions.locate(" \n".join(edges), request.keywords, ordered=request.ordered)
    keywords = [
        [word for word in request.keywords[index] if word not in request.capitalised]
        for index in _order(request, draft)
        if not inside[index]
    ]
    needed = len(" ".join(edges).split()) + sum(max(len(word.split()) for word in choices) for choices in keywords)
    gaps = len(keywords) + 1
    most = max(_GAP_WORDS, int(2 * request.least.words) // gaps)
    most = int(min(most, max(0, request.most.words - needed) / gaps))
    gap = f'(" " word){{0,{most}}}' if most else ""
    parts = [f"({' | '.join(map(_literal, choices))}) [,.;:]?" for choices in keywords]
    opening = f'{_literal(edges[0])} {gap} " "' if edges[0] else f'(word " "){{0,{most}}}' if most else ""
    closing = f'" " {_literal(edges[1])}' if edges[1] else "[.!?]?"
    body = f' {gap} " " '.join(parts)
    return f"root ::= {opening} {body} {gap} {closing}\nword ::= [^ \\n]{{1,24}}\n"
