"""The few lines of shell that Rota puts on a cluster. Paths are quoted into them, and nothing of a job's."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from rota.dialect.shims import COMMANDS
from rota.engines.zipapp import PROFILE, commands_folder, login_profile
from rota.supervisor.inbox import INBOX
from rota.supervisor.spool import Spool

TASK_PROLOG = ".rota-task-prolog"

# Slurm will not requeue a job that was submitted with --no-requeue, and knows nothing of Rota's arrays.
_REQUEUE = f"""\
if [ "$#" = 2 ] && [ "$1" = requeue ] && [ "$SLURM_JOB_ID" = "$ROTA_SLURM_JOB" ]; then
    case $2 in "$SLURM_JOB_ID" | "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID")
        inbox=$ROTA_SPOOL/{INBOX}
        echo '{{"op": "requeue"}}' >"$inbox/.$$" && mv "$inbox/.$$" "$inbox/requeue"
        exit
    esac
fi
"""
_RANKS = 'echo "export ROTA_NODE_RANK=$SLURM_NODEID"\necho "export PET_NODE_RANK=$SLURM_NODEID"\n'


def commands(folder: Path, programs: Mapping[str, str]) -> dict[str, bytes]:
    """They lead to Slurm's own, whatever the submitter's PATH lacks and whichever of Rota's shims it has."""
    # bash, since other shells drop exported functions such as `module`.
    scripts = {
        name: f'#!/bin/bash\n{_REQUEUE if name == "scontrol" else ""}exec {shlex.quote(programs[name])} "$@"\n'
        for name in COMMANDS
        if name in programs
    }
    scripts[TASK_PROLOG] = f"#!/bin/sh\n{_RANKS}"
    return {name: os.fsencode(text) for name, text in scripts.items()} | {PROFILE: login_profile(folder)}


def batch_script(python: str, zipapp: Path, spool: Spool) -> str:
    start = "import sys; sys.path.insert(0, sys.argv[1]); from rota.supervisor.batch import main; main(sys.argv[2])"
    command = shlex.join([python, "-ISc", start, str(zipapp), spool.path])
    return f"#!/bin/bash\nROTA_SLURM_BIN={shlex.quote(str(commands_folder(zipapp)))} exec {command}\n"
