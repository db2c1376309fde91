"""Workspaces, outputs, scratch space and logs, on the server's own machine."""

import os
import tarfile

import pytest

from rota.storage.artifacts import Artifacts
from tests.support.http import status_of
from tests.support.lab import FOUR_GPUS, until


def shell(user, script, *options, **more):
    return user("run", *options, "--", "sh", "-ec", script, **more).stdout.split()


def test_a_team_shares_a_workspace_that_nobody_else_can_see(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    for team, member in (("vision", alice), ("vision", bob), ("speech", carol)):
        shared("team", "add", team, status=None)
        shared("user", "set", member.name, "--team", team)
    shared("project", "add", "atlas", "--team", "vision")

    (folder,) = shell(alice, "umask 077; mkdir /workspace/a; echo one > /workspace/a/notes; echo $ROTA_WORKSPACE")
    assert shell(bob, "echo two >> /team/a/notes; srun cat /workspace/a/notes") == ["one", "two"]
    assert (
        shell(bob, "touch /workspace/plan; ls $ROTA_WORKSPACE /team/projects/atlas", "--project=atlas").count("plan")
        == 2
    )
    assert shell(carol, f"ls -A /workspace; ls {folder} 2>&1 | grep -c denied") == ["1"]
    assert "Permission denied" in carol("run", f"--mount={folder}/a:/rota-in", "--", "true", status=125).stderr
    assert not any(map(os.path.lexists, ("/workspace/a", "/team/a")))

    # A change of members holds at once, with no job started in between.
    shared("user", "set", bob.name, "--team", "none")
    shared("user", "set", carol.name, "--team", "vision")
    bob.execute("cat", f"{folder}/a/notes", status=1)
    carol.execute("sh", "-c", f"echo three >> {folder}/a/notes")
    assert shell(bob, "ls -A /workspace; touch /workspace/own; echo ${ROTA_TEAM_WORKSPACE-none}") == ["none"]

    (elsewhere := shared.home.parent / "file server").mkdir()
    elsewhere.chmod(0o777)
    shared("workspace", "set", "--team=vision", elsewhere)
    assert [each["source"] for each in carol.json("workspace", "list") if each["team"]] == [str(elsewhere)]
    shell(alice, "touch /workspace/there")
    assert os.listdir(elsewhere) == ["there"]
    elsewhere.chmod(0o744)
    assert "at /workspace: Permission denied" in alice("run", "--", "true", status=125).stderr
    assert "cannot have .." in shared("workspace", "set", "--team=vision", "/a/../there", status=2).stderr

    # Removing a project, a team or a person removes none of their files.
    for removal in (("project", "remove", "atlas"), ("team", "remove", "vision"), ("user", "remove", bob.name)):
        shared(*removal)
    kept = {path.name for path in (shared.home / "workspaces").rglob("*") if path.is_file()}
    assert (kept, os.listdir(elsewhere)) == ({"notes", "plan", "own"}, ["there"])
    alice.execute("ls", folder, status=2)


def test_a_server_without_root_gives_the_path_and_a_user_namespace_only_on_demand(rootless):
    def check():
        return next(each for each in rootless.json("doctor", status=None) if each["name"] == "Workspace")

    def configure(value):
        rootless("server", "stop")
        rootless.configure(FOUR_GPUS.replace("[local]", f"[local]\nworkspace_paths = {value}"))

    assert shell(rootless, "echo kept > /workspace/file; cat $ROTA_WORKSPACE/file") == ["kept"]
    (rootless.folder / "job").write_text("#!/bin/sh\ncat '/workspace/file'")
    assert rootless.logs(rootless.finish(rootless.submit("job"))["id"]) == "kept\n"
    # In a user namespace, root's files are nobody's and sudo fails.
    owner = "stat -c %u /etc # ~/workspace $HOME/workspace ${PWD}/team ./team /teams"
    assert shell(rootless, owner) == ["0"]
    assert check()["status"] == "ok"
    configure("true")
    assert shell(rootless, "cd /; cat workspace/file") == ["kept"]
    configure("false")
    assert shell(rootless, "test ! -e /workspace/file; cat $ROTA_WORKSPACE/file") == ["kept"]
    assert "has no /workspace, and ROTA_WORKSPACE names" in check()["detail"]


def test_outputs_outlast_attempts_and_are_fetched_while_scratch_goes(shared):
    bob, vault = shared.bob, shared.home.parent / "vault"
    vault.mkdir(mode=0o700)
    (vault / "treasure").write_text("hidden")
    script = f"""
        cd $ROTA_OUTPUTS; ls -A . $ROTA_SCRATCH | grep -c 'left\\|checkpoint'; echo $ROTA_SCRATCH
        mkdir -p $ROTA_SCRATCH/left/deep 'a 100%'; echo $ROTA_RESTARTS >> checkpoint
        head -c 700000 /dev/zero > 'a 100%/é'; touch "$(printf 'raw\\377')"
        ln -sfn {vault} door; ln -sf {vault}/treasure link
        [ $ROTA_RESTARTS = 1 ]
    """
    run = bob.submit("--retries", 1, "--", "sh", "-c", script)
    quiet = bob.submit("--", "true")
    assert [bob.finish(each)["state"] for each in (run, quiet)] == ["completed"] * 2
    first, scratch, second, _ = bob.logs(run).split()
    assert (first, second) == ("0", "1")
    until(lambda: not os.listdir(os.path.dirname(scratch)))
    until(lambda: os.listdir(shared.home / f"artifacts/{bob.user.pw_uid}") == [str(run)])

    sizes = {"a 100%/é": 700_000, "checkpoint": 4, "raw\udcff": 0}
    assert {each["name"]: each["size"] for each in bob.json("artifacts", run)} == sizes
    bob("artifacts", run, "--to", "all")
    assert {name: (bob.folder / "all" / name).stat().st_size for name in sizes} == sizes
    assert bob.json("artifacts", run, "a 100%/", "--to", "some") == ["some/a 100%/é"]
    assert "has no artifacts" in bob("artifacts", quiet).stderr
    assert "has no artifact 'link'" in bob("artifacts", run, "link", status=4).stderr
    shared.carol("artifacts", run, status=5)
    url, token = shared.url, bob.token()
    paths = {
        "checkpoint": 200,
        "link": 404,
        "door/treasure": 404,
        "../1/x": 400,
        "%252e%252e/x": 400,
        "/etc/passwd": 400,
    }
    assert {path: status_of(url, f"GET /v1/runs/{run}/artifact?path={path}", token) for path in paths} == paths

    assert "--yes" in bob("artifacts", "remove", run, status=2).stderr
    bob("artifacts", "remove", "--yes", run, "checkpoint", status=2)
    assert len(bob.json("artifacts", run)) == len(sizes)
    bob("artifacts", "remove", "--yes", run, quiet)
    assert (os.listdir(shared.home / f"artifacts/{bob.user.pw_uid}"), os.listdir(vault)) == ([], ["treasure"])


@pytest.mark.parametrize("name", ["../out", "/out", "a/../../out"])
def test_no_name_in_a_pods_archive_leaves_the_runs_folder(tmp_path, name):
    with tarfile.open(archive := tmp_path / "sent.tar", "w") as tar:
        link = tarfile.TarInfo("a")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        for member in (link, tarfile.TarInfo("a/good"), tarfile.TarInfo(name)):
            tar.addfile(member)
    with pytest.raises(OSError, match="damaged"):
        Artifacts(tmp_path).take(1000, 5, archive)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {
        archive,
        tmp_path / "artifacts/copies/5/1000/a/good",
    }


def test_a_log_goes_once_its_run_has_been_over_for_long_enough(lab):
    gate = lab.configure(FOUR_GPUS + 'keep_logs = "1s"\n').gate()
    again = lab.submit(
        "--retries", 1, "--", "sh", "-c", f"echo try; [ $ROTA_RESTARTS = 1 ] || exit 1; {gate.command()[-1]}"
    )
    ended = lab.submit("--", "sh", "-c", "echo said; touch $ROTA_OUTPUTS/result")
    until(lambda: gate.starts)
    assert "kept for 1s" in until(lambda: (said := lab("logs", ended, status=None)).returncode == 4 and said.stderr)
    assert lab.logs(again).count("try") == 2
    assert (lab.show(ended)["state"], len(lab.json("artifacts", ended))) == ("completed", 1)


def test_a_removed_log_is_still_said_to_be_so_once_logs_are_kept_longer(lab):
    ended = lab.configure(FOUR_GPUS + 'keep_logs = "1s"\n').submit("--", "echo", "said")
    until(lambda: lab("logs", ended, status=None).returncode == 4)
    lab.configure(FOUR_GPUS + 'keep_logs = "30d"\n')("server", "restart")
    assert "has been removed" in lab("logs", ended, status=4).stderr


def test_an_arrays_outputs_are_fetched_into_a_folder_for_each_task(lab):
    run = int(
        lab("submit", "--array", "9-11", "--", "sh", "-c", "cd $ROTA_OUTPUTS; echo $ROTA_ARRAY_INDEX >r; >s").stdout
    )
    lab("wait", run)
    paths = lab.json("artifacts", run, "r", "--to", "got")
    assert paths == [f"got/{run}_{index}/r" for index in (9, 10, 11)]
    assert [(lab.folder / path).read_text() for path in paths] == ["9\n", "10\n", "11\n"]
    assert f"{run}_10/s" in lab("artifacts", run).stdout
