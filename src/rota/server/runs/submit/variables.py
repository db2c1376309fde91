"""Builds a job's environment from its submitter's."""

import os
import re
from collections.abc import Collection, Mapping

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.storage.secrets import NAMES_VARIABLE
from rota.slurm_syntax.choices import SRUN_VARIABLES, STEP_VARIABLES

MAX_STRING = (128 << 10) - 1  # Linux takes no longer argument or variable
MAX_TOTAL = 1 << 20
_POINTER = 8  # the kernel counts one for each item

# Credentials, and variables that describe the submitter's own session or job rather than the new job.
_NOT_INHERITED = re.compile(
    r"|[^=]*=(?s:.*)"  # a name that is empty or holds `=`, which no variable can have
    r"|ROTA_(?:TOKEN.*|URL|HOME|SPOOL|SLURM_.*|RUN_ID|RESTARTS|WORKSPACE|NODES|NODE_RANK|SLOTS|ARRAY_.*|CPUS)"
    r"|ROTA_(?:METRICS|PARAMETERS|PARAM_.*|SWEEP_METRIC|TEAM_WORKSPACE|OUTPUTS|SCRATCH)"
    r"|ROTA_(?:SECRETS|BUCKET_.*|DATABASE_URL|PROXY_TOKEN|SCRIPT_DIR|MEMORY|TMPDIR)"
    r"|TMUX(?:_PANE|_TMPDIR)?|STY|WINDOW|SCREENDIR|ZELLIJ.*"
    r"|XDG_(?:RUNTIME_DIR|SESSION_.*|SEAT.*|VTNR)|DBUS_(?:SESSION_BUS|STARTER)_.*"
    r"|(?:CUDA|NVIDIA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
# Inside a job, these tell that job's processes how to find each other.
# In a plain shell, someone has set them on purpose.
_RENDEZVOUS = re.compile(
    r"PET_.*|TORCHELASTIC_.*|MASTER_(?:ADDR|PORT)|(?:LOCAL_|GROUP_|ROLE_|NODE_)?(?:RANK|WORLD_SIZE)"
    r"|PMI_.*|PMIX_(?!MCA_).*|OMPI_COMM_WORLD_.*"
)
# Of the SLURM_* variables, only those that people set for Slurm's commands to read are inherited.
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_TIME_FORMAT", *SRUN_VARIABLES, *STEP_VARIABLES)

# Variables that Rota sets for a job, whatever its submitter has set.
_SET_BY_ROTA = re.compile(
    r"PWD|CUDA_DEVICE_ORDER|ROTA_(?:HOME|SPOOL|TOKEN_FILE|RUN_ID|RESTARTS|CPUS|MEMORY|SLOTS|WORKSPACE|OUTPUTS|SCRATCH)"
)
_SET_FOR_SLURM = re.compile(r"HOSTNAME|SLURM_(?:JOB_?ID|JOB_NAME|(?:JOB_)?NODELIST|NNODES|NODEID|PROCID|LOCALID)")

# `conda activate` is a shell function, and a script's shell has none of its submitter's. Bash takes
# functions from the environment, so each of these loads the real one at first use.
_SHELL_HOOKS = {
    "conda": ("CONDA_EXE", 'eval "$(CONDA_AUTO_ACTIVATE_BASE=false "${CONDA_EXE:-conda}" shell.bash hook)"'),
    "micromamba": ("MAMBA_EXE", 'eval "$("$MAMBA_EXE" shell hook --shell bash)"'),
    "mamba": ("MAMBA_EXE", 'eval "$("$MAMBA_EXE" shell hook --shell bash)"'),
}


def job_environment(inherited: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a job keeps of those `inherited`, with those `given` by name on top."""
    for name in given:
        if not name or "=" in name:
            raise BadInput(f"--env: {quoted(name)} is not a variable's name. Write it like --env KEY=VALUE.")
    secrets = inherited.get(NAMES_VARIABLE, "").split(",")  # secrets must not be stored with the environment
    kept = {name: value for name, value in inherited.items() if not (name in secrets or _NOT_INHERITED.fullmatch(name))}
    kept = {name: value for name, value in kept.items() if name in _SLURM_SETTINGS or not name.startswith("SLURM")}
    if "ROTA_TMPDIR" in inherited and kept.get("TMPDIR") == inherited["ROTA_TMPDIR"]:  # it ends with the submitting run
        del kept["TMPDIR"]
    if kept.get("TMPDIR", "").startswith("/run/user/"):  # logind removes that folder at logout
        del kept["TMPDIR"]
    if "ROTA_RUN_ID" in inherited or "SLURM_JOB_ID" in inherited:
        kept = {name: value for name, value in kept.items() if not _RENDEZVOUS.fullmatch(name)}
    environment = {**_shell_hooks(kept), **kept, "PYTHONUNBUFFERED": "1", **given}
    check_strings("The environment", [f"{name}={value}" for name, value in environment.items()])
    return environment


def why_overruled(name: str, secrets: Collection[str], slurm_job: bool) -> str | None:
    """Return why a job cannot have its submitter's value of a variable, or None if it can."""
    if name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        return "it names the GPUs that --gpus gives"
    if name in secrets:
        return "--secret sets it too"
    if _SET_BY_ROTA.fullmatch(name) or (slurm_job and _SET_FOR_SLURM.fullmatch(name)):
        return "Rota sets it for each run"
    return None


def _shell_hooks(environment: Mapping[str, str]) -> dict[str, str]:
    """Return exported shell functions that make `conda activate` and its like work in a script."""
    hooks = {}
    for name, (variable, load) in _SHELL_HOOKS.items():
        on_path = name == "conda" and "conda" in environment.get("PATH", "")
        if on_path or os.path.basename(environment.get(variable, "")) == name:
            hooks[f"BASH_FUNC_{name}%%"] = f'() {{ unset -f {name}; {load} && {name} "$@"\n}}'
    return hooks


def check_strings(what: str, strings: list[str]) -> None:
    """Refuse, at submit, arguments or variables that the kernel would refuse at the start."""
    try:
        encoded = "\0".join(strings).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise BadInput(f"{what} holds something that is neither text nor bytes.") from None
    if len(items := encoded.split(b"\0")) > max(len(strings), 1):
        raise BadInput(f"{what} holds a NUL character, which no program can be given.")
    if sum(map(len, items)) + _POINTER * len(items) > MAX_TOTAL or max(map(len, items)) > MAX_STRING:
        raise TooLarge(f"{what} is larger than the limit of 1M in all and 128K for each item.")
