"""The few lines of shell that Rota puts on a cluster. Paths are quoted into them, and nothing of a job's."""

import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from rota.engines.zipapp import PROFILE, commands_folder, login_profile
from rota.node.remote.slurm import SLURM_VARIABLES
from rota.node.remote.supervisor import INBOX
from rota.node.spool import Spool
from rota.slurm_syntax.shims import COMMANDS

TASK_PROLOG = ".rota-task-prolog"

# A run that is no Slurm job has none of Slurm's variables, and Slurm's commands need them.
_RESTORE = f"""\
if [ -z "${{SLURM_JOB_ID-}}" ] && [ -r "${{ROTA_SPOOL-}}/{SLURM_VARIABLES}" ]; then
    . "$ROTA_SPOOL/{SLURM_VARIABLES}"
fi
"""
# Slurm will not requeue a job that was submitted with --no-requeue, and knows nothing of Rota's arrays.
_REQUEUE = f"""\
if [ "$#" = 2 ] && [ "$1" = requeue ] && [ "$SLURM_JOB_ID" = "$ROTA_SLURM_JOB" ]; then
    case $2 in "$SLURM_JOB_ID" | "$ROTA_RUN_ID" | "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID")
        inbox=$ROTA_SPOOL/{INBOX}
        echo '{{"op": "requeue"}}' >"$inbox/.$$" && mv "$inbox/.$$" "$inbox/requeue"
        exit
    esac
fi
"""
RANKS = ("ROTA_NODE_RANK", "PET_NODE_RANK")
WATCH_EVERY = 2
# Nothing can signal the tasks on a node whose slurmd has died. So beside each step there is a watch, which ends
# them, as the process group of the first, once their attempt's inbox is gone. The glob makes NFS look afresh.
_WATCH = f"""\
trap "" HUP INT QUIT TERM USR1 USR2
while sleep {WATCH_EVERY}; kill -s 0 -- "-$SLURM_TASK_PID"; do
    : "$ROTA_SPOOL/{INBOX}"/*
    [ -d "$ROTA_SPOOL/{INBOX}" ] || kill -s KILL -- "-$SLURM_TASK_PID"
done &
"""
_TASK_PROLOG = f"""\
#!/bin/sh
[ "$SLURM_JOB_ID" = "$ROTA_SLURM_JOB" ] || exit 0
for name in {" ".join(RANKS)}; do echo "export $name=$SLURM_NODEID"; done
[ "$SLURM_LOCALID" != 0 ] || setsid sh -c '{_WATCH}' </dev/null >/dev/null 2>&1
exit 0
"""


def commands(folder: Path, programs: Mapping[str, str]) -> dict[str, bytes]:
    """Return the scripts that go first on a job's PATH, by name.

    They run Slurm's own commands, whatever the submitter's PATH lacks and whichever of Rota's shims it has.
    """
    # bash, since other shells drop exported functions such as `module`.
    before = {"scontrol": _RESTORE + _REQUEUE, "srun": _RESTORE}
    scripts = {
        name: f'#!/bin/bash\n{before.get(name, "")}exec {shlex.quote(programs[name])} "$@"\n'
        for name in COMMANDS
        if name in programs
    }
    scripts[TASK_PROLOG] = _TASK_PROLOG
    return {name: os.fsencode(text) for name, text in scripts.items()} | {PROFILE: login_profile(folder)}


def unset_slurm_variables(keep: Iterable[str]) -> str:
    """Return shell lines that unset what srun gives a task, for the task of a run that is no Slurm job."""
    kept = "|".join(map(shlex.quote, ["SLURM_CONF", *(name for name in keep if name.startswith("SLURM"))]))
    return (
        "for rota_name in $(env | sed -n 's/^\\(SLURM[A-Za-z0-9_]*\\)=.*/\\1/p'); do\n"
        f'    case $rota_name in {kept}) ;; *) unset "$rota_name" ;; esac\n'
        "done\n"
    )


def batch_script(python: str, zipapp: Path, spool: Spool) -> str:
    start = "import sys; sys.path.insert(0, sys.argv[1]); from rota.node.remote.slurm import main; main(sys.argv[2])"
    command = shlex.join([python, "-ISc", start, str(zipapp), spool.path])
    return f"#!/bin/bash\nROTA_SLURM_BIN={shlex.quote(str(commands_folder(zipapp)))} exec {command}\n"
