"""Helpers that submit batch scripts with `sbatch`, for tests of what happens inside one."""

from tests.support.lab import until

AWAIT = 'await() { until [ -e "$1" ]; do sleep 0.05; done; }'


def start(caller, body, *options, shebang="#!/bin/bash"):
    """Submit a script and return its id. The script can call `await FILE`, which returns once the file exists."""
    script = f"{shebang}\n{AWAIT}\n{body}\n"
    return int(caller("sbatch", "--parsable", *options, stdin=script).stdout)


def log(caller, run):
    return (caller.folder / f"slurm-{run}.out").read_text()


def run(caller, body, *options, **more):
    """Run a script to completion and return the lines of its log."""
    shown = caller.finish(start(caller, body, *options, **more))
    assert shown["state"] == "completed", (shown["reason"], log(caller, shown["id"]))
    return log(caller, shown["id"]).splitlines()


def await_files(caller, *names):
    until(lambda: all((caller.folder / name).exists() for name in names))


def waiter(name, then="true", first="true"):
    """Return a task's command, which writes its pid to NAME.RANK and waits for the file `go`."""
    made = f"echo $$ > .{name}$SLURM_PROCID; mv .{name}$SLURM_PROCID {name}.$SLURM_PROCID"
    return f"sh -c '{first}; {made}; until [ -e go ]; do sleep 0.05; done; {then}'"
