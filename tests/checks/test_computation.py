import sys
from types import SimpleNamespace

import pytest

from gpu_spawner.checks import computation
from gpu_spawner.checks.adapters import CuPy


def test_speed_is_that_of_work_done_and_not_of_work_queued(monkeypatch, fake_folder):
    monkeypatch.syspath_prepend(fake_folder)
    adapter = CuPy()
    del sys.modules["cupy"]
    # The clock of a 5 TFLOPS GPU that works only when a result is waited for.
    monkeypatch.setattr(computation, "time", SimpleNamespace(perf_counter=lambda: adapter.api.done / 5e12))
    assert computation.measure_tflops(adapter, 0) == pytest.approx(5)
