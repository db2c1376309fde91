"""Supervisors with no server: steps over two nodes, on loopback, and the time limit with its warning."""

import asyncio
import json
import os
import signal
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest

from rota.engines import spools, zipapp
from rota.engines.local.launcher import Launcher
from rota.engines.protocol import Signal, TimeLimit
from rota.node.channel import encode, proof
from rota.node.spool import EarlySignal, Node, Spec, Spool
from rota.node.steps.table import MAX_STEPS
from tests.support.batch import AWAIT, waiter
from tests.support.lab import alive, until

SECRET = "shared by the two"
TRAPS = f"""
    trap 'echo script' USR1
    srun -N1 {waiter("a", first='trap "echo task" USR1')} 2> /dev/null &
    until wait; do :; done
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()


class Pair:
    """The two supervisors of one attempt: on n1, with 2 CPUs and 2 GPUs, and on n2, with 4 CPUs and 2 GPUs."""

    def __init__(self, folder):
        self.folder = folder
        self.nodes = [Node("n1", 2, [0, 1], free_address()), Node("n2", 4, [2, 3], free_address())]
        self.spools = [Spool(str(folder / node.name)) for node in self.nodes]

    def start(self, script, **changes):
        program = zipapp.build(self.folder)
        launcher = Launcher(program, [])
        for rank in (1, 0):
            spool, gpus = self.spools[rank], ",".join(map(str, self.nodes[rank].gpus))
            environment = {"SLURM_JOB_ID": "7", "ROTA_SPOOL": spool.path, "CUDA_VISIBLE_DEVICES": gpus}
            environment |= zipapp.with_commands(program, {"PATH": os.defpath}, login=False)
            spec = Spec("7.1", [], str(self.folder), environment, grace=1, nodes=self.nodes, rank=rank, secret=SECRET)
            os.mkdir(spool.path)
            spool.prepare(spec if rank else replace(spec, command=["bash", "-c", f"{AWAIT}\n{script}"], **changes))
            launcher.launch(spool)
            self.ask(rank, op="follow")
        launcher.close()

    def ask(self, rank, **request):
        asyncio.run(spools.ask(self.spools[rank], **request))

    def send(self, message):
        asyncio.run(spools.send(self.spools[0], message))

    @contextmanager
    def step_server(self):
        """Yield a function that sends requests as srun does, on one connection. It returns None once that closes."""

        def ask(**request):
            with suppress(ConnectionError):
                connection.sendall(encode(request))
                return json.loads(replies.readline() or "null")

        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            with self.spools[0].address("steps") as address:
                connection.connect(address)
            replies.readline()
            yield ask

    def pid(self, name):
        until((self.folder / name).exists)
        return int((self.folder / name).read_text())

    def lines(self):
        return (self.folder / "n1" / "log").read_text().splitlines()

    def outcome(self):
        return until(lambda: (status := self.spools[0].status()).cause and status)

    def run(self, script):
        self.start(script)
        assert self.outcome().exit_code == 0, self.lines()
        return self.lines()


@pytest.fixture
def pair(tmp_path):
    yield (pair := Pair(tmp_path))
    for rank, spool in enumerate(pair.spools):
        pair.ask(rank, op="stop")
        pid = spool.status().pid
        until(lambda pid=pid: not alive(pid))


def test_a_step_spans_nodes(pair):
    show = "sh -c 'echo $SLURMD_NODENAME $(basename $ROTA_SPOOL) $SLURM_NODEID $SLURM_LOCALID $CUDA_VISIBLE_DEVICES'"
    script = f"""
        srun -l -n4 --gpus-per-task=1 {show} | sort
        echo both | srun cat
        srun -n6 printenv SLURM_STEP_NODELIST SLURM_STEP_TASKS_PER_NODE | sort -u
        srun -l -n3 -m cyclic printenv SLURMD_NODENAME | sort | xargs
    """
    assert pair.run(script) == [
        *("0: n1 n1 0 0 0", "1: n1 n1 0 1 1", "2: n2 n2 1 0 2", "3: n2 n2 1 1 3"),
        *("both", "both", "2,4", "n[1-2]", "0: n1 1: n2 2: n1"),
    ]
    assert [(step.tasks, step.cpus) for step in pair.outcome().steps] == [(4, 6), (2, 6), (6, 6), (3, 6)]


def test_a_step_can_choose_its_node_and_be_started_from_any(pair):
    node = "printenv SLURMD_NODENAME"
    script = f"srun -w n2 {node}; srun -x n1 {node}; srun -N1 -c4 {node}; srun -w n2 srun -w n1 --overlap {node}"
    assert pair.run(script) == ["n2", "n2", "n2", "n1"]


def test_a_failure_on_one_node_can_end_the_tasks_on_another(pair):
    task = "sh -c '[ $SLURMD_NODENAME = n2 ] && exit 3; sleep 600'"
    assert pair.run(f"srun -K {task} 2> /dev/null; echo $?") == ["3"]


def test_a_step_ends_everywhere_when_its_srun_dies(pair):
    pair.start(f"srun {waiter('a')} & echo $! > srun; await go")
    tasks = pair.pid("a.0"), pair.pid("a.1")
    os.kill(pair.pid("srun"), signal.SIGKILL)
    until(lambda: not any(map(alive, tasks)))


def test_a_step_ends_when_one_of_its_nodes_does(pair):
    pair.start(f"srun {waiter('a')}")
    pair.pid("a.0"), pair.pid("a.1")
    pair.ask(1, op="stop")
    assert pair.outcome().exit_code == 143
    assert "srun: error: n2: lost touch with its tasks, so StepId=7.0 ends" in pair.lines()


def test_the_port_wants_the_secret_and_then_allows_only_steps(pair):
    def converse(secret, *requests):
        with socket.create_connection(pair.nodes[0].address) as connection, connection.makefile("rb") as replies:
            answers = []
            for request in ({"proof": proof(secret, json.loads(replies.readline())["challenge"])}, *requests):
                connection.sendall(encode(request))
                answers.append(json.loads(replies.readline()).get("error"))
            return answers

    pair.start("await go")
    assert converse("a guess") == ["That is not this job's secret"]
    need = {"name": "x", "tasks": 1, "nodes": [0], "node_count": 1}
    bad = [{"op": "limit", "seconds": None}, {"op": "stop"}, [], {"op": "finish", "exit_code": "x", "signal": None}]
    bad += [{"op": "reserve", "need": need | change} for change in ({"nodes": [2]}, {"tasks": 0.5}, {"nodes": None})]
    welcome, *refusals, granted = converse(SECRET, *bad, {"op": "reserve", "need": need})
    assert (welcome, granted, [each.partition(":")[0] for each in refusals]) == (None, None, ["bad request"] * len(bad))
    (pair.folder / "go").touch()
    assert (pair.outcome().cause, pair.outcome().exit_code) == ("exited", 0)


@pytest.mark.parametrize(("target", "heard"), [("batch", ["script"]), ("steps", ["task"]), ("all", ["script", "task"])])
def test_a_signal_reaches_its_target_once_and_nothing_else(pair, target, heard):
    pair.start(TRAPS)
    pair.pid("a.0")
    pair.send(Signal(signal.SIGUSR1, target))
    until(lambda: len(pair.lines()) == len(heard))
    (pair.folder / "go").touch()
    pair.outcome()
    assert sorted(pair.lines()) == heard


def test_the_warning_and_the_end_move_with_the_time_limit(pair):
    pair.start(TRAPS, time=3600, early_signal=EarlySignal(signal.SIGUSR1, 600, "steps"))
    pair.pid("a.0")
    for warnings in (1, 2):
        limit = time.time() - pair.spools[0].status().started_at + 601
        pair.send(TimeLimit(limit))
        until(lambda count=warnings: pair.lines() == ["task"] * count)
        assert time.time() >= pair.spools[0].status().started_at + limit - 600.1
    pair.send(TimeLimit(0.1))
    assert (pair.outcome().cause, pair.lines()) == ("timeout", ["task", "task"])


def test_a_lifted_limit_no_longer_ends_the_job(pair):
    pair.start("await go", time=3600)
    limit = time.time() - pair.spools[0].status().started_at + 2
    for seconds in (limit, None):
        pair.send(TimeLimit(seconds))
    until(lambda: time.time() > pair.spools[0].status().started_at + limit + 0.2)
    (pair.folder / "go").touch()
    assert pair.outcome().cause == "exited"


def test_no_step_starts_once_the_script_has_exited(pair):
    pair.start(f"exec {waiter('a')}")
    script = pair.pid("a.")
    with pair.step_server() as ask:
        os.kill(script, signal.SIGTERM)  # after which its supervisor lingers, in case this is a shutdown
        until(lambda: not os.path.exists(f"/proc/{script}"))
        assert ask(op="launch") in (None, {"error": "Job/step already completing or completed"})
    assert pair.outcome().exit_code == 143


def test_a_step_beyond_the_most_that_a_job_may_have_waits_its_turn(pair):
    pair.start("await go; srun -N1 echo ran")
    need = {"name": "x", "tasks": 1, "nodes": [0], "node_count": 1, "owns_cpus": True}
    with ExitStack() as others:
        for _ in range(MAX_STEPS):
            others.enter_context(pair.step_server())(op="reserve", need=need)
        (pair.folder / "go").touch()
        assert "temporarily disabled, retrying" in until(pair.lines)[0]
    assert (pair.outcome().exit_code, pair.lines()[-1]) == (0, "ran")


def test_a_killed_stepd_takes_its_steps_processes_with_it(pair):
    task = waiter("a", first="setsid sleep 600 & echo $! > worker; echo $PPID > stepd")
    pair.start(f"srun -N1 {task}; echo $$ > ended; await go")
    processes = pair.pid("a.0"), pair.pid("worker")
    os.kill(pair.pid("stepd"), signal.SIGKILL)
    until((pair.folder / "ended").exists)
    assert not any(map(alive, processes))


@pytest.mark.parametrize("options", ["", "-t 0:01"], ids=["signal", "limit"])
def test_a_step_can_be_ended_while_nobody_takes_its_output(pair, options):
    task = waiter("a", first="head -c 100000 /dev/zero; (yes &)")
    pair.start(f"srun -N1 {options} {task} | {{ await go; wc -c; }}")
    task = pair.pid("a.0")
    if not options:
        pair.send(Signal(signal.SIGUSR1, "steps"))
    until(lambda: not os.path.exists(f"/proc/{task}"))
    (pair.folder / "go").touch()
    pair.outcome()
    assert 65536 < int(pair.lines()[-1]) < 20 << 20
