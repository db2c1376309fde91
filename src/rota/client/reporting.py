"""For a job's own code. Outside a job these do nothing, so the same program runs anywhere."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, SupportsFloat


def report(metrics: Mapping[str, SupportsFloat] = {}, /, **more: SupportsFloat) -> None:
    """`step` says where the others belong, and `progress` is in percent. A tensor of one number will do."""
    line = json.dumps({name: float(value) for name, value in {**metrics, **more}.items()})
    if path := os.environ.get("ROTA_METRICS"):
        with suppress(OSError), open(path, "a") as file:  # a full disk is no reason to lose the training
            file.write(f"{line}\n")


def parameters() -> dict[str, Any]:
    """Those of its task file, with a sweep's trial laid over them."""
    found: dict[str, Any] = json.loads(os.environ.get("ROTA_PARAMETERS", "{}"))
    return found
