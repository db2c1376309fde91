"""`rota completion`, and the shell scripts that it prints. They call it again at every Tab, so they never go stale."""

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
    """Print the completions of a line, for a shell script to read.

    The first line is `files` or `words`. After `words`, each line has a word, a tab and the word's description.
    """
    found = suggest(line)
    print("files" if found is None else "words")
    for word, meaning in (found or {}).items():
        print(f"{word}\t{plain(meaning)}")
