"""What the server relies on, checked against every engine."""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import AsyncExitStack
from fractions import Fraction

import pytest

from rota.engines import exec_client, zipapp
from rota.engines.base import account_of
from rota.engines.local.engine import LocalEngine
from rota.engines.local.launcher import Launcher
from rota.engines.local.settings import Settings
from rota.engines.protocol import Launch, Notice, Rejected, Report, Resize, Signal
from rota.engines.registry import make_engine
from rota.model.nodes import Shape, Share
from rota.model.pools import Pool
from rota.model.requests import Grant, Request
from rota.model.runs import AttemptId, Cause
from rota.node.spool import Spec, Spool
from tests.support.kubernetes_cluster import PYTHON
from tests.support.lab import remove_cgroups, until
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.slurm_cluster import SlurmCluster
from tests.support.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.not_quick]

ATTEMPT = AttemptId(1000, 1)


class EngineHarness:
    """Drives one engine as the server would, and keeps its latest report of each attempt."""

    def __init__(self, make, folder, uid=None, image=None):
        self._make, self.folder, self._account = make, folder, account_of(uid or os.geteuid())
        self.reports, self._image = {}, image

    async def open(self):
        self.engine = self._make()
        await self.engine.open()
        self.reports = {report.attempt: report for report in await self.engine.attempts()}
        self._listener = asyncio.create_task(self._listen())

    async def close(self):
        self._listener.cancel()
        await self.engine.close()

    async def _listen(self):
        async for event in self.engine.events():
            if isinstance(event, Report):
                self.reports[event.attempt] = event

    async def start(self, script, time=None):
        shape, node = Shape(1000, 256 << 20), (await self.engine.inventory()).nodes[0]
        shares = () if self.engine.abilities.places_work else (Share(node.name, shape.millicpus, shape.memory),)
        request = Request("test", ("sh", "-c", script), str(self.folder))
        grant, environment = (
            Grant("test", shape, time, Fraction(0), image=self._image),
            {"PATH": os.defpath, "GIVEN": "yes"},
        )
        await self.engine.start(Launch(ATTEMPT, self._account, request, grant, shares, environment, None, "t", 1))

    async def outcome(self):
        return await eventually(lambda: ATTEMPT in self.reports and self.reports[ATTEMPT].outcome)

    async def log(self, offset=0, follow=False):
        return b"".join([chunk.data async for chunk in self.engine.output(ATTEMPT, offset, follow)])

    async def ready(self):
        await eventually((self.folder / "ready").exists)
        await eventually(lambda: ATTEMPT in self.reports and self.reports[ATTEMPT].started_at)


@pytest.fixture(scope="module")
def slurm_24_11(public_root):
    with SlurmCluster(public_root / "contract-24.11", nodes=1, release="24.11") as slurm:
        assert slurm("sinfo", "--version").stdout.split()[1].startswith("24.11.")
        yield slurm


def slurm_harness(request, monkeypatch):
    over_ssh = request.param == "slurm-over-ssh"
    slurm = request.getfixturevalue("slurm_24_11" if request.param == "slurm-24.11" else "slurm")
    folder = request.getfixturevalue("public_path")
    uid = request.getfixturevalue("unix_users")["alice"].pw_uid if over_ssh else os.geteuid()
    options = {"poll": "3s", "folder": str(folder / "work/rota"), **({"host": "cluster"} if over_ssh else {})}
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    monkeypatch.setenv("PATH", f"{slurm.commands_from_outside()}:{os.environ['PATH']}")
    (folder / "work").mkdir()
    os.chown(folder / "work", uid, -1)
    pool = Pool("test", engine="slurm", options=options, added_by=uid)
    return EngineHarness(lambda: make_engine(folder, pool), folder / "work", uid)


def kubernetes_harness(request, folder):
    options = {"kubeconfig": str(request.getfixturevalue("kubernetes").kubeconfig), "shared": str(folder)}
    return EngineHarness(
        lambda: make_engine(folder, Pool("test", engine="kubernetes", options=options)), folder, image=PYTHON
    )


@pytest.fixture(params=["local", "slow", "slurm", "slurm-24.11", "slurm-over-ssh", "kubernetes"])
async def harness(request, tmp_path, monkeypatch):
    async with AsyncExitStack() as stack:
        stack.callback(remove_cgroups, tmp_path)
        if request.param == "local":
            harness = EngineHarness(lambda: LocalEngine(tmp_path, Settings(simulated_cards=())), tmp_path)
        elif request.param == "slow":
            cluster = await stack.enter_async_context(Cluster(tmp_path / "cluster"))
            harness = EngineHarness(lambda: SlowEngine(cluster), tmp_path)
        elif request.param == "kubernetes":
            harness = kubernetes_harness(request, tmp_path)
        else:
            harness = slurm_harness(request, monkeypatch)
        await harness.open()
        stack.push_async_callback(harness.close)
        yield harness


async def test_work_runs_with_its_environment_and_reports_its_true_status(harness):
    await harness.start("echo $GIVEN; cat $ROTA_TOKEN_FILE; exit 255")
    outcome = await harness.outcome()
    assert (outcome.cause, outcome.exit_code) == (Cause.EXITED, 255)
    assert (await harness.log(), await harness.log(offset=2), await harness.engine.output_size(ATTEMPT)) == (
        b"yes\nt",
        b"s\nt",
        5,
    )


ECHO = """
import socket, threading
def echo(listener):
    while True:
        with listener.accept()[0] as connection:
            connection.sendall(b"hello\\n")
            while data := connection.recv(65536):
                connection.sendall(data)
port, path = socket.create_server(("127.0.0.1", 0)), socket.create_server("echo.sock", family=socket.AF_UNIX)
for each in port, path:
    threading.Thread(target=echo, args=[each]).start()
print(port.getsockname()[1], flush=True)
"""


# Without ssh, the test's login is outside the cluster's network.
@pytest.mark.parametrize("harness", ["local", "slurm-over-ssh", "kubernetes"], indirect=True)
async def test_its_exec_endpoint_runs_commands_and_reaches_its_own_listeners(harness):
    async def execute(*words, **more):
        return await exec_client.execute(await harness.engine.enter(ATTEMPT), exec_client.Command(words, **more))

    await harness.start("touch ready; sleep 600")
    await harness.ready()
    bulk = os.urandom(3 << 20)

    async def feed():
        await piped.write(bulk)
        await piped.write(b"")

    piped = await execute("sh", "-c", "cat; echo $GIVEN $MORE >&2; exit 7", variables={"MORE": "too"})
    feeding, chunks = asyncio.create_task(feed()), [chunk async for chunk in piped.output()]
    await feeding
    said = [b"".join(chunk.data for chunk in chunks if chunk.stderr == stderr) for stderr in (False, True)]
    assert (said[0] == bulk, said[1], piped.exit) == (True, b"yes too\n", (7, None))

    server = await execute("python3", "-c", ECHO, window=Resize(24, 80))
    screen, seen = server.output(), b""
    while b"\n" not in seen:
        seen += (await anext(screen)).data
    port = int(seen)
    for target in (port, "echo.sock"):
        reader, writer = await exec_client.connect(await harness.engine.enter(ATTEMPT), target)
        writer.write(bulk)
        writer.write_eof()
        assert await reader.read() == b"hello\n" + bulk
        writer.close()
    with socket.create_server(("127.0.0.1", 0)) as foreign, pytest.raises(exec_client.NotListening):
        await exec_client.connect(await harness.engine.enter(ATTEMPT), foreign.getsockname()[1])

    await harness.engine.send(ATTEMPT, Notice("Mind the time."))
    assert (await anext(screen)).data == b"\r\nrota: Mind the time.\r\n"
    await harness.engine.stop(ATTEMPT)
    assert ([chunk async for chunk in screen], server.exit) == ([], (143, signal.SIGTERM))
    await harness.outcome()
    with pytest.raises(Rejected):
        await harness.engine.enter(ATTEMPT)


async def test_start_is_idempotent_while_it_runs_after_a_restart_and_after_its_end(harness):
    script = "echo >> starts; touch ready; until [ -e go ]; do sleep 0.05; done"
    await harness.start(script)
    await harness.start(script)
    await harness.ready()
    await harness.close()
    await harness.open()
    assert harness.reports[ATTEMPT].started_at
    await harness.start(script)
    (harness.folder / "go").touch()
    assert (await harness.outcome()).exit_code == 0
    await harness.start(script)
    assert [report.outcome.exit_code for report in await harness.engine.attempts()] == [0]
    assert (harness.folder / "starts").read_text() == "\n"


async def test_stop_ends_even_work_that_ignores_it(harness):
    await harness.start("trap '' TERM; touch ready; exec sleep 600")
    await harness.ready()
    await harness.engine.stop(ATTEMPT)
    outcome = await harness.outcome()
    assert (outcome.cause, outcome.signal) == (Cause.STOPPED, signal.SIGKILL)


async def test_stopping_what_it_never_had_gives_an_outcome(harness):
    await harness.engine.stop(ATTEMPT)
    assert (await harness.outcome()).cause is Cause.STOPPED


async def test_the_time_limit_is_the_engines_to_keep(harness):
    await harness.start("exec sleep 600", time=1)
    assert (await harness.outcome()).cause is Cause.TIMEOUT


async def test_a_signal_reaches_the_work_and_a_follower_sees_it_to_the_end(harness):
    await harness.start("exec 2>/dev/null; trap 'echo caught; exit' USR1; touch ready; while :; do sleep 0.05; done")
    await harness.ready()
    follower = asyncio.create_task(harness.log(follow=True))
    await harness.engine.send(ATTEMPT, Signal(signal.SIGUSR1))
    assert await follower == b"caught\n"


async def test_release_forgets_only_an_ended_attempt_and_keeps_its_log(harness):
    await harness.start("echo kept; touch ready; until [ -e go ]; do sleep 0.05; done")
    await harness.ready()
    await harness.engine.release(ATTEMPT)
    assert len(await harness.engine.attempts()) == 1
    (harness.folder / "go").touch()
    await harness.outcome()
    for _ in range(2):
        await harness.engine.release(ATTEMPT)
    assert (await harness.engine.attempts(), await harness.log()) == ([], b"kept\n")


@pytest.mark.skipif("ROTA_TEST_OLD_PYTHON" not in os.environ, reason="needs ROTA_TEST_OLD_PYTHON, a Python 3.8")
def test_the_supervisor_runs_on_python_3_8(tmp_path):
    python = os.environ["ROTA_TEST_OLD_PYTHON"]
    assert subprocess.check_output([python, "-V"], text=True).startswith("Python 3.8")
    spool = Spool(str(tmp_path))
    spool.prepare(Spec("old", ["/bin/sh", "-c", "echo hello; exit 3"], "/", {}, memory=1 << 30, attachment="terminal"))
    launcher = Launcher(zipapp.build(tmp_path), [], python)
    launcher.launch(spool)
    launcher.close()
    until(lambda: spool.status().cause)
    assert (spool.status().exit_code, (tmp_path / "log").read_bytes()) == (3, b"hello\r\n")
