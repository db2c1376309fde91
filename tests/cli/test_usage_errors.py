"""A mistyped command, option or id gets the right exit status and a hint."""

import re

import pytest

from rota.cli.parsing import Parser
from rota.model.errors import BadInput


def test_bad_ids_and_commands_are_told_apart_from_unknown_ones(lab):
    for command in ("show", "why", "logs", "wait", "cancel", "hold", "release", "requeue"):
        assert "no run 77" in lab(command, 77, status=4).stderr
    for name in ("abc", "", "../server", "1 OR 1", "9" * 30, "1\r\nHost: x"):
        assert "is not" in lab("show", name, status=2).stderr
    assert "Did you mean `rota submit`?" in lab("sumbit", status=2).stderr
    assert "Did you mean `rota exec`?" in lab("container", "exec", "box", "ls", status=2).stderr
    run = lab.submit("--hold", "--", "true")
    lab("cancel", 77, run, status=4)
    assert lab.show(run)["state"] == "cancelled"


@pytest.mark.parametrize(
    "typed",
    [
        "cancel --all --force",
        "usage --csv --json",
        "get --yaml --json",
        "container stats desk --all",
        "pool add hpc --engine slurm --qos a qos=b",
        "simulate trace.swf --pool hpc",
        "image create mine --no-build --team vision",
        "server enforce off --cgroup user.slice",
    ],
)
def test_options_of_which_one_would_be_lost_are_refused(lab, typed):
    assert "--help" in lab(*typed.split(), status=2).stderr


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--mem=4G", "no option '--mem'. Did you mean --memory?"),
        ("--GPU 1", "Did you mean --gpus?"),
        ("-gpus 1", "Did you mean --gpus?"),
        ("--zzz", "Unrecognized arguments: --zzz. See `rota submit --help`."),
        ("-- --gpus", "Unrecognized arguments"),
    ],
)
def test_a_mistyped_option_is_given_the_nearest(typed, said):
    parser = Parser("submit", "", typed.split())
    for name in ("--gpus", "--cpus", "--memory"):
        parser.add_argument(name)
    with pytest.raises(BadInput, match=re.escape(said)):
        parser.parse()


@pytest.mark.parametrize("command", [["artifacts", 1000], ["volume", "resize", "cache", "2G"]])
def test_a_misspelt_option_among_other_arguments_gets_a_hint(lab, command):
    assert "Did you mean --json?" in lab(*command, "--josn", status=2).stderr
