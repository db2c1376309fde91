"""A damaged line of the ledger keeps no server down, and is named."""

import pytest

from tests.store.test_damage import quarantined, sql


@pytest.mark.parametrize(
    "damage",
    [
        "at = 'x', seconds = 'x', gpueq = 'x', cpus = 'x', from_grants = 'x' WHERE run IS NOT NULL",
        "cpus = 9e999 WHERE run IS NOT NULL",
        "granted = 'x' WHERE run IS NULL",
    ],
)
def test_work_goes_on_beside_a_damaged_ledger_line(shared, damage):
    alice, bob = shared.alice, shared.bob
    shared("pool", "set", "local", "price.cpu=1")
    shared("credits", "grant", "--user", bob.name, 100)
    bob.finish(bob.submit("--", "true"))
    shared("server", "stop")
    sql(shared, f"UPDATE ledger SET {damage}")

    shared("server", "start")
    assert alice.finish(alice.submit("--", "true"))["state"] == "completed"
    assert "ledger-line-" in quarantined(shared)
    assert {row["user"] for row in shared.json("usage")} == {alice.name, bob.name}
