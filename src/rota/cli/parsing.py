"""The argument parser that every command is given. It raises Rota's errors instead of exiting."""

from __future__ import annotations

import argparse

from rota.cli.commands import MODULES
from rota.cli.output import note
from rota.client.addresses import follow_runs
from rota.model.errors import BadInput, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from typing import NoReturn


class _Formatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28, width=100)  # finding the width would import shutil


class _Store(argparse.Action):
    """Stores an option's value, and warns when it replaces a different one."""

    earlier: object = None

    def __call__(self, _: object, namespace: argparse.Namespace, values: object, option: str | None = None) -> None:
        if option and self.earlier not in (None, values):
            note(f"{option} is given more than once, and only the last counts.")
        self.earlier = values
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """The parser of one command. It holds the arguments that were typed, so `parse` takes none."""

    def __init__(self, name: str, summary: str, arguments: list[str]) -> None:
        super().__init__(f"rota {name}", description=f"{summary}.", formatter_class=_Formatter, allow_abbrev=False)
        self.arguments = arguments
        self._is_about_runs = MODULES.get(name, "").startswith("commands.runs.")
        self.register("action", None, _Store)

    def flag(self, *names: str, help: str) -> None:  # noqa: A002
        self.add_argument(*names, action="store_true", help=help)

    def json_flag(self) -> None:
        self.flag("--json", help="print JSON")

    def parse(self) -> argparse.Namespace:
        return self._checked(*self.parse_known_args(self.arguments))

    def parse_mixed(self) -> argparse.Namespace:
        """Parse a command line whose options may come between its positional arguments."""
        return self._checked(*self.parse_known_intermixed_args(self.arguments))

    def parse_json_flag(self) -> bool:
        """Parse a command line that takes only --json, and return whether it was given."""
        self.json_flag()
        return bool(self.parse().json)

    def parse_settings(self, optional: bool = False) -> tuple[argparse.Namespace, dict[str, str]]:
        """Parse a command line that ends in KEY=VALUE..., and return the arguments and the settings."""
        self.add_argument("settings", metavar="KEY=VALUE", nargs="*" if optional else "+", default=[])
        args = self.parse_mixed()
        if bad := next((text for text in args.settings if not all(text.partition("="))), None):
            self.error(f"{quoted(bad)} is not a setting. Write it like KEY=VALUE, with no spaces")
        return args, by_key([text.split("=", 1) for text in args.settings])

    def require_change(self, change: Mapping[str, object]) -> None:
        """Refuse a command line that gave none of a change's fields."""
        if all(value is None for value in change.values()):
            self.error("say what to change")

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message[:1].upper()}{message[1:300]}. See `{self.prog} --help`.")

    def _checked(self, args: argparse.Namespace, left_over: list[str]) -> argparse.Namespace:
        """Return `args`, after refusing unknown arguments and more than one output format."""
        if left_over:
            typed = left_over[0].partition("=")[0]
            if meant := self._nearest_option(typed):
                raise BadInput(f"There is no option {quoted(typed)}. Did you mean --{meant}?")
            self.error(f"unrecognized arguments: {' '.join(left_over)}")
        if len(forms := [form for form in ("json", "csv", "yaml") if getattr(args, form, None) is True]) > 1:
            self.error(f"give either --{forms[0]} or --{forms[1]}")
        if self._is_about_runs:
            follow_runs([args.id] if getattr(args, "id", None) else getattr(args, "ids", []))
        return args

    def _nearest_option(self, typed: str) -> str | None:
        from difflib import get_close_matches

        known = [name[2:] for action in self._actions for name in action.option_strings if name.startswith("--")]
        if not typed.startswith("-") or typed.removeprefix("--") in known:  # a known one is left over after a --
            return None
        return next(iter(get_close_matches(typed.lstrip("-").lower()[:100], known, 1)), None)


def by_key(pairs: Iterable[Sequence[str]]) -> dict[str, str]:
    """Return KEY=VALUE settings as a dict, and warn when one replaces another."""
    settings: dict[str, str] = {}
    for key, value in pairs:
        if settings.get(key, value) != value:
            note(f"{key} is given more than once, and only the last counts.")
        settings[key] = value
    return settings


def count(text: str) -> int:
    """Parse a whole number, as an argparse `type`."""
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a whole number")
    return int(text)
