"""The options that sbatch, srun and salloc accept. server/runs/submit/slurm/ decides which of them are obeyed."""

from __future__ import annotations

from functools import lru_cache

from rota.slurm_syntax.getopt import Options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from rota.slurm_syntax.getopt import Option

# Rota passes this as srun's first word to start a plain command on each node, with no SLURM_* variables.
PLAIN_STEP = "--rota-plain-step"

_ALL = """
    account|A= acctg-freq= bb= bbf= begin|b= chdir|D= cluster-constraint= clusters|cluster|M= comment= constraint|C=
    container= contiguous core-spec|S= cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task|c= deadline= delay-boot=
    dependency|d= distribution|m= exclude|x= exclusive? extra-node-info|B= gid= gpu-bind= gpu-freq= gpus|G=
    gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= help|h hint= hold|H job-name|J= licenses|L=
    mail-type= mail-user= mcs-label= mem= mem-bind|mem_bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice?
    no-kill|k? nodefile|F= nodelist|w= nodes|N= ntasks|n= ntasks-per-core= ntasks-per-gpu=
    ntasks-per-node|tasks-per-node= ntasks-per-socket= overcommit|O oversubscribe|s partition|p= power= prefer=
    priority= profile= qos|q= quiet|Q reboot reservation= signal= sockets-per-node= spread-job switches= thread-spec=
    threads-per-core= time|t= time-min= tmp= tres-per-task= uid= usage use-min-nodes verbose|v version|V wckey=
"""
# Added by the plug-ins of well-known sites.
_PLUG_INS = """
    container-env= container-image= container-mount-home container-mounts= container-name= container-remap-root
    container-workdir= container-writable no-container-mount-home no-container-remap-root image= module=
"""
_OWN = {
    "sbatch": """
        array|a= batch= error|e= export= export-file= get-user-env? ignore-pbs input|i= kill-on-invalid-dep= no-requeue
        open-mode= output|o= parsable propagate? requeue test-only wait|W wait-all-nodes= wrap=
    """,
    "srun": """
        accel-bind= bcast? compress? cpu-bind|cpu_bind= disable-status|X epilog= error|e= exact export= het-group=
        immediate|I? input|i= jobid= kill-on-bad-exit|K? label|l mpi= msg-timeout= multi-prog no-allocate|Z open-mode=
        output|o= overlap preserve-env|E prolog= propagate? pty quit-on-interrupt relative|r= resv-ports? slurmd-debug=
        task-epilog= task-prolog= test-only threads|T= unbuffered|u wait|W= x11?
    """,
    "salloc": "bell get-user-env? immediate|I? kill-command|K? no-bell no-shell wait-all-nodes= x11?",
}


@lru_cache(None)
def options_of(command: str) -> Options:
    return Options(f"{_ALL} {_PLUG_INS} {_OWN[command]}", 255)


def parse(command: str, words: Iterable[str]) -> tuple[list[Option], list[str]]:
    """Return the options by their long names, and the command to run."""
    return options_of(command).parse(words)
