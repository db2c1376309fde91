"""Which variables and resource limits a run gets, by the way in which it was submitted."""

import pytest

from rota.server.runs.submit.variables import job_environment
from tests.support import batch, needs

SHOW = "env | grep -E '^(SLURM|MASTER_|PET_NNODES|RANK)' | cut -d= -f1 | sort"


def test_a_plain_run_has_torchruns_variables_and_none_of_slurms(shared):
    assert shared.bob("run", "--", "sh", "-c", SHOW).stdout == "PET_NNODES\n"


def test_a_command_entered_in_a_reservation_has_none_of_slurms_variables(shared):
    shared.bob("deploy", "desk")
    assert shared.bob("exec", "desk", "--", "sh", "-c", SHOW).stdout == "PET_NNODES\n"


def test_a_slurm_job_and_its_steps_leave_master_addr_to_the_user(shared):
    names = batch.run(shared.bob, f'{SHOW}; srun sh -c "{SHOW}"')
    assert [names.count(name) for name in ("SLURM_JOB_ID", "PET_NNODES", "MASTER_ADDR", "MASTER_PORT")] == [2, 2, 0, 0]


def test_a_script_with_directives_is_a_slurm_job_under_rota_submit_too(shared):
    run = shared.bob.submit("-", stdin="#!/bin/sh\n#SBATCH -n2\necho $SLURM_JOB_ID $SLURM_NTASKS\n")
    shared.bob.finish(run)
    assert shared.bob.logs(run) == f"{run} 2\n"


def test_srun_in_a_plain_run_starts_a_step_whose_tasks_have_slurms_variables(shared):
    script = "srun -n2 sh -c 'echo $SLURM_JOB_ID $SLURM_PROCID/$SLURM_NTASKS $SLURM_JOB_NUM_NODES' | sort"
    run = shared.bob.submit("--cpus", 2, "-", stdin=script)
    assert [step["tasks"] for step in shared.bob.finish(run)["attempts"][0]["steps"]] == [2]
    assert shared.bob.logs(run) == f"{run} 0/2 1\n{run} 1/2 1\n"


def test_an_enclosing_jobs_variables_do_not_reach_a_run(shared):
    enclosing = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "MASTER_ADDR": "n1", "MASTER_PORT": 6001, "RANK": 3}
    assert shared.bob("run", "--", "sh", "-c", SHOW, env=enclosing).stdout == "PET_NNODES\n"


def test_a_plain_script_is_warned_of_a_slurm_variable_that_will_be_empty(lab):
    said = lab("submit", "--hold", "--array", "0-1", "-", stdin="echo > out-$SLURM_ARRAY_TASK_ID").stderr
    assert "$SLURM_ARRAY_TASK_ID will be empty" in said


@needs.program("mpirun")
@pytest.mark.parametrize("cpus", [1, 2])
def test_mpirun_starts_two_ranks_in_a_plain_run(shared, cpus):
    ranks = shared.bob("run", "--cpus", cpus, "--", "mpirun", "-np", 2, "printenv", "OMPI_COMM_WORLD_RANK").stdout
    assert sorted(ranks.split()) == ["0", "1"]


@pytest.mark.parametrize("how", ["run --", "srun", "salloc"])
def test_the_submitters_limits_reach_a_run(shared, how):
    typed = f"ulimit -Ss 16000 -Sn 700; rota {how} bash -c 'ulimit -Ss; ulimit -Sn'"
    assert shared.bob.execute("bash", "-c", typed).stdout == "16000\n700\n"


def test_no_submission_raises_a_limit_past_the_hard_one(shared):
    hard = shared.bob("run", "--", "bash", "-c", "ulimit -Hn").stdout
    arguments = "['bash', '-c', 'ulimit -Sn; ulimit -Hn'], ulimits={'NOFILE': -1}"
    submit = f"import rota; print(rota.Client().submit({arguments}).id)"
    run = int(shared.bob.execute(shared.bin_folder / "python", "-c", submit).stdout)
    shared.bob.finish(run)
    assert shared.bob.logs(run) == hard * 2


@pytest.mark.parametrize("variable", ["ROTA_PROXY_TOKEN", "ROTA_SCRIPT_DIR"])
def test_a_job_does_not_inherit_what_was_set_for_the_run_that_submits_it(variable):
    assert job_environment({variable: "theirs", "MODE": "fast"}, {}) == {"MODE": "fast", "PYTHONUNBUFFERED": "1"}


def test_a_run_inherits_nothing_that_ends_with_its_submitters_login():
    session = ["XDG_RUNTIME_DIR", "XDG_SESSION_ID", "XDG_SESSION_TYPE", "XDG_SEAT", "DBUS_SESSION_BUS_ADDRESS"]
    login = dict.fromkeys([*session, "XDG_CACHE_HOME"], "x") | {"TMPDIR": "/run/user/1000/tmp"}
    assert job_environment(login, {}).keys() == {"XDG_CACHE_HOME", "PYTHONUNBUFFERED"}
