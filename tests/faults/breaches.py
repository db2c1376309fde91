"""Ways to alter a clean round's evidence into what a broken server would have left, each with what must be said."""

from copy import deepcopy
from dataclasses import replace

from tests.faults import checks
from tests.faults.evidence import Accident, Ask, Entry

BREACHES = []


class Forgery:
    """A copy of the evidence, and one job in it that ran to its end at its first attempt."""

    def __init__(self, evidence):
        self.evidence = evidence = deepcopy(evidence)
        self.run = next(filter(_is_plain, evidence.runs.values()))
        self.id, self.order, self.attempt = self.run["id"], evidence.orders[self.run["name"]], self.run["attempts"][0]
        evidence.asks.clear()
        evidence.orphaned.clear()
        self.order.retries, self.order.bucket, self.order.after = 0, False, None

    def write(self, event, turn=1, detail="-"):
        self.evidence.diary.append(Entry(event, self.id, turn, 0, detail))

    def run_again(self):
        self.run["attempts"].append(self.attempt | {"number": 2})
        self.write("start", turn=2)


def _is_plain(run):
    return run["state"] == "completed" and len(run["attempts"]) == 1 and not run["array_id"]


def breach(check, words):
    return lambda forge: BREACHES.append((check, words, forge))


@breach(checks.no_acknowledged_run_is_lost, "which is gone")
def _(it):
    del it.evidence.runs[it.id]


@breach(checks.no_acknowledged_run_is_lost, "has the tasks []")
def _(it):
    it.run["array"], it.order.tasks = "1-2", 2


@breach(checks.a_retried_submit_makes_no_second_run, "as each of")
def _(it):
    it.order.ids.append(1)


@breach(checks.a_retried_submit_makes_no_second_run, "run 1 is a second")
def _(it):
    it.evidence.runs[1] = it.run | {"id": 1}


@breach(checks.nothing_runs_twice_unasked, ".1 ran 2 times")
def _(it):
    it.write("start")


@breach(checks.nothing_runs_twice_unasked, "not on record")
def _(it):
    it.write("start", turn=2)


@breach(checks.nothing_runs_twice_unasked, "run {id} ran 2 times")
def _(it):
    it.run_again()


@breach(checks.acknowledged_cancels_and_requeues_hold, "after it was cancelled")
def _(it):
    it.evidence.asks.append(Ask("cancel", it.id, deepcopy(it.run)))
    it.run_again()


@breach(checks.acknowledged_cancels_and_requeues_hold, "after it was requeued")
def _(it):
    it.evidence.asks.append(Ask("requeue", it.id, it.run | {"state": "stopping"}))


@breach(checks.work_outlives_the_server_and_every_outage, "attempt {id}.1 was given up")
def _(it):
    it.attempt["cause"] = "lost"


@breach(checks.work_outlives_the_server_and_every_outage, "never got to its end")
def _(it):
    it.evidence.diary = [entry for entry in it.evidence.diary if entry.run != it.id]


@breach(checks.work_outlives_the_server_and_every_outage, "run {id} is cancelled")
def _(it):
    it.run["state"] = "cancelled"


@breach(checks.work_outlives_the_server_and_every_outage, "has the log ''")
def _(it):
    it.evidence.logs[it.id], it.run["reason"] = "", "Exited with status 0."


@breach(checks.no_slot_is_shared, "another's processes had GPU-1")
def _(it):
    it.write("clash", detail="GPU-1")


@breach(checks.no_slot_is_shared, "held at once")
def _(it):
    it.evidence.holdings.add(("GPU-1", "GPU-1"))


@breach(checks.limits_and_dependencies_are_kept, "past 1 GPUs")
def _(it):
    it.evidence.people, it.order.gpus = [replace(each, most_gpus=1) for each in it.evidence.people], 2


@breach(checks.limits_and_dependencies_are_kept, "past 1 tasks at once")
def _(it):
    it.order.at_once = 1
    it.write("start")
    it.write("start", turn=2)


@breach(checks.limits_and_dependencies_are_kept, "before run {id} had ended")
def _(it):
    it.order.after = it.id


@breach(checks.each_attempt_is_charged_for_its_time, "run {id} cost")
def _(it):
    it.run["cost"] *= 2


@breach(checks.each_attempt_is_charged_for_its_time, "attempt {id}.1 worked for")
def _(it):
    it.attempt["started_at"] = "2000-01-01T00:00:00+00:00"


@breach(checks.the_ledger_is_exact, "the ledger has")
def _(it):
    it.evidence.usage[it.order.user] += 0.000001


@breach(checks.the_ledger_is_exact, "still holds")
def _(it):
    it.evidence.credits[it.order.user]["held"] = 0.000001


@breach(checks.the_ledger_is_exact, "should have")
def _(it):
    it.evidence.credits[it.evidence.people[0].name]["available"] -= 0.000001


@breach(checks.jobs_run_as_their_owners, "as uid 0")
def _(it):
    it.write("start", detail="0")


@breach(checks.every_run_has_a_reason_and_an_end, "no reason")
def _(it):
    it.evidence.reasons[it.id] = {""}


@breach(checks.every_run_has_a_reason_and_an_end, "is still pending")
def _(it):
    it.run |= {"state": "pending", "ended_at": None}


@breach(checks.every_run_has_a_reason_and_an_end, "no cause")
def _(it):
    it.attempt["cause"] = None


@breach(checks.bucket_writes_arrive_before_the_end, "is missing")
def _(it):
    it.write("saved", turn=2)


@breach(checks.bucket_writes_arrive_before_the_end, "is damaged")
def _(it):
    it.write("saved")
    it.evidence.objects[f"{it.order.name}/{it.id}.1"] = "another digest"


@breach(checks.bucket_writes_arrive_before_the_end, "when its job was completed")
def _(it):
    it.evidence.stored_in_time["late"] = False


@breach(checks.a_completed_job_has_its_bytes_in_its_volume, "attempt {id}.1 wrote is wrong")
def _(it):
    it.order.volume, it.evidence.volume_files[f"{it.id}.1"] = True, "another digest"


@breach(checks.an_accident_costs_nobody_else, "run {id} was blamed")
def _(it):
    it.attempt["cause"] = "disk_full"


@breach(checks.an_accident_costs_nobody_else, "it ran again")
def _(it):
    it.evidence.accidents.append(Accident("status", it.id, ["it ran again"]))


@breach(checks.an_accident_costs_nobody_else, "run {id} is completed")
def _(it):
    it.evidence.accidents.append(Accident("record", it.id))
    it.evidence.accident_runs[it.id] = it.run


@breach(checks.a_job_sees_only_what_is_its_own, "found shared-memory")
def _(it):
    it.write("odd", detail="shared-memory")


@breach(checks.nothing_is_left_over, "pod/1")
def _(it):
    it.evidence.leftovers.append("pod/1")


@breach(checks.the_server_meets_no_error_of_its_own, "Traceback")
def _(it):
    it.evidence.server_log += "Traceback (most recent call last):"
