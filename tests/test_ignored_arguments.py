"""No argument of the `rota` command, the API or the SDK is passed over in silence."""

import pytest

from rota import Client
from rota.client.addresses import Address
from rota.client.transport import Transport
from rota.model.errors import BadInput


@pytest.fixture
def api(lab):
    lab("ls")
    transport = Transport(Address(home=str(lab.home)))
    yield transport
    transport.close()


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
    ("options", "words"),
    [
        ("--gpus 1 --gpus 2", "--gpus is given more than once"),
        ("--env A=1 --env A=2", "A is given more than once"),
        ("--env ROTA_RUN_ID=1", "--env ROTA_RUN_ID is ignored"),
    ],
)
def test_a_value_that_is_replaced_is_named(lab, options, words):
    assert words in lab("submit", "--hold", *options.split(), "--", "true").stderr


def test_a_key_that_finds_a_run_with_other_options_says_so(lab):
    def submit(gpus):
        return lab("submit", "--hold", "--key", "k", "--gpus", gpus, "--", "true").stderr

    assert ["Nothing new" in submit(gpus) for gpus in (1, 1, 2)] == [False, False, True]


def test_running_a_script_as_a_program_says_that_its_directives_are_not_read(lab):
    (script := lab.folder / "job.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:1\ntrue\n")
    script.chmod(0o755)
    assert "#SBATCH lines of ./job.sh are ignored" in lab("run", "./job.sh").stderr


def test_the_api_refuses_a_query_parameter_that_it_does_not_read(api):
    with pytest.raises(BadInput, match=r"no query parameter 'state'.*user, waiting"):
        api.get("/runs", state="running")


def test_the_api_refuses_two_values_for_a_parameter_that_takes_one(api):
    with pytest.raises(BadInput, match="user takes one value"):
        api.get("/runs", user=["a", "b"])


def test_the_api_refuses_a_body_that_it_does_not_read(lab, api):
    run = lab.submit("--hold", "--", "true")
    with pytest.raises(BadInput, match=r"reads no body.*force"):
        api.post(f"/runs/{run}/cancel", {"force": True})
    assert lab.show(run)["state"] == "pending"


@pytest.mark.parametrize("path", ["/images/mine", "/secrets/KEY"])
def test_a_removal_that_names_both_a_team_and_a_user_is_refused(api, path):
    with pytest.raises(BadInput, match="either a team or a user"):
        api.delete(path, team="vision", user="bob")


def test_the_sdk_raises_the_servers_warnings(lab):
    lab("limits", "set", "--default", "max_runtime=1h")
    with Client(home=lab.home) as client:
        with pytest.warns(UserWarning, match="max_runtime is 1h"):
            client.submit(["true"], time=0, hold=True)
        with pytest.warns(UserWarning, match="max_runtime is 1h"):
            client.submit_many([{"command": ["true"], "time": 0, "hold": True}])
