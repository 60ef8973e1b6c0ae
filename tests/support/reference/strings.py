"""What the batches do with `Matcher` and `Style`, for one text."""

from keystitch.constraints.figures import FIGURE
from keystitch.inference.matching.matcher import decode


def accept(matcher, state, spelling):
    """The state after a token that writes these bytes, or None if it may not follow."""
    decoded = decode(state.partial, spelling)
    return decoded and matcher.write(state, *decoded)


def can_end(matcher, state):
    is_open = state.partial or not state.text[-1:].strip() or any(matcher.lacking(state))
    return not is_open and not matcher.violations(state.text)


def style_penalty(style, text, old):
    figures = style.settings.figure_penalty * len(FIGURE.findall(text, old))
    return figures + style.discouragement(text, old) + style.repetition(text) + style.sameness(text)
