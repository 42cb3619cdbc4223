"""The `gpu-spawner` command. Each subcommand has a module or a folder of its own."""

from collections import UserDict
from importlib import import_module
from typing import Any

import click

_MODULES = {
    "check": "check",
    "demo": "demo",
    "doctor": "doctor.command",
    "inject": "inject.command",
    "inventory": "inventory",
    "release": "release",
    "reserve": "reserve.command",
    "run": "run.command",
    "runs": "run.detached",
    "sharing": "sharing.command",
    "usage": "usage",
    "validate": "validate.command",
    "verify": "verify.command",
}


class _Commands(UserDict[str, Any]):
    """Imports a command when it is used. Importing them all takes longer than a short `run`."""

    def __getitem__(self, name: str) -> Any:
        return getattr(import_module(f"{__name__}.{self.data[name]}"), name)


@click.group(commands=_Commands(_MODULES), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpu-spawner", prog_name="gpu-spawner")
def main() -> None:
    """GPUs for JupyterHub on Kubernetes."""
