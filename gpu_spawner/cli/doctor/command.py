"""`gpu-spawner doctor`."""

import json
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import click

from gpu_spawner.admission.wording import listing
from gpu_spawner.cli.doctor.checks import examine
from gpu_spawner.cli.doctor.findings import SEVERITIES, Finding
from gpu_spawner.cli.doctor.reading import take_survey
from gpu_spawner.cli.doctor.survey import Account
from gpu_spawner.cli.options import cluster_options, config_option, plain_errors, say, site_options, site_pod
from gpu_spawner.cli.sources import read_config
from gpu_spawner.kube.client import Cluster

_COLORS = {"error": "red", "warning": "yellow", "not_checked": "yellow", "note": "blue"}


@click.command()
@config_option
@click.option("--namespace", "-n", metavar="NAME", help="The hub's namespace.  [default: the current one]")
@click.option(
    "--service-account",
    metavar="NAME",
    default="hub",
    show_default=True,
    help="The hub's service account.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@cluster_options
@site_options
def doctor(
    config_file: str | None,
    namespace: str | None,
    service_account: str,
    as_json: bool,
    kubeconfig: str | None,
    context: str | None,
    **site: Any,
) -> None:
    """Find what keeps users from their GPUs, and say how to fix it.

    Changes nothing. Exits with 1 if any finding is an error. `--config -` reads standard input.
    """
    users_pod = site_pod(**site)
    with plain_errors():
        config = read_config(config_file)
        cluster = Cluster(kubeconfig, context)
        account = Account(namespace or cluster.namespace, service_account)
        results = examine(take_survey(cluster, account, config, bool(config_file), users_pod))
    if not config_file:
        del results["runtime-class"], results["configuration"]
        click.echo("Without --config, the hub's gpu_config is taken to be empty.", err=True)

    findings = sorted(
        ((check, finding) for check, found in results.items() for finding in found),
        key=lambda item: SEVERITIES.index(item[1].severity),
    )
    counts = Counter[str](finding.severity for _, finding in findings)
    if as_json:
        report = {
            "ok": not counts["error"],
            "complete": not counts["not_checked"],
            "passed": [check for check, found in results.items() if not found],
            "findings": [{"check": check, **asdict(finding)} for check, finding in findings],
        }
        click.echo(json.dumps(report, indent=2))
    else:
        _print(findings)
        click.echo(_summary(counts))
    sys.exit(1 if counts["error"] else 0)


def _print(findings: Sequence[tuple[str, Finding]]) -> None:
    # Equal findings are printed once, because one missing permission can stop most checks.
    checks: dict[Finding, list[str]] = {}
    for check, finding in findings:
        checks.setdefault(finding, []).append(check)
    for finding, names in checks.items():
        title = click.style(finding.severity.replace("_", " ").upper(), _COLORS[finding.severity], bold=True)
        click.echo(f"{title} [{', '.join(names)}]")
        for line in _lines(finding):
            say(_folded(line))
        click.echo()


def _lines(finding: Finding) -> Iterator[str]:
    yield finding.message
    for noun, names in (("Node", finding.nodes), ("Pod", finding.pods)):
        if names:
            yield f"{noun}s ({len(names)}): {listing(names)}" if len(names) > 1 else f"{noun}: {names[0]}"
    yield from f"Fix: {finding.fix}".splitlines()


def _folded(line: str) -> str:
    """Wraps a line for a terminal. Commands and piped output stay whole, so that pasting and grep work."""
    if not sys.stdout.isatty() or line.startswith(" "):
        return f"  {line}"
    width = shutil.get_terminal_size().columns - 2
    return textwrap.indent(textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False), "  ")


def _summary(counts: Mapping[str, int]) -> str:
    def counted(number: int, noun: str) -> str:
        return f"{number} {noun}{'' if number == 1 else 's'}"

    found = listing(counted(counts[noun], noun) for noun in ("error", "warning") if counts[noun])
    unchecked = counts["not_checked"]
    but = f", but {counted(unchecked, 'check')} could not be run" if unchecked else ""
    return f"Found {found or 'no problems'}{but}."
