"""Installs etcd, Kubernetes and the hub's proxy from conda-forge, once per machine."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import rattler

from gpu_spawner.sandbox import SandboxError

_PACKAGES = ("etcd", "kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "configurable-http-proxy")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpu-spawner")


def install_programs(packages: Sequence[str] = _PACKAGES, what: str = "Kubernetes") -> Path:
    """Returns the folder that has the executables."""
    prefix = cache_folder() / f"programs-{hashlib.sha256(repr(packages).encode()).hexdigest()[:8]}"
    prefix.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            try:
                asyncio.run(_install(packages, prefix))
            except Exception as error:  # rattler's errors share no base class
                raise SandboxError(f"cannot install {what} from conda-forge: {error}") from error
            (prefix / "complete").touch()
    return prefix / "bin"


async def _install(packages: Sequence[str], prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=os.isatty(2))
