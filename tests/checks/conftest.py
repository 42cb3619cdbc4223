import os
from pathlib import Path

import pytest

from tests.support.nvml import StandIn


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GPU_SPAWNER_", "JAX_")) or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """A driver with no GPU yet, for the processes that the test starts."""
    return StandIn(tmp_path).install(monkeypatch)


@pytest.fixture
def fake_folder():
    return Path(__file__).with_name("fake")


@pytest.fixture
def cupy(monkeypatch, fake_folder):
    """Installs the fake CuPy for the processes that the test starts. Call it to change how it behaves."""
    monkeypatch.setenv("PYTHONPATH", str(fake_folder), prepend=os.pathsep)

    def behave(behaviour="", gpus=1):
        monkeypatch.setenv("FAKE_CUPY", behaviour)
        monkeypatch.setenv("FAKE_CUPY_GPUS", str(gpus))

    return behave
