"""The resource limits (`ulimit`) that a job or a step inherits from its submitter."""

from __future__ import annotations

from rota.model.errors import BadInput, quoted

NAMES = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
UNLIMITED = -1


def own_soft_limits() -> dict[str, int]:
    import resource  # Windows has none, and a client there sends no limits

    return {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] for name in NAMES}


def numbered(limits: dict[str, int]) -> list[list[int]]:
    """Return the limits as a supervisor takes them: pairs of Linux's number for the resource, and its soft limit."""
    import resource

    return [[getattr(resource, f"RLIMIT_{name}"), soft] for name, soft in limits.items()]


def propagated(text: str) -> tuple[str, ...]:
    """Return the names of the limits that a value of `--propagate` selects."""
    words = [word.strip() for word in text.upper().split(",") if word.strip()] or ["ALL"]
    names = [word[len("RLIMIT_") :] if word.startswith("RLIMIT_") else word for word in words]
    if unknown := [name for name in names if name not in (*NAMES, "ALL", "NONE")]:
        raise BadInput(f"{quoted(unknown[0])} is not a limit. Choose from ALL, NONE, {', '.join(NAMES)}.")
    return tuple(name for name in NAMES if name in names or "ALL" in names)
