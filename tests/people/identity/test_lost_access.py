"""Running work ends with the access that it was given."""

import os

import pytest

from tests.people.identity.steps import sh, team
from tests.support.lab import alive, until

STUBBORN = "trap '' TERM; echo $$; exec sleep 1000"


def _start(person, *options, first="true"):
    run = person.submit("--memory=100M", *options, "--", "sh", "-ec", f"{first}; {STUBBORN}")
    return run, int(until(lambda: person.logs(run)))


def test_a_removed_members_job_is_gone_when_the_command_returns(shared):
    team(shared, "lab", shared.bob, shared.carol)
    shared("project", "add", "atlas", "--team=lab")
    (run, pid), (_, teammates) = (_start(each, "--project=atlas") for each in (shared.bob, shared.carol))
    shared("user", "set", shared.bob.name, "--team=none")
    assert (alive(pid), alive(teammates)) == (False, True)
    assert "no longer in team lab" in shared.reach(run, "cancelled")["reason"]


def test_of_another_teams_jobs_only_those_that_reach_into_the_lost_team_are_stopped(shared):
    bob, folder = shared.bob, team(shared, "lab", shared.bob)
    sh(bob, "mkdir /workspace/inner; touch /workspace/file")
    bob("volume", "create", "cache", "--size=16M")
    shared("team", "add", "other")
    shared("user", "set", bob.name, "--team=other,lab")
    reaching = [
        _start(bob, first=f"cd {folder}/inner"),
        _start(bob, first=f"exec 7< {folder}/file"),
        _start(bob, f"--mount={folder}/inner:/inner"),
        _start(bob, "--volume=cache:/cache"),
    ]
    _, unrelated = _start(bob)
    shared("user", "set", bob.name, "--team=other")
    assert [alive(pid) for _, pid in reaching] == [False] * 4
    assert alive(unrelated)


def test_a_former_members_shell_loses_the_folder_that_it_is_in(shared):
    bob, folder = shared.bob, team(shared, "lab", shared.bob, shared.carol)
    sh(bob, "mkdir /workspace/inner")
    script = f"cd {folder}/inner; echo in; read go; chmod 777 .; cat later; rm later"
    with bob.popen("sh", "-c", script, stdin=-1) as shell:
        assert shell.stdout.readline() == "in\n"
        shared("user", "set", bob.name, "--team=none")
        sh(shared.carol, "echo secret > /workspace/inner/later")
        assert shell.communicate("go\n")[0] == ""
    assert (folder / "inner/later").exists()


@pytest.mark.parametrize(("narrowing", "reason"), [("--user=root", "no longer open"), ("--read-only", "read-only")])
def test_a_job_is_stopped_when_its_bucket_is_narrowed(shared, minio, narrowing, reason):
    if not os.path.exists("/dev/fuse"):
        pytest.skip("needs /dev/fuse")
    bucket = minio.new_bucket()
    bucket.add_to(shared, "data")
    run, _ = _start(shared.bob, "--bucket=data:/data")
    bucket.add_to(shared, "data", "--replace", narrowing)
    assert reason in shared.reach(run, "cancelled")["reason"]
