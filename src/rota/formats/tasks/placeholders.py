"""`{{secret.NAME}}` and `{{parameter}}`. Each becomes a variable, so its value is never read as shell."""

import re
import shlex
from collections.abc import Collection

from rota.model.secrets import checked_secret_name
from rota.model.sweeps import variable_for

_PLACEHOLDER = re.compile(r"\{\{ *(secrets?\.)?([\w./-]{1,200}) *\}\}", re.ASCII)
# As much of the shell's grammar as tells comments and single quotes from the rest.
_PIECES = re.compile(r"""(?P<comment>(?<!\S)#.*)|\\[\s\S]|"(?:[^"\\]|\\[\s\S])*+"?|(?P<single>'[^']*'?)|[^\\"'#]+|#""")


def has_secret(text: str) -> bool:
    return any(match[1] for match in _PLACEHOLDER.finditer(text))


def reads_arguments(script: str, pattern: str) -> bool:
    """Whether a shell script expands a positional parameter whose name matches the pattern."""
    live = (piece[0] for piece in _PIECES.finditer(script) if not (piece["comment"] or piece["single"]))
    return any(re.search(rf"\$\{{?{pattern}", text) for text in live)


class Placeholders:
    def __init__(self, parameters: Collection[str]) -> None:
        self._parameters = parameters
        self.secrets: dict[str, None] = {}  # those met so far, in order
        self.unknown: dict[str, None] = {}  # likewise, the names that are no parameter's

    def are_in(self, text: str) -> bool:
        return any(map(self._variable, _PLACEHOLDER.finditer(text)))

    def in_script(self, text: str) -> str:
        return _PIECES.sub(
            lambda piece: piece[0] if piece["comment"] else self._filled(piece[0], bool(piece["single"])), text
        )

    def as_word(self, text: str) -> str:
        """One word of shell that comes to the text, with its placeholders filled."""
        return self._filled(shlex.quote(text), in_single_quotes=True)

    def _filled(self, text: str, in_single_quotes: bool) -> str:
        def reference(match: re.Match[str]) -> str:
            if not (name := self._variable(match)):
                return match[0]
            return f"'\"${{{name}}}\"'" if in_single_quotes else f"${{{name}}}"

        return _PLACEHOLDER.sub(reference, text)

    def _variable(self, match: re.Match[str]) -> str | None:
        """None for braces that are something else's, such as a Go template's."""
        if match[1]:
            self.secrets[checked_secret_name(match[2])] = None
            return match[2]
        if match[2] in self._parameters:
            return variable_for(match[2])
        if not match[2].startswith("."):
            self.unknown[match[2]] = None
        return None
