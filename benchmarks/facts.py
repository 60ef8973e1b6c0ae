"""Facts that an E2E text drops or adds, found by patterns. They are rough, so the references are scored too."""

import re

_FAMILY = r"(?:family|families|kids?|child|children)"
_NOT_FOR_FAMILIES = rf"(?:\b(?:not|no|non|never)\b|n't)[^.,]{{0,30}}{_FAMILY}|\badults?\b|unfriendly"
_MENTIONS = {
    "eatType": r"coffee shop|\bpub\b",  # any venue may be called a restaurant
    "food": r"chinese|english|french|indian|italian|japanese|fast food",
    "priceRange": r"pric|cheap|expensive|afford|cost|£|pounds|budget",
    "customer rating": r"\brat(?:ed|ings?|es?)\b|\bstars?\b|review|out of (?:5|five)",
    "area": r"river|city cent|cent(?:re|er) of",
    "familyFriendly": rf"{_FAMILY}|\badults?\b",
}
_SAME_VALUE = {"area": {"riverside": "river", "city centre": "cent"}}


def dropped_and_added(source: str, text: str) -> tuple[int, int, int]:
    """Facts that are left out, facts that are made up, and all of the source's. A reversed one counts as both."""
    facts = dict(fact.split(": ", 1) for fact in source.split("; "))
    count, rest = len(facts), text.lower()
    dropped = added = 0
    for name in filter(None, (facts.pop("name", ""), facts.pop("near", ""))):
        dropped += name.lower() not in rest
        rest = rest.replace(name.lower(), "")
    for attribute, pattern in _MENTIONS.items():
        value, is_mentioned = facts.get(attribute), re.search(pattern, rest) is not None
        if value is None:
            added += is_mentioned
        elif attribute in ("eatType", "food", "area"):
            is_right = _SAME_VALUE.get(attribute, {}).get(value, value.lower()) in rest
            dropped, added = dropped + (not is_right), added + (is_mentioned and not is_right)
        elif attribute == "familyFriendly" and is_mentioned:
            is_reversed = (re.search(_NOT_FOR_FAMILIES, rest) is not None) != (value == "no")
            dropped, added = dropped + is_reversed, added + is_reversed
        else:
            dropped += not is_mentioned
    return dropped, added, count
