"""The console's pages for a pool on a real Slurm."""

from tests.support.console import ConsoleClient
from tests.support.lab import until


def test_a_slurm_pool_is_added_shown_edited_and_removed_in_the_console(slurm, rootless):
    me, back = ConsoleClient.of(rootless), {"back": "/admin/pools"}
    settings = f"host=cluster\nshared={rootless.folder}\npoll=3s"
    pools = me.do("/admin/pools/add", {"name": "hpc", "engine": "slurm", "settings": settings, **back})
    assert all(words in pools for words in ("Pool hpc is ready", "hpc slurm Up", "host=cluster", "Remove pool hpc"))
    setup = "export A=1\nexport B=2"
    assert "export A=1 export B=2" in me.do("/admin/pools/change", {"name": "hpc", "setup": setup, **back})
    assert "has a queue of its own" in me.read("/admin/scheduling?pool=hpc")

    script = {"script": "echo sum $((A + B)); sleep 1000", "pool": "hpc", "memory": "100M", "time": "10m"}
    me.do("/new/job", {**script, "folder": str(rootless.folder)})
    until(lambda: "sum 3" in me.get("/runs/1000/log").text)
    assert "hpc" in me.read("/runs/1000")
    assert "Remove pool hpc" not in me.read("/admin/pools")
    for node in (each["name"] for each in rootless.json("nodes") if each["pool"] == "hpc"):
        assert node in me.read(f"/pools/hpc/nodes/{node}")
        assert node in me.read("/")
    me.do("/runs/1000/cancel")
    rootless.finish(1000)
    until(lambda: "Remove pool hpc" in me.read("/admin/pools"))
    assert "hpc slurm" not in me.do("/admin/pools/hpc/remove", back)
