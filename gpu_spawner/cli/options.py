"""The options that several commands share, and their ways of printing."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.table import Table

from gpu_spawner.admission.request import MalformedRequest, Request, parse_request, quote
from gpu_spawner.admission.wording import COMMAND_TERMS, listing, printable, worded
from gpu_spawner.cli.sources import read_config
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.config.policy import Reservation
from gpu_spawner.config.schema import ConfigError, GpuConfig, parse_config
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.k8s.selectors import Requirement
from gpu_spawner.k8s.taints import Toleration

Command = TypeVar("Command", bound=Callable[..., Any])

# Zero to JupyterHub gives these tolerations to every user's pod by default.
_Z2JH_TOLERATIONS = (
    Toleration("hub.jupyter.org/dedicated", "user", "NoSchedule"),
    Toleration("hub.jupyter.org_dedicated", "user", "NoSchedule"),
)

config_option = click.option(
    "--config", "config_file", metavar="FILE", help="The hub's gpu_config, or the Helm chart's values."
)


def cluster_options(command: Command) -> Command:
    command = click.option("--context", metavar="NAME", help="As for kubectl.")(command)
    return click.option("--kubeconfig", metavar="FILE", help="As for kubectl.")(command)


def site_options(command: Command) -> Command:
    """Add the options that describe users' pods on the hub. Pass their values to `site_pod`."""
    for name, metavar, has in (
        ("--tolerate", "TAINT", "tolerate this taint"),
        ("--node-selector", "KEY=VALUE", "select this label"),
    ):
        command = click.option(name, metavar=metavar, multiple=True, help=f"Your users' pods {has}.")(command)
    return click.option(
        "--priority-class", metavar="NAME", default="", help="Your users' pods have this class."
    )(command)


def site_pod(node_selector: Sequence[str], tolerate: Sequence[str], priority_class: str) -> Demand:
    pairs = [text.partition("=") for text in node_selector]
    if not all(key and equals for key, equals, _ in pairs):
        raise click.BadParameter("write it as KEY=VALUE", param_hint="--node-selector")
    try:
        tolerations = tuple(map(Toleration.parse, tolerate))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--tolerate") from None
    selector = tuple(Requirement(key, "In", (value,)) for key, _, value in pairs)
    return Demand(
        selector=selector, tolerations=tolerations + _Z2JH_TOLERATIONS, priority_class=priority_class
    )


def request_of(**flags: str | None) -> Request:
    """The request that these flags make. It is for one GPU unless `count` says otherwise."""
    given = {f"gpu_{name}": value for name, value in flags.items() if value and value.strip()}
    try:
        return parse_request({"gpu_count": 1, **given})
    except MalformedRequest as error:
        raise click.UsageError(worded(error.why, COMMAND_TERMS)) from None


def load_with_reservation(config_file: str | None, name: str | None) -> tuple[GpuConfig, Reservation | None]:
    """The configuration and its reservation of this name. Without a file, the taint is the default one."""
    if name is None:
        return read_config(config_file), None
    config = read_config(config_file) if config_file else usual_reservation(name)
    for reservation in config.reservations:
        if reservation.name == name.strip():
            return config, reservation
    known = listing(each.name for each in config.reservations) or "none"
    raise InputError(f"--config has no reservation named {quote(name)}: it has {known}")


def usual_reservation(name: str) -> GpuConfig:
    """A configuration that has only this reservation, with the default taint."""
    try:
        return parse_config({"reservations": [{"name": name, "groups": []}]})
    except ConfigError as error:
        raise InputError(f"not a name for a reservation: {error.problems[0][1]}") from None


def check_standard_input(*paths: str | None, will_ask: bool = False) -> None:
    """Refuse a command line that would read standard input twice."""
    if paths.count("-") > 1:
        raise click.UsageError("only one of the files can be standard input")
    if will_ask and "-" in paths:
        raise click.UsageError("standard input cannot be both a file and your answer: add --yes or --dry-run")


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the command with a message and no traceback if a file is bad or the cluster refuses a request."""
    try:
        yield
    except InputError as error:
        raise click.ClickException(_printable_lines(str(error))) from None


def say(text: str, err: bool = False) -> None:
    """Print text that may quote a file or the cluster, without its control characters."""
    click.echo(_printable_lines(text), err=err)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Lines in a pipe are never folded, so that grep finds all of a row.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*("unknown" if cell is None else printable(str(cell)) for cell in row))
    console.print(table)
