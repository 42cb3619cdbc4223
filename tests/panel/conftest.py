import pytest

from tests.support.browser import chromium


# Playwright keeps an event loop running in this thread, which other packages' tests cannot have.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser
