"""Batch scripts, for tests of what happens inside one."""

from tests.support.lab import until

AWAIT = 'await() { until [ -e "$1" ]; do sleep 0.05; done; }'


def start(caller, body, *options, shebang="#!/bin/bash"):
    """Its id. The script is given `await FILE`, which returns once that exists."""
    script = f"{shebang}\n{AWAIT}\n{body}\n"
    return int(caller("sbatch", "--parsable", *options, stdin=script).stdout)


def log(caller, run):
    return (caller.folder / f"slurm-{run}.out").read_text()


def run(caller, body, *options, **more):
    """The lines of its log, once it has completed."""
    shown = caller.finish(start(caller, body, *options, **more))
    assert shown["state"] == "completed", (shown["reason"], log(caller, shown["id"]))
    return log(caller, shown["id"]).splitlines()


def await_files(caller, *names):
    until(lambda: all((caller.folder / name).exists() for name in names))


def waiter(name, then="true", first="true"):
    """A task that makes NAME.RANK, with its pid, and waits for `go`."""
    made = f"echo $$ > .{name}$SLURM_PROCID; mv .{name}$SLURM_PROCID {name}.$SLURM_PROCID"
    return f"sh -c '{first}; {made}; until [ -e go ]; do sleep 0.05; done; {then}'"
