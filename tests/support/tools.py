"""The real programs that an admin would use, from conda-forge or Debian."""

import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from gpu_spawner.sandbox.programs import cache_folder, install_programs

PACKAGES = {"helm": "kubernetes-helm 4.*", "kustomize": "kustomize 5.*"}


class ToolError(Exception):
    pass


@cache
def program(name):
    if name == "promtool":
        return shutil.which(name) or _debians_promtool()
    folder = install_programs() if name == "kubectl" else install_programs((PACKAGES[name],), name)
    return folder / name


def _debians_promtool():
    """conda-forge's prometheus lacks it. Only unpacked: installing needs root, and starts a server."""
    if (path := cache_folder() / "promtool").exists():
        return path
    if not shutil.which("apt-get"):
        pytest.skip("promtool is not on PATH, and there is no apt-get to fetch it with")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=True)
        if subprocess.run([*apt, "download", "promtool"], cwd=folder).returncode:  # before Debian 13
            subprocess.run([*apt, "download", "prometheus"], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder], check=True)
        return Path(folder, "usr/bin/promtool").rename(path)


def run(name, *arguments, text="", kubeconfig=None):
    """Returns what it prints, given `text` as its input. It knows of no cluster but `kubeconfig`'s."""
    command = [program(name), *map(str, arguments)]
    with TemporaryDirectory() as home:
        environment = {"HOME": home, "KUBECONFIG": str(kubeconfig or f"{home}/none")}
        done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(done.stdout + done.stderr)
    return done.stdout
