"""What a claim asks for, as data from which it can be judged again at any time, even after a restart."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gpu_spawner.admission.admit import admit, awaits
from gpu_spawner.admission.candidates import Drafts
from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.own_gpus import adopt, awaited_by
from gpu_spawner.admission.placement import without_conflicts
from gpu_spawner.admission.request import Request, Terms
from gpu_spawner.admission.sizing import NO_FLOOR, floors_of, least
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import Snapshot, Want
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.k8s.selectors import Requirement

ModelKeys = tuple[str, ...]


class Granted(NamedTuple):
    grant: Grant
    demand: Demand
    """What the pod will ask of a node."""
    model_keys: ModelKeys = ()
    """The entries of `models` whose overrides the pod gets."""
    requirements: frozenset[Requirement] = frozenset()
    """The profile's requirements that stay, though they choose a model."""


@dataclass(frozen=True)
class Draft:
    """What the site's pod asks of a node, with the overrides of some `models` entries and with no GPU."""

    model_keys: ModelKeys
    demand: Demand
    liftable: frozenset[Requirement] = frozenset()
    """The requirements by which a profile chose its own GPU. The user's choice may overrule them."""

    @cached_property
    def lifted(self) -> Demand:
        return self.demand.without(self.liftable)


@dataclass(frozen=True)
class ChosenGpus:
    """GPUs that the user asked for, by the request's keys."""

    request: Request
    drafts: tuple[Draft, ...]

    @property
    def terms(self) -> Terms:
        return self.request.terms

    def want(self, snapshot: Snapshot, config: GpuConfig, allowance: Allowance) -> Want:
        return awaits(self.request, self._demands(snapshot, config), snapshot, config, allowance)

    def judge(self, snapshot: Snapshot, config: GpuConfig, allowance: Allowance) -> Granted | Refusal:
        """The profile's own choice of a model stays, if the request can be served with it."""

        def verdict(kept: Collection[Requirement]) -> Grant | Refusal:
            return admit(self.request, self._demands(snapshot, config, kept), snapshot, config, allowance)

        def is_served(kept: Collection[Requirement]) -> bool:
            narrower = verdict(kept)
            return isinstance(narrower, Grant) and narrower.starts_machine <= starts_machine

        def keys_of(grant: Grant) -> ModelKeys:
            assert grant.gpu, "admission always names the kind"
            return config.model_keys(grant.gpu.model, snapshot.models)

        if isinstance(grant := verdict(()), Refusal):
            return grant
        starts_machine, draft = grant.starts_machine, self._draft(keys_of(grant))
        kept: set[Requirement] = set()
        if draft.liftable:
            fixed = draft.demand.requirements - draft.liftable
            kept = without_conflicts(draft.demand, fixed, config, is_served) - fixed
            grant = verdict(kept)
            assert isinstance(grant, Grant)
        draft, grant = self._draft(keys := keys_of(grant)), _for_a_server(grant, snapshot, config)
        return Granted(grant, grant.applied_to(_keeping(draft, kept)), keys, frozenset(kept))

    def _draft(self, keys: ModelKeys) -> Draft:
        """A model may turn up while the claim waits. Another model's draft then stands in for it."""
        return next((draft for draft in self.drafts if draft.model_keys == keys), self.drafts[0])

    def _demands(self, snapshot: Snapshot, config: GpuConfig, kept: Collection[Requirement] = ()) -> Drafts:
        return lambda model: [_keeping(self._draft(config.model_keys(model, snapshot.models)), kept)]


def _keeping(draft: Draft, kept: Collection[Requirement]) -> Demand:
    return draft.demand.without(draft.liftable.difference(kept)) if kept else draft.lifted


@dataclass(frozen=True)
class OwnGpus:
    """GPUs that the site's pod asks for by itself, because a profile or a hook said so."""

    resource: str
    demand: Demand
    is_queued: bool = False
    is_fully_known: bool = False
    terms: Terms = field(default=Terms(), compare=False)

    def want(self, snapshot: Snapshot, config: GpuConfig, allowance: Allowance) -> Want:
        return awaited_by(self.resource, self.demand, snapshot, config, allowance)

    def judge(self, snapshot: Snapshot, config: GpuConfig, allowance: Allowance) -> Granted | Refusal:
        verdict = adopt(
            self.resource, self.demand, snapshot, config, allowance, self.is_queued, self.is_fully_known
        )
        if isinstance(verdict, Refusal):
            return verdict
        grant = _for_a_server(verdict, snapshot, config)
        return Granted(grant, grant.applied_to(self.demand))


def _for_a_server(grant: Grant, snapshot: Snapshot, config: GpuConfig) -> Grant:
    """Adds the size and the images. A pod that may get one of several kinds has the least of their floors."""
    keys = config.model_keys(grant.gpu.model, snapshot.models) if grant.gpu else ()
    floor, images = NO_FLOOR, config.images(keys)
    if floors := floors_of(snapshot, config):
        supplies = (each for place in grant.places for each in place.node.supplies_of(place.resource))
        kinds = {grant.gpu} if grant.gpu else {each.gpu for each in supplies}
        floor = least(floors.get(gpu, NO_FLOOR) for gpu in kinds).times(grant.count)
    return replace(grant, floor=floor, images=images) if any(floor) or images else grant


Ask = ChosenGpus | OwnGpus
