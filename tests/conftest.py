from collections import Counter

import pytest
from hypothesis import settings

from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.cluster import Sandbox
from tests.support import markers
from tests.support.cluster import OTHER_NAMESPACE, Cluster

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
settings.load_profile("seeded")

# Parallel workers end together if the files with the slowest tests go first.
SLOWNESS = {"browser": 4, "hub": 2, "cluster": 1}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Marks each test by what it uses, so that no marker can be forgotten. The slowest files go first."""
    slowness = Counter()
    for item in items:
        needs = markers.needs(item.nodeid, item.fixturenames, item.module)
        if item.get_closest_marker("any_hub"):
            needs.discard("hub")
        for name in needs:
            item.add_marker(name)
        slowness[item.path] = max(slowness[item.path], sum(SLOWNESS[name] for name in needs))
    items.sort(key=lambda item: (item.path.name != "test_install.py", -slowness[item.path]))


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
        for log in sorted(running.processes.folder.glob("logs/*")):
            if log.stat().st_mtime > call.start:
                lines = log.read_text(errors="replace").splitlines()[-30:]
                report.sections.append((log.name, "\n".join(line[:300] for line in lines)))
    return report
