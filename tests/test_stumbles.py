"""What a newcomer tries first."""

import re
from datetime import timedelta

import pytest

import rota
from rota.cli.parsing import Parser
from rota.model.errors import BadInput
from rota.node.remote import helper
from rota.server.runs.submit.variables import job_environment
from tests.support.lab import FOUR_GPUS


def test_run_takes_a_script_which_can_find_the_files_beside_it(lab):
    (lab.folder / "words").write_text("hello")
    (lab.folder / "job.sh").write_text('cat "$ROTA_SCRIPT_DIR/words"')
    done = lab("run", "job.sh", "--gpus", 1)
    assert done.stdout == "hello"
    assert "--gpus comes after job.sh" in done.stderr


def test_what_will_have_no_effect_is_pointed_out(lab):
    assert "is ignored" in lab("run", "--env", "CUDA_VISIBLE_DEVICES=2", "--", "true").stderr
    lab.submit("--key", "k", "--", "echo", "a")
    assert "Nothing new was submitted" in lab("submit", "--key", "k", "--", "echo", "b").stderr
    lab.configure(FOUR_GPUS.replace("count = 4", "count = 2"))
    assert "has changed" in lab("server", "start").stderr
    assert "has changed" in lab("doctor").stdout


def test_a_restart_reads_the_config_and_keeps_running_work(lab):
    gate = lab.gate()
    run = lab.submit(*gate.command())
    lab.reach(run, "running")
    pid = lab.pid
    assert "cpuz" in lab.configure("[local]\ncpuz = 2")("server", "restart", status=2).stderr
    assert lab.pid == pid
    lab.configure(FOUR_GPUS.replace("count = 4", "count = 2"))
    assert (
        "logged in to"
        in lab("server", "restart", env={"ROTA_URL": lab.json("server", "status")["url"]}, status=3).stderr
    )
    assert not lab.json("server", "restart")["config_changed"]
    assert len(lab.json("nodes")[0]["slots"]) == 2
    gate.open()
    assert (lab.finish(run)["state"], gate.starts) == ("completed", 1)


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


def test_odd_calls_get_an_error_and_no_traceback(lab):
    assert "not a GPU request" in lab("submit", "--gpus", "0.5", "--", "true", status=2).stderr
    assert lab.execute("sh", "-c", "rota run -- echo hi >&-").stderr == ""
    with rota.Client(home=lab.home) as client:
        for call, said in [
            (lambda: client.submit(["true"], time=timedelta(hours=1)), "timedelta"),
            (lambda: client.submit(["true"], gpu=1), "There is no option or field 'gpu'"),
            (lambda: client.submit_many([{"cmd": ["true"]}]), "Item 1: There is no option or field 'cmd'"),
            (lambda: client.submit_many([["true"]]), "Each job is a dict"),
            (lambda: client.wait([1000, 1001]), "takes one run"),
        ]:
            with pytest.raises(BadInput, match=said):
                call()


def test_singletons_of_one_batch_take_turns(lab):
    with rota.Client(home=lab.home) as client:
        first, second = client.submit_many([{"command": ["true"], "after": "singleton", "hold": True}] * 2)
    assert lab.show(second.id)["after"] == f"afterany:{first.id}"


def test_others_see_that_a_run_failed_but_not_the_program_that_it_named(shared):
    run = shared.bob.submit("--name", "x", "--", "/secret/program")
    assert "/secret/program" in shared.bob.finish(run)["reason"]
    assert "secret" not in str(shared.carol.show(run))


def test_a_node_can_be_named_with_its_pool(lab):
    name = f"local/{lab.json('nodes')[0]['name']}"
    lab("node", "drain", name)
    assert lab.json("nodes")[0]["state"] == "closed"
    assert lab("node", "resume", name).stderr == ""
    assert lab.json("nodes")[0]["state"] == "up"


def test_a_cluster_folder_with_an_unset_variable_is_refused():
    with pytest.raises(OSError, match="does not set"):
        helper.surroundings("$NO_SUCH_SCRATCH/rota")


@pytest.mark.parametrize("variable", ["ROTA_PROXY_TOKEN", "ROTA_SCRIPT_DIR"])
def test_a_job_does_not_inherit_what_was_set_for_the_run_that_submits_it(variable):
    assert job_environment({variable: "theirs", "MODE": "fast"}, {}) == {"MODE": "fast", "PYTHONUNBUFFERED": "1"}


def test_doctor_shows_an_error_of_two_lines_as_text(lab):
    found = lab("doctor", env={"ROTA_HOME": None, "ROTA_POD_IP": "127.0.0.1"}, status=1).stdout
    assert "by itself. Set ROTA_URL" in found


def test_a_name_that_the_terminal_cannot_show_is_escaped(lab):
    lab.submit("--hold", "--name", "模型", "--", "true")
    for command in (["ls"], ["squeue", "-o", "%j"], ["sacct", "-P"]):
        assert r"\u6a21\u578b" in lab(*command, env={"PYTHONIOENCODING": "cp1252"}).stdout


@pytest.mark.parametrize("command", [["artifacts", 1000], ["volume", "resize", "cache", "2G"]])
def test_a_misspelt_option_among_other_arguments_gets_a_hint(lab, command):
    assert "Did you mean --json?" in lab(*command, "--josn", status=2).stderr
