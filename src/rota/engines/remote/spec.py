"""Turns a launch into a spool for a node that is not the server's machine.

What each node of an attempt is told of the others, where it has its nodes or pods to itself.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rota.engines.protocol import DEFAULT_PATH, Launch
from rota.engines.spec import early_signal_of, files_of, limits_of
from rota.model.units import whole_cores
from rota.node.channel import encode
from rota.node.pods import MASTER_PORT, STEPS_PORT
from rota.node.rendezvous import rendezvous
from rota.node.spool import Node, Spec, Spool, Status, encode_status
from rota.slurm_syntax.options import PLAIN_STEP


def on_each_node(launch: Launch, command: list[str]) -> list[str]:
    """Wrap a plain command so that it starts on every node. A Slurm script starts its own steps."""
    if (count := len(launch.shares)) == 1 or launch.request.sizing or not command:
        return command
    layout = [f"--nodes={count}", f"--ntasks={count}", "--overlap", "--kill-on-bad-exit"]
    return ["srun", *([] if launch.request.is_slurm_job else [PLAIN_STEP]), *layout, "--", *command]


def gang_variables(launch: Launch, rank: int, master: str, cards: int) -> dict[str, str]:
    share, nodes = launch.shares[rank], [each.node for each in launch.shares]
    variables = rendezvous(nodes, MASTER_PORT, len(share.slots), rank, master, plain=not launch.request.is_slurm_job)
    if cards:  # it has only its own, and srun divides them by this
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(cards)))
    return variables | {"ROTA_SLOTS": ",".join(share.slots)}


def gang_nodes(launch: Launch, addresses: Sequence[str]) -> list[Node]:
    return [
        Node(
            share.node,
            whole_cores(share.millicpus),
            list(range(len(share.slots))),
            (address, STEPS_PORT) if len(addresses) > 1 else None,
        )
        for share, address in zip(launch.shares, addresses, strict=True)
    ]


# True only of the server's machine.
_LEFT_BEHIND = ("HOME", "USER", "LOGNAME", "HOSTNAME", "ROTA_HOME", "CUDA_VISIBLE_DEVICES")

# `source activate` would take the job's words for its own arguments.
_AFTER_SETUP = (
    'rota_job=("$@"); set --; . "$0" || { rota_status=$?; echo "rota: The setup of its pool failed." >&2; '
    'exit $rota_status; }; exec "${rota_job[@]}"'
)


class RemoteSpool:
    """Gathers the files, by their paths on the node."""

    def __init__(self, launch: Launch, spool: Spool) -> None:
        self._launch, self._spool = launch, spool
        self.files: dict[str, bytes] = {}

    def add(self, name: str, text: str) -> str:
        self.files[self._spool.file(name)] = os.fsencode(text)
        return self._spool.file(name)

    def command(self) -> list[str]:
        script, words = self._launch.script, self._launch.request.command
        return [*script.interpreter, self.add(f"script/{script.name}", script.text), *words] if script else list(words)

    def after_setup(self, command: Sequence[str]) -> list[str]:
        setup = command and self._launch.setup
        return ["bash", "-c", _AFTER_SETUP, self.add("setup", f"{setup}\n"), *command] if setup else list(command)

    def entry(self, wrapper: Sequence[str] = ()) -> list[str]:
        """For a command that comes in by the entrance. What the setup prints must not mix with what that does."""
        if not (setup := self._launch.setup):
            return list(wrapper)
        quietly = _AFTER_SETUP.replace('. "$0"', '. "$0" </dev/null >&2')
        return ["bash", "-c", quietly, self.add("setup", f"{setup}\n"), *wrapper]

    def environment(self) -> dict[str, str]:
        """What goes on top of the node's own."""
        given = self._launch.environment.items()
        kept = {name: value for name, value in given if name not in _LEFT_BEHIND}
        if kept.get("PATH") == DEFAULT_PATH:
            del kept["PATH"]
        return kept | {"ROTA_SPOOL": self._spool.path}

    def finish(self, command: list[str], environment: Mapping[str, str], **differences: Any) -> dict[str, bytes]:
        """`differences` are fields of the spec."""
        launch, request = self._launch, self._launch.request
        spec = Spec(
            name=str(launch.attempt),
            command=command,
            folder=request.folder,
            environment=dict(environment),
            umask=request.umask,
            limits=limits_of(launch, local=False),
            attachment=request.attachment,
            window=list(request.window),
            time=launch.grant.time,
            grace=launch.grace,
            files=files_of(launch),
            early_signal=early_signal_of(launch),
        )
        own = {"spec": encode(replace(spec, **differences)), "log": b"", "status": encode_status(Status())}
        return self.files | {self._spool.file(name): data for name, data in own.items()}
