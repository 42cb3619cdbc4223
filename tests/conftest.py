import pytest
from hypothesis import settings

from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.cluster import Sandbox
from tests.support.cluster import OTHER_NAMESPACE, Cluster

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
settings.load_profile("seeded")

# The slowest go first, so that parallel workers end together.
SLOWEST_FIRST = ("tests/test_install.py", "tests/panel", "tests/faults", "tests/hub", "tests/helm", "")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [item.nodeid.startswith(start) for start in SLOWEST_FIRST].index(True))


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox() as running:
        running.create(objects.namespace(OTHER_NAMESPACE))
        yield running


@pytest.fixture
def cluster(sandbox):
    """The sandbox, emptied after the test."""
    cluster = Cluster(sandbox)
    yield cluster
    cluster.empty()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure shows the ends of the logs that the sandbox's processes wrote during the test."""
    report = yield
    if report.failed and (running := item.funcargs.get("sandbox")):
        for log in sorted((running.processes.folder / "logs").iterdir()):
            if log.stat().st_mtime > call.start:
                lines = log.read_text(errors="replace").splitlines()[-30:]
                report.sections.append((log.name, "\n".join(line[:300] for line in lines)))
    return report
