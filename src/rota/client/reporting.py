"""`rota.report` and `rota.parameters`, for a job's own code.

Outside a job they do nothing, so the same program runs anywhere.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, SupportsFloat


def report(metrics: Mapping[str, SupportsFloat] = {}, /, **more: SupportsFloat) -> None:
    """Record metrics for this run. A value may be a tensor of one number.

    Two names are special: `step` is the step that the other values belong to, and `progress` is in percent.
    """
    line = json.dumps({name: float(value) for name, value in {**metrics, **more}.items()})
    if path := os.environ.get("ROTA_METRICS"):
        with suppress(OSError), open(path, "a") as file:  # a full disk is no reason to lose the training
            file.write(f"{line}\n")


def parameters() -> dict[str, Any]:
    """Return the parameters of this run's task file, overridden by those of its sweep trial."""
    found: dict[str, Any] = json.loads(os.environ.get("ROTA_PARAMETERS", "{}"))
    return found
