import pytest

from tests.support.lab import FOUR_GPUS, Lab


@pytest.fixture(scope="module")
def one_lab(tmp_path_factory, nursery):
    """Like `lab`, for all of a module's tests."""
    lab = Lab(tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("work")).configure(FOUR_GPUS)
    lab.nursery = nursery
    yield lab
    lab.close()
