"""The API refuses any argument that it would otherwise ignore."""

import pytest

from rota.client.addresses import Address
from rota.client.transport import Transport
from rota.model.errors import BadInput


@pytest.fixture
def api(lab):
    lab("ls")
    transport = Transport(Address(home=str(lab.home)))
    yield transport
    transport.close()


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
