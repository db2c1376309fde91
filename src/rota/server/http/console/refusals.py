"""Puts refusals and warnings in the words of a form. Services write them for the command line, and so name flags."""

import re
from collections.abc import Mapping

from pydantic_core import ErrorDetails

from rota.model.errors import quoted

# The flags whose fields have another name.
_FIELDS = {
    "bucket": "buckets",
    "chdir": "folder",
    "env": "variables",
    "expose-key": "key_exposed",
    "for": "lasts",
    "mem": "memory",
    "no-check": "untried",
    "secret": "secrets",
    "team": "teams",
    "user": "users",
    "volume": "volumes",
}
# Commands in backticks and quoted text are matched only so that the flags in them are passed over.
_FLAG = re.compile(r"`[^`\n]*`|(?<!\w)'[^'\n]*'|(?P<verb>\b[Aa]dd )?(?<![\w=-])--(?P<flag>[a-z][a-z-]*)")
_SENTENCE_END = re.compile(r"(?<=[.?])(?=\s+[A-Z`-])")

# Pydantic's kinds of error. The braces take its context, and the value that was given.
_PROBLEMS = {
    "missing": "it must be filled in",
    "string_too_short": "it must be filled in",
    "too_short": "it must be filled in",
    "string_too_long": "it can be at most {max_length} characters long",
    "too_long": "it can have at most {max_length} entries",
    "string_pattern_mismatch": "{value} has a character that it cannot have",
    "int_parsing": "{value} is not a whole number",
    "float_parsing": "{value} is not a number",
    "greater_than_equal": "it must be at least {ge}",
    "less_than_equal": "it can be at most {le}",
    "enum": "{value} is not one of {expected}",
    "literal_error": "{value} is not one of {expected}",
    "value_error": "{error}",
}


def default_label(name: str) -> str:
    return name.replace("_", " ").capitalize()


def problem_in(error: ErrorDetails) -> str:
    """Say what Pydantic found wrong with a value."""
    context = {
        name: f"{value:,}".removesuffix(".0") if isinstance(value, int | float) else str(value).rstrip(".")
        for name, value in error.get("ctx", {}).items()
    }
    return _PROBLEMS.get(error["type"], "{value} cannot be used").format(value=quoted(str(error["input"])), **context)


def without_flags(message: str, labels: Mapping[str, str], typed: str) -> str:
    """Put the label of each flag's field in its place, and leave out advice about flags that the form has no field for.

    `labels` is by field name. A flag that is in `typed`, as in a script's #SBATCH line, is the person's own and stays.
    """

    def label_of(flag: str) -> str | None:
        return labels.get(flag.replace("-", "_")) or labels.get(_FIELDS.get(flag, ""))

    def is_foreign(flag: str | None) -> bool:
        return bool(flag) and f"--{flag}" not in typed

    def has_fields(sentence: str) -> bool:
        return all(label_of(each["flag"]) for each in _FLAG.finditer(sentence) if is_foreign(each["flag"]))

    def reworded(match: re.Match[str]) -> str:
        if not is_foreign(flag := match["flag"]):
            return match[0]
        verb = {"Add ": "Use ", "add ": "use ", None: ""}[match["verb"]]
        return f"{verb}“{label_of(flag) or default_label(flag.replace('-', ' '))}”"

    cause, *advice = _SENTENCE_END.split(message)
    return _FLAG.sub(reworded, "".join([cause, *filter(has_fields, advice)]))
