"""The jobs of a pool's test: their scripts, and how they are submitted, followed and cleared away."""

import json
import os
import re
import shlex
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rota
from rota.client import artifacts, calls
from rota.client.files import Files, Place
from rota.client.transport import Transport
from rota.model.errors import NotAllowed, Refused, RotaError
from rota.model.units import MIB
from rota.wire.runs import RunView

MEMORY_LIMIT, MEMORY_TRIED = 512 * MIB, 768 * MIB
TIME_LIMIT = 5
PATIENCE = 180  # seconds for a job that has started to report, or to end

_SHORT_WAIT = 5  # for a start, once the pool has been found busy
_POLL_EVERY = 0.25
_CUDA_TEST = Path(rota.__file__).parent / "node/gpus/nvidia/cuda_test.py"

# A job reports in lines of `rota-test JSON`.
_PREAMBLE = """#!/bin/sh
say() { echo "rota-test {\\"$1\\": \\"$2\\"}"; }
python=$(command -v python3 || command -v python) || say python missing
say simulated "$ROTA_SIMULATED_GPUS"
"""
_WRITE = """
echo "$name" > "$ROTA_OUTPUTS/$name" && say outputs written || say outputs refused
"""
_WRITE_WORKSPACE = """
if [ -z "$ROTA_WORKSPACE" ]; then say workspace missing
elif echo "$name" > "$ROTA_WORKSPACE/.$name"; then say workspace written
else say workspace refused; fi
"""
_READ_WORKSPACE = """
[ "$(cat "$ROTA_WORKSPACE/.$name")" = "$name" ] && say workspace kept || say workspace lost
rm -f "$ROTA_WORKSPACE/.$name"
"""
_TRY_CORES = """
import contextlib, json, os
before = os.sched_getaffinity(0)
with contextlib.suppress(OSError):
    os.sched_setaffinity(0, range(os.cpu_count()))
after = os.sched_getaffinity(0)
print("rota-test", json.dumps({"cores": len(after), "widened": after != before, "all_cores": os.cpu_count()}))
"""
_TRY_MEMORY = f"""
import time
print('rota-test {{"memory": "tried"}}', flush=True)
kept = b"x" * {MEMORY_TRIED}
time.sleep(15)  # a limit that is polled takes a moment
"""


def _python(program: str, *arguments: object) -> str:
    return f'\n"$python" -c {shlex.join([program, *map(str, arguments)])}\n'


def _try_cuda(hold: int) -> str:
    program = _CUDA_TEST.read_text(encoding="utf-8")
    return _python(program, "unmasked", "--unmasked") + _python(program, "cuda", "--hold", hold)


@dataclass
class Job:
    """A job of the test, as it was last seen."""

    run: RunView | None = None
    refusal: str = ""  # why there is no run
    said: dict[str, Any] = field(default_factory=dict)

    @property
    def started(self) -> bool:
        return bool(self.run and (self.run["started_at"] or self.run["ended_at"]))

    @property
    def ended(self) -> bool:
        return bool(self.run and self.run["ended_at"])


class Jobs:
    """Submits and follows the jobs of one test. Each has a time limit, so none outlasts a client that is killed."""

    def __init__(self, transport: Transport, pool: str, wait: float) -> None:
        self._transport, self._pool, self._wait = transport, pool, wait
        self.name = f"doctor-test-{os.urandom(4).hex()}"  # of every job, and of the file that they write
        self._context = _context(transport)

    def hold_card(self, gpus: str | None) -> Job:
        """Submit a job that writes an output, tries CUDA, and keeps its card until it is cancelled."""
        return self._submit(_WRITE + _try_cuda(PATIENCE), gpus=gpus, memory="2G", time=f"{2 * PATIENCE}s")

    def overstay(self) -> Job:
        """Submit a job that writes an output and a file in the workspace, and then passes its time limit."""
        return self._submit(f"{_WRITE}{_WRITE_WORKSPACE}sleep {PATIENCE // 2}\n", time=f"{TIME_LIMIT}s")

    def overreach(self) -> Job:
        """Submit a job with no GPU that reads the workspace, and then tries to take cards, cores and memory."""
        script = _READ_WORKSPACE + _try_cuda(0) + _python(_TRY_CORES) + _python(_TRY_MEMORY)
        return self._submit(script, time=f"{PATIENCE}s")

    def await_start(self, job: Job, most: float | None = None) -> None:
        """Wait for a job to start, and cancel it if it does not."""
        self._follow(job, lambda: job.started, self._wait if most is None else min(most, self._wait))
        if job.run and not job.started:
            self._wait = min(self._wait, _SHORT_WAIT) if most is None else self._wait
            self._cancel(job.run)

    def await_report(self, job: Job, key: str) -> None:
        if job.started:
            self._follow(job, lambda: key in job.said or "python" in job.said or job.ended, PATIENCE)

    def await_end(self, job: Job) -> None:
        if job.started:
            self._follow(job, lambda: job.ended, PATIENCE)

    def cancel(self, job: Job) -> None:
        if job.run and job.started:
            self._cancel(job.run)

    def has_output(self, run: RunView) -> bool:
        """Return whether a run's output file comes back as it was written."""
        with suppress(RotaError):
            return b"".join(artifacts.read(self._transport, str(run["id"]), self.name)) == f"{self.name}\n".encode()
        return False

    def clear_away(self) -> None:
        """Cancel the jobs and remove their files. They are found by name, since a submit may have been cut short."""
        self._transport.close()  # an interrupted call may have left half a reply
        runs = calls.search(self._transport, names=[self.name], utc_offset=0)
        for run in (run for run in runs if not run["ended_at"]):
            self._cancel(run)
        for run in runs:
            calls.wait(self._transport, run["id"], PATIENCE / len(runs))
            with suppress(RotaError):
                artifacts.remove(self._transport, str(run["id"]))
        with suppress(RotaError), closing(Files(self._transport.address)) as files:
            files.remove(Place.require(f"workspace:.{self.name}"))

    def _submit(self, script: str, **options: object) -> Job:
        content = b64encode(f"{_PREAMBLE}name={self.name}\n{script}".encode()).decode()
        body = {"key": calls.new_key(), "name": self.name, "pool": self._pool, "cpus": 1, "memory": MEMORY_LIMIT // MIB}
        body |= self._context | {"script": {"path": "stdin", "content": content}, "command": []} | options
        try:
            return Job(calls.submit(self._transport, "/runs", body)["run"])
        except (Refused, NotAllowed) as refusal:
            return Job(refusal=str(refusal).splitlines()[0])

    def _cancel(self, run: RunView) -> None:
        with suppress(Refused):
            self._transport.post(calls.run_path(run["id"], "/cancel"), repeatable=True)

    def _follow(self, job: Job, is_done: Callable[[], bool], seconds: float) -> None:
        def look() -> bool:
            if not job.run:
                return True
            job.run = self._transport.get(calls.run_path(job.run["id"]))
            if job.run and job.started:
                log = b"".join(calls.logs(self._transport, job.run["id"], follow=False))
                for line in re.findall(rb"^rota-test (\{.*\})\r?\n", log, re.M):
                    job.said |= json.loads(line)
            return is_done()

        poll(look, seconds)


def pool_known_as(transport: Transport, name: str) -> str:
    """Return the pool that has this alias or partition, or raise NotFound."""
    body = _context(transport) | {"pool": name, "command": ["true"], "time": f"{TIME_LIMIT}s"}
    return str(transport.post("/runs/rehearse", body)["pool"])


def _context(transport: Transport) -> dict[str, object]:
    """Return the submitter's context with no folder, so that jobs start in their owner's home and upload nothing."""
    return {key: value for key, value in calls.context(transport).items() if key not in ("folder", "shipment")}


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Call `is_done` until it is true or the time is up, and return its last answer."""
    deadline = time.monotonic() + seconds
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(_POLL_EVERY)
    return done
