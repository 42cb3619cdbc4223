"""The terms on which a server got its GPUs. They are on its pod, so a later limit leaves them alone.

Running pods keep a lease as JSON, so a key may be added but never renamed or removed.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import Field

_Seconds = Annotated[float, Field(gt=0, lt=1e11)]
"""An annotation with any other number is damaged. That number would end a server at once, or be no date."""
_Amount = Annotated[float, Field(ge=0)]


class End(NamedTuple):
    """When a server will be stopped, in seconds since 1970. hub/stop_reasons.py has the reasons."""

    at: _Seconds
    reason: str


@dataclass(frozen=True, slots=True)
class Lease:
    seconds: _Seconds | None = None
    """How long the server may run once it is ready."""
    latest_end: End | None = None
    """When a booking or a waiter needs the GPUs, however long the server takes to start."""
    booked_until: _Seconds | None = None
    """The end of the booking that it started under. Until then, no limit on hours or money stops it."""
    borrowed_at: _Seconds | None = None
    """When the server got GPUs that their owners may take back."""
    account: str | None = None
    gpu_hours_per_week: _Amount | None = None
    budget_per_month: _Amount | None = None
