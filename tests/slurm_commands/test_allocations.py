"""srun outside a job, and salloc."""

import signal
import termios

from tests.support.lab import until
from tests.support.terminal import Terminal


def test_srun_runs_its_tasks_in_a_job_of_their_own(lab):
    task = "read word; echo $word $SLURM_PROCID $CUDA_VISIBLE_DEVICES $SLURM_JOB_NAME; exit $((SLURM_PROCID * 3))"
    done = lab("srun", "-n2", "--gpus-per-task=1", "-l", "-t5", "sh", "-c", task, stdin="hello\n", status=3)
    assert sorted(done.stdout.splitlines()) == ["0: hello 0 0 sh", "1: hello 1 1 sh"]
    assert done.stderr.endswith(": task 1: Exited with exit code 3\n")
    assert [lab.show(1000)[key] for key in ("state", "gpus", "time")] == ["failed", 2, 300]

    (lab.folder / "sub").mkdir()
    done = lab("srun", "-D", "sub", "-o", "%j.out", "--export=NONE", "sh", "-c", "echo ${A-unset}", env={"A": 1})
    assert (done.stdout, done.stderr, (lab.folder / "sub/1001.out").read_text()) == ("", "", "unset\n")


def test_what_cannot_be_had_is_refused_with_slurms_statuses(lab):
    assert "srun: error: Unable to allocate resources" in lab("srun", "--gpus=9", "true", status=1).stderr
    assert "salloc: error: Job submit/allocate failed" in lab("salloc", "--gpus=9", "true", status=1).stderr
    assert "No command given" in lab("srun", status=1).stderr
    lab("srun", "--bogus", "true", status=255)
    lab("srun", "no-such-program", status=2)


def test_a_wait_is_told_and_can_be_given_up(lab):
    gate = lab.gate()
    lab.reach(lab.submit("--gpus", 4, *gate.command()), "running")
    assert "Requested nodes are busy" in lab("srun", "-G1", "--immediate", "true", status=1).stderr
    with lab.start("srun", "-G1", "true") as client:
        assert client.stderr.readline() == "srun: job 1002 queued and waiting for resources\n"
        client.send_signal(signal.SIGINT)
        assert (client.wait(), client.stderr.readline()) == (130, "srun: Job allocation 1002 has been revoked.\n")
    with lab.start("salloc", "-G1", "sh", "-c", "srun printenv SLURM_JOB_ID; exit 4") as client:
        assert client.stderr.readline() == "salloc: Pending job allocation 1003\n"
        gate.open()
        assert (client.stdout.read(), client.wait()) == ("1003\n", 4)
        assert client.stderr.read().splitlines() == [
            "salloc: job 1003 queued and waiting for resources",
            "salloc: job 1003 has been allocated resources",
            "salloc: Granted job allocation 1003",
            "salloc: Relinquishing job allocation 1003",
        ]


def test_ctrl_c_reaches_the_tasks(lab):
    with lab.start("srun", "sh", "-c", "trap 'echo caught; exit 5' INT; echo up; while :; do sleep 1; done") as client:
        assert client.stdout.readline() == "up\n"
        client.send_signal(signal.SIGINT)
        assert (client.stdout.read(), client.wait()) == ("caught\n", 5)


def test_salloc_opens_a_shell_in_which_srun_can_give_a_terminal(lab):
    terminal = Terminal(lab, "salloc", "--gres=gpu:1")
    terminal.expect("Granted job allocation 1000")
    until(lambda: not termios.tcgetattr(terminal.theirs)[3] & termios.ECHO)
    terminal.type("srun --pty sh -c 'stty size; echo $SLURM_JOB_NAME.$SLURM_STEP_ID; exec sh'\n")
    terminal.expect("30 100\r\ninteractive.0")
    terminal.resize(40, 120)
    terminal.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo re''sized; exit 6\n")
    terminal.expect("Exited with exit code 6")
    terminal.type("exit\n")
    terminal.expect("Relinquishing job allocation 1000\r\n")
    assert terminal.process.wait() == 6


def test_srun_pty_is_a_terminal_from_outside_too(lab):
    terminal = Terminal(lab, "srun", "--pty", "sh", "-c", "stty size; read word; echo got $word")
    terminal.expect("30 100\r\n")
    terminal.type("this\r")
    terminal.expect("got this\r\n")
    assert terminal.process.wait() == 0
