"""srun inside a job."""

import os
import signal

from tests.support import batch
from tests.support.batch import await_files, waiter
from tests.support.lab import alive, until


def steps(lab, run):
    return lab.show(run)["attempts"][-1]["steps"]


def pid_in(lab, name):
    return int((lab.folder / name).read_text())


def test_tasks_are_ranked_and_labelled_and_inherit_the_jobs_counts(lab):
    names = ["PROCID", "LOCALID", "NODEID", "NTASKS", "STEP_ID", "GTIDS", "STEP_TASKS_PER_NODE", "CPUS_PER_TASK"]
    show = "sh -c 'echo " + " ".join(f"$SLURM_{name}" for name in names) + " $((SLURM_TASK_PID - $$))'"
    lines = batch.run(lab, f"srun -l {show} | sort; srun -n1 {show}", "-n2", "-c2")
    assert lines == ["0: 0 0 0 2 0 0,1 2 2 0", "1: 1 1 0 2 0 0,1 2 2 0", "0 0 0 1 1 0 1 2 0"]


def test_more_tasks_than_the_job_asked_for_share_its_cpus(lab):
    assert batch.run(lab, "srun -n2 printenv SLURM_CPUS_PER_TASK", "-c4") == ["2", "2"]
    assert batch.run(lab, "srun echo x", "-n3", "--overcommit") == ["x"] * 3


def test_sruns_own_variable_for_cpus_shows_in_the_step(lab):
    assert batch.run(lab, "SRUN_CPUS_PER_TASK=2 srun -n1 printenv SLURM_CPUS_PER_TASK", "-n2") == ["2"]


def test_the_status_is_the_highest_and_each_failure_is_named(lab):
    body = """
        srun sh -c 'exit $((SLURM_PROCID * 3))'; echo $?
        srun -n1 sh -c 'kill -9 $$'; echo $?
        srun -n1 no-such-program 2> missing; echo $?
    """
    lines = [line.rpartition(": task ")[2] for line in batch.run(lab, body, "-n2")]
    assert lines == ["1: Exited with exit code 3", "3", "0: Killed", "137", "2"]
    assert "'no-such-program' was not found" in (lab.folder / "missing").read_text()
    recorded = [
        (step["id"], step["name"], step["tasks"], step["exit_code"], step["signal"]) for step in steps(lab, 1000)
    ]
    assert recorded == [(0, "sh", 2, 3, None), (1, "sh", 1, 137, 9), (2, "no-such-program", 1, 2, None)]


def test_a_task_has_sruns_folder_umask_limits_and_exported_functions(lab):
    body = """
        mkdir sub; umask 027; ulimit -Sn 500; greet() { echo hello; }; export -f greet; export A=1 B=2
        srun -D sub bash -c 'basename $PWD; umask; ulimit -Sn; greet'
        srun --export=A,C=3 sh -c 'echo $A-$B-$C-$SLURM_JOB_ID'
        srun --export=ALL,B=4 sh -c 'echo $A-$B'
    """
    assert batch.run(lab, body) == ["sub", "0027", "500", "hello", "1--3-1000", "1-4"]


def test_input_goes_to_every_task_or_to_the_one_chosen(lab):
    body = """
        head -c 3000000 /dev/urandom > big; srun md5sum < big | uniq -c | awk '{print $1, $2}'; md5sum < big
        srun -n1 cat < big | md5sum
        echo one | srun -l -i1 cat; echo lost | srun -i none cat
        echo a > in0; echo b > in1; srun -l -i in%t cat | sort
        yes | srun head -1
    """
    counted, digest, copied, *rest = batch.run(lab, body, "-n2")
    assert (counted, copied, rest) == (f"2 {digest.split()[0]}", digest, ["1: one", "0: a", "1: b", "y", "y"])


def test_tasks_lines_are_never_mixed(lab):
    both_have_begun = "touch $SLURM_PROCID; until [ -e 0 -a -e 1 ]; do sleep 0.05; done"
    task = f"sh -c 'printf $SLURM_PROCID; {both_have_begun}; echo x; printf end'"
    assert batch.run(lab, f"srun -l {task} | sort", "-n2") == ["0: 0x", "0: end", "1: 1x", "1: end"]


def test_output_goes_to_files_by_pattern(lab):
    task = "sh -c 'echo out$SLURM_PROCID; echo err$SLURM_PROCID >&2'"
    body = f"srun -o new/%j.%s.%t -e errors {task}; srun -n1 -o both {task}; srun -n1 -o both --open-mode=a echo more"
    assert batch.run(lab, body + "; srun -o /dev/null/x true 2> bad; echo $?", "-n2") == ["1"]
    read = {name: sorted((lab.folder / name).read_text().split()) for name in ("new/1000.0.1", "errors", "both")}
    assert read == {"new/1000.0.1": ["out1"], "errors": ["err0", "err1"], "both": ["err0", "more", "out0"]}
    assert "Could not open stdout file" in (lab.folder / "bad").read_text()


def test_gpus_are_divided_between_tasks_and_between_steps(lab):
    show = "sh -c 'echo \"[$CUDA_VISIBLE_DEVICES]\"'"
    keep = "echo $CUDA_VISIBLE_DEVICES"
    body = f"""
        srun -n1 {show}; srun -l --gpus-per-task=2 {show} | sort; srun -n1 --gres=none {show}
        srun --gpus-per-task=1 --gpu-bind=none {show} | uniq
        srun -n1 --gpus=1 {waiter("a", keep)} > a & await a.0
        srun -n1 --gres=gpu:a100:3 {show}; touch go; wait; cat a
    """
    lines = batch.run(lab, body, "-n2", "--gres=gpu:4")
    assert lines == ["[0,1,2,3]", "0: [0,1]", "1: [2,3]", "[]", "[0,1]", "[1,2,3]", "0"]


def test_steps_run_side_by_side_unless_they_need_the_same_cpus_to_themselves(lab):
    body = f"""
        srun {waiter("shared")} & srun -n1 --exact {waiter("a")} & srun -n1 --exclusive {waiter("b")} &
        await shared.1; await a.0; await b.0
        srun -n1 --overlap -c1 echo overlapping
        srun -n1 --exact --immediate true 2> immediate
        srun -n1 --exact test -e go 2> third & third=$!
        until grep -qs 'temporarily disabled' third; do sleep 0.05; done
        touch go; wait $third; echo $?
    """
    assert batch.run(lab, body + "wait", "-n2") == ["overlapping", "0"]
    assert "Requested nodes are busy" in (lab.folder / "immediate").read_text()


def test_what_cannot_be_done_is_refused_and_what_is_ignored_is_said(lab):
    cases = {
        "-n3": (1, "More processors requested than permitted"),
        "-N2": (1, "Only allocated 1 nodes asked for 2"),
        "-w elsewhere": (1, "Requested node configuration is not available"),
        "--gpus=1": (1, "Invalid generic resource"),
        "-O -n100000": (1, "at most 512 tasks"),
        "-n x": (255, "Invalid numeric value 'x' for --ntasks"),
        "-t soon": (255, "Invalid --time"),
        "-D nowhere": (1, "there is no folder 'nowhere'"),
        "--jobid=99": (1, "Invalid job id"),
        "--container-image=ubuntu": (1, "cannot obey --container-image"),
        "--mpi=pmix": (0, "warning: --mpi is ignored"),
        "-O -n3 -N1 -w $SLURMD_NODENAME --jobid=$SLURM_JOB_ID --cpu-bind=q --mpi=none": (0, ""),
    }
    body = "\n".join(f'said=$(srun {options} true 2>&1); echo "$? $said"' for options in cases)
    for line, (status, words) in zip(batch.run(lab, body, "-n2"), cases.values(), strict=True):
        assert line.startswith(f"{status} srun: ") and words in line if words else line == "0 "


def test_a_failure_a_first_exit_or_a_time_limit_can_end_the_other_tasks(lab):
    body = """
        srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 600' 2> /dev/null; echo $?
        srun --wait=1 sh -c '[ $SLURM_PROCID = 0 ] || sleep 600' 2> /dev/null; echo $?
        srun --time=0:01 sleep 600 2> late; echo $?
    """
    assert batch.run(lab, body, "-n2") == ["3", "137", "143"]
    assert "*** STEP 1000.2 ON" in (lab.folder / "late").read_text()


def test_signals_to_srun_reach_its_tasks(lab):
    catches, ignores = waiter("a", first='trap "echo caught; exit 7" USR1'), waiter("b", first='trap "" TERM')
    body = f"""
        srun {catches} 2> /dev/null & await a.0; kill -USR1 $!; wait $!; echo $?
        srun {ignores} 2> /dev/null & await b.0; kill $!; wait $!; echo $?
    """
    assert batch.run(lab, body) == ["caught", "7", "137"]


def test_a_step_ends_with_its_srun_and_leaves_nothing_behind(lab):
    body = f"srun sh -c 'setsid sleep 600 & echo $! > daemon'; srun --exact {waiter('a')} & echo $! > srun"
    run = batch.start(lab, f"{body}; wait; srun --exact touch next; await go")
    await_files(lab, "a.0")
    assert not alive(pid_in(lab, "daemon"))
    os.kill(pid_in(lab, "srun"), signal.SIGKILL)
    await_files(lab, "next")
    until(lambda: not alive(pid_in(lab, "a.0")))
    assert (lab.show(run)["state"], steps(lab, run)[1]["signal"]) == ("running", 9)


def test_a_cancel_reaches_each_task_once_and_its_last_words_are_kept(lab):
    task = "sh -c 'trap \"echo term\" TERM; touch ready; while :; do sleep 600 & wait; done'"
    run = batch.start(lab, f"srun {task}")
    await_files(lab, "ready")
    lab("cancel", run)
    assert lab.finish(run)["state"] == "cancelled"
    assert batch.log(lab, run).splitlines().count("term") == 1
    assert steps(lab, run)[0]["ended_at"]


def test_killing_the_server_in_mid_step_changes_nothing(lab):
    body = f"srun {waiter('a', 'echo done')}; scontrol show hostnames 'n[1-2]'; srun -n1 echo next"
    run = batch.start(lab, body, "-n2")
    await_files(lab, "a.0", "a.1")
    supervisor = lab.supervisor(run)
    lab.kill_server()
    (lab.folder / "go").touch()
    until(lambda: not alive(supervisor))
    assert batch.log(lab, run).split() == ["done", "done", "n1", "n2", "next"]
    assert lab.finish(run)["state"] == "completed"
    assert [step["exit_code"] for step in steps(lab, run)] == [0, 0]


def test_jobid_runs_a_step_from_outside_for_the_owner_alone(shared):
    run = batch.start(shared.bob, "await go", "--gpus=1", "-J", "bobs")
    shared.bob.reach(run, "running")
    task = ("sh", "-c", "id -un; echo $SLURM_JOB_NAME $SLURM_GPUS_ON_NODE; ls /proc/$$/fd")
    lines = shared.bob("srun", f"--jobid={run}", "--overlap", *task).stdout.splitlines()
    assert lines == [shared.bob.name, "bobs 1", "0", "1", "2"]
    assert "permission denied" in shared.carol("srun", f"--jobid={run}", "true", status=1).stderr


def test_a_step_ends_when_nobody_reads_its_output(lab):
    assert batch.run(lab, "srun --exact yes | head -1; srun --exact echo next") == ["y", "next"]


def test_the_signal_before_the_time_limit_goes_to_the_script_if_asked(lab):
    body = "trap 'echo warned; exit' USR1; sleep 600 & wait"
    assert batch.run(lab, body, "--time=1", "--signal=B:USR1@57") == ["warned"]


def test_a_signal_spares_a_tasks_workers_and_a_cancel_does_not(lab):
    (lab.folder / "worker").write_text("trap 'touch stopped; exit' TERM; touch ready; while :; do sleep 0.05; done")
    task = "trap 'touch usr1' USR1; trap 'touch term' TERM; sh worker & echo $! > pid; until wait; do :; done"
    (lab.folder / "task").write_text(task)
    run = batch.start(lab, "srun bash task")
    await_files(lab, "ready")
    for name in ("usr1", "term"):
        lab("scancel", "-s", name.upper(), run)
        await_files(lab, name)
    assert (alive(pid_in(lab, "pid")), (lab.folder / "stopped").exists()) == (True, False)
    lab("cancel", run)
    await_files(lab, "stopped")


def test_srun_lays_out_tasks_as_the_job_asked_unless_told_otherwise(lab):
    show = "printenv CUDA_VISIBLE_DEVICES | sort | xargs"
    body = f"srun {show}; srun --gpu-bind=closest {show}; srun -n1 printenv SLURM_DISTRIBUTION"
    unbound = batch.run(lab, body, "-n2", "--gpus-per-task=1", "--gpu-bind=none", "-m", "cyclic")
    assert unbound == ["0,1 0,1", "0 1", "cyclic"]
    body = f"srun {show}; srun -n2 --gpu-bind=none {show}"
    assert batch.run(lab, body, "--gpus=2", "--ntasks-per-gpu=2") == ["0 0 1 1", "0,1 0,1"]
    assert "--gpu-bind is ignored" in lab("sbatch", "-H", "--gpu-bind=map_gpu:0,1", "--wrap=true").stderr


def test_torchrun_is_told_of_a_tasks_own_gpus_unless_the_script_chose_a_number(lab):
    shapes = ["", "-n1", "-n1 --gres=gpu:1", "-n2 --gpus-per-task=2", "-n1 --gres=none"]
    body = "".join(f"srun {shape} printenv PET_NPROC_PER_NODE | xargs; " for shape in shapes)
    body += "PET_NPROC_PER_NODE=3 srun -n1 printenv PET_NPROC_PER_NODE"
    assert batch.run(lab, body, "--ntasks-per-node=4", "--gres=gpu:4") == ["1 1 1 1", "4", "1", "2 2", "1", "3"]


def test_a_step_with_some_of_the_gpus_has_its_own_port_unless_the_script_chose_one(lab):
    show = "printenv PET_MASTER_PORT"
    body = f"{show}; srun {show}; srun --gres=gpu:1 {show}; PET_MASTER_PORT=6001 srun --gres=gpu:1 {show}"
    job, whole, part, chosen = batch.run(lab, body, "--gres=gpu:2")
    assert (whole, chosen) == (job, "6001")
    assert part != job


def test_a_job_whose_personal_server_is_down_is_not_told_to_use_sudo(lab):
    run = batch.start(lab, "touch began; await go; squeue; touch asked")
    await_files(lab, "began")
    lab("server", "stop")
    (lab.folder / "go").touch()
    await_files(lab, "asked")
    assert "Run `rota server start` outside any job." in batch.log(lab, run)
