"""`rota --help`, and the command reference."""

import re
import subprocess
import sys

import pytest

from rota.cli.commands import EVERYDAY, SECTIONS, SUMMARIES
from tests.cli import command_reference


def rota(*arguments):
    return subprocess.run([sys.executable, "-m", "rota", *arguments], capture_output=True, text=True)


def listed(*arguments):
    """Return the commands that the help lists, by heading."""
    sections = re.findall(r"(?m)^(.+):\n((?:  .*\n)+)", rota(*arguments).stdout)
    return {heading: [line[:21].strip() for line in lines.splitlines()] for heading, lines in sections}


def test_help_shows_everyday_commands_first_and_then_every_command_under_a_heading():
    sections = listed("--help")
    assert list(sections) == ["Everyday commands", *SECTIONS]
    assert sections.pop("Everyday commands") == list(EVERYDAY)
    assert sorted(name for names in sections.values() for name in names) == sorted(SUMMARIES)


def test_help_for_a_group_lists_only_that_group():
    assert listed("help", "key") == listed("key") == {"Commands": ["key add", "key list", "key remove"]}


@pytest.mark.parametrize(
    ("typed", "meant"), [("sumbit", "submit"), ("pool lst", "pool list"), ("container exec", "exec")]
)
def test_an_unknown_command_suggests_the_nearest(typed, meant):
    assert f"Did you mean `rota {meant}`?" in rota(*typed.split()).stderr


def test_the_command_reference_is_current():
    assert command_reference.PAGE.read_text() == command_reference.page(), (
        "Run `python -m tests.cli.command_reference`."
    )
