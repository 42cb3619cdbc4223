"""`gpu-spawner usage`."""

import json
import time
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import click

from gpu_spawner.admission.limits import money
from gpu_spawner.admission.wording import printable
from gpu_spawner.cli.hub_address import TOKEN_VARIABLE, api_token, api_url, hub_option
from gpu_spawner.cli.options import plain_errors, print_table
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.usage.period import read_period
from gpu_spawner.usage.reports import KEYS, Row, by_account, to_csv, total_of, totals_of

_HUB_SECONDS = 60


@click.command()
@hub_option
@click.option("--ledger", metavar="FILE|URL", help="Read this ledger, and not through a hub.")
@click.option("--by", type=click.Choice(list(KEYS), case_sensitive=False), default="user", show_default=True)
@click.option("--since", metavar="TIME", help="A date (2026-03-01), a time, or how long ago (7d). In UTC.")
@click.option("--until", metavar="TIME", help="Likewise. A date means its first moment.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as the hub's usage route does.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
@click.option("--excel", is_flag=True, help="Print that CSV with the mark by which Excel knows UTF-8.")
def usage(
    hub: str | None,
    ledger: str | None,
    by: str,
    since: str | None,
    until: str | None,
    as_json: bool,
    as_csv: bool,
    excel: bool,
) -> None:
    """Show the GPU-hours that servers held, how many of them were busy, and what they cost."""
    if as_json and (as_csv or excel):
        raise click.UsageError(f"Give --json or {'--csv' if as_csv else '--excel'}, not both.")
    if hub and ledger:
        raise click.UsageError("Give --hub or --ledger, not both.")
    with plain_errors():
        period = read_period(since, until, time.time())
        if ledger:
            rows = _read_ledger(ledger, by, *period)
            report: dict[str, Any] = {"usage": rows, **totals_of(by, rows)}
        elif api := _api_of(hub):
            report = _ask_hub(api, {"by": by, "since": since or "", "until": until or ""})
        else:
            raise click.UsageError("Give the hub's address with --hub, or its ledger with --ledger.")
    if report.get("is_current") is False:
        click.echo(
            "The hub cannot write its ledger at the moment, so the latest hours are missing.", err=True
        )
    if as_json:
        click.echo(json.dumps(report, indent=2))
    elif as_csv or excel:
        click.echo(to_csv(by, report["usage"], excel).encode(), nl=False)
    else:
        _print(by, report["usage"])


def _read_ledger(location: str, by: str, since: float, until: float) -> list[Row]:
    try:
        from gpu_spawner.usage.queries import Store
    except ImportError:
        raise InputError("Reading a ledger needs more packages: pip install 'gpu-spawner[ledger]'") from None
    return Store(location, is_owner=False).usage(by, since, until)


def _api_of(hub: str | None) -> str | None:
    try:
        return api_url(hub)
    except ValueError as error:
        raise InputError(str(error)) from None


def _ask_hub(api: str, query: dict[str, str]) -> dict[str, Any]:
    if not (token := api_token()):
        raise InputError(f"Put a token in ${TOKEN_VARIABLE}. The hub's Token page makes one.")
    url = f"{api}/gpu/usage"
    try:
        request = Request(f"{url}?{urlencode(query)}")
        # The token must not follow a redirect, which could lead to a login proxy's host.
        request.add_unredirected_header("Authorization", f"token {token}")
        with urlopen(request, timeout=_HUB_SECONDS) as response:
            body = response.read()
    except HTTPError as error:
        raise InputError(f"{url} answers {error.code}: {_reason(error)}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"Cannot reach {url}: {getattr(error, 'reason', error)}") from None
    report = _object_in(body)
    if not isinstance(report.get("usage"), list):
        raise InputError(f"{url} gives no usage report. Is that the hub's address?")
    return report


def _reason(error: HTTPError) -> str:
    if error.code == 404:
        return "check the address, and that the hub's configuration calls gpu_spawner.configure(c)."
    message = printable(str(_object_in(error.read()).get("message") or error.reason))
    return f"{message} Check the token in ${TOKEN_VARIABLE}." if error.code == 403 else message


def _object_in(body: bytes) -> dict[str, Any]:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _print(by: str, rows: Sequence[Row]) -> None:
    if not rows:
        click.echo("No GPU-hours are recorded for that time.")
        return
    idle = {"idle_stops": "IDLE STOPS", "idle_dry_runs": "WOULD STOP"}
    idle = {key: title for key, title in idle.items() if any(row[key] for row in rows)}
    has_costs = any(row.get("cost") is not None for row in rows)

    def cells(row: Row) -> tuple[object, ...]:
        busy, known, cost = row["busy_gpu_hours"], row["known_gpu_hours"], row.get("cost")
        return (
            *("(none)" if (name := row.get(key, "")) is None else name for key in KEYS[by]),
            row["servers"],
            f"{row['gpu_hours']:.2f}",
            None if busy is None else f"{busy:.2f}",
            f"{busy / known:.0%}" if known else None,
            *(row[key] for key in idle),
            *["no price" if cost is None else money(cost)] * has_costs,
        )

    titles = (*map(str.upper, KEYS[by]), "SERVERS", "GPU-HOURS", "BUSY HOURS", "BUSY", *idle.values())
    lines = _with_totals(KEYS[by][1], rows) if "account" in KEYS[by] else rows
    print_table((*titles, *["COST"] * has_costs), map(cells, lines))


def _with_totals(second_column: str, rows: Sequence[Row]) -> Iterator[Row]:
    """Puts each account's rows together, with their total after them."""
    for total, its_rows in by_account(rows):
        yield from its_rows
        yield {**total, second_column: "(total)"}
    yield {**total_of(rows), "account": "(total)"}
