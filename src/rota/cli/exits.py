"""Ends a command with an exit status and a one-line error, never a traceback."""

from __future__ import annotations

import os
import sys

from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from rota.wire.runs import RunView


def exit_status(run: RunView) -> int:
    """Return the status that a command exits with for a run that has ended."""
    return 0 if run["state"] == "completed" else run["exit_code"] or 1


def error_text(error: RotaError) -> str:
    """Return an error's message. Commands send only fields that exist, so a server that lacks one is older."""
    if "There is no option or field" in str(error):
        return f"{error}\nThe server is older than this command. Once it is upgraded, run `rota server restart`."
    return str(error)


def exit_with(command: Callable[[], int | None], program: str) -> NoReturn:
    """Run a command, print any error as `program: message`, and exit the process."""
    if sys.stdout is None:  # it was closed, and the next file to be opened would take its place
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = command() or 0
        sys.stdout.flush()
    except RotaError as error:
        try:  # noqa: SIM105 (contextlib is slow to import)
            sys.stdout.flush()  # so that the error comes after the command's output
        except OSError:
            pass
        print(f"{program}: {error_text(error)}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader has gone, as with `| head`
        status = 141
    except OSError as error:
        print(f"{program}: {error.strerror or error}.", file=sys.stderr)
        status = 1
    if sys.stderr:
        sys.stderr.flush()
    os._exit(status)  # tearing the interpreter down would add a tenth to the command's time
