"""Turns a launch into the files of a spool, for a node that is not the server's machine."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rota.engines.protocol import DEFAULT_PATH, Launch
from rota.engines.spec import build_spec, command_of, is_login_shell, slurm_variables, split_slurm_variables
from rota.engines.zipapp import PROFILE, commands_folder, login_profile, with_commands
from rota.model.requests import LOGIN
from rota.model.units import whole_cores
from rota.node.channel import encode
from rota.node.gpus.vendor import VENDOR
from rota.node.pods import MASTER_PORT, PYTHON, SPOOL, STEPS_PORT, ZIPAPP
from rota.node.rendezvous import rendezvous
from rota.node.spool import Node, Spec, Spool, Status, encode_status
from rota.slurm_syntax.options import PLAIN_STEP
from rota.slurm_syntax.shims import COMMANDS, shim

# Variables whose values hold only on the server's machine.
_SERVER_ONLY = ("HOME", "USER", "LOGNAME", "HOSTNAME", "ROTA_HOME", VENDOR.visible_variable)

# `source activate` would take the job's words for its own arguments.
_AFTER_SETUP = (
    'rota_job=("$@"); set --; . "$0" || { rota_status=$?; echo "rota: The setup of its pool failed." >&2; '
    'exit $rota_status; }; exec "${rota_job[@]}"'
)


def without_login(launch: Launch) -> Launch:
    """Run the script without a login shell, which would undo the image's environment. The image may lack bash too."""
    if not ((script := launch.script) and script.interpreter[: len(LOGIN)] == LOGIN):
        return launch
    return replace(launch, script=replace(script, interpreter=script.interpreter[len(LOGIN) :]))


class RemoteSpool:
    """Gathers the files of a remote spool, by their paths on the node."""

    def __init__(self, launch: Launch, spool: Spool) -> None:
        self._launch, self._spool = launch, spool
        self.files: dict[str, bytes] = {}

    def add(self, name: str, text: str) -> str:
        """Add a file to the spool, and return its path on the node."""
        self.files[self._spool.file(name)] = os.fsencode(text)
        return self._spool.file(name)

    def command(self) -> list[str]:
        """Return the job's command line, and add its script to the files."""
        if script := self._launch.script:
            self.add(f"script/{script.name}", script.text)
        return command_of(self._launch, self._spool)

    def after_setup(self, command: Sequence[str]) -> list[str]:
        """Wrap the job's command so that its pool's setup script runs first."""
        setup = command and self._launch.setup
        return ["bash", "-c", _AFTER_SETUP, self.add("setup", f"{setup}\n"), *command] if setup else list(command)

    def entry(self, wrapper: Sequence[str] = ()) -> list[str]:
        """Return the prefix for commands that come in by the exec endpoint.

        It runs the pool's setup, whose output must not mix with the command's.
        """
        if not (setup := self._launch.setup):
            return list(wrapper)
        quietly = _AFTER_SETUP.replace('. "$0"', '. "$0" </dev/null >&2')
        return ["bash", "-c", quietly, self.add("setup", f"{setup}\n"), *wrapper]

    def environment(self) -> dict[str, str]:
        """Return the variables that go on top of the node's own."""
        given = self._launch.environment.items()
        kept = {name: value for name, value in given if name not in _SERVER_ONLY}
        if kept.get("PATH") == DEFAULT_PATH:
            del kept["PATH"]
        return kept | {"ROTA_SPOOL": self._spool.path}

    def finish(self, spec: Spec) -> dict[str, bytes]:
        """Return all the files, with the spec, an empty log and an empty status."""
        own = {"spec": encode(spec), "log": b"", "status": encode_status(Status())}
        return self.files | {self._spool.file(name): data for name, data in own.items()}


class GangSpool(RemoteSpool):
    """The spool of one pod or cloud machine, which the attempt has to itself.

    Every node has a supervisor. The one of rank 0 runs the job, and the others only run its steps.
    """

    def __init__(self, launch: Launch, rank: int, addresses: Sequence[str], secret: str) -> None:
        super().__init__(launch, Spool(SPOOL))
        self._rank, self._addresses, self._secret = rank, addresses, secret
        self._cards = 0
        self._names, self._slots = [share.node for share in launch.shares], launch.shares[rank].slots
        variables = slurm_variables(launch, self._names, rank, range(len(self._slots)))
        self._slurm, self._for_srun = split_slurm_variables(launch, variables)

    def gang_environment(self, cards: int) -> dict[str, str]:
        """Return `environment` with the variables that describe the gang. `cards` counts the node's NVIDIA GPUs."""
        plain = not self._launch.request.is_slurm_job
        variables = rendezvous(self._names, MASTER_PORT, len(self._slots), self._rank, self._addresses[0], plain=plain)
        self._cards = cards
        if cards:  # the node has only its own, and srun divides them by this variable
            variables[VENDOR.visible_variable] = ",".join(map(str, range(cards)))
        return variables | {"ROTA_SLOTS": ",".join(self._slots)} | self.environment() | self._slurm

    def spec(self, environment: dict[str, str]) -> Spec:
        """Return this node's spec, with the Slurm-named commands on its PATH."""
        command = self.command()
        environment = environment | with_commands(Path(ZIPAPP), environment, is_login_shell(command))
        spec = build_spec(self._launch, self._on_each_node(self.after_setup(command)), environment, local=False)
        spec = replace(
            spec,
            nodes=self._nodes(),
            entry=self.entry(),
            slurm_variables=self._for_srun,
            rank=self._rank,
            secret=self._secret,
            needs_gpu=bool(self._cards),
        )
        if self._rank:
            return replace(spec, command=[], files=None, time=None, early_signal=None, attachment="none")
        return replace(spec, files=spec.files and spec.files.expanded(environment))

    def finish(self, spec: Spec) -> dict[str, bytes]:
        folder = commands_folder(Path(ZIPAPP))
        commands = {f"{folder}/{name}": shim(name, PYTHON, ZIPAPP) for name in COMMANDS}
        return super().finish(spec) | commands | {f"{folder}/{PROFILE}": login_profile(folder)}

    def _on_each_node(self, command: list[str]) -> list[str]:
        """Wrap a plain command so that it starts on every node. A Slurm script starts its own steps."""
        request, count = self._launch.request, len(self._names)
        if count == 1 or request.sizing or not command:
            return command
        layout = [f"--nodes={count}", f"--ntasks={count}", "--overlap", "--kill-on-bad-exit"]
        return ["srun", *([] if request.is_slurm_job else [PLAIN_STEP]), *layout, "--", *command]

    def _nodes(self) -> list[Node]:
        return [
            Node(
                share.node,
                whole_cores(share.millicpus),
                list(range(len(share.slots))),
                (address, STEPS_PORT) if len(self._addresses) > 1 else None,
            )
            for share, address in zip(self._launch.shares, self._addresses, strict=True)
        ]
