"""No option of a Slurm-named command is passed over in silence, and no list is cut short."""

import pytest

from rota.slurm_syntax.ignored_options import FOR_A_JOB, FOR_A_STEP
from rota.slurm_syntax.options import options_of
from tests.support import batch


def submit(caller, *options, script="#!/bin/sh\ntrue\n", **more):
    return caller("sbatch", "--hold", *options, stdin=script, **more)


def test_every_option_that_is_said_to_be_obeyed_exists():
    tables = [options_of(command) for command in ("sbatch", "srun", "salloc")]
    assert [name for name in FOR_A_JOB | FOR_A_STEP if not any(name in table for table in tables)] == []


def test_sbatch_names_each_option_that_it_ignores(shared):
    options = ["--nice=10", "--priority=5", "--time-min=5", "--hint=nomultithread", "--wckey=k", "--oversubscribe"]
    options += ["--exclusive=user", "--clusters=other", "--qos=high", "--switches=1", "--container-mounts=/a:/b"]
    options += ["--mail-user=a@example.org", "--mem-per-gpu=1G"]
    said = submit(shared.bob, *options).stderr
    assert [each for each in options if f"{each.partition('=')[0]} is ignored: " not in said] == []


def test_an_option_that_asks_for_what_happens_anyway_gets_no_warning(lab):
    assert submit(lab, "--nice=0", "--clusters=rota", "--wait-all-nodes=1", "--qos=normal", "-N1").stderr == ""


def test_an_ignored_directive_or_variable_is_named_by_its_place(lab):
    variables = {"SBATCH_WCKEY": "k", "SBATCH_TIME": "5"}
    said = submit(lab, script="#!/bin/sh\n#SBATCH --nice=5\n#SBATCH --wrap=true\n", env=variables).stderr
    for words in ("line 2: --nice is", "line 3: --wrap is", "SBATCH_WCKEY: --wckey is", "SBATCH_TIME is"):
        assert f"{words} ignored" in said


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--gres=gpu:2", "--gpus-per-node=1"], "--gres is ignored"),
        (["--gres=gpu:2", "--gpus=1"], "--gres counts"),
        (["--signal=USR1@60"], "--signal is sent only before a time limit"),
        (["-N2", "-n1"], "setting nnodes to 1"),
    ],
)
def test_an_option_that_loses_to_another_is_named(lab, options, words):
    assert words in submit(lab, *options).stderr


def test_no_time_limit_under_max_runtime_gets_a_warning(shared):
    shared("limits", "set", "--default", "max_runtime=1h")
    assert "max_runtime is 1h" in submit(shared.bob, "--time=0").stderr
    assert "max_runtime is 1h" in shared.bob("submit", "--hold", "--time", "none", "--", "true").stderr
    assert "max_runtime" not in submit(shared.bob).stderr


def test_lifting_a_time_limit_under_max_runtime_is_refused(shared):
    shared("limits", "set", "--default", "max_runtime=1h")
    run = int(submit(shared.bob, "--parsable", "--time=10").stdout)
    said = shared.bob("scontrol", "update", f"JobId={run}", "TimeLimit=UNLIMITED", status=1).stderr
    assert "max_runtime is 1h" in said
    assert shared.bob.show(run)["time"] == 600


def test_a_step_that_will_be_refused_is_named_at_submit(lab):
    script = "#!/bin/sh\nsrun python a.py --image x\n# srun --multi-prog\nsrun -n 1 \\\n  --container-image=a/b true\n"
    (warning,) = submit(lab, script=script).stderr.splitlines()
    assert "srun --container-image, which will be refused" in warning


def test_slurm_tmpdir_is_the_jobs_scratch_folder(lab):
    script = 'touch "${SLURM_TMPDIR:?}/data" && ls "$ROTA_SCRATCH"'
    lab("sbatch", "--wait", "--output=log", "--wrap", script)
    assert (lab.folder / "log").read_text() == "data\n"


def test_rota_submit_does_not_run_a_script_that_is_only_to_be_tested(lab):
    assert "--test-only" in lab("submit", "-", stdin="#!/bin/sh\n#SBATCH --test-only\ntrue\n", status=3).stderr


def test_a_step_names_each_option_that_it_ignores(lab):
    said = batch.run(lab, "srun --mem=1G --partition=other --cpu-bind=map_cpu:1 --cpu-freq=high true")
    assert [line.split()[2] for line in said] == ["--mem", "--partition", "--cpu-bind", "--cpu-freq"]


def test_srun_outside_a_job_warns_once(lab):
    assert lab("srun", "--mpi=pmix", "--nice=3", "-l", "true").stderr.count("is ignored") == 2


def test_srun_obeys_its_variables(lab):
    variables = {"SLURM_LABELIO": 1, "SLURM_NTASKS": 2}
    assert sorted(lab("srun", "echo", "hi", env=variables).stdout.splitlines()) == ["0: hi", "1: hi"]


@pytest.mark.parametrize(
    ("typed", "loser"),
    [
        ("squeue --me -u nobody", "user"),
        ("squeue -o %i -O name", "Format"),
        ("squeue -M other", "clusters"),
        ("sacct --delimiter=,", "delimiter"),
        ("sinfo -s -R", "list-reasons"),
        ("sshare -l", "long"),
        ("scancel --hurry 999", "hurry"),
        ("scontrol -d ping", "details"),
    ],
)
def test_a_listing_names_the_option_that_it_ignores(lab, typed, loser):
    assert f"--{loser} is ignored" in lab(*typed.split()).stderr


def test_names_narrow_what_scontrol_and_sacctmgr_list(lab):
    assert lab("scontrol", "show", "config", "clustername").stdout.splitlines()[1:] == [f"{'ClusterName':23} = rota"]
    assert lab("sacctmgr", "-n", "list", "qos", "high").stdout == ""


def test_squeue_shows_all_of_an_arrays_indices_in_a_narrow_column(lab):
    run = int(submit(lab, "--parsable", "--array=1,3,7,8,20,31,44,45,46,90").stdout)
    assert lab("squeue", "-h").stdout.split()[0] == f"{run}_[1,3,7-8,20,31,44-46,90]"


def test_sacct_says_how_many_steps_it_lacks(lab):
    run = batch.start(lab, "seq 103 | xargs -P4 -I{} srun --overlap true")
    lab.finish(run)
    listed = lab("sacct", "-nPj", run, "-o", "jobid")
    assert len(listed.stdout.splitlines()) == 2 + 100
    assert "had 3 earlier steps" in listed.stderr
