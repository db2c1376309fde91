"""Jobs on a real Slurm, through a real sshd behind a jump host."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.engines.slurm.jobs import add_pool, intercept, reason_has, slurm_jobs
from tests.support import batch
from tests.support.lab import until
from tests.support.terminal import Terminal

EXCHANGE = """\
#!/bin/bash
#SBATCH --job-name=exchange --partition=main
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --gres=gpu:fake:3 --mem=1G
#SBATCH --time=5 --wckey=kept --output=logs/%x-%j.out
export FIRST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun python3 exchange.py
"""
PEERS = """\
import os, socket, time
given, here = os.environ, socket.gethostname()
address = (given["FIRST"], int(given["PET_MASTER_PORT"]))
if given["SLURM_PROCID"] == "0":
    peer = socket.create_server(address).accept()[0]
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
peer.sendall(here.encode())
print(given["ROTA_NODE_RANK"], here, "heard", peer.recv(99).decode(), given["CUDA_VISIBLE_DEVICES"])
"""


def test_an_unchanged_two_node_script_exchanges_data_between_its_nodes(alice, slurm):
    (alice.folder / "job.sh").write_text(EXCHANGE)
    (alice.folder / "exchange.py").write_text(PEERS)
    run = int(alice("sbatch", "--parsable", "job.sh").stdout)
    shown = alice.finish(run)
    assert (shown["state"], shown["pool"], shown["gpueq"], len(shown["slots"])) == ("completed", "hpc", 6, 6)
    first, second = shown["nodes"]
    lines = [f"0 {first} heard {second} 0,1,2", f"1 {second} heard {first} 0,1,2"]
    assert sorted((alice.folder / f"logs/exchange-{run}.out").read_text().splitlines()) == lines
    assert sorted(alice.logs(run).splitlines()) == lines
    asked = slurm_jobs(slurm, "exchange", "%u", "%P", "%C", "%m", "%l", "%w")
    assert asked == [f"{alice.user.pw_name}|main|4|1G|5:00|kept"]


def test_a_command_that_runs_on_every_node_can_itself_call_srun(alice):
    first_only = '[ "$ROTA_NODE_RANK" != 0 ] || srun printenv SLURM_PROCID'
    run = alice.submit("--pool", "hpc", "--nodes", "2", "--", "sh", "-c", first_only)
    assert alice.finish(run)["state"] == "completed"
    assert sorted(filter(str.isdigit, alice.logs(run).splitlines())) == ["0", "1"]


@pytest.mark.parametrize(("nodes", "names"), [(1, ["PET_NNODES"]), (2, ["MASTER_PORT", "PET_NNODES"] * 2)])
def test_a_plain_command_has_none_of_the_real_slurms_variables(alice, nodes, names):
    show = "env | grep -E '^(SLURM|MASTER_PORT|PET_NNODES)' | cut -d= -f1 | grep -v SLURM_CONF"
    run = alice.submit("--pool", "hpc", "--nodes", nodes, "--", "sh", "-c", show)
    assert alice.finish(run)["state"] == "completed"
    assert sorted(alice.logs(run).split()) == sorted(names)


def test_a_command_runs_on_every_node_after_the_pools_setup_and_its_words_stay_words(alice, slurm):
    alice("pool", "set", "hpc", 'setup=export FROM_SETUP="ready $#"')
    words, name = ["$(touch x)", "a b", ":", "'\";", "%j", "é"], "a|b $(touch y) `id`"
    script = 'echo $PET_NODE_RANK/$PET_NNODES $MASTER_ADDR $FROM_SETUP "$KEPT" "$(printf "<%s>" "$@")"'
    options = ["--pool", "hpc", "--nodes", "2", "--name", name, "--env", "KEPT=$HOME;"]
    shown = alice.finish(alice.submit(*options, "--", "sh", "-c", script, "sh", *words))
    told = f"{shown['nodes'][0]} ready 0 $HOME; {''.join(f'<{word}>' for word in words)}"
    assert sorted(alice.logs(shown["id"]).splitlines()) == [f"0/2 {told}", f"1/2 {told}"]
    assert len(slurm_jobs(slurm, name)) == 1
    assert not list(alice.folder.iterdir())

    alice("pool", "set", "hpc", "setup=ls /no/modules")
    failed = alice.finish(alice.submit("--pool", "hpc", "--", "echo", "ran"))
    assert (failed["state"], failed["exit_code"]) == ("failed", 2)
    assert alice.logs(failed["id"]).endswith("The setup of its pool failed.\n")


def test_a_job_has_slurms_own_commands_and_a_workspace_there_but_no_way_to_the_server(alice):
    alice("shims", "install", "shims")
    alice.env["PATH"] = f"{alice.folder}/shims:{alice.env['PATH']}"
    body = """
        squeue --noheader --job $SLURM_JOB_ID --format %P
        touch $ROTA_WORKSPACE/made && echo $ROTA_WORKSPACE
        rota ls || echo "status $?"
    """
    partition, workspace, error, _, status = batch.run(alice, body, "--partition=hpc")
    assert (partition, status) == ("main", "status 1")
    assert workspace == f"{alice.user.pw_dir}/.rota/workspaces/{alice.user.pw_name}"
    assert "cannot reach Rota's server" in error


def test_a_compute_chooses_nodes_by_their_features(slurm, rootless):
    for node, features in (("n1", "amd"), ("n2", "fast"), ("n3", "fast,intel")):
        slurm("scontrol", "update", f"NodeName={node}", f"AvailableFeatures={features}", f"ActiveFeatures={features}")
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}")
    compute = "{dataplane: hpc, purpose: runnable, nodePool: {nodeSelector: {speed: fast}}}"
    (rootless.folder / "quick.yaml").write_text(f"name: quick\nversion: v1\ntype: compute\ncompute: {compute}\n")
    rootless("apply", "-f", "quick.yaml")
    script = "#!/bin/sh\n#SBATCH --job-name=choosy --constraint=amd|intel\ntrue\n"
    shown = rootless.finish(rootless.submit("--compute", "quick", "-", stdin=script))
    assert (shown["state"], shown["nodes"]) == ("completed", ["n3"])
    assert slurm_jobs(slurm, "choosy", "%f") == ["amd|intel&fast"]


def test_a_job_that_requeues_itself_gets_a_new_attempt(alice):
    body = """
        echo "try ${SLURM_RESTART_COUNT:-0} of task $SLURM_ARRAY_TASK_ID"
        [ "$SLURM_RESTART_COUNT" = 2 ] && exit
        [ "$SLURM_RESTART_COUNT" = 1 ] && exec scontrol requeue ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
        scontrol requeue $SLURM_JOB_ID && sleep 600
    """
    run = batch.start(alice, body, "--partition=hpc", "--array=7", shebang="#!/bin/bash -l")
    shown = alice.finish(f"{run}_7")
    assert (shown["state"], shown["restarts"]) == ("completed", 2)
    log = (alice.folder / f"slurm-{run}_7.out").read_text()
    assert [log.count(f"try {number} of task 7") for number in range(3)] == [1, 1, 1]


def test_a_waiting_run_shows_slurms_reason_and_estimate_and_leaves_its_queue_when_cancelled(alice, slurm):
    slurm("sbatch", "--nodes=3", "--gres=gpu:4", "--time=60", "--output=/dev/null", "--wrap=sleep 600")
    until(lambda: slurm("squeue", "--noheader", "--states=running").stdout)
    run = alice.submit("--pool", "hpc", "--name", "patient", "--gpus", "1", "--time", "10m", "--", "true")
    assert reason_has(alice, run, "Resources")["state"] == "pending"
    until(lambda: alice.show(run)["estimated_start"])
    assert "Resources" in alice("why", run).stdout
    alice("cancel", run)
    shown = alice.finish(run)
    assert (shown["state"], shown["started_at"]) == ("cancelled", None)
    assert slurm_jobs(slurm, "patient", "%T") == ["CANCELLED"]


def test_slurm_is_asked_about_all_waiting_jobs_at_once_and_spools_are_cleared(slurm, rootless):
    calls = rootless.folder / "calls"
    intercept(slurm, "squeue", f'echo "$*" >> {calls}; real "$@"')
    intercept(slurm, "scancel", f'echo "scancel $#" >> {calls}; real "$@"')
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}", f"folder={rootless.folder}/rota")
    run = batch.start(rootless, "true", "--partition=hpc", "--array=1-8", "--job-name=many")
    until(lambda: len(slurm_jobs(slurm, "many")) == 8)
    assert rootless.finish(run)["state"] == "completed"
    assert len(set(calls.read_text().splitlines())) == 1  # the same question each time, which names no job
    until(lambda: not list(rootless.folder.glob("rota/*/spools/*")))


def test_a_stop_reaches_steps_gently_and_one_from_outside_is_told_apart(alice, slurm):
    task = batch.waiter("task", first='trap "echo saved; exit" TERM')
    run = batch.start(alice, f"srun {task} & trap wait TERM; wait", "--partition=hpc", "--nodes=2")
    other = batch.start(alice, "touch other; sleep 600", "--partition=hpc", "--job-name=victim")
    batch.await_files(alice, "task.0", "task.1", "other")
    alice.reach(run, "running")
    alice("cancel", run)
    slurm("scancel", "--name=victim")
    assert alice.finish(run)["state"] == "cancelled"
    assert alice.logs(run).count("saved") == 2
    shown = alice.finish(other)
    assert (shown["state"], shown["restarts"]) == ("cancelled", 0)
    assert "outside Rota. Its Slurm job was cancelled." in shown["reason"]


def test_a_run_in_the_foreground_has_its_pipes_its_status_and_a_terminal(alice):
    command = ["run", "--pool", "hpc", "--", "sh", "-c", "wc -c; echo oops >&2; exit 7"]
    ran = alice(*command, stdin="x" * 600_000, status=7)
    assert (ran.stdout, ran.stderr.endswith("oops\n")) == ("600000\n", True)
    terminal = Terminal(alice, "shell", "--pool", "hpc")
    terminal.expect("$ ")
    terminal.type("stty size; exit 3\n")
    terminal.expect("30 100")
    with terminal.process:
        assert terminal.process.wait() == 3


def test_a_folder_that_the_cluster_cannot_see_is_shipped_and_its_outputs_come_back(slurm, rootless):
    add_pool(rootless, "host=cluster", f"python={os.environ.get('ROTA_TEST_OLD_PYTHON', 'python3')}")
    (rootless.folder / "input").write_bytes(data := os.urandom(2_500_000))
    script = 'cat input input > output; echo "$PWD ${SECRET:-none}"'
    shown = rootless.finish(rootless.submit("--pool", "hpc", "--", "sh", "-c", script, env={"SECRET": "mine"}))
    folder, secret = rootless.logs(shown["id"]).split()
    assert (shown["state"], secret, (rootless.folder / "output").read_bytes() == data * 2) == (
        "completed",
        "none",
        True,
    )
    assert Path(folder).is_relative_to(rootless.user.pw_dir)
    assert not Path(folder).exists()


def test_the_tasks_of_an_array_share_one_upload_which_goes_when_they_have_ended(slurm, rootless):
    add_pool(rootless, "host=cluster")
    run = batch.start(rootless, "echo; readlink -e $ROTA_SPOOL/parcel.tar.gz", "--partition=hpc", "--array=1-3")
    assert rootless.finish(run)["state"] == "completed"
    (upload,) = {rootless.logs(f"{run}_{index}").split()[-1] for index in (1, 2, 3)}
    assert Path(upload).is_relative_to(rootless.user.pw_dir)
    until(lambda: not Path(upload).exists())


def test_an_image_is_refused_where_nothing_can_run_it(alice):
    refused = alice("submit", "--pool", "hpc", "--image", "python:3.12", "--", "true", status=3)
    assert "cannot run images" in refused.stderr


@pytest.mark.skipif(
    not ("ROTA_TEST_APPTAINER" in os.environ and shutil.which("busybox")),
    reason="needs ROTA_TEST_APPTAINER and busybox",
)
def test_an_image_runs_through_apptainer(slurm, rootless, public_path):
    image, folder = public_path / "image", rootless.folder / 'a,b:"c'
    (image / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), image / "bin")
    subprocess.run([image / "bin/busybox", "--install", image / "bin"], check=True)
    rootless.execute("mkdir", folder)
    (slurm.ssh.bin / "apptainer").symlink_to(os.environ["ROTA_TEST_APPTAINER"])
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}")
    (folder / "job.sh").write_text("#!/bin/sh\n[ -e /usr/bin/sbatch ] || echo $GIVEN | tee made $ROTA_WORKSPACE/made\n")
    run = rootless.submit("--pool", "hpc", "--image", image, "--env", "GIVEN=$(id)", "job.sh", cwd=folder)
    assert rootless.finish(run)["state"] == "completed", rootless.logs(run)
    assert (folder / "made").read_text() == "$(id)\n"
