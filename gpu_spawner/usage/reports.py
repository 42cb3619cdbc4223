"""Builds the rows of a GPU-hours report, and formats them as JSON or CSV."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_spawner.admission.wording import printable

KEYS = {
    "user": ("user", "model", "mode"),
    "group": ("group", "model", "mode"),
    "model": ("model", "mode"),
    "account": ("account", "model", "mode"),
    "account,user": ("account", "user", "model", "mode"),
}
"""The columns that identify a row, for each value of `by`."""
FIGURES = ("gpu_hours", "busy_gpu_hours", "known_gpu_hours", "servers", "idle_stops", "idle_dry_runs", "cost")
_MAY_BE_UNKNOWN = ("busy_gpu_hours", "cost")
# A spreadsheet treats a cell that starts with one of these as a formula, some also the full-width forms.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

Row = dict[str, Any]
Figures = Mapping[tuple[str | None, ...], Sequence[Any]]
"""Maps the values of a row's `KEYS` to the values of its `FIGURES`."""


@dataclass(frozen=True, slots=True)
class Hours:
    held: float = 0
    used: float = 0
    known: float = 0
    """The part of `held` for which utilization was measured."""

    def __add__(self, other: "Hours") -> "Hours":
        return Hours(self.held + other.held, self.used + other.used, self.known + other.known)

    @property
    def parts(self) -> dict[str, float]:
        """Splits the hours by use. Hours that were not measured count as unknown, not as idle."""
        return {
            "busy": self.used,
            "idle": max(0, self.known - self.used),
            "unknown_use": max(0, self.held - self.known),
        }


@dataclass(frozen=True, slots=True)
class Summary:
    """Totals for the admin page. The lists are sorted by hours held, largest first."""

    by_user: list[tuple[str, Hours]]
    by_model: list[tuple[str, Hours]]
    idle_stops: int
    idle_dry_runs: int
    bill: list[Row]
    """A row for each account and user. It is empty if nothing had an account or a price."""


def plus(one: float | None, other: float | None) -> float | None:
    """Adds figures that may be unknown. The sum is unknown only if both are."""
    return other if one is None else one if other is None else one + other


def make_rows(by: str, totals: Figures) -> list[Row]:
    """Returns the rows of a report, with the most GPU-hours first."""
    return _sorted([_row(KEYS[by], key, figures) for key, figures in totals.items()], KEYS[by])


def _row(columns: Sequence[str], key: Sequence[str | None], figures: Sequence[Any]) -> Row:
    held, busy, known, *counts, cost = figures
    hours = round(held, 6), round(busy, 6) if known else None, round(known, 6)
    values = (*key, *hours, *map(int, counts), cost and round(cost, 6))
    return dict(zip((*columns, *FIGURES), values, strict=True))


def _sorted(rows: list[Row], columns: Sequence[str]) -> list[Row]:
    # The sort key is flat, because thousands of nested tuples trigger a full garbage collection, which pauses
    # the hub.
    return sorted(rows, key=lambda row: (-row["gpu_hours"], *(row[key] or "" for key in columns)))


def total_of(rows: Sequence[Row]) -> Row:
    total: Row = {}
    for name in FIGURES:
        known = [row[name] for row in rows if row.get(name) is not None]
        total[name] = round(sum(known), 6) if known or name not in _MAY_BE_UNKNOWN else None
    return total


def totals_by(column: str, rows: Iterable[Row]) -> list[Row]:
    """Adds up the rows that have the same value in this column."""
    parts = defaultdict(list)
    for row in rows:
        parts[row[column]].append(row)
    return _sorted([{column: value, **total_of(part)} for value, part in parts.items()], [column])


def adding_up(rows: Sequence[Row], total: Row) -> list[Row]:
    """Rounds the rows' costs to hundredths, so that they add up to the total as a table shows it.

    Each is rounded down, and the hundredths that are left over go to the rows that lost the most.
    """
    exact = {index: round(row["cost"] * 100, 4) for index, row in enumerate(rows) if row.get("cost")}
    cents = {index: int(amount) for index, amount in exact.items()}
    left_over = round(round(total["cost"] or 0, 2) * 100) - sum(cents.values())
    for index in sorted(exact, key=lambda index: cents[index] - exact[index])[: max(0, left_over)]:
        cents[index] += 1
    return [{**row, "cost": cents[index] / 100} if index in cents else row for index, row in enumerate(rows)]


def by_account(rows: Sequence[Row]) -> Iterator[tuple[Row, list[Row]]]:
    """Each account's total and its rows, for a table."""
    for total in adding_up(totals_by("account", rows), total_of(rows)):
        yield total, adding_up([row for row in rows if row["account"] == total["account"]], total)


def totals_of(by: str, rows: Sequence[Row]) -> dict[str, Any]:
    """The totals of a report. One by group has none, since a server is in the row of each of its groups."""
    accounts = {"accounts": totals_by("account", rows)} if "account" in KEYS[by] else {}
    return {**accounts, "total": None if by == "group" else total_of(rows)}


def make_summary(totals: Sequence[Sequence[Any]]) -> Summary:
    """Adds up `totals`, each of which is a user, a model and an account followed by their `FIGURES`."""
    by_user: defaultdict[str, Hours] = defaultdict(Hours)
    by_model: defaultdict[str, Hours] = defaultdict(Hours)
    idle_stops = idle_dry_runs = 0
    for user, model, _, held, used, known, _, stops, dry_runs, _ in totals:
        hours = Hours(held, used, known)
        by_user[user] += hours
        by_model[model] += hours
        idle_stops += stops
        idle_dry_runs += dry_runs
    return Summary(_ranked(by_user), _ranked(by_model), idle_stops, idle_dry_runs, _bill(totals))


def _bill(totals: Sequence[Sequence[Any]]) -> list[Row]:
    if all(account is None and cost is None for _, _, account, *_, cost in totals):
        return []
    by_payer: dict[tuple[str | None, str], Sequence[Any]] = {}
    for user, _, account, *figures in totals:
        earlier = by_payer.get((account, user))
        by_payer[account, user] = list(map(plus, earlier, figures)) if earlier else figures
    columns = "account", "user"
    return _sorted([_row(columns, key, figures) for key, figures in by_payer.items()], columns)


def _ranked(totals: Mapping[str, Hours]) -> list[tuple[str, Hours]]:
    return sorted(totals.items(), key=lambda item: (-item[1].held, item[0]))


def to_json(by: str, rows: Sequence[Row], is_current: bool) -> str:
    # Each row is encoded separately, because one large `json.dumps` would hold the GIL until it finished.
    rest = json.dumps({**totals_of(by, rows), "is_current": is_current})
    return f'{{"usage": [{", ".join(map(json.dumps, rows))}], {rest.removeprefix("{")}'


def to_csv(by: str, rows: Iterable[Row], for_excel: bool = False) -> str:
    """Excel reads UTF-8 only after a byte order mark, which some programs take for part of the first name.

    So the reports that were released without the mark have it only on request.
    """
    columns, text = (*KEYS[by], *FIGURES), io.StringIO()
    if for_excel or "account" in columns:
        text.write("\ufeff")
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    if not isinstance(value, str):
        return value
    # In some locales a spreadsheet starts a new cell at each semicolon, so every part is escaped.
    return ";".join(map(_as_text, printable(value).split(";")))


def _as_text(text: str) -> str:
    return f"'{text}" if text.lstrip(' "').startswith(_FORMULA_SIGNS) else text
