"""What sbatch and srun both say of options that Rota cannot obey."""

from __future__ import annotations

import re

NO_CONTAINERS = "the work would run outside the container that it expects"
CONTAINERS = ("container", "container-image", "image")
REFUSED = {**dict.fromkeys(("gid", "uid"), "a job runs as whoever submits it"), "nodefile": "use --nodelist"}
# The values that are obeyed, and what to say of the others.
_LAYOUTS = {
    "distribution": (r"(block|cyclic|\*)([:,].*)?", "tasks are numbered in blocks"),
    "gpu-bind": (r"verbose|(verbose,)?(none|closest|single:[1-9][0-9]{0,5})", "use --gpus-per-task"),
}
LAYOUT_OPTIONS = tuple(_LAYOUTS)


def layout_fault(name: str, value: str) -> str | None:
    """Why it is ignored, if this is a way of laying out tasks that Rota does not have."""
    return _LAYOUTS[name][1] if name in _LAYOUTS and not re.fullmatch(_LAYOUTS[name][0], value) else None
