"""Reads one request as a line of JSON.

Answers with lines that have `trying`, and last one with `value` or `failure`.
"""

import json
import os
import signal
import sys
import threading
import traceback
from dataclasses import asdict
from importlib import import_module
from typing import Any

from rota.engines.cloud.messages import LaunchRequest, Place
from rota.engines.cloud.worker.cloud import Cloud
from rota.engines.cloud.worker.failures import failure_of


def main(provider: str, owner: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # SkyPilot prints

    def say(**message: object) -> None:
        print(json.dumps(message, default=asdict), file=answers, flush=True)

    cloud: Cloud = import_module(f"{__package__}.{provider}").make(owner, lambda place: say(trying=place))
    if not (line := sys.stdin.readline()):
        return
    threading.Thread(target=_leave_with_the_server, daemon=True).start()
    op, arguments = json.loads(line)
    try:
        say(value=getattr(cloud, op)(**{name: _read(name, value) for name, value in arguments.items()}))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        say(failure=failure_of(error))


def _read(name: str, value: Any) -> Any:
    if name == "order":
        return LaunchRequest(**value)
    return Place(**value) if name == "place" else value


def _leave_with_the_server() -> None:
    """Kill this worker when the server goes.

    A launch that went on could make a machine after the next server had cleaned up.
    """
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


main(*sys.argv[1:])
