"""What the other tests here assume of their machines."""

import pytest

from tests.support import guests

pytestmark = [*guests.needed, pytest.mark.slow]


def test_a_pulled_plug_loses_what_was_not_synced_and_its_neighbour_goes_on(two_guests):
    first, second = two_guests
    assert second("head -c 7 </dev/tcp/gpu1/22") == "SSH-2.0"
    first("echo kept >/synced; sync; echo lost >/unsynced")
    first.pull_plug()
    first.boot()
    assert first("cat /synced /unsynced", status=None) == "kept"
    assert first("head -c 7 </dev/tcp/gpu2/22") == "SSH-2.0"
    assert first("ip route show default") == ""
