"""Where a shared server lets a bucket's key go, and who could read a workspace through it."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from rota.model.errors import Refused
from rota.model.limits import Scope
from rota.model.storage.buckets import Bucket, Location
from rota.model.storage.workspaces import Workspace
from rota.server.features.buckets.service import Buckets
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.directory import Directory
from rota.server.people.teams import TeamChange, Teams
from tests.support.in_process import serving
from tests.support.simulated_clock import BEN, simulated_server

VISION = Scope("team", "vision")
KEY = {"access_key_id": "id", "secret_access_key": "secret"}


@pytest.fixture
def world(tmp_path):
    """Its engine, like a cluster, guards no key. Ann is in team vision."""
    with (
        patch("tests.support.simulated_clock.serving", partial(serving, shared=True)),
        simulated_server(tmp_path) as world,
    ):
        world.do(world.core[Teams].add(world.admin, "vision", TeamChange()))
        world.core[Directory].put(replace(world.core[Directory].person("ann"), teams=("vision",)))
        yield world


def add(world, key=KEY, **options):
    bucket = Bucket("data", Location.parse("s3://data"), "", **options)
    world.do(world.core[Buckets].add(world.admin, bucket, key, anew=True, check=False))


def back(world, scope):
    world.do(world.core[Workspaces].back(world.admin, scope, Workspace.parse(scope, f"data:{scope.name}")))


def test_a_key_goes_where_a_runs_owner_could_read_it_only_while_an_admin_allows_that(world):
    submit = partial(world.submit, buckets=["data:/data"], gpus="4")
    add(world)
    with pytest.raises(Refused, match=r"could get at its key\.\n.* --expose-key"):
        submit()
    add(world, key={})
    public = submit()
    add(world, key_exposed=True)
    allowed, late = submit(), submit()
    world.end(public)
    world.wait(1)
    assert world[allowed].state == "running"

    add(world)
    world.end(allowed)
    world.wait(1)
    assert (world[late].state, world[late].attempts) == ("pending", ())
    assert "could get at its key" in world.server.reason(late)


def test_a_workspace_in_a_bucket_stays_its_owners_however_the_bucket_is_changed(world):
    admin_only = {"users": (world.admin.person.name,)}
    add(world, teams=("vision",))
    back(world, VISION)
    with pytest.raises(Refused, match="The workspace of team vision, in bucket data, cannot be used"):
        world.submit("ann")
    with pytest.raises(Refused, match="open to ben, cyd, the workspace of team vision would not be private"):
        add(world)  # as for a new key, with --team forgotten

    add(world, key_exposed=True, **admin_only)
    assert world[world.submit("ann")].state == "running"
    with pytest.raises(Refused, match="could read each other's workspaces"):
        back(world, BEN)
    add(world, **admin_only)
    back(world, BEN)
    with pytest.raises(Refused, match="could read each other's workspaces"):
        add(world, key_exposed=True, **admin_only)
