"""Write the reference pages from the code. Run `python docs/reference/generate.py` after a change to what they list."""

import inspect
import itertools
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

import keystitch
from keystitch.commands.app import app
from keystitch.config import server
from keystitch.config.base import Settings
from keystitch.config.methods import METHODS
from keystitch.config.recipe import Recipe
from keystitch.constraints import JOB_FIELDS, avoid, fields, keywords
from keystitch.errors import ErrorCode
from keystitch.files import column_types, delta, examples, lines, outputs, parquet, recipes, records, sheets, workbooks
from keystitch.requests.request import FIELDS
from keystitch.text import mentions

FOLDER = Path(__file__).parent
NOTICE = "<!-- Written by generate.py. Change the code or that script, and run it again. -->"

TYPE_NAMES: dict[Any, str] = {
    bool | None: "yes, no or unset",
    int: "whole number",
    str: "text",
    bool: "switch",
    list[str]: "list",
    list[list[str]]: "list of lists",
}
#: The columns of `outputs.SCHEMA` that are not a request's fields. One that is missing here stops the script.
COLUMNS = {
    "row": "The request's position in the input. Only Parquet has this column.",
    "text": "The text, or null where the row failed.",
    "spans": "Each keyword's first fitting mention, as `[start, end)` in code points, in the request's order.",
    "score": "The length-normalised log-probability that ranked the text, less any penalties. A server may give none.",
    "error": "Why the row failed, or null.",
    "error_code": "One of the codes below, or null.",
    "rejected_text": "On a failed row, the best attempt, for a person to finish.",
    "candidates": "With several outputs, the `text`, `spans` and `score` of each, best first.",
    "method": "The method that wrote the row, or `server`.",
    "model": "The model's name, and a fingerprint of its weights.",
    "required_words": "The words that were guaranteed for the relations, each as a list of its forms.",
    "relations_met": "The triples that the identifier finds, with `p_trans` (linked) and `p_type` (by this label).",
    "relations_unmet": "The other triples, each with a `reason`: `not_found`, `unknown_label` or `entity_not_kept`.",
    "review": "Yours to fill in: `approved` or `rejected`. [`--update`](../catalogues.md#reviewing) acts on it.",
    "note": "Yours to fill in. A rejected text is written again with this note in its prompt.",
    "warning": "Why a text that has not failed should be read: it is a near-duplicate, or was kept against a rule.",
    "text_id": "Ties the row to its text when the file comes back. Leave it as it is.",
}
ERROR_CODES = {
    "cut_off": "The text did not come to its end within a bound or the token budget.",
    "not_an_answer": "The model echoed its prompt, refused, repeated itself, or wrote in another language.",
    "unsupported_claim": "The text says something that the row's facts do not.",
    "invalid_request": "A field cannot be read, or is past a limit.",
    "unsatisfiable": "The constraints contradict each other.",
    "unsupported": "This method or model cannot honour the request.",
    "search_failed": "No text that meets the request was found.",
}
OUTPUT_FORMATS = {
    ".jsonl": "One JSON object a line.",
    ".csv": "UTF-8, with lists as JSON. A cell that a spreadsheet would run as a formula gets a leading `'`.",
    ".tsv": "The same as `.csv`, with tabs.",
    ".txt": "One text a line. A failed row is an empty line.",
    ".xlsx": "A sheet without `spans`. Keywords are bold, failed rows are red, and text is never a formula.",
    ".parquet": "One file with the schema above.",
}
EXIT_STATUSES = {
    0: "The command is done.",
    1: "The job could not be finished. The same command resumes it.",
    2: "An option, a recipe or a file is bad. One line names the place and the cause.",
    3: "The command is done, but more rows failed than `--max-error-rate` allows.",
    130: "The command was interrupted.",
}


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headers), "|---" * len(headers) + "|", *map(line, rows)])


def code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def as_yaml(value: Any) -> str:
    return code("{}" if isinstance(value, Settings) else json.dumps(value).strip('"'))


def choices(annotation: Any) -> list[str]:
    """Return the values of every `Literal` in a type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for part in get_args(annotation) for value in choices(part)]


def setting_rows(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Settings) and not field.description:
            yield from setting_rows(type(field.default), f"{prefix}{name}.")
            continue
        if not field.description:
            raise ValueError(f"{prefix}{name} has no description")
        meaning = re.sub(r"\]\((?=[\w-]+\.md)", "](../", field.description)  # its links start from docs/
        if values := choices(field.annotation):
            meaning += f" Choices: {code(*values)}."
        yield prefix + name, as_yaml(field.default), meaning


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield "A [recipe](recipes.md) holds these keys, and `--set key=value` changes one of them."
    sections: dict[str, list[tuple[str, str, str]]] = {}
    for key, default, meaning in setting_rows(Recipe):
        sections.setdefault(key.split(".")[0] if "." in key else "Top level", []).append((code(key), default, meaning))
    for section, rows in sections.items():
        yield f"## {section}"
        yield table(("Key", "Default", "Meaning"), rows)
    yield "## Defaults by method"
    yield "These replace the defaults of `decode`. A trained model also keeps the `decode` settings of its recipe."
    specs = {code(name): spec for name, spec in METHODS.items()}
    specs |= {f"{name} on a chat model": spec.on_chat for name, spec in specs.items() if spec.on_chat}
    defaults = ((name, *setting) for name, spec in specs.items() for setting in spec.defaults.items())
    yield table(("Method", "Key", "Default"), ((name, code(key), as_yaml(value)) for name, key, value in defaults))
    yield "## Settings that a server takes"
    yield f"A server takes these `decode` settings, and the others are refused: {code(*server.DECODE_SETTINGS)}."


def field_table(header: str, known: Mapping[str, fields.Field], flagged_types: Container[Any]) -> str:
    flags = {name for parameter in commands()["generate"].params for name in parameter.opts}
    rows = []
    for name, field in known.items():
        flag = "--" + name.replace("_", "-")
        has_flag = flag in flags and field.type in flagged_types
        rows.append((code(name), TYPE_NAMES[field.type], code(flag) if has_flag else "", field.help))
    return table((header, "Type", "Flag", "Meaning"), rows)


def fields_page() -> Iterator[str]:
    yield "# Request fields and constraints"
    yield "## Fields of a row"
    yield "A field is a column of a file, or a key in Python. Its flag fills in for the rows that leave it blank."
    yield field_table("Field", FIELDS, (int, str))
    yield "## Constraints of a whole job"
    yield "Each is a flag, a `decode` setting of a recipe, and an argument of `Generator.load`."
    yield field_table("Setting", JOB_FIELDS, TYPE_NAMES)
    yield "## What each method honours"
    yield "A method that cannot honour a request or a setting says so in an error."
    rows = []
    for name, spec in METHODS.items():
        abilities = (spec.guarantees_keywords, spec.chooses_keywords, not (spec.banked or spec.is_random))
        rows.append((code(name), *("yes" if able else "no" for able in abilities)))
    yield table(("Method", "Guarantees keywords", "Alternatives and free order", "Temperature"), rows)


def commands(group: Any = None, prefix: str = "") -> dict[str, Any]:
    """Return every command by the words that call it, such as `job logs`."""
    found: dict[str, Any] = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        found |= commands(command, f"{name} ") if hasattr(command, "commands") else {prefix + name: command}
    return found


def option_row(parameter: Any) -> tuple[str, str, str]:
    is_option = parameter.param_type_name == "option"
    names = code(*parameter.opts, *parameter.secondary_opts) if is_option else code(parameter.name.upper())
    value = f" {code(parameter.metavar)}" if is_option and parameter.metavar else ""
    is_unset = parameter.default is None or parameter.default is False
    default = "required" if parameter.required else "" if is_unset else code(parameter.default)
    return names + value, default, parameter.help or ""


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "Results go to standard output, and progress goes to standard error."
    yield table(("Exit status", "Meaning"), EXIT_STATUSES.items())
    for name, command in commands().items():
        yield f"## keystitch {name}"
        yield inspect.cleandoc(command.help)
        yield table(("Argument or flag", "Default", "Meaning"), map(option_row, command.params))


def outputs_page() -> Iterator[str]:
    yield "# Output rows"
    yield "Every request gets one row, with its own [fields](fields.md), its other columns, and the columns below."
    yield "## Columns"
    yield table(
        ("Column", "Meaning"), ((code(name), COLUMNS[name]) for name in outputs.SCHEMA.names if name not in FIELDS)
    )
    yield "## Error codes"
    yield table(("Code", "Meaning"), ((code(name), ERROR_CODES[name]) for name in get_args(ErrorCode)))
    yield "## Formats"
    yield "The ending of `--out` chooses a single file, in input order."
    yield table(("Ending", "Content"), ((code(suffix), OUTPUT_FORMATS[suffix]) for suffix in outputs.SUFFIXES))
    yield f"The ending `{delta.SUFFIX}` gives a Delta table. Any other name is a folder of Parquet shards."


def field_limits() -> Iterator[tuple[str, int]]:
    """Yield the limits that the fields' parsers were built with."""
    for name, field in FIELDS.items():
        built_with = inspect.getclosurevars(field.parse).nonlocals
        if "most" in built_with:
            yield code(name), built_with["most"]
        if "limit" in built_with:
            yield f"Characters of {code(name)}", built_with["limit"]


def limits_page() -> Iterator[str]:
    of_requests = {
        "Keywords of a row": mentions.MAX_KEYWORDS,
        "Alternatives of a keyword": keywords.MAX_ALTERNATIVES,
        "Avoided phrases": avoid.MAX_BANS,
        "Characters of a keyword or an avoided phrase": fields.MAX_PHRASE_CHARS,
        **dict(field_limits()),
        "Worked examples": examples.MAX_EXAMPLES,
    }
    of_files = {
        "Bytes of a line": lines.MAX_LINE_BYTES,
        "Levels of nesting in JSON or in a cell": records.MAX_NESTING,
        "Bytes of a JSON array (JSON Lines has no limit)": records.MAX_JSON_ARRAY_BYTES,
        "Columns that pass through": column_types.MAX_PASSED_COLUMNS,
        "Times its size that a Parquet file may expand to": parquet.MAX_EXPANSION,
        "Bytes that any Parquet file may expand to": parquet.FREE_BYTES,
        "Times its size that a workbook may unpack to": workbooks.MAX_EXPANSION,
        "Bytes that any workbook may unpack to": workbooks.FREE_BYTES,
        "Rows of a sheet": workbooks.MAX_ROWS,
        "Columns of a sheet": workbooks.MAX_COLUMNS,
        "Characters of a cell in an xlsx output": sheets.MAX_CELL_CHARS,
        "Characters that a recipe's YAML aliases add": recipes.MAX_ALIAS_CHARS,
    }
    yield "# Limits"
    yield "Input past a limit is refused with a message. A prompt must also fit into the model's context."
    for title, limits in (("Requests", of_requests), ("Files", of_files)):
        yield f"## {title}"
        yield table(("What", "Most"), ((what, f"{most:,}") for what, most in limits.items()))


def recipes_page() -> Iterator[str]:
    def opening_comment(path: Path) -> str:
        comment = itertools.takewhile(lambda line: line.startswith("#"), path.read_text(encoding="utf-8").splitlines())
        return " ".join(line.lstrip("# ") for line in comment)

    yield "# Shipped recipes"
    yield "`keystitch recipes NAME` prints a recipe with every [setting](settings.md) filled in."
    paths = sorted(recipes.SHIPPED.glob("*.yaml"), key=lambda path: path.stem)
    yield table(("Recipe", "What it does"), ((code(path.stem), opening_comment(path)) for path in paths))


def call(name: str, function: Any) -> str:
    """Return a signature without annotations, whose spelling differs between Python's versions."""
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"```python\n{name}{inspect.Signature(bare)}\n```"


def python_page() -> Iterator[str]:
    yield "# Python names"
    yield "These names of `keystitch` are stable. Every submodule is internal."
    for name in (name for name in keystitch.__all__ if name != "__version__"):
        value = getattr(keystitch, name)
        yield f"## {name}"
        if inspect.isfunction(value) or name in ("KeywordLogitsProcessor", "RelationQuery", "Violation"):
            yield call(name, value)
        if not value.__doc__.startswith(f"{name}("):  # a named tuple's default says nothing more
            yield inspect.cleandoc(value.__doc__)
        for member in vars(value) if name in ("Constraint", "Generator", "RelationIdentifier") else ():
            method = getattr(value, member)
            is_public = not member.startswith("_") and member != "of"  # `of` is for the built-in constraints
            if is_public and (inspect.isroutine(method) or isinstance(method, property)) and method.__doc__:
                yield f"### {name}.{member}"
                if callable(method):
                    yield call(member, method)
                yield inspect.cleandoc(method.__doc__)


PAGES = {
    "commands.md": commands_page,
    "fields.md": fields_page,
    "limits.md": limits_page,
    "outputs.md": outputs_page,
    "python.md": python_page,
    "recipes.md": recipes_page,
    "settings.md": settings_page,
}


def render(name: str) -> str:
    return "\n\n".join([NOTICE, *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (FOLDER / page).write_text(render(page), encoding="utf-8")
