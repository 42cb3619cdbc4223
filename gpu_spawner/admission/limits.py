"""Works out what one user may have, from the limits that match them and the GPUs that are already held."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gpu_spawner.admission.wording import gpus, listing
from gpu_spawner.config.policy import Limit
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Gpu, Mode
from gpu_spawner.gpus.names import select_models

_SETTINGS = tuple(key for key in Limit.model_fields if key not in ("groups", "users", "group_max_gpus"))
_BARRING = ("max_gpus", "gpu_hours_per_week", "models", "modes")
"""The limits that allow no GPU at all when they are zero or empty."""


class Source(NamedTuple):
    """The rule that set a limit."""

    rule: int
    """Its index in `limits`."""
    group: str | None
    """The user's group that it is for. None if it is for everyone, or names the user."""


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
    """The GPUs that the user's other servers hold, as far as they count against `max_gpus`."""
    group_held: Mapping[str, int] = field(default_factory=dict)
    members: Mapping[str, Container[str]] = field(default_factory=dict)
    """The names of the users in each group that has a cap."""
    gpu_hours_per_week: float | None = None
    hours_used: float = 0
    """The GPU-hours used this week, including those of running servers."""
    knows_all_hours: bool = True
    """False while the ledger is unread, so that `hours_used` and `spent` may be too low."""
    max_duration: float | None = None
    default_duration: float | None = None
    groups: frozenset[str] = frozenset()
    """All of the user's groups."""
    account: str | None = None
    """The group that pays. These limits leave out the rules of the user's other accounts."""
    budget_per_month: float | None = None
    spent: float = 0
    """What all of the account's servers have cost this month."""
    accounts: tuple["Allowance", ...] = ()
    """The allowance under each of the user's accounts, in the order of `accounts`."""
    kinds: frozenset[Gpu] | None = None
    """Under a booking, the kinds of GPU that were booked."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    """The rule that set each limit, by the limit's key."""
    cap_sources: Mapping[str, Source] = field(default_factory=dict)
    """The rule that set each group's cap."""

    def choices(self, account: str | None) -> tuple["Allowance", ...]:
        """The allowances that a request could come under. It is empty if the account is not the user's."""
        return tuple(each for each in self.accounts or (self,) if account in (None, each.account))

    def payer_for(self, key: str) -> str | None:
        """The account, if its own rule set this limit. What other accounts pay for then does not count."""
        source = self.sources.get(key)
        return self.account if source and source.group == self.account else None

    def groups_behind(self, *keys: str) -> list[str]:
        """The groups whose rules set these limits."""
        sources = (self.sources[key] for key in keys if key in self.sources)
        return list(dict.fromkeys(source.group for source in sources if source.group))

    def naming_group(self, refusal: str, *keys: str) -> str:
        """Adds to a refusal which group's rule set these limits, if a group's did."""
        if not (groups := self.groups_behind(*keys)):
            return refusal
        return f"{refusal} That limit is set for your group{'s' * (len(groups) > 1)} {listing(groups)}."

    @property
    def counts_gpus(self) -> bool:
        """Whether the GPUs that are held matter, under any of the user's accounts."""
        return any(each.most is not None for each in self.accounts or (self,))

    @property
    def needs_ledger(self) -> bool:
        return self.gpu_hours_per_week is not None or self.budget_per_month is not None

    @property
    def most(self) -> int | None:
        """How many GPUs one server could have if no other server were running."""
        return min((n for n in (self.max_gpus, *self.group_caps.values()) if n is not None), default=None)

    @property
    def left(self) -> int | None:
        return 0 if self._is_out_of_hours or self._is_out_of_money else self._left_at_a_time

    @property
    def _is_out_of_hours(self) -> bool:
        return self.gpu_hours_per_week is not None and self.hours_used >= self.gpu_hours_per_week

    @property
    def _is_out_of_money(self) -> bool:
        return self.budget_per_month is not None and self.spent >= self.budget_per_month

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
            return self._why_no_gpus()
        if self._is_out_of_hours:
            cause = f"{self._hours_state()} Until then, you can start without a GPU."
            return self.naming_group(cause, "gpu_hours_per_week")
        if self._is_out_of_money:
            return f"{self._budget_state()} Until then, you can start without a GPU."
        if self.max_gpus is not None and count > self.max_gpus:
            cause = f"This server asks for {gpus(count)}, but your limit is {self.max_gpus}."
            return self.naming_group(cause, "max_gpus")
        if self.max_gpus is not None and count > self.max_gpus - self.held:
            return self.naming_group(f"{self._own_state()} Stop one of them first.", "max_gpus")
        for group, cap in self.group_caps.items():
            if count > cap - self.group_held.get(group, 0):
                return f"{self._group_state(group)} This server asks for {count}."
        return None

    def summary(self) -> str | None:
        """The user's tightest limit, and what is left of hours and budget, as the spawn form shows them."""
        states = self._binding_state(), self._hours_state(), self._budget_state()
        return " ".join(filter(None, states)) or None

    def _why_no_gpus(self) -> str:
        where = f"with the account {self.account}" if self.account else "on this hub"
        cause = f"You may not use GPUs {where}. Start without one, or ask your admin."
        if closed := next((group for group, cap in self.group_caps.items() if not cap), None):
            return f"{cause} That limit is set for your group {closed}."
        return self.naming_group(cause, *(key for key in _BARRING if not getattr(self, key)))

    def _budget_state(self) -> str | None:
        if (budget := self.budget_per_month) is None:
            return None
        whose, renewal = f"The account {self.account} has", "A new month begins on the 1st at 00:00 UTC."
        if self._is_out_of_money:
            return f"{whose} spent all of its budget of {money(budget)} for this month. {renewal}"
        left = f"{'' if self.knows_all_hours else 'at most '}{money(budget - self.spent)}"
        return f"{whose} {left} of its budget of {money(budget)} left this month. {renewal}"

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
        holders = "it pays for" if group == self.account else "its members have"
        return f"The limit of your group {group} is {gpus(cap)} at a time, and {holders} {held}."


ANYONE = Allowance()


def money(amount: float) -> str:
    """An amount such as `1,250.50`. Prices have no currency."""
    return f"{amount:,.2f}"


def unlimited(config: GpuConfig) -> Allowance:
    """An allowance with no limits and every reservation, for a service that asks for the offers."""
    return Allowance(reservations=frozenset(reservation.name for reservation in config.reservations))


def allowance_of(user: str, groups: Collection[str], config: GpuConfig) -> Allowance:
    """The user's limits, with nothing counted as held. With accounts, they are those under the first."""
    if not (accounts := [name for name in config.accounts if name in groups]):
        return _under(None, user, groups, config)
    choices = tuple(_under(account, user, groups, config) for account in accounts)
    return replace(choices[0], accounts=choices)


def _under(account: str | None, user: str, groups: Collection[str], config: GpuConfig) -> Allowance:
    """Each setting comes from the last rule that sets it."""
    counted = [group for group in groups if group == account or group not in config.accounts]
    values: dict[str, Any] = {}
    caps: dict[str, int] = {}
    sources: dict[str, Source] = {}
    cap_sources: dict[str, Source] = {}
    for index, rule in enumerate(config.limits):
        is_everyones = rule.groups is None and rule.users is None
        shared = counted if is_everyones else [group for group in rule.groups or () if group in counted]
        # JupyterHub turns user names into lower case, and leaves group names as they are.
        is_own = is_everyones or user.casefold() in map(str.casefold, rule.users or ())
        if not (is_own or shared):
            continue
        # A rule is the account's only if it would not apply under the user's other accounts too.
        source = Source(
            index, None if is_own else next((each for each in shared if each != account), account)
        )
        for key in _SETTINGS:
            if (value := getattr(rule, key)) is not None:
                values[key], sources[key] = value, source
        if rule.group_max_gpus is not None:
            for group in shared:
                caps[group], cap_sources[group] = rule.group_max_gpus, Source(index, group)
    if "any" in map(str.lower, values.get("models", ())):
        del values["models"], sources["models"]
    if "max_duration" in values and values.get("default_duration", 0) > values["max_duration"]:
        values["default_duration"] = values["max_duration"]
        sources["default_duration"] = sources["max_duration"]
    reserved = frozenset(each.name for each in config.reservations if not set(each.groups).isdisjoint(groups))
    return Allowance(
        **values,
        group_caps=caps,
        reservations=reserved,
        queue=config.pod.scheduler.queue_of(counted) if config.pod.scheduler else None,
        groups=frozenset(groups),
        account=account,
        budget_per_month=config.accounts[account].budget_per_month if account else None,
        sources=sources,
        cap_sources=cap_sources,
    )
