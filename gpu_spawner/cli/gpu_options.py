"""The options that say which GPU. Each is named for its request key."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def gpu_options(count_help: str) -> Callable[[Command], Command]:
    options = (
        ("--model", "MODEL", "Matched as gpu_model is, such as A100."),
        ("--count", "N", count_help),
        ("--mode", "MODE", "exclusive, shared or mig."),
        ("--mig-profile", "PROFILE", "Such as 2g.10gb."),
        ("--min-memory-gb", "N", "The smallest GPU that has this much."),
    )

    def add(command: Command) -> Command:
        for name, metavar, text in reversed(options):
            command = click.option(name, metavar=metavar, help=text)(command)
        return command

    return add
