"""`rota exec` and `rota ssh`."""

import os
import signal

from tests.support.lab import alive, until
from tests.support.ssh_client import running
from tests.support.terminal import Terminal


def test_a_command_runs_on_the_terms_of_the_work_and_ends_with_its_client(lab):
    run = int(lab("reserve", "--name", "Desk", "--gpus", "2", env={"MINE": "kept"}).stdout)
    script = "echo $ROTA_RUN_ID $CUDA_VISIBLE_DEVICES $MINE $A; echo oops >&2; exit 3"
    ran = lab("exec", "-e", "A=b", "desk", "--", "sh", "-c", script, status=3)
    assert (ran.stdout, ran.stderr) == (f"{run} 0,1 kept b\n", "oops\n")
    assert lab("exec", "-e", "MINE", "desk", "printenv", "MINE").stdout == "kept\n"  # there is none to pass on
    assert "is not a port" in lab("jupyter", "desk", "--port", "", status=2).stderr
    bulk = os.urandom(5 << 20)
    assert lab("exec", run, "cat", "-u", stdin=bulk, text=False).stdout == bulk
    assert lab("ssh", "desk", "--", "echo $((6 * 7))", "| rev").stdout == "24\n"
    assert lab("exec", "desk", "nonesuch", status=127).stderr == "rota: The program 'nonesuch' was not found.\n"
    assert "`rota deploy NAME` makes one" in lab("exec", "other", "true", status=4).stderr

    # Its input is stuck, and a signal gets through all the same.
    deaf = ("exec", "desk", "sh", "-c", "sleep 0.5; echo; exec sleep 600")
    with open("/dev/zero") as flood, running(lab.start(*deaf, stdin=flood)) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGINT)
        assert client.wait() == 130

    script = "nohup sleep 600 >/dev/null 2>&1 & until grep -q ^sleep /proc/$!/comm; do :; done; echo $$ $!; sleep 600"
    with running(lab.start("exec", "desk", "sh", "-c", script)) as client:
        command, daemon = map(int, client.stdout.readline().split())
    until(lambda: not alive(command))
    assert alive(daemon)
    lab("cancel", run)
    lab.finish(run)
    assert not alive(daemon)
    assert "`rota deploy Desk --gpus 2` gives you a new instance" in lab("ssh", "desk", status=3).stderr


def test_a_terminal_has_its_size_and_its_keys_and_the_run_outlasts_the_server(lab):
    lab("reserve", "--name", "desk", env={"SHELL": "/bin/sh"})
    terminal = Terminal(lab, "ssh", "desk")
    terminal.expect("You are in desk")
    terminal.type("stty size\n")
    terminal.expect("30 100")
    terminal.resize(40, 120)
    terminal.type("until stty size | grep 120; do sleep 0.05; done; sh -c 'echo a$((1 + 1)); exec sleep 600'\n")
    terminal.expect("40 120\r\na2")
    terminal.type("\x03")
    terminal.type("exit 7\n")
    assert terminal.process.wait() == 7

    with running(lab.start("exec", "desk", "sh", "-c", "echo; sleep 600")) as client:
        client.stdout.readline()
        lab("server", "stop")
        assert (client.wait(), "connection to the server broke" in client.stderr.read()) == (1, True)
    assert lab("exec", "desk", "echo", "back").stdout == "back\n"
    with running(lab.start("exec", "desk", "sh", "-c", "echo; exec sleep 600")) as client:
        client.stdout.readline()
        lab("retire", "desk")
        assert "Retired by" in client.stderr.read()
