"""The real programs that an admin would use, from conda-forge."""

import subprocess
from functools import cache
from tempfile import TemporaryDirectory

from gpu_spawner.sandbox.programs import install_programs

PACKAGES = {"helm": "kubernetes-helm 4.*", "kustomize": "kustomize 5.*"}


class ToolError(Exception):
    pass


@cache
def program(name):
    folder = install_programs() if name == "kubectl" else install_programs((PACKAGES[name],), name)
    return folder / name


def run(name, *arguments, text="", kubeconfig=None):
    """Returns what it prints, given `text` as its input. It knows of no cluster but `kubeconfig`'s."""
    command = [program(name), *map(str, arguments)]
    with TemporaryDirectory() as home:
        environment = {"HOME": home, "KUBECONFIG": str(kubeconfig or f"{home}/none")}
        done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(done.stdout + done.stderr)
    return done.stdout
