import pytest

from tests.support.browser import chromium
from tests.support.nvml import turn_to_open_a_device


# Playwright keeps an event loop running in this thread, which other packages' tests cannot have.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def sole_opener(server):
    with turn_to_open_a_device():
        yield
        for kernel in server.api("api/kernels"):
            server.api(f"api/kernels/{kernel['id']}", "DELETE")
