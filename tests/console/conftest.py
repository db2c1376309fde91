import shutil

import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="module")
def browser():
    """Not for a whole session: Playwright keeps an event loop running, and other tests need their own."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with chromium() as browser:
        yield browser
