"""The container of a job that has an image, which the machine's Docker makes.

As on the server's machine, the container only sleeps, and the supervisor moves the job into it. That takes root, so
such a machine is used as root throughout.
"""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rota.engines.protocol import DEFAULT_PATH, Launch, Rejected
from rota.engines.remote.connection import HelperConnection, Ran, last_words
from rota.engines.zipapp import commands_folder, for_image
from rota.model.storage.registries import docker_config
from rota.node.pods import TOP, ZIPAPP
from rota.node.spool import Bind, Container, Spec
from rota.slurm_syntax.shims import COMMANDS

_FOLDER = f"{TOP}/container"
_OF_THE_MACHINE = ("/proc", "/sys", "/etc/hosts", "/etc/resolv.conf", TOP)
_OF_THE_DAEMON = ("HOME", "HOSTNAME", "TERM")
_PULLING = 75  # an exit status

# Describes the container, or says why there is none. A new machine's daemon may still be starting.
_START = """\
set -e
export DOCKER_CONFIG="$PWD"
command -v docker >/dev/null || { echo "its machine-image has no Docker" >&2; exit 1; }
for _ in $(seq 300); do docker version >/dev/null 2>&1 && break; sleep 1; done
docker rm --force rota >/dev/null 2>&1 || true
docker pull --quiet "$image" >/dev/null
if [ -d /dev/infiniband ]; then set -- "$@" --device=/dev/infiniband; fi
docker run --detach --name rota "$@" --entrypoint sleep "$image" 2147483647 >/dev/null
pid=$(docker inspect --format '{{.State.Pid}}' rota)
mounts=$(stat -Lc %i "/proc/$pid/ns/mnt") || { echo "it stopped at once. An image needs a sleep" >&2; exit 1; }
shell=/bin/sh
if [ -e "/proc/$pid/root/bin/bash" ]; then shell=/bin/bash; fi
variables=$(docker inspect --format '{{json .Config.Env}}' rota)
printf '{"pid": %s, "mounts": %s, "shell": "%s", "variables": %s}' "$pid" "$mounts" "$shell" "$variables"
"""
# Runs that once, apart from the connection, since a pull can take long. Then waits a while for its result.
_WAIT = f"""\
cd {_FOLDER}
if mkdir begun 2>/dev/null; then
    setsid -f sh -c 'sh start >out 2>err; echo $? >next; mv next status' </dev/null >/dev/null 2>&1
fi
for _ in $(seq 100); do
    if [ -e status ]; then rm -f config.json; cat out; cat err >&2; exit "$(cat status)"; fi
    sleep 0.2
done
exit {_PULLING}
"""


@dataclass(frozen=True, slots=True)
class Sandbox:
    """A running container."""

    pid: int
    mounts: int  # the number of its mount namespace
    shell: str
    variables: list[str]  # the image's

    @property
    def environment(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self.variables)
        own = {"HOME": "/root", "USER": "root", "LOGNAME": "root", "SHELL": self.shell}
        return {"PATH": DEFAULT_PATH} | {name: value for name, _, value in pairs if name not in _OF_THE_DAEMON} | own


async def start(connection: HelperConnection, launch: Launch) -> Sandbox:
    """Pull the launch's image and start its container. It may be repeated. Raises Rejected with Docker's words."""
    image, shape = (launch.grant.image or "").removeprefix("docker://"), launch.grant.shape
    options = ["--cap-drop=ALL", "--network=none", "--no-healthcheck", "--user=0:0", f"--shm-size={shape.memory}"]
    if shape.gpus.count:
        options += ["--gpus=all", "--env=NVIDIA_DRIVER_CAPABILITIES=all"]
    files = {f"{_FOLDER}/start": f"image={shlex.quote(image)}\nset -- {shlex.join(options)}\n{_START}".encode()}
    if login := launch.image_login:
        files[f"{_FOLDER}/config.json"] = json.dumps(docker_config(login)).encode()
    await connection.put(files, [_FOLDER])
    while True:
        ran: Ran = await connection.call(
            Ran, "run", command=["sh", "-s"], stdin=_WAIT, unset="", variables={}, seconds=60
        )
        if ran.status != _PULLING:
            break
    try:
        return TypeAdapter(Sandbox).validate_json(ran.stdout)
    except ValidationError:
        raise Rejected(f"Its image {image} cannot be run: {last_words(ran.stderr).rstrip('.')}.") from None


def contained(spec: Spec, sandbox: Sandbox) -> Spec:
    """Add the container to a spec. The job sees Rota's folder, and shares the machine's network."""
    binds = [*(Bind(path, path) for path in _OF_THE_MACHINE), *spec.binds]
    return replace(spec, container=Container(sandbox.pid, sandbox.mounts, "", ""), binds=binds)


def with_images_python(files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files with Slurm-named commands that use the image's Python, since the machine's is not there."""
    paths = (f"{commands_folder(Path(ZIPAPP))}/{name}" for name in COMMANDS)
    return files | {path: for_image(files[path]) for path in paths}
