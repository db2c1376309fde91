"""scancel, and what scontrol changes."""

import getpass

from rota import Client
from tests.slurm_commands.helpers import accounted, described, lines, queued, sbatch
from tests.support.lab import until

ME = getpass.getuser()


def update(who, job, *settings, status=0):
    return who("scontrol", "update", f"JobId={job}", *settings, status=status).stderr


def test_scancel_takes_tasks_ranges_and_what_squeue_prints(lab):
    array, other = sbatch(lab, "--hold", "--array=0-9%2"), sbatch(lab, "--hold")
    result = lab("scancel", f"{array}_0", f"{array}_[2-4,7],99", "--clusters=all")
    assert result.stdout + result.stderr == ""
    assert queued(lab, "%i") == [f"{array}_[1,5-6,8-9%2]", str(other)]
    lab("scancel", *queued(lab, "%i"))
    assert queued(lab, "%i") == []
    assert lab.show(array)["state"] == "cancelled"
    assert "Kill job error on job id 99: Invalid job id specified" in lab("scancel", "-v", other, 99).stderr


def test_scancel_filters_and_can_spare_an_arrays_running_tasks(lab):
    named, kept = sbatch(lab, "--hold", "-J", "a"), sbatch(lab, "--hold", "-J", "b")
    array = sbatch(lab, "--array=0-3%1", script="sleep 600")
    until(lambda: queued(lab, "%i", "-tR"))
    lab("scancel", "--name=a", named, kept)
    lab("scancel", "-t", "PENDING", array)
    assert queued(lab, "%i") == [str(kept), f"{array}_0"]
    lab("scancel", "--me")
    until(lambda: not queued(lab, "%i"))


def test_more_jobs_than_fit_a_page_are_listed_and_cancelled(lab):
    with Client(home=lab.home) as client:
        ids = [str(run.id) for run in client.submit_many([{"command": ["true"], "hold": True}] * 1100)]
    assert queued(lab, "%i") == ids
    lab("scancel", "-u", ME)
    assert accounted(lab, "JobID", "-s", "CA", "-j", ",".join(ids)) == ids


def test_a_signal_reaches_the_batch_script_only_when_asked_to(lab):
    traps = "; ".join(f"trap 'echo {name} >> got' {name}" for name in ("USR1", "USR2", "HUP"))
    job, got = sbatch(lab, script=f"{traps}; touch got; while :; do sleep 0.05; done"), lab.folder / "got"
    until(got.exists)
    lab.reach(job, "running")
    lab("scancel", "-s", "HUP", job)
    lab("scancel", job, "--signal", "SIGUSR1", "-b")
    until(got.read_text)
    lab("scancel", "-fs", "12", job)
    until(lambda: "USR2" in got.read_text())
    assert got.read_text().split() == ["USR1", "USR2"]
    assert "not running" in lab("scancel", "-s", "USR1", sbatch(lab, "--hold"), status=1).stderr


def test_requeuehold_keeps_a_job_back_and_sacct_has_each_attempt(lab):
    gate = lab.gate()
    job = sbatch(lab, "-J", "again", script=gate.command()[-1])
    until(lambda: gate.starts)
    lab("scontrol", "requeuehold", job)
    until(lambda: queued(lab, "%T %r %N") == ["PENDING JobHeldUser "])
    gate.open()
    lab("scontrol", "release", "JobName=again")
    lab.finish(job)
    lab("scontrol", "requeue", job)
    lab.finish(job)
    assert accounted(lab, "State,Restarts", "-Xj", job) == ["COMPLETED|2"]
    assert accounted(lab, "State", "-XDj", job) == ["REQUEUED", "COMPLETED", "COMPLETED"]


def test_requeueing_an_array_runs_its_tasks_again(lab):
    array = sbatch(lab, "--array=0-1")
    lab.finish(array)
    lab("scontrol", "requeue", array)
    lab.finish(array)
    assert accounted(lab, "JobID,Restarts", "-Xj", array) == [f"{array}_0|1", f"{array}_1|1"]
    assert accounted(lab, "JobIDRaw", "-Xj", array) == [str(array + 1), str(array)]


def test_an_update_is_made_whole_or_not_at_all(lab):
    job = sbatch(lab, "--hold", "-t", "10")
    update(lab, job, "TimeLimit=+10:00:00", "jobname=new", "Comment=a b")
    assert queued(lab, "%j|%k|%l") == ["new|a b|10:10:00"]
    assert "above zero" in update(lab, job, "JobName=lost", "TimeLimit-=1-0", status=1)
    assert "not a duration" in update(lab, job, "JobName=lost", "TimeLimit=soon", status=1)
    assert "not an array" in update(lab, job, "JobName=lost", "ArrayTaskThrottle=2", status=1)
    assert "cannot be empty" in update(lab, job, "JobName= ", status=1)
    update(lab, job, "TimeLimit=UNLIMITED", "Comment=")
    assert queued(lab, "%j|%k|%l") == ["new|(null)|UNLIMITED"]
    with Client(home=lab.home) as client:
        assert client.change(job, time="90s").time == 90


def test_a_running_job_ends_at_its_new_limit(lab):
    job = sbatch(lab, "-t", "60", script="sleep 600")
    lab.reach(job, "running")
    update(lab, job, "TimeLimit=1s")
    assert lab.finish(job)["state"] == "timeout"
    assert accounted(lab, "State,ExitCode,Reason", "-j", job) == ["TIMEOUT|0:0|TimeLimit", "CANCELLED|0:15|"]
    assert "has ended" in update(lab, job, "TimeLimit=10", status=1)


def test_a_new_limit_outlasts_the_server(lab):
    gate = lab.gate()
    job = sbatch(lab, "-t", "60", script=gate.command()[-1])
    lab.reach(job, "running")
    update(lab, job, "TimeLimit=120")
    lab.kill_server()
    assert queued(lab, "%T %l") == ["RUNNING 2:00:00"]
    gate.open()
    assert lab.finish(job)["state"] == "completed"


def test_more_time_must_be_within_limits_and_credits_and_is_held(lab):
    lab("pool", "set", "local", "price.cpu=1")
    lab("limits", "set", "--default", "max_runtime=5h", "monthly_credits=3")
    job = sbatch(lab, "-t", "60", script="sleep 600")
    lab.reach(job, "running")
    assert "max_runtime" in update(lab, job, "TimeLimit=6:00:00", status=1)
    assert "3.00 credits more" in update(lab, job, "TimeLimit=4:00:00", status=1)
    update(lab, job, "TimeLimit=+120")
    assert lab.json("credits")["held"] == 3
    assert queued(lab, "%r", "-j", sbatch(lab, "-t", "60")) == ["AssocGrpBillingMinutes"]
    assert lines(lab, "sinfo", "-ho", "%l") == ["5:00:00"]


def test_an_arrays_throttle_can_be_raised_and_lifted_up_to_its_owners_limit(lab):
    lab("limits", "set", "--default", "runs=3")
    array = sbatch(lab, "--array=0-4%1", script="sleep 600")
    update(lab, array, "ArrayTaskThrottle=2")
    until(lambda: queued(lab, "%i %r", "-tPD") == [f"{array}_[2-4%2] JobArrayTaskLimit"])
    update(lab, array, "ArrayTaskThrottle=0")
    until(lambda: queued(lab, "%i %r", "-tPD") == [f"{array}_[3-4] AssocMaxJobsLimit"])


def test_a_dependency_and_a_start_time_can_be_replaced(lab):
    first = sbatch(lab, "--hold")
    second = sbatch(lab, f"--dependency=afterok:{first}")
    third = sbatch(lab, "--begin=now+1hour")
    update(lab, third, f"Dependency={second}", "StartTime=now")
    assert queued(lab, "%E", "-j", third) == [f"afterany:{second}(unfulfilled)"]
    assert "waiting for itself" in update(lab, first, f"Dependency=afterok:{third}", status=1)
    assert "no run 99" in update(lab, first, "Dependency=afterok:99", status=1)
    update(lab, second, "Dependency=")
    assert lab.finish(third)["state"] == "completed"


def test_a_node_is_drained_and_resumed(lab):
    (node,) = lines(lab, "sinfo", "-ho", "%N")
    lab("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=bad fan")
    job = sbatch(lab)
    assert queued(lab, "%r") == ["ReqNodeNotAvail"]
    assert lines(lab, "sinfo", "-Rho", "%t %E") == [f"drain drained by {ME} (bad fan)"]
    assert described(lab, "node")["State"] == "IDLE+DRAIN"
    lab("scontrol", "update", f"nodename={node}", "state=resume")
    assert lab.finish(job)["state"] == "completed"


def test_people_see_each_others_jobs_but_no_paths_and_change_only_their_own(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    job, own = sbatch(bob, "--hold", "-o", "secret.log", script="echo secret"), sbatch(carol, "--hold")
    for command in ("scontrol show job", "squeue -O command:,workdir:,stdout:,stderr: -j", "sacct -P -o all -j"):
        assert str(bob.folder) in bob(*command.split(), job).stdout
        seen = carol(*command.split(), job).stdout
        assert not [word for word in ("secret", str(bob.folder)) if word in seen]
    assert (queued(carol, "%i"), accounted(carol, "JobID")) == ([str(job), str(own)], [str(own)])

    denied = carol("scancel", job, status=210).stderr
    assert denied == f"scancel: error: Kill job error on job id {job}: Access/permission denied\n"
    assert "Access/permission denied" in update(carol, job, "JobName=mine", status=1)
    carol("scancel", "--state=PD")
    alice("scontrol", "hold", job)
    assert queued(bob, "%i %j %r") == [f"{job} wrap JobHeldAdmin"]
    alice("scancel", job)
    assert accounted(bob, "State") == [f"CANCELLED by {alice.user.pw_uid}"]


def test_accounts_are_teams_and_their_aliases(shared):
    bob = shared.bob
    shared("team", "add", "vision", "--aliases", "def-lab")
    shared("team", "add", "speech", "--weight", "3")
    shared("user", "set", bob.name, "--team", "vision")
    job = sbatch(bob, "--hold", "-A", "def-lab")
    assert queued(bob, "%i %a", "-A", "def-lab") == [f"{job} vision"]
    accounts = bob("sacctmgr", "-n", "-s", "list", "user", bob.name, "format=account%256").stdout
    assert accounts.split() == ["vision", "def-lab"]
    assert lines(bob, "sacctmgr", "-P", "show", "account", "format=account,fairshare") == [
        "Account|Share",
        "speech|3",
        "vision|1",
    ]
    assert bob("sshare", "-U", "--format", "Account%256", "--noheader").stdout.split() == ["vision"]
    assert lines(bob, "sshare", "-nP", "-A", "vision", "-o", "account,user,rawshares,rawusage") == [
        "vision||1|",
        f"vision|{bob.name}|1|0",
    ]


def test_a_job_asks_about_itself_and_sacct_has_its_steps(lab):
    script = (
        "srun true; srun sh -c 'exit 2'; squeue -h -j $SLURM_JOB_ID -o '%T %B' > seen; scontrol show hostnames >> seen"
    )
    job = sbatch(lab, "-n2", "--mem=512M", script=script)
    (node,) = lab.finish(job)["nodes"]
    assert (lab.folder / "seen").read_text() == f"RUNNING {node}\n{node}\n"
    assert accounted(lab, "JobID,JobName,State,ExitCode,DerivedExitCode,NTasks", "-j", job) == [
        f"{job}|wrap|COMPLETED|0:0|2:0|",
        f"{job}.batch|batch|COMPLETED|0:0||1",
        f"{job}.0|true|COMPLETED|0:0||2",
        f"{job}.1|sh|FAILED|2:0||2",
    ]
