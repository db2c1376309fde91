"""The promises of docs/internals/architecture.md, each as a function from the evidence to its violations."""

import hashlib
import math
from collections import Counter, defaultdict
from datetime import datetime

from tests.faults.evidence import CANNOT_SAVE, CPU_PRICE, GPU_PRICE, VOLUME_LINES, object_key

_CREDIT = 1_000_000
_OVERHEAD = 600  # seconds, of starting and stopping on a crowded machine. The clock's least step is an hour.


def no_acknowledged_run_is_lost(evidence):
    for order in evidence.orders.values():
        for run_id in set(order.ids):
            if evidence.runs.get(run_id, {}).get("name") != order.name:
                yield f"{order.name} was acknowledged as run {run_id}, which is gone"
    tasks = defaultdict(list)
    for run in _jobs(evidence):
        tasks[run["array_id"]].append(run["array_index"])
    for run in evidence.runs.values():
        wanted = list(range(1, evidence.orders[run["name"]].tasks + 1))
        if run["array"] and run["state"] != "cancelled" and sorted(tasks[run["id"]]) != wanted:
            yield f"array {run['id']} has the tasks {tasks[run['id']]}"


def a_retried_submit_makes_no_second_run(evidence):
    for order in evidence.orders.values():
        if len(set(order.ids)) > 1:
            yield f"{order.name} was acknowledged as each of {order.ids}"
    for run in evidence.runs.values():
        if _submitted_as(run) not in evidence.orders[run["name"]].ids and not _was_withdrawn(run, evidence):
            yield f"run {run['id']} is a second {run['name']}"


def nothing_runs_twice_unasked(evidence):
    starts = Counter(entry.label for entry in evidence.diary if entry.event == "start")
    on_record = {label for run in _jobs(evidence) for label in _started(run)}
    for label, times in starts.items():
        if times > 1:
            yield f"attempt {label} ran {times} times"
        if label not in on_record:
            yield f"attempt {label} ran, and is not on record"
    for run in _jobs(evidence):
        ran = [label for label, each in _started(run).items() if label in starts and each["cause"] != "lost"]
        if len(ran) > (1 + len(_asks(evidence, "requeue", run))) * (1 + evidence.orders[run["name"]].retries):
            yield f"run {run['id']} ran {len(ran)} times"


def acknowledged_cancels_and_requeues_hold(evidence):
    for run in _jobs(evidence):
        cancels, requeues = _asks(evidence, "cancel", run), _asks(evidence, "requeue", run)
        for answer in (ask.answer for ask in cancels if ask.answer and ask.run == run["id"] and not requeues):
            if len(run["attempts"]) > len(answer["attempts"]):
                yield f"run {run['id']} had another attempt after it was cancelled"
        for answer in (ask.answer for ask in requeues if ask.answer and ask.answer["state"] == "stopping"):
            if len(run["attempts"]) <= len(answer["attempts"]) and not cancels:
                yield f"run {run['id']} had no other attempt after it was requeued"


def work_outlives_the_server_and_every_outage(evidence):
    """An attempt is lost only with its supervisor, and a run ends only as it would have or as it was asked to."""
    ended = _entries(evidence, "end")
    for run in _jobs(evidence):
        for label, attempt in _started(run).items():
            if attempt["cause"] == "lost" and f"{run['id']}.{attempt['number']}" not in evidence.orphaned:
                yield f"attempt {label} was given up: {attempt['reason']}"
            if attempt["state"] == "completed" and label not in ended:
                yield f"attempt {label} is completed, and never got to its end"
        if run["ended_at"] and not _has_a_fair_end(run, evidence):
            yield f"run {run['id']} is {run['state']}: {run['reason']}"
    for run_id, log in evidence.logs.items():
        # One that is told to stop does not wait for a full disk, and says so.
        if log.count(f"output of {run_id}.") != 1 and "output was lost" not in evidence.runs[run_id]["reason"]:
            yield f"run {run_id} has the log {log!r}"


def no_slot_is_shared(evidence):
    for entry in _entries(evidence, "clash").values():
        yield f"attempt {entry.label} started while another's processes had {entry.detail}"
    for slots in evidence.holdings:
        if len(set(slots)) < len(slots):
            yield f"these were shown as held at once: {slots}"


def limits_and_dependencies_are_kept(evidence):
    """By the order of the diary's lines, so no clock comes into it."""
    most_gpus, ended = {each.name: each.most_gpus for each in evidence.people}, _entries(evidence, "end")
    running, done = {}, set()
    for entry in (each for each in evidence.diary if each.run in evidence.runs):
        run = evidence.runs[entry.run]
        order = evidence.orders[run["name"]]
        if entry.event == "end":
            running.pop(entry.label, None)
            done.add(_submitted_as(run))
        elif entry.event == "start":
            together = [order, *running.values()]
            if (most := most_gpus[order.user]) and sum(o.gpus for o in together if o.user == order.user) > most:
                yield f"attempt {entry.label} took {order.user} past {most} GPUs"
            if order.at_once and together.count(order) > order.at_once:
                yield f"attempt {entry.label} took its array past {order.at_once} tasks at once"
            if order.after and order.after not in done:
                yield f"attempt {entry.label} started before run {order.after} had ended"
            if entry.label in ended:  # of the others, it is not known how long they ran
                running[entry.label] = order


def each_attempt_is_charged_for_its_time(evidence):
    starts, ends = _entries(evidence, "start"), _entries(evidence, "end")
    for run in _jobs(evidence):
        spans = {label: _seconds(attempt, run) for label, attempt in _started(run).items()}
        charged = sum(max(spans[label] - each["held_up_seconds"], 0) for label, each in _started(run).items())
        due = (run["gpus"] * GPU_PRICE + run["cpus"] * CPU_PRICE) * charged / 3600
        if run["ended_at"] and abs(run["cost"] - due) * _CREDIT > len(spans):
            yield f"run {run['id']} cost {run['cost']}, and not {due:.6f}"
        # A cluster's jobs are timed partly by the server's wall clock.
        for label, seconds in spans.items() if run["pool"] == "local" else ():
            worked = ends[label].uptime - starts[label].uptime if label in ends else 0
            if not min(worked - 0.02, run["time"] or math.inf) <= seconds < worked + _OVERHEAD:
                yield f"attempt {label} worked for {worked:.2f} seconds, and was charged for {seconds:.2f}"


def the_ledger_is_exact(evidence):
    """To the millionth of a credit."""
    costs = Counter()
    for run in _jobs(evidence):
        costs[run["user"]] += _millionths(run["cost"])
    for person in evidence.people:
        if (used := _millionths(evidence.usage.get(person.name, 0))) != costs[person.name]:
            yield f"{person.name}'s runs cost {costs[person.name]} millionths, and the ledger has {used}"
        balance = evidence.credits[person.name]
        if balance["held"]:
            yield f"{balance['payer']} still holds {balance['held']}"
        sharers = [each for each in evidence.people if evidence.credits[each.name]["payer"] == balance["payer"]]
        left = person.granted and person.granted * _CREDIT - sum(costs[each.name] for each in sharers)
        if left is not None and not 0 <= left == _millionths(balance["available"]):
            yield f"{balance['payer']} has {balance['available']} credits, and should have {left / _CREDIT}"


def jobs_run_as_their_owners(evidence):
    uids = {person.name: person.uid for person in evidence.people}
    for entry in _entries(evidence, "start").values():
        if (run := evidence.runs.get(entry.run)) and int(entry.detail) != uids[evidence.orders[run["name"]].user]:
            yield f"attempt {entry.label} ran as uid {entry.detail}"


def every_run_has_a_reason_and_an_end(evidence):
    for run in evidence.runs.values():
        if not all({run["reason"], *evidence.reasons.get(run["id"], ())}):
            yield f"run {run['id']} was shown with no reason"
        if not run["ended_at"]:
            yield f"run {run['id']} is still {run['state']}: {run['reason']}"
        elif not all(attempt["cause"] and attempt["reason"] for attempt in run["attempts"]):
            yield f"an attempt of run {run['id']} has no cause"


def bucket_writes_arrive_before_the_end(evidence):
    for entry in _entries(evidence, "saved").values():
        written = "".join(f"{number}\n" for number in range(entry.run, 30001)).encode()
        key = entry.run in evidence.runs and object_key(evidence.runs[entry.run], entry.turn)
        if evidence.objects.get(key) != hashlib.sha256(written).hexdigest():
            yield f"what attempt {entry.label} wrote is {'damaged' if key in evidence.objects else 'missing'}"
    for key, in_time in evidence.stored_in_time.items():
        if not in_time:
            yield f"{key} was not in the bucket when its job was completed"


def a_completed_job_has_its_bytes_in_its_volume(evidence):
    numbers = "".join(f"{number}\n" for number in range(1, VOLUME_LINES + 1))
    for run in (each for each in _jobs(evidence) if evidence.orders[each["name"]].volume):
        for label in (label for label, attempt in _started(run).items() if attempt["state"] == "completed"):
            if evidence.volume_files.get(label) != hashlib.sha256(f"{label}\n{numbers}".encode()).hexdigest():
                yield f"what attempt {label} wrote is {'wrong' if label in evidence.volume_files else 'missing'}"


def an_accident_costs_nobody_else(evidence):
    for run in _jobs(evidence):
        if any(attempt["cause"] == "disk_full" for attempt in run["attempts"]):
            yield f"run {run['id']} was blamed for the disk"
    for accident in evidence.accidents:
        yield from (f"after its {accident.kind} accident, of run {accident.run}: {harm}" for harm in accident.harm)
        run = evidence.accident_runs.get(accident.run, {"state": "gone", "ended_at": None})
        if not run["ended_at"] or (accident.kind in ("status", "record") and run["state"] != "failed"):
            yield f"after its {accident.kind} accident, run {accident.run} is {run['state']}"


def a_job_sees_only_what_is_its_own(evidence):
    for entry in _entries(evidence, "odd").values():
        yield f"attempt {entry.label} found {entry.detail} that it should not have"


def nothing_is_left_over(evidence):
    yield from evidence.leftovers


def the_server_meets_no_error_of_its_own(evidence):
    yield from evidence.surprises
    for mark in ("Traceback", "\nrota: "):
        if mark in evidence.server_log:
            yield f"its log has: {evidence.server_log[evidence.server_log.index(mark) :][:4000]}"


CHECKS = (
    no_acknowledged_run_is_lost,
    a_retried_submit_makes_no_second_run,
    nothing_runs_twice_unasked,
    acknowledged_cancels_and_requeues_hold,
    work_outlives_the_server_and_every_outage,
    no_slot_is_shared,
    limits_and_dependencies_are_kept,
    each_attempt_is_charged_for_its_time,
    the_ledger_is_exact,
    jobs_run_as_their_owners,
    every_run_has_a_reason_and_an_end,
    bucket_writes_arrive_before_the_end,
    a_completed_job_has_its_bytes_in_its_volume,
    an_accident_costs_nobody_else,
    a_job_sees_only_what_is_its_own,
    nothing_is_left_over,
    the_server_meets_no_error_of_its_own,
)


def violations(evidence):
    return [f"{check.__name__.replace('_', ' ')}: {found}" for check in CHECKS for found in check(evidence)]


def _jobs(evidence):
    """An array is there as its tasks."""
    return [run for run in evidence.runs.values() if not run["array"]]


def _started(run):
    """Its attempts that did, by the labels that they have in the diary."""
    attempts = (attempt for attempt in run["attempts"] if attempt["started_at"])
    return {f"{run['id']}.{turn}": attempt for turn, attempt in enumerate(attempts, 1)}


def _entries(evidence, event):
    return {entry.label: entry for entry in evidence.diary if entry.event == event}


def _asks(evidence, verb, run):
    return [ask for ask in evidence.asks if ask.verb == verb and ask.run in (run["id"], run["array_id"])]


def _submitted_as(run):
    return run["array_id"] or run["id"]


def _was_withdrawn(run, evidence):
    """Its submit was refused for want of a database, so it was cancelled before it could start."""
    submitted = evidence.runs.get(_submitted_as(run), run)
    return "never accepted" in submitted["reason"] and not _started(run)


def _has_a_fair_end(run, evidence):
    order = evidence.orders[run["name"]]
    if run["state"] == "cancelled":
        unacknowledged = _submitted_as(run) not in order.ids
        return unacknowledged or _asks(evidence, "cancel", run) or (order.after and "dependency" in run["reason"])
    if run["state"] == "failed" and order.bucket:  # the store was down, or its cache had no room
        return run["exit_code"] == CANNOT_SAVE or run["attempts"][-1]["cause"] == "launch_failed"
    return run["state"] == order.fate and (order.fate != "failed" or run["exit_code"] == 1)


def _seconds(attempt, run):
    """Return how long an attempt lasted. One that is lost counts no longer than its run's time limit."""
    if not attempt["ended_at"]:
        return 0
    span = datetime.fromisoformat(attempt["ended_at"]) - datetime.fromisoformat(attempt["started_at"])
    most = run["time"] if attempt["cause"] in ("lost", "unknown") and run["time"] else math.inf
    return min(max(span.total_seconds(), 0), most)


def _millionths(amount):
    return round(amount * _CREDIT)
