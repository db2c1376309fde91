"""squeue, sacct, sinfo and `scontrol show`, all looking at one server on which nothing changes."""

import getpass
import os
import re
import time
from datetime import datetime, timedelta

import pytest

from rota import Client
from rota.engines import zipapp
from rota.model.states import Awaited
from tests.slurm_commands.helpers import accounted, described, lines, queued, sbatch
from tests.support.lab import FOUR_GPUS, Lab, until

ME = getpass.getuser()
DONE, FAILED, KILLED, CANCELLED, BIG, BUSY, HELD, AFTER, NEVER, LATER, ARRAY, TASK_0, TASK_1 = range(1000, 1013)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("work")).configure(FOUR_GPUS)
    try:
        lab("pool", "set", "local", "aliases=gpu")
        for script in ("true", "exit 3", "kill -9 $$"):
            lab.finish(sbatch(lab, "-J", "short", script=script))
        sbatch(lab, script="touch started; exec sleep 600")
        until((lab.folder / "started").exists)
        lab("scancel", CANCELLED)
        lab.finish(CANCELLED)
        big = ["-J", "longjobname123", "-n2", "-c2", "--gres=gpu:4", "-t", "60", "--comment=hi", "-o", "%x-%j.log"]
        lab.reach(sbatch(lab, *big, script="sleep 600"), "running")
        sbatch(lab, "--gres=gpu:1", "-t", "1-2")
        sbatch(lab, "--hold", "-J", "größe", "-A", "lab", "--qos=high")
        sbatch(lab, f"--dependency=afterok:{BIG}")
        sbatch(lab, f"--dependency=afterok:{FAILED}")
        sbatch(lab, "--begin=now+1hour")
        sbatch(lab, "--array=0-4,6,8%2", "-t", "30", script="sleep 600")
        until(lambda: len(queued(lab, "%i", "-t", "R")) == 3)
        for task in (TASK_0, TASK_1):
            lab.reach(task, "running")
        lab.node = lab.json("nodes")[0]["name"]
        yield lab
    finally:
        lab.close()


def test_squeue_lays_out_waiting_jobs_and_then_running_ones(scene):
    def row(job, name, state, where):
        return f"{job:>18}     local {name:>8} {ME[:8]:>8} {state:>2}       0:00      1 {where}"

    assert [re.sub(r" [ \d]\d:\d\d ", "  0:00 ", line) for line in lines(scene, "squeue")] == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        row(BUSY, "wrap", "PD", "(Resources)"),
        row(HELD, "größe", "PD", "(JobHeldUser)"),
        row(AFTER, "wrap", "PD", "(Dependency)"),
        row(NEVER, "wrap", "PD", "(DependencyNeverSatisfied)"),
        row(LATER, "wrap", "PD", "(BeginTime)"),
        row(f"{ARRAY}_[2-4,6,8%2]", "wrap", "PD", "(JobArrayTaskLimit)"),
        row(BIG, "longjobn", "R", scene.node),
        row(f"{ARRAY}_0", "wrap", "R", scene.node),
        row(f"{ARRAY}_1", "wrap", "R", scene.node),
    ]


def test_the_long_layout_is_dated_and_never_cuts_a_duration(scene):
    date, heading, row = lines(scene, "squeue", "-l", "-j", BUSY)
    assert time.strptime(date)
    assert (
        heading
        == "             JOBID PARTITION     NAME     USER    STATE       TIME TIME_LIMI  NODES NODELIST(REASON)"
    )
    assert row.endswith(" PENDING       0:00 1-02:00:00      1 (Resources)")


def test_squeue_start_gives_the_planners_estimate(scene):
    _, row = lines(scene, "squeue", "--start", "-j", BUSY)
    (end,) = queued(scene, "%e", "-j", BIG)
    assert row.split()[5] == end


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["-o", "%T %b|%C|%m|%l|%k", "-j", BIG], ["RUNNING gres:gpu:4|4|64M|1:00:00|hi"]),
        (["-o", "id=%.6i.%6t.%3j", f"--jobs={BIG}"], [f"id=  {BIG}.R     .lon"]),
        (["-O", "JobID:6,state:.9x,numtasks:|,name", f"-j{BIG}"], [f"{BIG}    RUNNINGx2|longjobname123      "]),
        (["-o", "%E", "-j", f"{AFTER},{NEVER}"], [f"afterok:{BIG}(unfulfilled)", f"afterok:{FAILED}(failed)"]),
        (["--format=%i|%T", "--states=all", "--name", "short"], ["1000|COMPLETED", "1001|FAILED", "1002|FAILED"]),
        (["-o", "%i %t", "-t", "cd,CANCELLED", "-p", "gpu", "-u", ME], [f"{DONE} CD", f"{CANCELLED} CA"]),
        (["-o", "%i %a %q", "--me", "-A", "lab", "-q", "high"], [f"{HELD} lab high"]),
        (["-o", "%i", "-u", os.getuid(), "-t", "R", "-S", "-i"], [f"{ARRAY}_1", f"{ARRAY}_0", f"{BIG}"]),
        (["-o", "%i", "-r", "-t", "PD", "-j", ARRAY], [f"{ARRAY}_{index}" for index in (2, 3, 4, 6, 8)]),
        (["-o", "%i %A %F %K", "-j", f"{ARRAY}_1"], [f"{ARRAY}_1 {TASK_1} {ARRAY} 1"]),
        (["-o", "%i", "-j", f"{ARRAY}_[1-3]"], [f"{ARRAY}_[2-3%2]", f"{ARRAY}_1"]),
        (["-o", "%i", "-s", "-j", BIG], [f"{BIG}.batch"]),
        (["-j", DONE], []),
        (["-j", "98,99"], []),
        (["-p", "elsewhere"], []),
        (["-w", "elsewhere"], []),
    ],
)
def test_squeue_formats_and_filters(scene, options, expected):
    assert lines(scene, "squeue", "-h", *options) == expected


def test_a_format_comes_from_the_environment_unless_an_option_gives_one(scene):
    variables = {"SQUEUE_FORMAT": "%j", "SACCT_FORMAT": "jobname"}
    assert lines(scene, "squeue", "-j", HELD, env=variables) == ["NAME", "größe"]
    assert lines(scene, "squeue", "-j", HELD, "-o%i", env=variables) == ["JOBID", str(HELD)]
    assert lines(scene, "sacct", "-Pj", HELD, env=variables) == ["JobName", "größe"]


@pytest.mark.parametrize(
    "command",
    [
        ["squeue", "-t", "all", "-o", "%all"],
        ["sinfo", "-o", "%all"],
        ["sacct", "-P", "-o", "all"],
        ["sshare", "-P", "-o", "all"],
        ["sacctmgr", "-P", "list", "user", "format=all"],
    ],
)
def test_every_field_has_a_value_in_every_row(scene, command):
    heading, *rows = lines(scene, *command)
    assert {row.count("|") for row in rows} == {heading.count("|")}


def test_every_field_that_help_lists_can_be_asked_for(scene):
    for command in ("squeue", "sinfo"):
        names = re.sub(r"\(%.\)", "", scene(command, "--helpformat").stdout).split()
        for row in lines(scene, command, "-O", ",".join(f"{name}:|" for name in names)):
            assert row.count("|") == len(names) > 30


@pytest.mark.skipif("ROTA_TEST_OLD_PYTHON" not in os.environ, reason="needs ROTA_TEST_OLD_PYTHON, a Python 3.8")
def test_the_commands_say_the_same_on_python_3_8(scene, tmp_path):
    program = "import sys; from rota.cli.slurm.main import main; main(sys.argv[1], sys.argv[2:])"
    old, variables = os.environ["ROTA_TEST_OLD_PYTHON"], {"PYTHONPATH": zipapp.build(tmp_path)}
    for command in (
        f"squeue -t all -o %all -j {DONE},{HELD}",
        f"sacct -o all -j {CANCELLED}",
        f"scontrol show job {FAILED}",
        f"scontrol hold {HELD}",
        "scontrol show node",
        "sinfo -o %all",
        "scancel 99",
        "sshare -o user",
        "sacctmgr list user",
    ):
        said = scene.execute(old, "-c", program, *command.split(), env=variables).stdout
        assert said == scene(*command.split()).stdout


def test_asking_about_a_task_does_not_make_a_run_of_it(scene):
    assert accounted(scene, "JobID,State", "-j", f"{ARRAY}_8") == [f"{ARRAY}_[8%2]|PENDING"]
    assert scene.show(ARRAY)["array_left"] == "2-4,6,8"


def test_sacct_rules_its_table_and_marks_what_it_cuts(scene):
    assert lines(scene, "sacct", "-j", f"{BIG},{CANCELLED}") == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        "1003               wrap      local                     1 CANCELLED+      0:0 ",
        "1003.batch        batch                                1  CANCELLED     0:15 ",
        "1004         longjobna+      local                     4    RUNNING      0:0 ",
        "1004.batch        batch                                4    RUNNING      0:0 ",
    ]
    assert lines(scene, "sacct", "-nXj", BIG, "-o", "jobname%-16,state%3") == ["longjobname123   RU+ "]
    assert lines(scene, "sacct", "-bpXj", FAILED) == ["JobID|State|ExitCode|", f"{FAILED}|FAILED|3:0|"]


def test_sacct_tells_how_each_job_ended(scene):
    assert accounted(scene, "state,exitcode,reason", "-X", "-j", "1000,1001", "-j", "1002", "-j", "1003") == [
        "COMPLETED|0:0|None",
        "FAILED|3:0|NonZeroExitCode",
        "FAILED|0:9|JobLaunchFailure",
        f"CANCELLED by {os.getuid()}|0:0|None",
    ]
    (batch,) = accounted(scene, "JobID,MaxRSS,ReqMem,NTasks", "-j", f"{DONE}.batch")
    assert re.fullmatch(rf"{DONE}\.batch\|[1-9][0-9]*K\|\|1", batch)


def test_sacct_answers_submitit_about_an_array(scene):
    assert lines(scene, "sacct", "-o", "JobID,State,NodeList", "--parsable2", "-j", ARRAY, "-j", 99) == [
        "JobID|State|NodeList",
        *(f"{ARRAY}_{row}|RUNNING|{scene.node}" for row in ("0", "0.batch", "1", "1.batch")),
        f"{ARRAY}_[2-4,6,8%2]|PENDING|None assigned",
    ]


def test_sacct_answers_snakemake_about_a_name(scene):
    start = f"{datetime.now() - timedelta(2):%Y-%m-%dT%H:00}"
    command = (
        f"sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime {start} --endtime now"
    )
    assert lines(scene, *command.split(), "--name", "short") == ["1000|COMPLETED", "1001|FAILED", "1002|FAILED"]


def test_sacct_keeps_to_its_window_on_the_callers_clock(scene):
    def count(*window, zone="UTC"):
        return len(lines(scene, "sacct", "-nX", "--name=short", *window, env={"TZ": zone}))

    assert (count("-S", "now-1hour"), count("-S", "now"), count("-S", "yesterday", "-E", "now-1hour")) == (3, 0, 0)
    in_an_hour = time.strftime("%Y-%m-%dT%H:%M", time.gmtime(time.time() + 3600))
    assert (count("-S", in_an_hour), count("-S", in_an_hour, zone="EAST-9")) == (0, 3)
    assert count("-S", "now-1days", "-s", "F") == 2


def test_scontrol_shows_a_job(scene):
    assert scene("scontrol", "show", "job", BIG).stdout.endswith("\n   TresPerNode=gres:gpu:4\n   \n\n")
    wanted = {
        "JobId": str(BIG),
        "UserId": f"{ME}({os.getuid()})",
        "JobState": "RUNNING",
        "TimeLimit": "01:00:00",
        "BatchHost": scene.node,
        "NumTasks": "2",
        "CPUs/Task": "2",
        "TRES": "cpu=4,mem=64M,node=1,billing=4,gres/gpu=4",
        "WorkDir": str(scene.folder),
        "StdIn": "/dev/null",
        "StdErr": f"{scene.folder}/longjobname123-{BIG}.log",
    }
    assert wanted.items() <= described(scene, f"jobid={BIG}").items()
    assert os.path.exists(described(scene, "job", f"{ARRAY}_1")["StdOut"])
    assert [line.split(" JobName")[0] for line in lines(scene, "scontrol", "-o", "show", "job", ARRAY)] == [
        f"JobId={TASK_0} ArrayJobId={ARRAY} ArrayTaskId=0",
        f"JobId={TASK_1} ArrayJobId={ARRAY} ArrayTaskId=1",
        f"JobId={ARRAY} ArrayJobId={ARRAY} ArrayTaskId=2-4,6,8%2 ArrayTaskThrottle=2",
    ]


def test_scontrol_shows_nodes_partitions_and_settings(scene):
    node = described(scene, "node", scene.node)
    assert (node["State"], node["CPUAlloc"], node["CfgTRES"]) == ("MIXED", "6", "cpu=8,mem=32G,billing=8,gres/gpu=4")
    partition = described(scene, "partition", "gpu")
    assert (partition["PartitionName"], partition["Default"], partition["MaxTime"]) == ("local", "YES", "UNLIMITED")
    settings = lines(scene, "scontrol", "show", "config")
    assert {"MinJobAge               = 300 sec", "MaxArraySize            = 100000"} <= set(settings)
    assert scene("scontrol", "show", "node", "x", status=1).stdout == "Node x not found\n"


def test_sinfo_has_slurms_layouts(scene):
    assert lines(scene, "sinfo") == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        f"local*       up   infinite      1    mix {scene.node}",
    ]
    assert lines(scene, "sinfo", "-sh") == [f"local*       up   infinite          1/0/0/1 {scene.node}"]
    assert lines(scene, "sinfo", "-Nh")[0].split() == [scene.node, "1", "local*", "mix"]
    assert lines(scene, "sinfo", "-Nl")[2].split()[3:7] == ["mixed", "8", "1:8:1", "32768"]
    assert lines(scene, "sinfo", "-o", "%P") == ["PARTITION", "local*"]
    assert lines(scene, "sinfo", "-hp", "gpu", "-O", "cpusstate:|,gres:|,gresused:") == [
        "6/2/0/8|gpu:a100:4|gpu:a100:4(IDX:0-3)"
    ]
    assert lines(scene, "sinfo", "-ht", "idle") == []


def test_someone_with_no_team_has_no_account_for_a_tool_to_check_against(scene):
    assert lines(scene, "sacctmgr", "-n", "-s", "list", "user", ME, "format=account%256") == []
    assert lines(scene, "sshare", "-U", "--format", "Account%256", "--noheader") == []


def test_the_sdk_searches_and_says_what_a_run_waits_for(scene):
    with Client(home=scene.home) as client:
        assert [run.id for run in client.search(name="short", since=datetime.now() - timedelta(1))] == [
            1000,
            1001,
            1002,
        ]
        assert [run.id for run in client.search([f"{ARRAY}_1"])] == [ARRAY, TASK_1]
        assert [run.waiting_for for run in client.search([BIG, BUSY, HELD])] == [None, Awaited.ROOM, Awaited.OWNER]
        assert client.get(CANCELLED).cancelled_by == ME


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("squeue -j 99", "slurm_load_jobs error: Invalid job id specified"),
        ("squeue -j abc", "squeue: error: Invalid job id: abc"),
        ("squeue -j 1_[0-999999999]", "squeue: error: At most 100,000 jobs can be named at once."),
        ("squeue --bogus", "squeue: unrecognized option '--bogus'"),
        ("squeue -O bogus", "squeue: error: Invalid job format specification: bogus"),
        ("squeue -o %.5!", "squeue: error: Invalid job format specification: !"),
        ("squeue -S bogus", "squeue: error: Invalid job sort specification: bogus"),
        ("squeue -t bogus", "squeue: error: Invalid job state specified: bogus"),
        ("squeue -u nobody-here", "squeue: error: Invalid user: nobody-here"),
        ("squeue -i 0", "squeue: error: --iterate=0 is not a number of seconds."),
        ("sacct -o jobid,bogus", 'sacct: error: Invalid field requested: "bogus"'),
        ("sacct -j 1.x", "sacct: error: Bad job/step specified: 1.x"),
        ("sacct -S bogus", "sacct: error: 'bogus' is not a time."),
        ("sinfo -O bogus", "sinfo: error: Invalid node format specification: bogus"),
        ("sinfo -t bogus", "sinfo: error: Invalid node state specified: bogus"),
        ("scontrol show job 99", "slurm_load_jobs error: Invalid job id specified"),
        ("scontrol show bogus", "invalid entity:bogus for keyword:show"),
        ("scontrol bogus", "invalid keyword: bogus"),
        ("scontrol hold 99", "Invalid job id specified for job 99"),
        ("scontrol update JobId=1006 Bogus=1", "scontrol: error: Update of this parameter is not supported: Bogus=1"),
        ("scancel", "scancel: error: No job identification provided"),
        ("scancel 1006 abc", "scancel: error: Invalid job id abc"),
        ("scancel --name=", "scancel: error: --name has no value."),
        ("scancel --me ,", "scancel: error: A job id has no value."),
        ("scancel -s BOGUS 1006", "scancel: error: Unknown job signal: BOGUS"),
        ("scancel 1004.0", "scancel: error: One step cannot be cancelled"),
        ("sacctmgr add account x", "sacctmgr: error: Only list and show work here."),
    ],
)
def test_a_mistake_is_named_and_exits_with_1(scene, command, complaint):
    result = scene(*command.split(), status=1)
    assert (result.stderr[: len(complaint)], result.stdout) == (complaint, "")


def test_host_lists_need_no_server(lab):
    lab.fork_server = None
    assert lines(lab, "scontrol", "show", "hostnames", "gpu[08-10],x") == ["gpu08", "gpu09", "gpu10", "x"]
    assert lines(lab, "scontrol", "show", "hostname", env={"SLURM_JOB_NODELIST": "n[1-2]"}) == ["n1", "n2"]
    assert lines(lab, "scontrol", "show", "hostlist", "n2,n1,n3") == ["n[2,1,3]"]
    (lab.folder / "hosts").write_text("\ufeffn10\r\nn9\r\n\r\nn9\r\n")
    assert lines(lab, "scontrol", "show", "hostlistsorted", lab.folder / "hosts") == ["n[9-10]"]
    assert os.listdir(lab.home) == ["config.toml"]
