"""`rota completion`. Each shell's script asks this command again at every Tab, so none goes stale."""

from pathlib import Path

from rota.cli.completion.suggestions import suggest
from rota.cli.output import plain
from rota.cli.parsing import Parser


def completion(parser: Parser) -> None:
    if len(parser.arguments) == 2 and parser.arguments[0] == "--line":
        return _answer(parser.arguments[1])
    parser.epilog = "Put `source <(rota completion SHELL)` in ~/.bashrc or ~/.zshrc, or `rota completion fish | source`"
    parser.epilog += " in config.fish."
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    print(Path(__file__).with_name(f"rota.{parser.parse().shell}").read_text(), end="")
    return None


def _answer(line: str) -> None:
    """`files`, or else `words` and then a line for each: the word, a tab and what it means."""
    found = suggest(line)
    print("files" if found is None else "words")
    for word, meaning in (found or {}).items():
        print(f"{word}\t{plain(meaning)}")
