"""Those who wait for a GPU, in order of arrival."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from gpu_spawner.core.snapshot import Holds, Snapshot

_numbers = count()


@dataclass(eq=False)
class Ticket:
    find: Callable[[Snapshot], tuple[str, Holds]]
    number: int = field(default_factory=lambda: next(_numbers))
    what: str = ""
    holds: Holds = frozenset()
    found_at: object = None


class Line:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._tickets: list[Ticket] = []
        self._on_change = on_change

    def __len__(self) -> int:
        return len(self._tickets)

    def join(self, ticket: Ticket) -> None:
        """A ticket that comes back has its old place."""
        bisect.insort(self._tickets, ticket, key=lambda each: each.number)
        self._on_change()

    def leave(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        self._on_change()

    def ahead(self, ticket: Ticket | None, snapshot: Snapshot, nodes_version: object) -> list[Holds]:
        """Brought up to date first, so that a new node is the waiters' before they have looked at it."""
        for each in self._tickets:
            if each.found_at != nodes_version:
                (each.what, each.holds), each.found_at = each.find(snapshot), nodes_version
        return [each.holds for each in self._tickets if not ticket or each.number < ticket.number]
