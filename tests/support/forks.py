"""Starts the tests' hubs as forks of a process that has imported JupyterHub, which halves a start's CPU.

gpu-spawner itself is imported anew by each hub. The demo and the benchmarks start hubs the usual way.
"""

import atexit
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        __name__,
        "jupyterhub.orm",
        "jupyterhub.app",
        "kubespawner",
        "pydantic.main",
        "sqlalchemy.dialects.sqlite",
    ]
)


class ForkedHub:
    """As much of `subprocess.Popen` as the sandbox and the tests use."""

    def __init__(self, environment, folder, log):
        log.touch()
        self._process = _context.Process(target=_run_hub, args=(environment, str(folder), log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("jupyterhub", timeout)
        return self.returncode


def _run_hub(environment, folder, log):
    os.setsid()
    os.chdir(folder)
    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    for name in ("kubernetes_asyncio.config.kube_config", "kubernetes_asyncio.config"):
        importlib.reload(sys.modules[name])  # They read KUBECONFIG as they are imported.
    sys.argv[1:], sys.path[:0] = [], [folder]
    try:
        runpy.run_module("jupyterhub", run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
