"""The entry point of `rota`. It finds the command that was typed and imports only that, or prints the help."""

from __future__ import annotations

import sys

import rota
from rota.cli.commands import EVERYDAY, SECTIONS, SUMMARIES, listed_under, load, named
from rota.cli.exits import exit_with
from rota.model.errors import BadInput, quoted


def main() -> None:
    exit_with(lambda: _dispatch(sys.argv[1:]), "rota")


def _dispatch(arguments: list[str]) -> int | None:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if arguments == ["--version"]:
        print(f"rota {rota.__version__}")
        return 0
    if name := named(arguments):
        from rota.cli.parsing import Parser

        return load(name)(Parser(name, SUMMARIES[name], arguments[len(name.split()) :]))
    from rota.cli.slurm import main as slurm
    from rota.slurm_syntax import shims

    if arguments and arguments[0] in shims.COMMANDS:
        slurm.main(arguments[0], arguments[1:])
    _print_help([word for word in arguments if word not in ("-h", "--help")])
    return 0


def _print_help(words: list[str]) -> None:
    """List every command under its heading, or only the group that `words` names, such as `pool`."""
    if not words:
        sections = {"Everyday commands": list(EVERYDAY)} | {heading: listed_under(heading) for heading in SECTIONS}
    elif len(words) == 1 and (group := _group(words[0])):
        sections = {"Commands": group}
    else:
        raise _unknown_command(words)
    print("Rota shares GPUs between people.\n\nusage: rota COMMAND [OPTIONS]")
    for heading, names in sections.items():
        print(f"\n{heading}:")
        for name in names:
            print(f"  {name:19} {SUMMARIES[name]}")
    print("\nEach command takes --help.")


def _group(word: str) -> list[str]:
    """Return the two-word commands whose first word this is."""
    return [name for name in SUMMARIES if name.startswith(f"{word} ")]


def _unknown_command(words: list[str]) -> BadInput:
    from difflib import get_close_matches

    typed = " ".join(words[:2]) if _group(words[0]) else words[0]
    # `container exec` means `exec`, although it is nearest in spelling to `container remove`.
    if words[0] == "container" and words[1] in ("deploy", "retire", "exec", "logs"):
        close = [words[1]]
    else:
        close = get_close_matches(typed, SUMMARIES, 1)
    hint = f"Did you mean `rota {close[0]}`?" if close else "See `rota --help`."
    return BadInput(f"There is no command {quoted(typed)}. {hint}")
