"""A booking as an admin gives it, and the times of its weekly series."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from functools import cache
from itertools import groupby
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from gpu_spawner.admission.request import Request, quote
from gpu_spawner.admission.wording import gpus
from gpu_spawner.claims.bookings import Booking
from gpu_spawner.config.fields import Count, ModelName, ModeName, Name, OneOrMany, Section
from gpu_spawner.config.schema import nearest
from gpu_spawner.k8s.documents import InputError

MOST_GROUPS = 50
LONGEST = timedelta(days=366)
_WEEK = timedelta(weeks=1)
_YEARS = range(2000, 3000)
_MOST_PROBLEMS = 5

_zone_names = cache(available_timezones)


def zone_named(name: str) -> ZoneInfo | None:
    return ZoneInfo(name) if name == "UTC" or name in _zone_names() else None


def _zone_name(name: str) -> str:
    if not zone_named(name):
        raise ValueError(f"{quote(name)} is not the name of a time zone, such as Europe/Berlin")
    return name


def _booking_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,62}", name):
        raise ValueError("use up to 63 letters, digits, spaces and '-_.', starting with a letter or a digit")
    return name


def _moment(value: object) -> datetime:
    try:
        moment = datetime.fromisoformat(value if isinstance(value, str) else "")
    except ValueError:
        raise ValueError(f"{quote(value)} is not an ISO 8601 time, such as 2027-03-01T10:00+01:00") from None
    if moment.year not in _YEARS:
        raise ValueError(f"the year must be from {_YEARS[0]} to {_YEARS[-1]}")
    return moment


Moment = Annotated[datetime, BeforeValidator(_moment)]
Units = Annotated[Count, Field(ge=1)]
Profile = Annotated[str, Field(min_length=1, max_length=40), AfterValidator(str.lower)]


class Series(Section):
    """Its keys are public, and are stored as they are."""

    name: Annotated[Name, AfterValidator(_booking_name)]
    groups: Annotated[tuple[Name, ...], Field(min_length=1, max_length=MOST_GROUPS), OneOrMany]
    gpu_model: ModelName
    gpu_mode: ModeName | None = None
    gpu_mig_profile: Profile | None = None
    gpu_count: Units
    gpus_per_member: Units = 1
    start: Moment
    end: Moment
    weekly_until: Moment | None = None
    """Only its date counts. The last occurrence may begin on that day."""
    timezone: Annotated[str, AfterValidator(_zone_name)] = "UTC"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "timezone" not in self.model_fields_set:
            if not (self.start.tzinfo and self.end.tzinfo):
                raise ValueError("Give a timezone, or a start and an end with an offset from UTC")
            if self.weekly_until and self.start.utcoffset():
                raise ValueError("A weekly booking needs a timezone, in which it keeps its time of day")
        for key, moment in (("start", self.start), ("end", self.end)):
            if not _exists(self._local(moment)):
                raise ValueError(f"The {key} does not exist in {self.timezone}: the clocks go forward then")
        start, end = self.first
        if not 0 < end.timestamp() - start.timestamp() <= LONGEST.total_seconds():
            raise ValueError(f"The end must be after the start, by at most {LONGEST.days} days")
        if self.last_day and end - start >= _WEEK:
            raise ValueError("A weekly booking must be shorter than a week")
        if self.last_day and not timedelta() <= self.last_day - start.date() <= LONGEST:
            raise ValueError(f"weekly_until must be the start's day, or at most {LONGEST.days} days later")
        if self.gpus_per_member > self.gpu_count:
            raise ValueError("gpus_per_member is more than gpu_count")
        if self.gpu_mig_profile and self.gpu_mode not in (None, "mig"):
            raise ValueError(f"gpu_mig_profile goes with gpu_mode mig, not {self.gpu_mode}")
        return self

    @property
    def first(self) -> tuple[datetime, datetime]:
        """The first start and end, in the booking's time zone."""
        return self._local(self.start), self._local(self.end)

    @property
    def last_day(self) -> date | None:
        return self._local(self.weekly_until).date() if self.weekly_until else None

    @property
    def what(self) -> str:
        if self.gpu_mig_profile:
            return gpus(self.gpu_count, f"{self.gpu_model} slice {self.gpu_mig_profile}")
        return gpus(self.gpu_count, "shared " * (self.gpu_mode == "shared") + self.gpu_model)

    def to_json(self) -> dict[str, Any]:
        start, end = (moment.isoformat() for moment in self.first)
        until = self.last_day.isoformat() if self.last_day else None
        return self.model_dump() | {
            "groups": [*self.groups],
            "start": start,
            "end": end,
            "weekly_until": until,
        }

    def to_booking(self) -> Booking:
        profile = self.gpu_mig_profile and self.gpu_mig_profile.replace("+", ".")
        offer = Request(1, self.gpu_model, self.gpu_mode, profile)
        return Booking(
            self.name, frozenset(self.groups), offer, self.gpu_count, self.gpus_per_member, self._times()
        )

    def _times(self) -> tuple[tuple[float, float], ...]:
        """Adding weeks to a datetime keeps its time of day. Of a time that exists twice, it gives the first.

        A time that the clocks skip comes as much later as they jump. If that is the start, or if the end
        would not come after the start, the occurrence keeps the first one's length instead of its end.
        """
        first, last = self.first
        times = [(first.timestamp(), last.timestamp())]
        for week in range(1, ((self.last_day or first.date()) - first.date()) // _WEEK + 1):
            local = first + week * _WEEK
            start, end = local.timestamp(), (last + week * _WEEK).timestamp()
            if end <= start or not _exists(local):
                end = start + last.timestamp() - first.timestamp()
            times.append((start, end))
        return tuple(times)

    def _local(self, moment: datetime) -> datetime:
        zone = ZoneInfo(self.timezone)
        return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)


def _exists(local: datetime) -> bool:
    return local.astimezone(UTC).astimezone(local.tzinfo) == local


def parse_series(data: Mapping[str, object]) -> Series:
    try:
        return Series.model_validate(data)
    except ValidationError as error:
        # A list whose only item is bad is also reported as empty, so each key gets only its first problem.
        firsts = [next(its) for _, its in groupby(error.errors(), key=lambda each: each["loc"][:1])]
        raise InputError(" ".join(map(_explain, firsts[:_MOST_PROBLEMS]))) from None


def _explain(problem: Mapping[str, Any]) -> str:
    key, text = next(iter(problem["loc"]), ""), problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        return f"{quote(key)} is not a key of a booking. Did you mean {nearest(key, Series.model_fields)}?"
    if problem["type"] == "missing":
        return f"{key} is required."
    text = text.removeprefix("Input ").replace("Tuple", "the list").replace("tuple", "list")
    text = text.replace(" after validation", "")
    return f"{key}: {text}." if key else f"{text}."
