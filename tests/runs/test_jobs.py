"""What a job is given, and what it leaves."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.lab import alive, until

DAEMON = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid())
        open("daemon-is-up", "w").close()
        os.execve("/bin/sleep", ["sleep", "600"], {})
    os._exit(0)
while not os.path.exists("daemon-is-up"):
    time.sleep(0.01)
"""


def environment_of(lab, *options, **keywords):
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    return json.loads(lab("run", *options, "--", sys.executable, "-c", dump, **keywords).stdout)


def test_a_job_gets_the_submitters_folder_umask_and_environment(lab):
    folder = lab.folder / "déjà vu"
    folder.mkdir()
    assert lab("run", "--", "sh", "-c", "pwd; umask", cwd=folder, umask=0o027).stdout == f"{folder}\n0027\n"

    inherited = {"MINE": "a b\nc", "RAW": "\udcff", "SLURM_NTASKS": 4, "CUDA_VISIBLE_DEVICES": 3}
    found = environment_of(lab, "--env", "GIVEN=x=y", env=inherited)
    assert (found["MINE"], found["RAW"], found["GIVEN"]) == ("a b\nc", "\udcff", "x=y")
    assert "SLURM_NTASKS" not in found
    assert (found["CUDA_VISIBLE_DEVICES"], found["NVIDIA_VISIBLE_DEVICES"]) == ("", "void")
    assert (found["ROTA_RUN_ID"], found["ROTA_RESTARTS"], found["ROTA_NODE_RANK"]) == ("1001", "0", "0")
    assert 20000 <= int(found["PET_MASTER_PORT"]) < 29500
    assert os.path.isdir(found["ROTA_WORKSPACE"])


def test_jobs_side_by_side_get_different_ports(lab):
    runs = [lab.submit("--", "sh", "-c", "echo $PET_MASTER_PORT; exec sleep 600") for _ in range(4)]
    assert len({until(lambda run=run: lab.logs(run)) for run in runs}) == 4


def test_a_jobs_token_acts_as_its_owner_but_not_as_an_admin_and_dies_with_it(lab):
    script = "stat -c %a $ROTA_TOKEN_FILE; cat $ROTA_TOKEN_FILE; echo; rota submit -- true; rota server stop"
    result = lab("run", "--", "sh", "-c", script, status=5)
    mode, token, nested = result.stdout.split()
    assert mode == "600"
    assert "A job never acts as one" in result.stderr
    assert lab.finish(nested)["user"] == lab.json("server", "status")["user"]
    lab("ls", env={"ROTA_TOKEN": token}, status=5)


def test_a_script_is_copied_at_submit_and_given_its_arguments(lab):
    script = lab.folder / "my job.sh"
    script.write_text('#!/bin/sh\necho first "$@"\n')
    run = lab.submit("--hold", script.name, "a b", "--gpus", "--", "$HOME")
    script.write_text("#!/bin/sh\necho second\n")
    lab("release", run)
    assert lab.finish(run)["name"] == "my job.sh"
    assert lab.logs(run) == "first a b --gpus -- $HOME\n"


def test_a_script_as_people_save_it_runs_like_a_clean_one(lab):
    clean = "#!/bin/bash\nx=é\nif true; then\n  echo $x\nfi\n"
    saved = [
        clean.replace("\n", "\r\n").encode(),
        clean.replace("\n", "\r").encode(),
        clean.encode("utf-8-sig"),
        clean.replace("\n", "\r\n").encode("utf-16"),
        f"\n# A licence\n{clean}".encode(),
        clean.partition("\n")[2].rstrip().encode(),
    ]
    for data in saved:
        (lab.folder / "job").write_bytes(data)
        run = lab.submit("job")
        lab("wait", run)
        assert lab.logs(run) == "é\n", data


def test_a_python_script_still_finds_the_modules_beside_it(lab):
    (lab.folder / "code").mkdir()
    (lab.folder / "code" / "model.py").write_text("SIZE = 3")
    (lab.folder / "code" / "train.py").write_text("import model; print(model.SIZE)")
    run = lab.submit("code/train.py")
    lab("wait", run)
    assert lab.logs(run) == "3\n"


@pytest.mark.skipif("ROTA_TEST_CONDA" not in os.environ, reason="needs ROTA_TEST_CONDA, the path of a conda")
def test_conda_activate_works_in_a_script(lab):
    target = lab.folder / "an env"
    (target / "conda-meta").mkdir(parents=True)
    (target / "conda-meta" / "history").touch()
    (lab.folder / "job.sh").write_text(f'#!/bin/bash\nset -eu\nconda activate "{target}"\necho "$CONDA_PREFIX"\n')
    run = lab.submit("job.sh", env={"CONDA_EXE": os.environ["ROTA_TEST_CONDA"], "HOME": lab.folder})
    lab.finish(run)
    assert lab.logs(run) == f"{target}\n"


def test_output_is_not_held_back(lab):
    program = "import time; print('early'); time.sleep(600)"
    run = lab.submit("--", sys.executable, "-c", program, env={"PYTHONUNBUFFERED": None})
    with lab.start("logs", "-f", run) as follower:
        assert follower.stdout.readline() == "early\n"
        lab("cancel", run)
        assert follower.wait() == 0


def test_logs_are_byte_exact_and_survive_writes_to_dev_stderr(lab):
    data = os.urandom(3_000_000) + b"\r\n\x00\x1b[2J"
    (lab.folder / "data").write_bytes(data)
    run = lab.submit("--", "sh", "-c", "cat data; printf end > /dev/stderr")
    assert lab("logs", "-f", run, text=False).stdout == data + b"end"


def test_a_huge_log_does_not_grow_the_server(lab):
    lab("run", "--", "true")
    server = psutil.Process(lab.pid)
    before, size = server.memory_info().rss, 1 << 30
    with lab.start("run", "--", "head", "-c", size, "/dev/zero", text=False) as client:
        assert sum(map(len, iter(lambda: client.stdout.read(1 << 20), b""))) == size
    assert server.memory_info().rss - before < 30 << 20
    lab("server", "stop")  # or it might be moving the log
    for log in lab.home.glob("*/**/log"):
        log.unlink()


def test_each_way_of_ending_has_its_own_state_and_cause(lab):
    (lab.folder / "plain").touch()
    cases = [
        (["--", "sh", "-c", "exit 137"], "failed", 137, "Exited with status 137."),
        (["--", "sh", "-c", "kill -SEGV $$"], "failed", 139, "Killed by SIGSEGV."),
        (["--", "sh", "-c", "kill -TERM $$"], "failed", 143, "Killed by SIGTERM."),
        (["--", "no-such-program"], "failed", 127, "'no-such-program' was not found"),
        (["--", "./plain"], "failed", 126, "Permission denied"),
        (["--time", "1s", "--", "sleep", "600"], "timeout", 143, "Raise it with --time"),
    ]
    for options, state, code, reason in cases:
        (run,) = lab.json("wait", lab.submit(*options), status=code)
        assert (run["state"], run["exit_code"]) == (state, code)
        assert reason in run["reason"]


def test_a_folder_that_is_gone_by_the_start_fails_the_job_and_is_named(lab):
    (folder := lab.folder / "gone").mkdir()
    run = lab.submit("--hold", "--", "true", cwd=folder)
    folder.rmdir()
    lab("release", run)
    assert f"'{folder}' cannot be entered" in lab.finish(run)["reason"]


def test_cancel_gives_a_job_time_to_save_and_wait_does_not_call_that_success(lab):
    lab.configure((lab.home / "config.toml").read_text().replace('"1s"', '"60s"'))
    run = lab.submit("--", "sh", "-c", "trap 'echo saved; exit 0' TERM; echo up; while :; do sleep 0.1; done")
    until(lambda: lab.logs(run))
    lab("cancel", run)
    (ended,) = lab.json("wait", run, status=1)
    assert (ended["state"], ended["exit_code"]) == ("cancelled", 0)
    assert lab.logs(run).endswith("saved\n")


def test_cancel_kills_double_forked_children_before_the_slot_is_free(lab):
    run = lab.submit("--gpus", 4, "--", sys.executable, "-c", DAEMON + "time.sleep(600)")
    daemon = int(until(lambda: lab.logs(run)))
    following = lab.submit("--gpus", 4, "--", "test", "!", "-e", f"/proc/{daemon}")
    lab("cancel", run)
    lab("wait", following)
    assert lab.show(run)["state"] == "cancelled"


def test_what_a_job_leaves_running_ends_with_it(lab):
    daemon = int(lab("run", "--", sys.executable, "-c", DAEMON).stdout)
    assert not alive(daemon)


def test_a_submitted_job_survives_the_end_of_its_login_session(lab):
    gate = lab.gate()
    line = f"{subprocess.list2cmdline(['rota', 'submit', *gate.command()])}; exec sleep 600"
    with lab.popen("sh", "-c", line, start_new_session=True) as login:
        run, server = int(login.stdout.readline()), lab.pid
        lab.reach(run, "running")
        os.killpg(login.pid, signal.SIGHUP)
    gate.open()
    lab("wait", run)
    assert lab.pid == server


def test_an_empty_log_and_a_failed_array_say_where_to_look(lab):
    run = lab.submit("--hold", "--", "echo a && echo b")
    waiting = lab("logs", run)
    assert (waiting.stdout, f"no output yet. Run {run} is pending. Held" in waiting.stderr) == ("", True)
    with lab.start("logs", "-f", run) as follower:
        assert "is pending. Held" in follower.stderr.readline()
        lab("release", run)
        assert "give a line of shell to `sh -c`" in follower.stderr.read()

    array = lab.submit("--array", "0-1", "--", "sh", "-c", "echo hi; exit $ROTA_ARRAY_INDEX")
    assert f"did not complete: 1. See `rota why {array}_1`" in lab("wait", array, status=1).stderr
    assert lab("logs", f"{array}_1").stderr == ""
