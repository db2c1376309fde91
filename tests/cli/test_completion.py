"""Tab, in real shells on a terminal."""

import os
import re
import signal

import pytest

from rota.cli.commands import SUMMARIES
from rota.cli.completion.suggestions import arguments_of, suggest
from tests.support import needs

SHELLS = {
    "bash": (["--norc", "--noprofile"], "source <(rota completion bash)"),
    "zsh": (["--no-rcs"], "bindkey -e; source <(rota completion zsh)"),
    "fish": (["--no-config"], r"bind \ca beginning-of-line; bind \ce end-of-line; rota completion fish | source"),
}
ODD_NAME = "$(touch gotcha) `touch gotcha`: *\\"


def words(line):
    return None if (found := suggest(line)) is None else sorted(found)


@pytest.fixture
def here(lab, monkeypatch):
    """Point commands that run in this process at the lab's server."""
    monkeypatch.setattr(os, "environ", lab.env)
    return lab


@pytest.mark.parametrize("shell", [pytest.param(name, marks=needs.program(name)) for name in SHELLS])
def test_tab_completes_in_a_real_shell(lab, shell):
    run = lab.submit("--hold", "--name", ODD_NAME, "--", "true")
    (lab.folder / "my train.sh").touch()
    (lab.folder / "inputrc").write_text("set editing-mode emacs\n")
    options, loading = SHELLS[shell]
    keyboard, theirs = os.openpty()
    env = {"HOME": lab.folder, "TERM": "xterm", "INPUTRC": lab.folder / "inputrc", "XDG_DATA_HOME": None}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def completed(typed):
        """Type a line and Tab, and return its words, by turning the line into the arguments of a printf."""
        os.write(keyboard, f"{typed}\t\x01printf '<%s>' \x05 end\n".encode())
        screen = b""
        while b"<end>" not in screen:
            screen += os.read(keyboard, 4096)
        return re.findall("<(.*?)>", screen[screen.index(b"<rota>") :].decode().partition("<end>")[0])[1:]

    with lab.popen("setsid", "--ctty", shell, *options, "-i", env=env, **streams) as process:
        try:
            os.close(theirs)
            os.write(keyboard, f"{loading}\n".encode())
            assert completed("rota serve\tstat") == ["server", "status"]
            assert completed("rota submit --name 'a b' --preem") == ["submit", "--name", "a b", "--preemptible"]
            assert completed("rota query --format=j") == ["query", "--format=json"]
            assert completed("rota run --pool ") == ["run", "--pool", "local"]
            assert completed("rota limits set max_r\t2h gpue") == ["limits", "set", "max_runtime=2h", "gpueq="]
            assert completed("rota logs -f ") == ["logs", "-f", str(run)]
            assert completed("rota submit my") == ["submit", "my train.sh"]
            assert completed("rota retire my") == ["retire", "my"]
        finally:
            process.kill()
            os.close(keyboard)
    assert not (lab.folder / "gotcha").exists()


def test_every_command_offers_its_own_options_and_starts_no_server(here):
    for command in SUMMARIES:
        options = [name for each in arguments_of(command) for name in each.option_strings]
        assert words(f"rota {command} -") == sorted(options)
        assert "--help" in options
        suggest(f"rota {command} ")
    assert os.listdir(here.home) == ["config.toml"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rota sq", ["squeue"]),
        ("rota help key ", ["add", "list", "remove"]),
        ("rota limits ", ["--help", "--json", "--user", "-h", "list", "set"]),
        ("rota server enforce o", ["off", "on"]),
        ("rota limits set --team vision runs=2 total.m", ["total.memory=", "total.monthly_credits="]),
        ("rota limits set --default runs=", None),
        ("rota pool set local price.g", ["price.gpu="]),
        ("rota cluster create lab ", None),
        ("rota query --format 'j", ["json"]),
        ("rota no-such-command ", []),
        ("rota run --name --json --po", ["--pool"]),
        ("rota run --no-such-option --po", ["--pool"]),
        ("rota run -- python --po", None),
        ("rota submit train.sh --po", None),
        ("rota exec thesis ls -", None),
        ("rota sbatch ", None),
        ("rota apply -f ", None),
        ("rota submit --mount ", None),
        ("rota submit --gpus ", []),
        ("rota apply -f a\\", None),
    ],
)
def test_a_line_is_read_as_its_command_would_read_it(here, line, expected):
    assert words(line) == expected


def test_ids_and_names_come_from_the_server_and_no_error_from_it_is_shown(here):
    here("team", "add", "vision")
    ended = str(here.finish(here.submit("--", "true"))["id"])
    named = str(here.json("container", "create", "thesis")["id"])
    unnamed = here("reserve").stdout.strip()
    held = str(here.submit("--hold", "--name", ODD_NAME, "--", "true"))
    assert words("rota show ") == [ended, named, unnamed, held]
    assert words(f"rota cancel {held} ") == [named, unnamed, held]
    assert words("rota ssh -e A=1 ") == words("rota container start ") == [unnamed, "thesis"]
    assert words("rota team set ") == words("rota run --team ") == ["vision"]
    assert words("rota node drain ") == [here.json("nodes")[0]["name"]]
    assert words("rota team add ") is None
    for command in SUMMARIES:
        suggest(f"rota {command} ")

    def answer(**env):
        done = here.execute("rota", "completion", "--line", f"rota why {held}", env=env)
        return done.stdout + done.stderr

    assert answer() == f"words\n{held}\t{ODD_NAME}, pending\n"
    assert answer(ROTA_URL="no address") == answer(ROTA_TOKEN="wrong") == "words\n"
    os.kill(server := here.pid, signal.SIGSTOP)
    try:
        assert answer() == "words\n"
    finally:
        os.kill(server, signal.SIGCONT)
