"""Generates docs/reference/commands.md from the parsers. Run it as `python -m tests.cli.command_reference`."""

import argparse
import re

from rota.cli.commands import SECTIONS, listed_under
from rota.cli.completion.suggestions import parser_of
from tests.support.packages import CHECKOUT

PAGE = CHECKOUT / "docs" / "reference" / "commands.md"
INTRODUCTION = """\
# Commands

<!-- Generated from the parsers by `python -m tests.cli.command_reference`. Do not edit it by hand. -->

This page lists every command of `rota`, with its arguments and options. `rota COMMAND --help` prints the same for one
command. The Slurm-named commands, such as `sbatch` and `squeue`, list their options with `--help` too."""


def page():
    contents = "\n".join(f"- [{heading}](#{_anchor(heading)})" for heading in SECTIONS)
    blocks = [INTRODUCTION, contents]
    for heading in SECTIONS:
        blocks.append(f"## {heading}")
        for command in listed_under(heading):
            blocks += _blocks(parser_of(command))
    return "\n\n".join(blocks) + "\n"


def _blocks(parser):
    """Return one command's paragraphs. argparse's own help is not used, because it differs between Pythons."""
    arguments = [each for each in parser._actions if each.dest != "help" and each.help != argparse.SUPPRESS]
    blocks = [f"### {parser.prog}", _escaped(f"{parser.description} {parser.epilog or ''}".strip())]
    blocks.append(f"```text\n{parser.usage or _usage(parser.prog, arguments)}\n```")
    if rows := [_row(each) for each in arguments if each.option_strings or each.help]:
        blocks.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
    return blocks


def _usage(program, arguments):
    words = [program]
    if any(each.option_strings and not each.required for each in arguments):
        words.append("[OPTIONS]")
    words += [
        f"{each.option_strings[-1]} {_value(each)}" for each in arguments if each.option_strings and each.required
    ]
    words += [_value(each) for each in arguments if not each.option_strings]
    return " ".join(words)


def _row(argument):
    spelling = f"{', '.join(argument.option_strings)} {_value(argument)}".strip()
    cells = (f"`{spelling}`", _escaped((argument.help or "").replace("%%", "%")))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _value(argument):
    name = argument.metavar or "|".join(argument.choices or [argument.dest.upper()])
    return {0: "", "?": f"[{name}]", "*": f"[{name}...]", "+": f"{name}..."}.get(argument.nargs, name)


def _escaped(text):
    """Escape what Markdown would take for emphasis or strikethrough, except inside code spans."""
    return re.sub(r"(`[^`]*`)|[*~<]", lambda match: match[1] or f"\\{match[0]}", text)


def _anchor(heading):
    return heading.lower().replace(",", "").replace(" ", "-")


if __name__ == "__main__":
    PAGE.write_text(page())
