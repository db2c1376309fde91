"""sbatch against a real server. What it shares with real Slurm is in the differential test."""

import time

import pytest

from rota.node.spool import Spool
from tests.support.lab import until

SHOW = "env | grep -E '^(SLURM|MINE|CUDA_VISIBLE)' | sort"


def sbatch(lab, *arguments, header="", body=SHOW, **options):
    (lab.folder / "job.sh").write_text(f"#!/bin/sh\n{header}\n{body}\n")
    return lab("sbatch", *arguments, "job.sh", **options)


def submit(lab, *arguments, **options):
    return int(sbatch(lab, "--parsable", *arguments, **options).stdout)


def variables(lab, run):
    assert lab.finish(run)["state"] == "completed"
    return dict(line.split("=", 1) for line in lab.logs(run).splitlines())


def test_the_command_line_beats_variables_which_beat_the_script(lab):
    header = "#SBATCH -J script --time=5 --mem-per-cpu=1G # a comment\n#SBATCH -c 3"
    run = submit(lab, "-t", "7", "--mem=2G", header=header, env={"SBATCH_JOB_NAME": "variable", "SBATCH_TIMELIMIT": 6})
    shown = lab.show(run)
    assert (shown["name"], shown["time"], shown["memory"], shown["cpus"]) == ("variable", 420, 2 << 30, 3)


def test_rota_submit_reads_directives_and_its_own_flags_win(lab):
    (lab.folder / "job.sh").write_text(f"#SBATCH -J theirs -t 5 --gpus=4 --mem=1G --tmp=1G\n{SHOW}")
    done = lab("submit", "--gpus", 1, "--time", "none", "job.sh")
    shown = lab.show(run := int(done.stdout))
    assert (shown["name"], shown["time"], shown["gpus"], shown["memory"]) == ("theirs", None, 1, 1 << 30)
    assert "job.sh, line 1: --tmp is ignored" in done.stderr
    assert "SLURM_GPUS" not in variables(lab, run)


def test_a_task_count_is_set_only_when_asked_for(lab):
    assert not {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "SLURM_JOB_GPUS"} & set(variables(lab, submit(lab)))
    found = variables(lab, run := submit(lab, "--ntasks-per-node=2", "-c2", "--gpus-per-task=1"))
    assert [found[f"SLURM_{name}"] for name in ("NTASKS", "NPROCS", "CPUS_ON_NODE", "GPUS_ON_NODE", "JOBID")] == [
        "2",
        "2",
        "4",
        "2",
        str(run),
    ]


def test_export_chooses_what_is_inherited(lab):
    env = {"MINE_A": "a", "MINE_B": "b"}
    for export, expected in {
        "ALL,MINE_C=c": {"MINE_A": "a", "MINE_B": "b", "MINE_C": "c"},
        "MINE_B,MINE_C='c,d'": {"MINE_B": "b", "MINE_C": "c,d"},
        "NONE": {},
    }.items():
        run = submit(lab, f"--export={export}", env=env, body="env | grep MINE_ | grep -v ^SLURM; true")
        lab.finish(run)
        assert dict(line.split("=") for line in lab.logs(run).splitlines() if "MINE_" in line) == expected


def test_a_submit_from_a_job_inherits_nothing_of_its_allocation(lab):
    outer = submit(lab, "-n2", "--gres=gpu:2", "--array=5", body=f'rota sbatch --parsable --wrap "{SHOW}" > inner')
    lab.finish(outer)
    found = variables(lab, inner := int((lab.folder / "inner").read_text()))
    assert not {"SLURM_NTASKS", "SLURM_ARRAY_TASK_ID", "SLURM_GPUS_ON_NODE"} & set(found)
    assert (found["SLURM_JOB_ID"], lab.show(inner)["gpus"]) == (str(inner), 0)


def test_wait_gives_the_highest_status_of_an_array(lab):
    sbatch(lab, "-W", "--array=0,5,2", body="exit $SLURM_ARRAY_TASK_ID", status=5)


def test_a_begin_time_is_kept_across_a_restart(lab):
    later, before = submit(lab, "--begin=now+1hour"), time.time()
    soon = submit(lab, "--begin=now+2", body="date +%s.%N")
    lab.kill_server()
    lab.finish(soon)
    assert float(lab.logs(soon)) >= before + 2
    shown = lab.show(later)
    assert shown["state"] == "pending"
    assert "may not begin" in shown["reason"]
    assert shown["estimated_start"]


def test_rota_submit_reads_a_begin_time_by_the_submitters_clock(lab):
    day = f"{time.gmtime().tm_year + 2}-01-02"
    (lab.folder / "job.sh").write_text(f"#!/bin/sh\n#SBATCH --begin={day}T09:00\ntrue\n")
    lab("server", "start")
    run = lab.submit("job.sh", env={"TZ": "JST-9"})
    assert lab.show(run)["estimated_start"].startswith(f"{day}T00:00")


def test_a_dependency_that_cannot_be_met_waits_unless_told_otherwise(lab):
    failing = submit(lab, "--hold", body="exit 1")
    waits, killed, runs = (
        submit(lab, *options.format(failing).split())
        for options in ("-d afterok:{}", "-d afterok:{} --kill-on-invalid-dep=yes", "-d {}")
    )
    lab("release", failing)
    assert [lab.finish(run)["state"] for run in (killed, runs)] == ["cancelled", "completed"]
    assert f"on run {failing} can never be met" in lab.reach(waits, "pending")["reason"]


def test_after_with_a_delay_waits_that_long_from_the_start(lab):
    first = submit(lab)
    lab.finish(first)
    assert "may not begin" in lab.show(submit(lab, "-d", f"after:{first}+5"))["reason"]


def test_test_only_foretells_a_start_and_queues_nothing(lab):
    lab.reach(lab.submit("--gpus", 4, "--time", "2d", *lab.gate().command()), "running")
    told = sbatch(lab, "--test-only", "--gres=gpu:1").stderr
    assert time.strftime("%Y-%m-%d", time.localtime(time.time() + 86400)) < told.split("start at ")[1][:10]
    assert len(lab.json("ls")) == 1
    assert "can never fit" in sbatch(lab, "--test-only", "--gres=gpu:5", status=1).stderr


def test_another_sites_names_work_once_they_are_aliased(lab):
    assert lab.show(submit(lab, "-A", "any-label"))["team"] is None
    lab("team", "add", "vision")
    lab("user", "set", lab.json("user", "list")[0]["name"], "--team", "vision")
    assert "aliases=" in sbatch(lab, "-p", "a100", status=1).stderr
    assert "--aliases" in sbatch(lab, "-A", "def-lab", status=1).stderr
    lab("pool", "set", "local", "aliases=a100")
    lab("team", "set", "vision", "--aliases", "*")
    shown = lab.show(submit(lab, "-p", "h100,a100", "-A", "def-lab"))
    assert (shown["pool"], shown["team"]) == ("local", "vision")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_as_people_save_it_runs_like_a_clean_one(lab, encoding):
    text = "# Licence\r\n#!/bin/bash\r\n#SBATCH --job-name=\u201cmodèle un\u201d\t#\r\n#SBATCH\xa0-c 2\r\necho $1\r\n"
    (lab.folder / "mon modèle.sh").write_bytes(text.encode(encoding))
    run = lab("sbatch", "-W", "mon modèle.sh", "a b").stdout.split()[-1]
    assert (lab.show(run)["name"], lab.show(run)["cpus"], lab.logs(run)) == ("modèle un", 2, "a b\n")


def test_bad_input_is_named_with_slurms_status_and_nothing_is_queued(lab):
    for header, status, cause in [
        ("#SBATCH --bogus", 255, "job.sh, line 2: unrecognized option '--bogus'"),
        ("\n#SBATCH --tim=5", 255, "line 3: option '--tim=5' is ambiguous"),
        ("#SBATCH --job-name=a b", 255, "line 2: Invalid directive found in batch script: 'b'"),
        ("#SBATCH -J 'a", 1, "line 2: A quote is opened"),
        ("#SBATCH -t soon", 255, "line 2: Invalid --time specification"),
        ("#SBATCH --mem=1G --mem-per-cpu=1G", 1, "mutually exclusive"),
        ("#SBATCH --array=0-999999999", 1, "at most 100,000 tasks"),
        ("#SBATCH --gres=foo:1", 1, "line 2: Invalid --gres specification"),
        ("#SBATCH --gres=gpu:$N", 1, "not expanded in a directive. Write it like gpu:2 or gpu:a100:2."),
        ("#SBATCH --gres=gpu:h100:1", 1, "None of its GPUs is of the model 'h100'"),
        ("#SBATCH --gres=gpu:a100:5", 1, "Ask for no more than that"),
        ("\0", 1, "is a program, not a script. Run it with --wrap."),
        ("#SBATCH -o ~/logs/%j.out", 1, "line 2: Invalid --output specification: '~/logs/%j.out' would be taken"),
        ("#SBATCH -e $SCRATCH/err", 1, "line 2: Invalid --error specification"),
        ("#SBATCH -o logs/$USER/out", 1, "variables are not expanded"),
        ("#SBATCH -d afterok:99999", 1, "no run 99999"),
        ("#SBATCH -D missing", 1, "no folder 'missing'"),
        ("#SBATCH -w elsewhere", 1, "no node 'elsewhere'"),
        ("#SBATCH -N2", 1, "can never fit"),
        ("#SBATCH --container-image=x", 1, "cannot obey --container-image"),
        ("#SBATCH -H\n" * 100_000, 1, "limit of 256K"),
    ]:
        assert cause in sbatch(lab, header=header, status=status).stderr
    assert lab.json("ls", "--all") == []


def test_lines_that_look_like_directives_and_are_not_get_a_warning(lab):
    told = sbatch(lab, header="  #SBATCH -J a", body="true\n#SBATCH -J b").stderr
    assert "line 2: this #SBATCH is ignored" in told
    assert "line 4: this #SBATCH and any below" in told
    assert sbatch(lab, body="cat <<END\n#SBATCH -J child\nEND").stderr == ""


def test_many_cpus_with_the_default_memory_get_a_warning(lab):
    assert "6 CPUs share the default 4G of memory" in sbatch(lab, "-H", "-c6").stderr
    assert sbatch(lab, "-H", "-c6", "--mem=4G").stderr == ""


def test_a_rendezvous_is_inherited_from_a_plain_shell_and_not_from_a_job(lab):
    show = "echo $RANK-$WORLD_SIZE-$MASTER_PORT"
    env = {"RANK": 16, "WORLD_SIZE": 4, "MASTER_PORT": 6001}
    lab.finish(outer := submit(lab, env=env, body=f"{show}; sbatch --parsable --wrap '{show}' > inner"))
    lab.finish(inner := int((lab.folder / "inner").read_text()))
    assert lab.logs(outer) == "16-4-6001\n"
    assert lab.logs(inner) == "--\n"


@pytest.mark.parametrize(("setting", "graces"), [("", [30, 10]), ('grace = "2s"', [2, 2])])
def test_a_job_has_slurms_time_to_save_unless_the_server_sets_one(lab, setting, graces):
    lab.configure(f'[local]\ncpus = 2\nmemory = "8G"\n[server]\n{setting}')
    runs = [submit(lab, body="exec sleep 600"), lab.submit("--", "sleep", "600")]
    until(lambda: all(lab.show(run)["state"] == "running" for run in runs))
    assert [Spool(f"{lab.home}/spool/{run}.1").spec().grace for run in runs] == graces
