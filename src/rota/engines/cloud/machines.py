"""One cloud machine, and the files that it is sent before its supervisor starts."""

import asyncio
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rota.engines.cloud import containers, watchdog
from rota.engines.cloud.containers import Sandbox
from rota.engines.cloud.messages import Address
from rota.engines.cloud.providers import Provider
from rota.engines.protocol import DEFAULT_PATH, Launch, Rejected, Unreachable
from rota.engines.remote import mirrors
from rota.engines.remote.connection import SHELL, HelperConnection, Ran, last_words
from rota.engines.remote.spec import GangSpool, without_login
from rota.engines.spec import binds_of, bucket_plan, with_buckets_placed
from rota.model.storage import workspaces
from rota.model.storage.mounts import MountKind, of_kind
from rota.node.buckets.plans import PLAN
from rota.node.channel import encode
from rota.node.pods import BUCKETS, OUTPUTS, PYTHON, RCLONE, SCRATCH, SPOOL, TOP, ZIPAPP
from rota.node.remote.cloud import DONE, LEASE, NEWS
from rota.node.remote.supervisor import INBOX
from rota.node.spool import Spool
from rota.node.supervisor.uploads import ARCHIVE

SHIPPED = f"{TOP}/run/folder"

_OF_THE_LOGIN = ("SSH_", "XDG_", "DBUS_", "SHLVL", "OLDPWD")  # the login ends long before the job does

REMOTE = Spool(SPOOL)

_SSH_OPTIONS = (
    "BatchMode=yes",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "StrictHostKeyChecking=accept-new",
    "LogLevel=ERROR",
    "ConnectTimeout=10",
    "ServerAliveInterval=10",
)
_AS_ROOT = 'if [ "$(id -u)" = 0 ]; then exec sh -es; else exec sudo -n sh -es; fi'
_ROOTS_SHELL = 'if [ "$(id -u)" = 0 ]; then exec {0}; else exec sudo -nH {0}; fi'.format(shlex.join(SHELL))
_BEGIN = f"import sys; sys.path.insert(0, {ZIPAPP!r}); from rota.node.remote.cloud import main; main()"

# These two do what matters of SkyPilot's setup commands, which go with its runtime. Every step may fail, since an image
# need not have systemd or apt. An upgrade could replace the driver under a job, and Jupyter would hold a job's port.
_SYSTEM_SETUP = """\
umask 022
echo 'APT::Periodic::Enable "0";' >/etc/apt/apt.conf.d/99rota
timeout 30 systemctl stop apt-daily.timer apt-daily-upgrade.timer apt-daily-upgrade.service
systemctl stop --no-block jupyter.service jupyterhub.service
systemctl set-property --runtime "user-$uid.slice" TasksMax=infinity
loginctl enable-linger "$uid"
"""
# Prints the folder to put first on PATH, where a login has no `python`. Ubuntu's own takes no packages from pip.
_USER_PYTHON = f"""\
command -v python >/dev/null && exit
for bin in ~/sky-user-env/bin ~/miniconda3/bin /opt/conda/bin; do
    [ -x "$bin/python" ] && echo "$bin" && exit
done
bin={TOP}/venv/bin
python3 -m venv --without-pip --system-site-packages {TOP}/venv >&2 || exit
cat >$bin/pip <<END
#!/bin/sh
$bin/python -c 'import pip' 2>/dev/null || $bin/python -m ensurepip >&2
exec $bin/python -m pip "\\$@"
END
chmod +x $bin/pip && echo $bin
"""


class Machine:
    """A cloud machine, reached by ssh with the pool's key.

    Its calls raise Unreachable. A job's owner is root there, so no answer is trusted.
    """

    def __init__(self, name: str, address: Address, key: Path, copy: Spool, as_root: bool = False) -> None:
        self.name, self.address, self._copy = name, address, copy
        self._shell = ["sh", "-c", shlex.quote(_ROOTS_SHELL)] if as_root else SHELL
        self._key = os.path.relpath(key, copy.path)  # ssh would read a % in the server's own path
        self._connection: HelperConnection | None = None
        self._connecting = asyncio.Lock()

    @property
    def connected(self) -> bool:
        return bool(self._connection and not self._connection.lost)

    async def connection(self) -> HelperConnection:
        async with self._connecting:
            if not (self._connection and self.connected):
                self._connection = await self._connect()
            return self._connection

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    async def stage(
        self,
        launch: Launch,
        rank: int,
        addresses: Sequence[str],
        secret: str,
        zipapp: Path,
        boot: str,
        provider: Provider,
    ) -> None:
        """Send the machine its spool and programs.

        It may be repeated. Raises Rejected if the machine cannot be made to halt itself, or to run the image.
        """
        connection = await self.connection()
        said = await self._run("sh", "-c", 'echo "$(id -u):$(id -g)"; env -0')
        owner, _, variables = said.stdout.partition("\n")
        login = dict(each.split("=", 1) for each in variables.split("\0") if "=" in each)
        hosts = [f"{address} {share.node}" for address, share in zip(addresses, launch.shares, strict=True)]
        await self._prepare(owner, hosts, boot, provider)
        if sandbox := await containers.start(connection, launch) if launch.grant.image else None:
            login = sandbox.environment
        elif python := (await self._run("sh", "-s", stdin=_USER_PYTHON)).stdout.strip():
            login["PATH"] = f"{python}:{login.get('PATH', DEFAULT_PATH)}"
        files = files_for(launch, rank, login, addresses, secret, sandbox)
        await connection.put(files, sorted({*map(os.path.dirname, files), REMOTE.file(INBOX), NEWS}), 0o700)
        surroundings: dict[str, str] = await connection.call(dict[str, str], "surroundings", folder=TOP)
        await connection.call(None, "link", target=surroundings.get("python", ""), path=PYTHON)
        await connection.upload(zipapp, ZIPAPP)
        if launch.buckets and launch.rclone:
            await connection.upload(Path(launch.rclone), RCLONE)
            await self._run("chmod", "+x", RCLONE)
        if launch.upload:
            await connection.upload(launch.upload, REMOTE.file(ARCHIVE))

    async def begin(self) -> None:
        """Start the supervisor, unless that has been done. If it has died, its results are gathered."""
        if (ran := await self._run(PYTHON, "-ISc", _BEGIN)).status:
            raise Unreachable(f"its supervisor could not be started: {last_words(ran.stderr)}")

    async def lease(self, seconds: float) -> None:
        """Let the machine run for that many seconds more before its watchdog halts it."""
        await (await self.connection()).put({LEASE: b"%d" % seconds})

    async def post(self, request: object) -> str:
        return await mirrors.post(await self.connection(), REMOTE, request)

    async def is_done(self) -> bool:
        return await (await self.connection()).read(DONE, most=0) is not None

    async def news(self, seconds: float) -> None:
        """Wait until the supervisor's status changes, or for that many seconds."""
        await (await self.connection()).call_unqueued(list[str], "take", folder=NEWS, seconds=seconds)

    async def _prepare(self, owner: str, hosts: Sequence[str], boot: str, provider: Provider) -> None:
        """Make Rota's folder, add the peers to /etc/hosts, set the system up, and ensure that the watchdog runs.

        No work starts where the watchdog is not seen to run, whether or not the boot started it.
        """
        running = f"! flock -n {watchdog.LOCK} true"
        script = f"""\
            mkdir -p {TOP}; chown {shlex.quote(owner)} {TOP}
            printf '%s\\n' {shlex.join(hosts)} >>/etc/hosts || true
            uid={shlex.quote(owner.partition(":")[0])}
            (
                {_SYSTEM_SETUP}{provider.setup}
            ) </dev/null >/dev/null 2>&1 || true
            for _ in $(seq 20); do
                if {running}; then exit; fi
                {boot}
                sleep 0.5
            done
            echo "its watchdog does not run" >&2; exit 1
        """
        if (ran := await self._run("sh", "-c", _AS_ROOT, stdin=script)).status:
            raise Rejected(f"Its machine could not be set up: {last_words(ran.stderr)}.")

    async def _run(self, *command: str, stdin: str = "") -> Ran:
        connection = await self.connection()
        return await connection.call(Ran, "run", command=command, stdin=stdin, unset="", variables={}, seconds=60)

    async def _connect(self) -> HelperConnection:
        """Connect by ssh. The host key is trusted when it is new, and must then stay the same at any address."""
        address = self.address
        options = (*_SSH_OPTIONS, f"HostKeyAlias={self.name}", "UserKnownHostsFile=known_hosts")
        ssh = ["ssh", "-TF", os.devnull, "-i", self._key, *(f"-o{each}" for each in options), f"-p{address.port}"]
        command = [*ssh, "-l", address.user, "--", address.host, *self._shell]
        try:
            connection = await HelperConnection.start(
                partial(asyncio.create_subprocess_exec, *command, cwd=self._copy.path, start_new_session=True)
            )
        except OSError as error:
            raise Unreachable(f"ssh could not be started: {error}") from error
        if not await connection.open(None, ""):
            raise Unreachable(last_words(connection.stderr) or "no answer came")
        return connection


def for_cloud_machine(launch: Launch, mounts_buckets: bool) -> Launch:
    """Return the launch with the folder and mounts that it can have on a cloud machine.

    It has no workspace unless that is a bucket, since one that ended with its machine would lose work unnoticed.
    """
    moved = launch.moved_to(SHIPPED if launch.upload else OUTPUTS)
    mounts = tuple(of_kind(MountKind.BUCKET, launch.mounts)) if mounts_buckets else ()
    unset = [name for target, name in workspaces.VARIABLES.items() if target not in (each.target for each in mounts)]
    environment = {name: value for name, value in moved.environment.items() if name not in unset}
    return replace(moved, mounts=mounts, buckets=launch.buckets if mounts else (), environment=environment)


def files_for(
    launch: Launch,
    rank: int,
    login: Mapping[str, str],
    addresses: Sequence[str],
    secret: str,
    sandbox: Sandbox | None = None,
) -> dict[str, bytes]:
    """Return the files by their paths on the machine. `login` is the environment that the machine gives a login."""
    remote = GangSpool(without_login(launch) if sandbox else launch, rank, addresses, secret)
    environment = {
        **{name: value for name, value in login.items() if not name.startswith(_OF_THE_LOGIN)},
        **remote.gang_environment(launch.grant.shape.gpus.count),
        workspaces.VARIABLES[workspaces.OUTPUTS]: OUTPUTS,
        workspaces.VARIABLES[workspaces.SCRATCH]: SCRATCH,
    }
    plan = bucket_plan(launch, BUCKETS, [RCLONE, "rclone"], kept=True)
    spec = replace(remote.spec(environment), binds=binds_of(with_buckets_placed(launch, plan)))
    if sandbox:
        files = containers.with_images_python(remote.finish(containers.contained(spec, sandbox)))
    else:
        files = remote.finish(spec)
    if launch.buckets:
        files[f"{SPOOL}/{PLAN}"] = encode(plan)
    return files
