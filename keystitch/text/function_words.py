"""The English words that hold a sentence together, and name no subject."""

_LISTED = """
    a about above across additionally after against all almost along already also although always am among an and
    another any anyone anything anywhere approximately are aren't around as at away be because been before being
    besides between both but by can could did do does doesn't doing don't during each either else enough especially
    etc even ever every everyone everything finally for from further furthermore get go got had has have having he
    her here him his how however i if in into is isn't it it's its itself just let may me might more moreover most
    mostly much must my no non not now of off on once one only onto or other our out over overall own per plus quite
    rather really respectively same she should simply since so some something still such than that that's the their
    them then there there's these they they're this those though through throughout to too under until up upon us
    very via was we we're well were what whatever when whenever where wherever whether which while who whose why
    will with within without won't would yes yet you you'll you're your yourself
"""
FUNCTION_WORDS = frozenset(_LISTED.split())
