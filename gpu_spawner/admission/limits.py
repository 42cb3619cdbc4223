"""Works out what one user may have, from the limits that match them and the GPUs that are already held."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_spawner.admission.wording import gpus
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Gpu, Mode
from gpu_spawner.gpus.names import select_models


@dataclass(frozen=True, slots=True)
class Allowance:
    """One user's limits, and how much of them is used. A limit of None means that there is none."""

    max_gpus: int | None = None
    models: Collection[str] | None = None
    modes: Collection[Mode] | None = None
    default_gpus: int = 0
    group_caps: Mapping[str, int] = field(default_factory=dict)
    reservations: frozenset[str] = frozenset()
    queue: str | None = None
    held: int = 0
    """The GPUs that the user's other servers hold."""
    group_held: Mapping[str, int] = field(default_factory=dict)
    members: Mapping[str, Container[str]] = field(default_factory=dict)
    """The names of the users in each group that has a cap."""
    gpu_hours_per_week: float | None = None
    hours_used: float = 0
    """The GPU-hours used this week, including those of running servers."""
    knows_all_hours: bool = True
    max_duration: float | None = None
    default_duration: float | None = None
    groups: frozenset[str] = frozenset()
    """All of the user's groups."""
    account: str | None = None
    """The group that pays. These limits leave out the rules of the user's other accounts."""
    budget_per_month: float | None = None
    accounts: tuple["Allowance", ...] = ()
    """The allowance under each of the user's accounts, in the order of `accounts`."""
    kinds: frozenset[Gpu] | None = None
    """Under a booking, the kinds of GPU that were booked."""
    borrows: frozenset[str] = frozenset()
    """The reservations from which the user has agreed to borrow."""

    def choices(self, account: str | None) -> tuple["Allowance", ...]:
        """The allowances that a request could come under. It is empty if the account is not the user's."""
        return tuple(each for each in self.accounts or (self,) if account in (None, each.account))

    @property
    def most(self) -> int | None:
        """How many GPUs one server could have if no other server were running."""
        return min((n for n in (self.max_gpus, *self.group_caps.values()) if n is not None), default=None)

    @property
    def left(self) -> int | None:
        return 0 if self._is_out_of_hours else self._left_at_a_time

    @property
    def _is_out_of_hours(self) -> bool:
        return self.gpu_hours_per_week is not None and self.hours_used >= self.gpu_hours_per_week

    @property
    def _left_at_a_time(self) -> int | None:
        own = [] if self.max_gpus is None else [self.max_gpus - self.held]
        groups = [cap - self.group_held.get(group, 0) for group, cap in self.group_caps.items()]
        return max(0, min(own + groups)) if own or groups else None

    @property
    def has_no_gpus(self) -> bool:
        return 0 in (self.most, self.gpu_hours_per_week) or any(
            kinds is not None and not kinds for kinds in (self.models, self.modes)
        )

    def allows_mode(self, mode: Mode) -> bool:
        return self.modes is None or mode in self.modes

    def allowed_models(self, models: Collection[str]) -> Collection[str]:
        if self.models is None:
            return models
        return {model for name in self.models for model in select_models(name, models)}

    def why_not(self, count: int) -> str | None:
        """Why the user may not start another server with this many GPUs. None if they may."""
        if self.has_no_gpus:
            return "You may not use GPUs on this hub. Start without one, or ask your admin."
        if self._is_out_of_hours:
            return f"{self._hours_state()} Until then, you can start without a GPU."
        if self.max_gpus is not None and count > self.max_gpus:
            return f"This server asks for {gpus(count)}, but your limit is {self.max_gpus}."
        if self.max_gpus is not None and count > self.max_gpus - self.held:
            return f"{self._own_state()} Stop one of them first."
        for group, cap in self.group_caps.items():
            if count > cap - self.group_held.get(group, 0):
                return f"{self._group_state(group)} This server asks for {count}."
        return None

    def summary(self) -> str | None:
        """The user's tightest limit and their remaining hours, as the spawn form shows them."""
        return " ".join(filter(None, (self._binding_state(), self._hours_state()))) or None

    def _hours_state(self) -> str | None:
        if (weekly := self.gpu_hours_per_week) is None:
            return None
        renewal = "A new week begins on Monday at 00:00 UTC."
        if self._is_out_of_hours:
            return f"You have used all of your {weekly:.10g} GPU-hours for this week. {renewal}"
        tenths = int(round(weekly - self.hours_used, 6) * 10)
        left = f"{tenths / 10:.10g}" if tenths else "less than 0.1"
        bound = "at most " if tenths and not self.knows_all_hours else ""
        return f"You have {bound}{left} of your {weekly:.10g} GPU-hours left this week. {renewal}"

    def _binding_state(self) -> str | None:
        for group, cap in self.group_caps.items():
            if cap - self.group_held.get(group, 0) <= (self._left_at_a_time or 0):
                return self._group_state(group)
        return None if self.max_gpus is None else self._own_state()

    def _own_state(self) -> str:
        others = f", and your other servers have {self.held}" if self.held else ""
        return f"Your limit is {gpus(self.max_gpus or 0)} at a time{others}."

    def _group_state(self, group: str) -> str:
        cap, held = self.group_caps[group], self.group_held.get(group, 0)
        return f"The limit of your group {group} is {gpus(cap)} at a time, and its members have {held}."


ANYONE = Allowance()


def unlimited(config: GpuConfig) -> Allowance:
    """An allowance with no limits and every reservation, for a service that asks for the offers."""
    return Allowance(reservations=frozenset(reservation.name for reservation in config.reservations))


def allowance_of(user: str, groups: Collection[str], config: GpuConfig) -> Allowance:
    """The user's limits, with nothing counted as held. Each setting comes from the last rule that sets it."""
    values: dict[str, Any] = {}
    caps: dict[str, int] = {}
    for rule in config.limits:
        is_everyones = rule.groups is None and rule.users is None
        shared = groups if is_everyones else [group for group in rule.groups or () if group in groups]
        # JupyterHub turns user names into lower case, and leaves group names as they are.
        if is_everyones or shared or user.casefold() in map(str.casefold, rule.users or ()):
            values |= rule.model_dump(
                exclude={"groups", "users", "group_max_gpus"},
                exclude_none=True,
            )
            if rule.group_max_gpus is not None:
                caps |= dict.fromkeys(shared, rule.group_max_gpus)
    if "any" in map(str.lower, values.get("models", ())):
        del values["models"]
    reserved = frozenset(each.name for each in config.reservations if not set(each.groups).isdisjoint(groups))
    queue = config.pod.scheduler.queue_of(groups) if config.pod.scheduler else None
    return Allowance(**values, group_caps=caps, reservations=reserved, queue=queue, groups=frozenset(groups))
