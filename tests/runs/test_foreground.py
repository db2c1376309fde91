"""`rota run` and `rota shell`."""

import os
import signal
import subprocess
import sys
import termios

from tests.support.lab import alive, until
from tests.support.terminal import Terminal


def test_run_keeps_the_streams_apart_and_exits_with_the_jobs_status(lab):
    result = lab("run", "--", "sh", "-c", "echo one; echo two >&2; echo three; exit 42", status=42)
    assert (result.stdout, result.stderr) == ("one\nthree\n", "two\n")
    assert sorted(lab.logs(1000).split()) == ["one", "three", "two"]


def test_run_passes_on_stdin_byte_for_byte(lab):
    data = os.urandom(5_000_000)
    assert lab("run", "--", "cat", stdin=data, text=False).stdout == data
    assert lab("run", "--", "head", "-c", 1, stdin=data, text=False).stdout == data[:1]


def test_ctrl_c_reaches_the_job_and_a_second_cancels_it(lab):
    program = "import signal, time\nsignal.signal(2, lambda *_: print('caught'))\nprint('up')\ntime.sleep(600)"
    with lab.start("run", "--", sys.executable, "-c", program) as client:
        assert client.stdout.readline() == "up\n"
        client.send_signal(signal.SIGINT)
        assert client.stdout.readline() == "caught\n"
        client.send_signal(signal.SIGINT)
        assert client.wait() == 130
    assert lab.show(1000)["state"] == "cancelled"


def test_a_waiting_run_says_why_and_ctrl_c_takes_it_out_of_the_queue(lab):
    lab.submit("--gpus", 4, *lab.gate().command())
    with lab.start("run", "--gpus", 1, "--", "true") as client:
        assert client.stderr.readline().startswith("Run 1001 is waiting. Waiting for 1 GPU")
        client.send_signal(signal.SIGINT)
        assert client.wait() == 130
    assert lab.show(1001)["state"] == "cancelled"


def test_the_job_ends_when_its_client_is_killed(lab):
    with lab.start("run", "--", "sh", "-c", "echo $$; exec sleep 600") as client:
        pid = int(client.stdout.readline())
        client.kill()
    assert "client went away" in lab.finish(1000)["reason"]
    assert not alive(pid)


def test_the_job_ends_when_nobody_reads_its_output(lab):
    with lab.start("run", "--", "sh", "-c", "while sleep 0.05; do echo y; done") as client:
        client.stdout.readline()
        client.stdout.close()
        assert client.wait() == 141
    assert lab.finish(1000)["state"] == "cancelled"


def test_run_loses_and_repeats_nothing_when_the_server_is_killed_under_it(lab):
    with lab.start("run", "--", "sh", "-c", "cat; exit 3", stdin=subprocess.PIPE, bufsize=1) as client:
        for number in range(2):
            print(number, file=client.stdin)
            assert client.stdout.readline() == f"{number}\n"
            lab.kill_server()
        assert client.communicate("last\n")[0] == "last\n"
    assert client.returncode == 3


def test_shell_is_a_real_terminal_and_leaves_the_callers_as_it_was(lab):
    terminal = Terminal(lab, "shell", "--gpus", 1)
    terminal.expect("gets 1 GPU")
    until(lambda: not termios.tcgetattr(terminal.theirs)[3] & termios.ECHO)
    terminal.type("test -t 0 && stty size && echo gpu=$CUDA_VISIBLE_DEVICES\n")
    terminal.expect("30 100\r\ngpu=0")

    terminal.resize(40, 120)
    terminal.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo re''sized\n")
    terminal.expect("resized")

    terminal.type("sh -c 'echo sle\"\"eping; exec sleep 600'\n")
    terminal.expect("sleeping")
    terminal.type("\x03")
    terminal.expect("^C")
    terminal.type("exit 7\n")
    assert terminal.process.wait() == 7
    assert termios.tcgetattr(terminal.theirs)[3] & termios.ECHO
