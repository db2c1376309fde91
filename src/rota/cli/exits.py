"""How a command ends: with a status and a plain line, never a traceback."""

from __future__ import annotations

import os
import sys

from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from rota.client.calls import Json


def exit_status(run: Json) -> int:
    return 0 if run["state"] == "completed" else run["exit_code"] or 1


def exit_with(command: Callable[[], int | None], program: str) -> NoReturn:
    if sys.stdout is None:  # it was closed, and the next file to be opened would take its place
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = command() or 0
        sys.stdout.flush()
    except RotaError as error:
        try:  # noqa: SIM105 (contextlib is slow to import)
            sys.stdout.flush()  # what it had printed by then
        except OSError:
            pass
        print(f"{program}: {error}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # whoever was reading has had enough
            print(f"{program}: {error.strerror or error}.", file=sys.stderr)
        status = 141 if isinstance(error, BrokenPipeError) else 1
    if sys.stderr:
        sys.stderr.flush()
    os._exit(status)  # tearing the interpreter down would add a tenth to the command's time
