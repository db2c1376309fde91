"""A bucket's copy does not fill the server's disk."""

from rota.model.units import MIB
from tests.volumes.test_space import small_disk


def test_a_copy_that_would_take_the_disks_margin_is_not_made(shared, minio):
    minio.new_bucket().add_to(shared, "data", "--copy")["large"] = bytes(250 * MIB)
    with small_disk(shared, "buckets"):
        ended = shared.bob.finish(shared.bob.submit("--bucket", "data:/data", "--", "true"))
    assert "a copy of it needs 250M" in ended["reason"]
