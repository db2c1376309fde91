"""What a newcomer tries first."""

from datetime import timedelta

import pytest

import rota
from rota.model.errors import BadInput
from rota.supervisor import liaison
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


def test_odd_calls_get_an_error_and_no_traceback(lab):
    assert "not a GPU request" in lab("submit", "--gpus", "0.5", "--", "true", status=2).stderr
    assert lab.execute("sh", "-c", "rota run -- echo hi >&-").stderr == ""
    with pytest.raises(BadInput, match="timedelta"), rota.Client(home=lab.home) as client:
        client.submit(["true"], time=timedelta(hours=1))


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
        liaison.surroundings("$NO_SUCH_SCRATCH/rota")
