"""Runs the test of a pool, and makes its report."""

import platform
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypedDict

import rota
from rota.client.pool_test import verdicts
from rota.client.pool_test.jobs import Job, Jobs, poll, pool_known_as
from rota.client.pool_test.verdicts import Verdict, failed, unproved
from rota.client.transport import Transport
from rota.model.errors import Refused
from rota.model.words import format_money
from rota.wire.pools import NodeView, OfferView, PoolView, SlotView

_MOST_GPUS = 8
_WAIT, _WAIT_FOR_CLOUD = 45, 900  # seconds, for a job to start
_WAIT_FOR_MORE = 5  # for each further GPU's job, which the user's limits may hold back
_SETTLE = 20  # for a driver to notice a process's end, or for an output to come back


class Finding(TypedDict):
    name: str
    status: str  # ok, unproved or error
    detail: str


class Report(TypedDict):
    """The result of a test. It has no token, variable, path or output of anyone's."""

    passed: bool  # nothing failed, and something was proved
    checks: list[Finding]
    engine: str
    shared: bool
    gpus: list[str]  # the models
    versions: dict[str, str | None]
    doctor: list[dict[str, str]]  # the name and status of each check of `rota doctor`
    runs: list[int]
    seconds: int


class PoolTest:
    def __init__(self, transport: Transport, pool: str | None = None, wait: float | None = None) -> None:
        """Prepare to test a pool or a partition, by default the first pool. A job may take `wait` seconds to start."""
        self._transport = transport
        pools: dict[str, PoolView] = {each["name"]: each for each in transport.get("/pools")}
        asked = next(iter(pools)) if pool is None else pool
        self.pool = pools[asked if asked in pools else pool_known_as(transport, asked)]
        self._wait = (_WAIT_FOR_CLOUD if self.pool["rents"] else _WAIT) if wait is None else wait
        self._jobs = Jobs(transport, asked, self._wait)
        self._submitted: list[Job] = []
        offers: list[OfferView] = transport.get("/offers", pool=self.pool["name"]) if self.pool["rents"] else []
        usable = [each for each in offers if not each["spot"]]
        self._offer = min(usable, key=lambda each: (not each["gpus"], each["price"]), default=None)

    @property
    def rental(self) -> str | None:
        """A sentence on the machine that the test would rent, if it would rent one."""
        if not self.pool["rents"]:
            return None
        offer = self._offer
        price = f", such as {offer['type']} at {format_money(offer['price'])} credits an hour" if offer else ""
        return f"This rents one machine in pool {self.pool['name']} for some minutes{price}."

    def run(self, may_rent: bool, tell: Callable[[str], object] = lambda _: None) -> Report:
        """Run the jobs and clear them away, however that ends. `tell` is given a sentence at each step."""
        if self.rental and not may_rent:
            raise Refused(f"{self.rental} Nothing was rented. To allow it, add --yes, or in the SDK rent=True.")
        began, server, doctor = time.monotonic(), self._transport.get("/server"), self._transport.get("/doctor")
        in_force = {each["name"] for each in doctor if each["status"] == "ok" and self.pool["engine"] == "local"}
        slots = self._slots()
        try:
            checks = [
                Finding(name=name, status=verdict.status.value, detail=verdict.detail)
                for name, verdict in self._verdicts(slots, in_force, tell)
            ]
        finally:
            self._jobs.clear_away()
        cuda = next((job.said["cuda"]["version"] for job in self._submitted if "cuda" in job.said), None)
        statuses = {each["status"] for each in checks}
        return Report(
            passed="ok" in statuses and "error" not in statuses,
            checks=checks,
            engine=self.pool["engine"],
            shared=server["shared"],
            gpus=sorted({f"{slot['model']}{' (simulated)' if slot['simulated'] else ''}" for slot in slots}),
            versions={
                "client": rota.__version__,
                "client_python": platform.python_version(),
                "client_system": platform.platform(),
                "server": server["version"],
                "cuda": cuda,
            },
            doctor=[{"name": each["name"], "status": each["status"]} for each in doctor],
            runs=[job.run["id"] for job in self._submitted if job.run],
            seconds=round(time.monotonic() - began),
        )

    def _verdicts(
        self, slots: list[SlotView], in_force: set[str], tell: Callable[[str], object]
    ) -> Iterator[tuple[str, Verdict]]:
        tell(f"Testing pool {self.pool['name']} with small jobs named {self._jobs.name}: first its GPUs.")
        fault = self._driver_fault()
        holders = self._hold_cards([] if fault else slots)
        on_cards = unproved("The driver is failing.") if fault else self._why_no_cuda(slots, holders)
        cuda = fault or on_cards or verdicts.cuda(holders, len(slots))  # before the cancel, which hides a hang
        cancel = self._cancel(holders)
        if self.pool["rents"]:
            (writer,), bystander = holders, None
        else:
            tell("Now its limits and its storage.")
            writer, bystander = self._finish(self._jobs.overstay()), self._finish(self._jobs.overreach())

        yield "CUDA", cuda
        yield "Own GPUs", on_cards or verdicts.own_cards(holders, bystander)
        tried = [*holders, *filter(None, [bystander])]
        yield "Other GPUs", on_cards or verdicts.other_cards(tried, len(slots), "GPU access" in in_force)
        yield "Cancel", cancel
        has_output = writer if "outputs" in writer.said else holders[0]
        yield "Outputs", verdicts.outputs(has_output, self._came_back(has_output))
        if bystander:
            yield "Workspace", verdicts.workspace(writer, bystander)
            yield "Time limit", verdicts.time_limit(writer)
            yield "Memory limit", verdicts.memory(bystander, self.pool["engine"] != "slurm")
            yield "CPU limit", verdicts.cores(bystander, "CPUs" in in_force)
        else:
            for name in ("Workspace", "Time limit", "Memory limit", "CPU limit"):
                yield name, unproved("It would take another rented machine.")

    def _driver_fault(self) -> Verdict | None:
        """Return an error if a failing driver leaves the pool no GPU to try."""
        nodes = self._nodes()
        if any(not slot["trouble"] for node in nodes for slot in node["slots"]):
            return None
        return next((failed(" ".join(node["notes"])) for node in nodes if node["state"] == "error"), None)

    def _hold_cards(self, slots: list[SlotView]) -> list[Job]:
        """Start a job on each free GPU, or one job if there is none, and return once they have tried CUDA."""
        free = [slot for slot in slots if not (slot["run"] or slot["trouble"])] or slots[:1]
        wanted: list[str | None] = [f"{slot['profile']}:1" if slot["profile"] else "1" for slot in free[:_MOST_GPUS]]
        if self.pool["rents"] or not wanted:
            wanted = ["1" if self._offer and self._offer["gpus"] else None]
        holders = [self._jobs.hold_card(gpus) for gpus in wanted]
        self._submitted += holders
        self._jobs.await_start(holders[0])
        for earlier, job in pairwise(holders):
            self._jobs.await_start(job, _WAIT_FOR_MORE if earlier.started else 0)
        holders = [job for job in holders if job.started] or holders[:1]
        for job in holders:
            self._jobs.await_report(job, "cuda")
        return holders

    def _why_no_cuda(self, slots: list[SlotView], holders: list[Job]) -> Verdict | None:
        if not (slots or (self._offer and self._offer["gpus"])):
            return unproved("The pool has no GPUs.")
        if any(slot["simulated"] for slot in slots) or any(job.said.get("simulated") for job in holders):
            return unproved("The pool's GPUs are simulated, so there is no CUDA to try.")
        return None if holders[0].started else verdicts.no_report(holders[0], "cuda")

    def _cancel(self, holders: list[Job]) -> Verdict:
        if lack := verdicts.no_report(holders[0], "outputs"):
            return lack
        ids = {job.run["id"] for job in holders if job.run}
        held = {uuid for job in holders if job.run for uuid in job.run["slots"]}
        for step in (self._jobs.cancel, self._jobs.await_end):
            for job in holders:
                step(job)

        def still_taken() -> list[SlotView]:
            slots = (slot for slot in self._slots() if slot["uuid"] in held)
            return [slot for slot in slots if slot["run"] in ids or slot["trouble"]]

        return verdicts.cancel(holders, [] if poll(lambda: not still_taken(), _SETTLE) else still_taken())

    def _finish(self, job: Job) -> Job:
        self._submitted.append(job)
        self._jobs.await_start(job)
        self._jobs.await_end(job)
        return job

    def _came_back(self, job: Job) -> bool:
        if not (run := job.run) or job.said.get("outputs") != "written":
            return False
        return poll(lambda: self._jobs.has_output(run), _SETTLE)

    def _nodes(self) -> list[NodeView]:
        return [node for node in self._transport.get("/nodes") if node["pool"] == self.pool["name"]]

    def _slots(self) -> list[SlotView]:
        return [slot for node in self._nodes() for slot in node["slots"]]
