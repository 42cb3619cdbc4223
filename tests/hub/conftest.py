import pytest

from gpu_spawner.sandbox.cluster import GPU_RULES
from tests.support.browser import browser  # noqa: F401 (a fixture)
from tests.support.hub import running_hub


@pytest.fixture(scope="module")
def module_hub(request, sandbox):
    with running_hub(
        sandbox,
        request.module.CONFIG,
        getattr(request.module, "RULES", GPU_RULES),
        base_url=getattr(request.module, "BASE_URL", "/"),
    ) as hub:
        yield hub


@pytest.fixture
def hub(module_hub, cluster):
    """A hub that runs the test module's CONFIG, with no server left from an earlier test."""
    yield module_hub
    module_hub.stop_all()
