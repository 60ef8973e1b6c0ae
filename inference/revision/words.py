"""Which English words claim something, and which of them say the same."""

import functools
import re

from nltk.stem.snowball import EnglishStemmer

from keystitch.text.function_words import FUNCTION_WORDS

#: Words that present a fact and add none.
_PRESENTING_WORDS = """
    ability add allow area atmosphere available based boast bring build built buy call capability capable check
    choice choose combine come construct craft create deliver describe design device discover enable enjoy ensure
    environment equip establishment experience feature feel find found gave give given help hold improve include
    introduce item join keep kind know known locate look made make measure meet mode model name need offer operate
    option pair piece place present product provide purchase range receive run search seek sell serve setup situate
    specification specify stay suit suitable support system take thanks thing translate try type unit use user
    variety venue visit want way wear weigh welcome
"""
#: Nouns so general that facts seldom bother to state them.
_GENERAL_NOUNS = """
    accessory apparel appliance article body connectivity construction cuisine eatery fabric garment gear handset
    layer material meal mobile phone restaurant shirt smartphone tool top
"""
_PRAISE = """
    addition amazing appealing attractive awesome beautiful bold brilliant capable casual catching charming chic
    classic classy comfort comfortable comfy confidence convenient cosy cozy cute day decent delicious delightful
    dependable easily easy effortless elegant enhance essential everyday excellent exceptional exciting extra eye
    fabulous fantastic fashionable favorite fine flattering fresh fun functional generous good gorgeous graceful
    great handsome handy ideal impressive incredible life lifestyle love lovely modern must nice occasion
    outfit outstanding perfect pleasant pleasure practical premium pretty quality reliable remarkable simple sleek
    smart sophisticated special splendid sporty staple striking stunning style stylish superb superior tasty
    terrific timeless touch trendy ultimate unique useful versatile wardrobe wonderful wonderfully
"""
#: Colours, materials and promises. No other word can stand for one of these, so the facts must have it.
_CHECKABLE_WORDS = """
    acrylic aluminium aluminum award bamboo beige biodegradable black blue brass bronze brown burgundy canvas
    cashmere ceramic certified charcoal clinically concrete copper cork cotton cream crimson delivery denim diamond
    discount eco flannel fleece fur glass gold gray green guarantee handcrafted handmade hemp hypoallergenic ivory
    khaki lace latex leather lifetime linen marble maroon merino metal navy nylon oak olive orange organic patented
    pine pink plastic polyester porcelain purple rayon recycled red refund rubber sale satin shipping silicone silk
    silver spandex steel suede sustainable tan teal titanium turquoise vegan velvet vinyl violet walnut warranty
    waterproof white wool yellow
"""
#: Each group is read as its first word. A small NLI model does not know that these agree.
_SYNONYMS = """
    family kid child children, friendly oriented, rating star review rank score, price cost, near close next nearby,
    moderate average mid medium, cheap inexpensive affordable budget, expensive pricey, english british,
    gray grey, center centre central, riverside river, light lightweight featherweight, big large, small compact,
    roomy spacious, quick fast, moisture sweat perspiration, wick draw, workout exercise training, neck neckline,
    inner internal interior inside, outer external exterior outside, zip zipper, protect shield protection,
    memory storage, processor cpu chipset, front selfie, rear back, camera lens, video record, slot expandable
"""
_WORD = re.compile(r"[^\W\d_]+(?:['’][a-z]+)?")
_STEMMER = EnglishStemmer()
#: The stemmer would confuse these with `high` and `organize`.
_OWN_STEMS = {"highly": "veri", "organic": "organic"}
_FIRST_SYNONYM = {
    _STEMMER.stem(word): _STEMMER.stem(group.split()[0]) for group in _SYNONYMS.split(",") for word in group.split()
}


@functools.lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    """Return what a word has in common with its other forms, its British spelling and its synonyms."""
    word = word.lower()
    own = _OWN_STEMS.get(word) or _STEMMER.stem(re.sub(r"(?<=\w{3})our", "or", word))
    return _FIRST_SYNONYM.get(own, own)


def stems(text: str) -> list[str]:
    return [stem(word) for word in _WORD.findall(text)]


PRAISE, CHECKABLE = frozenset(stems(_PRAISE)), frozenset(stems(_CHECKABLE_WORDS))
_CLAIM_NOTHING = PRAISE.union(map(stem, FUNCTION_WORDS), stems(_PRESENTING_WORDS + _GENERAL_NOUNS))


def claiming_stems(text: str) -> list[str]:
    """Return the stems of the words that may claim something."""
    return [one for one in stems(text) if one not in _CLAIM_NOTHING and len(one) > 1]


def in_words_of(text: str, facts: dict[str, str]) -> str:
    """Return `text` without praise, and with the facts' own word for a synonym. `facts` has a word for each stem."""

    def reword(match: re.Match[str]) -> str:
        own = stem(match[0])
        if own not in facts:
            return "" if own in PRAISE else match[0]
        return match[0] if _STEMMER.stem(match[0]) == _STEMMER.stem(facts[own]) else facts[own]

    return " ".join(_WORD.sub(reword, text).split())


def by_stem(text: str) -> dict[str, str]:
    """Return a word of `text` for each stem."""
    return {stem(word): word for word in _WORD.findall(text)}


def new_claims(text: str, facts: str) -> list[str]:
    """Return the words of `text` that may claim something, and that `facts` lack."""
    known = by_stem(facts)
    return [word for word in _WORD.findall(text) if claiming_stems(word) and stem(word) not in known]
