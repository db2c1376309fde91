"""Lets runs share the parts that they have in common, which halves the memory that a long queue takes."""

from functools import lru_cache

from rota.model.runs import Run

_OF_A_RUN = ("user", "grant", "environment", "script", "awaiting")
_OF_A_REQUEST = (
    *("name", "folder", "submitted_in", "script_path", "shipment", "redirects", "image", "mounts"),
    *("gpus", "tasks", "sizing", "after", "window", "ulimits"),
)


def share_parts(run: Run) -> Run:
    """In place, which nobody can tell, since each part gives way to its equal."""
    for whole, names in ((run, _OF_A_RUN), (run.request, _OF_A_REQUEST)):
        for name in names:
            if (part := getattr(whole, name)) is not None:
                object.__setattr__(whole, name, _first_like(part))
    return run


@lru_cache(maxsize=4096, typed=True)
def _first_like(part: object) -> object:
    return part
