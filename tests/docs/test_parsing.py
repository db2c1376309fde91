"""The real parsers accept every `rota` command that the docs show."""

import re
import shlex
from functools import partial
from itertools import takewhile

import pytest

from rota.cli import commands
from rota.cli.completion.suggestions import arguments_of
from rota.cli.parsing import Parser
from rota.client.transport import Transport
from rota.model.errors import BadInput
from rota.slurm_syntax import shims
from tests.docs.pages import PAGES, commands_in
from tests.support.packages import CHECKOUT


class Parsed(Exception):
    pass


class DryRunParser(Parser):
    """A parser that raises `Parsed` once a command has read its arguments, so that the command does not run."""

    def __init__(self, name, arguments):
        super().__init__(name, "", arguments)
        self._depth = 0
        for method in (
            "parse",
            "parse_mixed",
            "parse_settings",
            "parse_args",
            "parse_intermixed_args",
            "parse_known_args",
        ):
            setattr(self, method, partial(self._then_stop, getattr(self, method)))

    def _then_stop(self, method, *arguments, **options):
        self._depth += 1
        result = method(*arguments, **options)
        self._depth -= 1
        if not self._depth:
            raise Parsed
        return result


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    """Fails a command that gets past the parser, before it starts or calls the developer's own server."""
    monkeypatch.setattr(Transport, "_request", lambda *_, **__: pytest.fail("A command ran."))


def calls_in(line):
    """Yield the arguments of each `rota` call in a line of shell. Optional `[--flags]` count as given."""
    line = re.sub(r"\[(--.*?)\]", r"\1", line.replace('"$(which rota)"', "rota"))
    for start in re.finditer(r"(?:^|sudo |[|&] |\$\(|-- )(?:\S*/bin/)?rota ", line):
        words = shlex.shlex(line[start.end() :], posix=True, punctuation_chars=True)
        words.whitespace_split = True
        yield list(takewhile(lambda word: word not in ("|", ">", "&&", ";", ")"), words))


def parse_error(arguments):
    """Return the parser's error for these arguments, or None if it accepts them."""
    if not (name := commands.named(arguments)):
        return None if arguments[0] in shims.COMMANDS else "There is no such command."
    try:
        commands.load(name)(DryRunParser(name, arguments[len(name.split()) :]))
    except Parsed:
        return None
    except BadInput as error:
        return str(error)
    raise AssertionError(f"rota {name} does not parse its arguments")


def exists(mention):
    """Return whether a command named in prose exists. It may lack arguments, or be a whole group of commands."""
    words = mention.partition(" -- ")[0].removeprefix("personal ").split()
    if name := commands.named(words):
        options = {option for each in arguments_of(name) for option in each.option_strings}
        return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(words))) <= options
    is_group = any(name.startswith(f"{words[0]} ") for name in commands.SUMMARIES)
    return words[0] in shims.COMMANDS or (is_group and not re.fullmatch("[a-z-]+", "".join(words[1:2])))


def test_every_command_in_a_block_is_accepted_by_its_parser():
    calls = [(page, call) for page, text in PAGES.items() for line in commands_in(text) for call in calls_in(line)]
    assert len(calls) > 100
    assert [(page, call, error) for page, call in calls if (error := parse_error(call))] == []
    for mistake in ("rota lss", "x=$(rota ls --al)", "rota why | cat", "sudo rota limits set --default gpueq"):
        assert parse_error(*calls_in(mistake))


def test_every_command_and_option_that_a_page_or_a_message_names_exists():
    texts = PAGES | {str(path): path.read_text() for path in CHECKOUT.glob("src/rota/**/*.py")}
    mentions = [(at, each) for at, text in texts.items() for each in re.findall(r"`(?:sudo )?rota ([a-z][^`{]*)", text)]
    assert [(at, each) for at, each in mentions if not exists(each)] == []
    assert not any(map(exists, ["lss", "pool delete", "ls --al"]))
