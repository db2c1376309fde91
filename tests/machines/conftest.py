"""Whole machines with systemd. A module that uses them sets `pytestmark = guests.needed`."""

import pytest

from tests.support import guests


@pytest.fixture(scope="session")
def checkout_disk(tmp_path_factory):
    return guests.build_checkout_disk(tmp_path_factory.mktemp("checkout"))


@pytest.fixture
def guest(tmp_path, checkout_disk):
    """A newly booted Debian 13, without Rota."""
    with guests.booted(tmp_path, checkout_disk) as (guest,):
        yield guest


@pytest.fixture
def two_guests(tmp_path, checkout_disk):
    """Two of them, gpu1 and gpu2, on one network."""
    with guests.booted(tmp_path, checkout_disk, count=2) as both:
        yield both
