"""Connections that drop, servers that die, and replies that are lost."""

import re
from pathlib import Path

from tests.engines.slurm.jobs import add_pool, intercept, reason_has, slurm_jobs
from tests.support import batch
from tests.support.batch import AWAIT
from tests.support.lab import until


def test_neither_a_cut_connection_nor_a_killed_server_loses_anything(alice, slurm):
    script = f"{AWAIT}; echo one; echo >> starts; await go; echo two; await end; echo three; exit 3"
    run = alice.submit("--pool", "hpc", "--name", "steady", "--", "sh", "-c", script)
    with alice.start("logs", "--follow", run) as follower:
        assert follower.stdout.readline() == "one\n"
        slurm.ssh.open = False
        slurm.ssh.cut()
        assert reason_has(alice, run, "unreachable")["state"] == "running"
        assert [node["state"] for node in alice.json("nodes") if node["pool"] == "hpc"] == ["unreachable"] * 3
        late = alice.submit("--pool", "hpc", "--", "true")
        (alice.folder / "go").touch()
        slurm.ssh.open = True
        assert follower.stdout.readline() == "two\n"
        assert alice.finish(late)["state"] == "completed"
        follower.kill()

    alice.kill_server()
    (alice.folder / "end").touch()
    until(lambda: slurm_jobs(slurm, "steady", "%T") == ["FAILED"])
    shown = alice.finish(run)
    assert (shown["exit_code"], shown["restarts"], alice.logs(run)) == (3, 0, "one\ntwo\nthree\n")
    assert (alice.folder / "starts").read_text() == "\n"


def test_a_job_whose_record_a_power_cut_has_spoiled_is_found_again(alice):
    gate = alice.gate()
    run = alice.submit("--pool", "hpc", *gate.command("true"))
    alice.reach(run, "running")
    alice.kill_server()
    (record,) = alice.home.glob("pools/hpc/attempts/*/record")
    record.write_bytes(b"")
    alice("server", "start")
    gate.open()
    shown = alice.finish(run)
    assert (shown["state"], shown["restarts"], gate.starts) == ("completed", 0, 1)


def test_a_job_that_finds_itself_given_up_has_no_time_to_save_a_stale_checkpoint(alice):
    body = 'trap "touch stale; exit" TERM; rm -r $ROTA_SPOOL/inbox; sleep 600 & wait'
    run = batch.start(alice, body, "--partition=hpc", "--no-requeue")
    assert alice.finish(run)["state"] == "node_fail"
    assert not (alice.folder / "stale").exists()


def test_a_submit_whose_reply_is_lost_makes_no_second_job(slurm, rootless):
    script = f"""
        case "$*" in
        *=timed-out*) real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1 ;;
        *=dropped*) real "$@" >/dev/null; kill $PPID ;;
        *=orphaned*) real "$@" >/dev/null; exec sleep 600 ;;
        *=limited*) mkdir {rootless.folder}/room || exec /usr/bin/sbatch "$@"
            echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1 ;;
        *) real "$@" ;;
        esac
    """
    intercept(slurm, "sbatch", script)
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}")
    for name in ("timed-out", "dropped", "limited", "orphaned"):
        run = rootless.submit("--pool", "hpc", "--name", name, "--", "sh", "-c", f"echo >> {name}")
        if name == "orphaned":
            until(lambda: slurm_jobs(slurm, "orphaned"))
            rootless.kill_server()
        shown = rootless.finish(run)
        assert (shown["state"], shown["restarts"]) == ("completed", 0)
        assert (len(slurm_jobs(slurm, name)), (rootless.folder / name).read_text()) == (1, "\n")


def test_a_job_that_slurm_will_not_take_yet_holds_up_only_those_under_the_same_limit(slurm, rootless):
    script = """
        case "$*" in
        *--qos=full*) echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1 ;;
        *=unlucky*) echo "sbatch: error: Resource temporarily unavailable" >&2; exit 1 ;;
        *) real "$@" ;;
        esac
    """
    intercept(slurm, "sbatch", script)
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}")
    limited, unlucky, plain = (
        rootless.submit("--pool", "hpc", "-", stdin=f"#!/bin/sh\n#SBATCH {option}\ntrue\n")
        for option in ("--qos=full", "--job-name=unlucky", "--job-name=plain")
    )
    assert rootless.finish(plain)["state"] == "completed"
    for run, words in ((limited, "MaxSubmit"), (unlucky, "temporarily")):
        assert reason_has(rootless, run, words)["state"] == "pending"
        rootless("cancel", run)
        assert rootless.finish(run)["state"] == "cancelled"


def test_an_end_is_understood_after_slurm_has_forgotten_the_job(slurm, rootless):
    intercept(slurm, "squeue", 'real "$@" | grep -v -e COMPLET -e CANCELLED -e FAILED; true')
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}")
    failing = rootless.submit("--pool", "hpc", "--", "sh", "-c", "exit 137")
    cancelled = rootless.submit("--pool", "hpc", "--name", "forgotten", "--", "sleep", "600")
    rootless.reach(cancelled, "running")
    slurm("scancel", "--name=forgotten")
    assert rootless.finish(failing)["exit_code"] == 137
    assert rootless.finish(cancelled)["state"] == "cancelled"


def test_a_controller_that_does_not_answer_fails_no_job_and_holds_up_no_success(slurm, rootless):
    down = rootless.folder / "down"
    for name in ("squeue", "sinfo"):
        intercept(slurm, name, f'[ -e {down} ] && echo "Unable to contact slurm controller" >&2 && exit 1; real "$@"')
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}")
    gate = rootless.gate()
    good, bad = (rootless.submit("--pool", "hpc", *gate.command(f"exit {status}")) for status in (0, 9))
    until(lambda: gate.starts == 2)
    down.touch()
    assert reason_has(rootless, bad, "unreachable: Unable to contact slurm controller")["state"] == "running"
    gate.open()
    assert rootless.finish(good)["state"] == "completed"
    down.unlink()
    assert rootless.finish(bad)["exit_code"] == 9


def test_a_spoiled_spool_ends_its_own_run_and_harms_no_other(alice):
    nonsense = '{"started_at": NaN, "cause": "bliss", "nodes": "n[", "job": []}'
    script = f"await go; echo '{nonsense}' > $ROTA_SPOOL/status; kill -9 $PPID"
    run = batch.start(alice, script, "--partition=hpc", "--no-requeue")
    alice.reach(run, "running")
    (alice.folder / "go").touch()
    shown = alice.finish(run)
    assert (shown["state"], "Its supervisor died." in shown["reason"]) == ("node_fail", True)
    assert alice.finish(alice.submit("--pool", "hpc", "--", "true"))["state"] == "completed"


def test_a_log_and_outputs_that_the_servers_disk_cannot_hold_stay_on_the_cluster(slurm, rootless):
    add_pool(rootless, "host=cluster")
    # Files with holes, which take no room where they are. The second takes the place of the packed outputs.
    script = "cd $ROTA_SPOOL; truncate -s 8T log outputs.tar.gz; mkdir outputs.tar.gz.part; echo kept > $OLDPWD/made"
    shown = rootless.finish(rootless.submit("--pool", "hpc", "--", "sh", "-c", script))
    folder, log = map(Path, re.findall(r"too little room\. (?:They are in|It is at) (\S+)", shown["reason"]))
    size = log.stat().st_size
    log.unlink()
    assert (shown["state"], (folder / "made").read_text(), size) == ("failed", "kept\n", 8 << 40)
