"""Applying a manifest lifts a pool's restrictions only if it says so."""

POOL = "name: local\nversion: v1\ntype: pool\npool:\n  order: fairshare\n"


def apply(admin, text):
    (admin.folder / "pool.yaml").write_text(text)
    admin("apply", "-f", "pool.yaml")


def test_a_pool_stays_closed_until_its_manifest_opens_it(shared):
    shared("team", "add", "vision")
    shared("pool", "set", "local", "teams=vision", "budget=10")
    apply(shared, POOL)
    assert "budget" in shared("get", "-t", "pool", "--json").stdout
    assert "vision" in shared.bob("submit", "--", "true", status=5).stderr
    apply(shared, POOL + "  teams: []\n  budget: none\n")
    assert "budget" not in shared("get", "-t", "pool", "--json").stdout
    shared.bob("run", "--", "true")
