import pytest

from tests.lab.hub import scripted_hub
from tests.panel.jupyter import Server, Tab, grant
from tests.support.browser import browser  # noqa: F401
from tests.support.nvml import StandIn, turn_to_open_a_device


@pytest.fixture(scope="module")
def hub():
    with scripted_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    """With one GPU, under the scripted hub. A file that needs another has a fixture of this name."""
    nvml = StandIn(tmp_path_factory.mktemp("nvml"))
    nvml.add()
    with Server(tmp_path_factory.mktemp("server"), nvml.environment | grant(1), hub=hub) as server:
        yield server


@pytest.fixture(scope="module")
def lab(browser, server):  # noqa: F811 (`browser` is a fixture)
    with Tab(browser, server) as tab:
        tab.show()
        yield tab


@pytest.fixture
def sole_opener(server):
    with turn_to_open_a_device():
        yield
        for kernel in server.api("api/kernels"):
            server.api(f"api/kernels/{kernel['id']}", "DELETE")
