import asyncio
import json
import os
import time

import pytest

# Imported here and not as a plugin: its fixtures would give every other test an event loop too.
from pytest_jupyter.jupyter_server import *  # noqa: F403

from gpu_spawner.lab.sampler import Sampler
from tests.support.nvml import StandIn, turn_to_open_a_device


@pytest.fixture
def pace():
    return {"interval": 0.05, "idle_interval": 0.1, "timeout": 60}


@pytest.fixture
def jp_server_config(pace, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPU_SPAWNER_")]:
        monkeypatch.delenv(name)
    return {"ServerApp": {"jpserver_extensions": {"gpu_spawner.lab": True}}, "GPUMonitor": pace}


@pytest.fixture
def old_driver():
    return False


@pytest.fixture
def nvml(tmp_path, monkeypatch, old_driver):
    return StandIn(tmp_path, old_driver).install(monkeypatch)


@pytest.fixture
def sole_opener():
    """Name it before `server`, so that it outlasts the kernels."""
    with turn_to_open_a_device():
        yield


class Server:
    def __init__(self, app, fetch, ws_fetch, put_off):
        self.app, self._fetch, self._ws_fetch, self._put_off = app, fetch, ws_fetch, put_off

    def _begin(self):
        while self._put_off:
            self._put_off.pop()()

    async def fetch(self, *parts, **options):
        self._begin()
        return await self._fetch(*parts, **options)

    async def get(self, route="gpus", **params):
        return json.loads((await self.fetch("gpu-spawner/api", route, params=params)).body)

    async def until(self, wanted, route="gpus", **params):
        deadline = time.monotonic() + 60
        while not wanted(answer := await self.get(route, **params)):
            assert time.monotonic() < deadline, answer
            await asyncio.sleep(0.02)
        return answer

    async def stream(self):
        self._begin()
        return await self._ws_fetch("gpu-spawner/api/stream")

    async def start_kernel(self):
        kernel_id = await self.app.kernel_manager.start_kernel()
        return kernel_id, self.app.kernel_manager.get_kernel(kernel_id)


@pytest.fixture
def put_off(monkeypatch):
    """Holds the first sample back until the first request, so that a test can set the scene."""
    starts, start = [], Sampler.start
    monkeypatch.setattr(Sampler, "start", lambda sampler: starts.append(lambda: start(sampler)))
    return starts


@pytest.fixture
def server(nvml, put_off, jp_serverapp, jp_fetch, jp_ws_fetch):
    return Server(jp_serverapp, jp_fetch, jp_ws_fetch, put_off)
