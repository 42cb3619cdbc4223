"""These need gigabytes of frameworks, so they have an environment and a script of their own."""

import os

import pytest

IS_THEIR_RUN = "GPU_SPAWNER_TEST_FRAMEWORKS" in os.environ
collect_ignore_glob = [] if IS_THEIR_RUN else ["*"]


def pytest_terminal_summary(terminalreporter):
    if not IS_THEIR_RUN:
        terminalreporter.write_line(
            "tests/frameworks is not part of this run: scripts/test-frameworks runs it."
        )


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """The same results on a machine that has one."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
