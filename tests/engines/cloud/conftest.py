import pytest

from tests.support.clouds import CloudLab, MockAws
from tests.support.lab import FOUR_GPUS


@pytest.fixture
def aws(tmp_path):
    with MockAws(tmp_path / "aws") as mock:
        yield mock


@pytest.fixture
def lab(tmp_path, aws):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    lab = CloudLab(tmp_path / "home", tmp_path / "work", aws).configure(FOUR_GPUS)
    yield lab
    lab.close()
