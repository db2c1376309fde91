"""Volumes, workspaces and outputs on a real Slurm."""

from pathlib import Path

from tests.support.lab import until


def test_a_volume_and_outputs_are_folders_on_the_cluster_that_outlast_attempts_and_the_pool(alice):
    made = alice("volume", "create", "data", "--size=1G", "--pool=hpc")
    assert "only the site's quotas hold its size" in made.stderr
    (volume,) = alice.json("volume", "list")
    alice.execute("mkdir", "team")
    alice("team", "add", "vision")
    alice("user", "set", alice.user.pw_name, "--team=vision")
    alice("project", "add", "atlas")
    alice("workspace", "set", "--team=vision", alice.folder / "team")
    script = """
        echo $ROTA_RESTARTS | tee -a /rota-data/notes $ROTA_OUTPUTS/checkpoint $ROTA_SCRATCH/left > $ROTA_WORKSPACE/last
        [ $ROTA_RESTARTS = 1 ]
        head -c 2500000 /dev/zero > $ROTA_OUTPUTS/model; srun cat $ROTA_SCRATCH/left; echo $ROTA_SCRATCH
    """
    options = ("--volume=data:/rota-data", "--project=atlas", "--memory=100M")
    shown = alice.finish(run := alice.submit(*options, "--retries=1", "--", "sh", "-ec", script))
    assert (shown["state"], shown["pool"]) == ("completed", "hpc"), alice.logs(run)
    left, scratch = alice.logs(run).split()[-2:]
    assert (left, Path(volume["source"], "notes").read_text()) == ("1", "0\n1\n")
    until(lambda: not Path(scratch).exists())
    alice("artifacts", run, "--to", "got")
    assert {path.name: path.read_bytes() for path in (alice.folder / "got").iterdir()} == {
        "checkpoint": b"0\n1\n",
        "model": bytes(2_500_000),
    }
    alice("artifacts", "add", run, "got/model", "--to", "copies/a")
    alice("artifacts", run, "copies", "--to", "got")
    assert (alice.folder / "got/copies/a/model").read_bytes() == bytes(2_500_000)
    spent = alice.finish(alice.submit("--pool=hpc", "--memory=100M", "--", "sh", "-c", "touch $ROTA_OUTPUTS/a"))["id"]
    (made,) = Path(alice.user.pw_dir).glob(f".rota/*/outputs/{spent}/a")
    alice("artifacts", "remove", spent, "--yes")
    assert not made.parent.exists()
    assert "only a job's first node" in alice("submit", *options, "--nodes=2", "--", "true", status=3).stderr

    alice("volume", "remove", "data", "--yes")
    assert not Path(volume["source"]).exists()
    alice("pool", "remove", "hpc")
    assert "on its own disks stays" in alice("artifacts", "remove", run, "--yes").stderr
    assert (alice.folder / "team/projects/atlas/last").read_text() == "1\n"
    assert list(Path(alice.user.pw_dir).glob(f".rota/*/outputs/{run}/model"))
