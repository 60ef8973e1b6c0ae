"""The constraints, a file for each. The schema, the flags and the reference page are derived from `CONSTRAINTS`."""

from keystitch.constraints.avoid import Avoid
from keystitch.constraints.base import Constraint
from keystitch.constraints.control_marks import ControlMarks
from keystitch.constraints.edges import EndsWith, StartsWith
from keystitch.constraints.figures import NoFigures
from keystitch.constraints.form import PhraseForm
from keystitch.constraints.grounded import Grounded
from keystitch.constraints.keyword_position import KeywordPosition
from keystitch.constraints.keyword_uses import KeywordUses
from keystitch.constraints.keywords import Keywords
from keystitch.constraints.language import Language
from keystitch.constraints.max_chars import MaxChars
from keystitch.constraints.min_chars import MinChars
from keystitch.constraints.sentence_count import SentenceCount
from keystitch.constraints.word_count import WordCount

#: In the order in which their violations are reported.
CONSTRAINTS: tuple[type[Constraint], ...] = (
    Keywords,
    Avoid,
    ControlMarks,
    WordCount,
    MinChars,
    MaxChars,
    SentenceCount,
    StartsWith,
    EndsWith,
    KeywordUses,
    KeywordPosition,
    Grounded,
    NoFigures,
    Language,
    PhraseForm,
)

#: What a row may give, and what holds for a whole job.
ROW_FIELDS = {field.name: field for kind in CONSTRAINTS for field in kind.fields if field.scope == "row"}
JOB_FIELDS = {field.name: field for kind in CONSTRAINTS for field in kind.fields if field.scope == "job"}
