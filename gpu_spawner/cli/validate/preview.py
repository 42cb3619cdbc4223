"""What a configuration gives one user, and which of its rules decided that."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from gpu_spawner.admission.candidates import Candidate, Drafts, by_kind, find_candidates
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.offers import Offer, find_offers
from gpu_spawner.admission.sizing import describe_floor
from gpu_spawner.admission.wording import kind_name, listing
from gpu_spawner.claims.lending import with_loans
from gpu_spawner.cli.sources import Source
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.policy import Limit
from gpu_spawner.config.schema import GpuConfig, Place, describe_place
from gpu_spawner.usage.rules import price_of

OFFER_TITLES = ("OFFER", "FREE", "TOTAL", "PER SERVER", "NOTES")
Row = tuple[object, ...]


@dataclass(frozen=True)
class Preview:
    source: Source
    allowance: Allowance
    """The user's limits under one account."""

    def settings(self) -> list[Row]:
        return list(self._settings())

    def offers(self, snapshot: Snapshot, drafts: Drafts) -> list[Row]:
        own = {offer.gpu: offer for offer in find_offers(snapshot, drafts, self._config, self.allowance)}
        rows = [_row(offer, *self._notes(offer, snapshot)) for offer in own.values()]
        for offer in find_offers(snapshot, drafts, self._config, self._with_loans):
            if had := own.get(offer.gpu):
                free = None if offer.free is None else offer.free - (had.free or 0)
                offer = replace(offer, free=free, total=offer.total - had.total)
            if offer.total:
                notes = self._notes(replace(offer, reserved=False), snapshot)
                rows.append(_row(offer, "only to borrow", *notes))
        return rows

    def withheld(self, snapshot: Snapshot, drafts: Drafts) -> list[str]:
        """A sentence for each kind of GPU and reason."""
        if self.allowance.has_no_gpus:
            return ["The limits above allow no GPUs."]
        candidates = find_candidates(snapshot, drafts, self._config, self._with_loans)
        sentences = []
        for gpu, alike in by_kind(each for each in candidates if not each.is_open).items():
            if not alike[0].is_allowed:
                sentences.append(f"{kind_name(gpu)}: {self._why_barred(alike[0])}")
                continue
            for reason in dict.fromkeys(each.hidden for each in alike):
                names = {each.node.name.partition(",")[0] for each in alike if each.hidden == reason}
                subject = f"{'each of ' * (len(names) > 1)}{listing(sorted(names))}"
                sentences.append(f"{kind_name(gpu)}: {subject} {reason}")
        return sentences

    @property
    def _config(self) -> GpuConfig:
        return self.source.config

    @property
    def _with_loans(self) -> Allowance:
        return with_loans(self.allowance, self._config) or self.allowance

    def _settings(self) -> Iterator[Row]:
        config, allowance = self._config, self.allowance
        for key in Limit.model_fields:
            if key in allowance.sources:
                yield key, _written(key, getattr(allowance, key)), self._origin(key)
        for group, cap in allowance.group_caps.items():
            yield "group_max_gpus", f"{cap} for {group}", self._origin("group_max_gpus", group)
        if allowance.account and allowance.budget_per_month is not None:
            budget = _written("", allowance.budget_per_month)
            yield "budget_per_month", budget, self._at(("accounts", allowance.account))
        for index, reservation in enumerate(config.reservations):
            if reservation.name in allowance.reservations:
                yield "reservation", reservation.name, self._at(("reservations", index))
        if allowance.queue:
            yield "queue", allowance.queue, self._at(("pod", "scheduler"))
        if config.idle and config.idle.exempts(allowance.groups):
            yield "idle", "exempt", self._at(("idle", "exempt_groups"))

    def _origin(self, key: str, group: str | None = None) -> str:
        index = (self.allowance.cap_sources[group] if group else self.allowance.sources[key]).rule
        rule = self._config.limits[index]
        whom = listing([*(rule.groups or ()), *(rule.users or ())]) or "everyone"
        return f"{self._at(('limits', index), key)}, for {whom}"

    def _at(self, place: Place, *key: str) -> str:
        name = describe_place(place).removeprefix("gpu_config.")
        return f"{name} on line {self.source.line_of((*place, *key))}"

    def _why_barred(self, candidate: Candidate) -> str:
        key = "models" if self.allowance.allows_mode(candidate.gpu.mode) else "modes"
        return f"not among the {key} of {self._origin(key)}"

    def _notes(self, offer: Offer, snapshot: Snapshot) -> Iterator[str]:
        if offer.name != offer.gpu.name:
            yield f'shown as "{offer.name}"'
        if offer.reserved:
            yield "reserved for this user's groups"
        if floor := describe_floor(offer.floor):
            yield f"{floor} with each"
        if (price := price_of(offer.gpu.model, snapshot.models, self._config)) is not None:
            yield f"{price:.15g} an hour for a whole card"
        if offer.startup_seconds:
            yield "includes machines that can be started"


def _row(offer: Offer, *notes: str) -> Row:
    return kind_name(offer.gpu), offer.free, offer.total, offer.max_count, "; ".join(notes)


def _written(key: str, value: object) -> str:
    """A value as it could be written in the file."""
    if isinstance(value, float) and key.endswith("_duration"):
        unit, size = next((each for each in (("h", 3600), ("m", 60)) if not value % each[1]), ("s", 1))
        return f"{value / size:.10g}{unit}"
    if isinstance(value, Collection):
        return ", ".join(value) or "none"
    return f"{value:.15g}"
