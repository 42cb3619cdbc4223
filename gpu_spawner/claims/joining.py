"""When a new claim may be judged, whether it may join the line, and whose place it takes there."""

from collections.abc import Iterable
from dataclasses import replace

from gpu_spawner.admission.limits import unlimited
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import gpus, kind_name
from gpu_spawner.claims.asks import Ask, ChosenGpus
from gpu_spawner.claims.claim import Claim, Standing, changed
from gpu_spawner.claims.counts import Claims
from gpu_spawner.claims.turns import lands_unlike
from gpu_spawner.cluster.snapshot import Snapshot, Want
from gpu_spawner.config.schema import GpuConfig

LANDING_SECONDS = 3.0
"""A pod that has no node after this long is stuck, and not worth waiting for."""


def is_settled(claims: Iterable[Claim], ask: Ask, now: float) -> bool:
    """Whether the claims of another shape have reached their nodes, and stopped servers have left theirs.

    Where a claim will land is a guess. Among equal requests a wrong guess changes no verdict. Among unequal
    ones it can: a 1-GPU pod may land on the only node that had 2 GPUs free. And KubeSpawner's watch may show
    a pod's end before ours does, which a user who starts again at once would meet.
    """
    moving = (claim for claim in claims if now < claim.moved_at + LANDING_SECONDS)
    return not any(claim.state == "stopping" or lands_unlike(claim, ask) for claim in moving)


def why_not_join(claim: Claim, refusal: Refusal, claims: Claims, config: GpuConfig) -> Refusal | None:
    """Returns None if a claim that met this refusal may wait in line instead."""
    if not claim.will_wait:
        return refusal
    waiting = sum(other.is_in_line for other in claims.values())
    if claim.has_waited or (waiting < config.max_waiting and (claim.may_linger or claim.is_change)):
        return None
    why = f"The line is full, with {waiting} waiting." if config.max_waiting else "This hub has no line."
    return Refusal("line_full", f"{refusal.cause} {why}", refusal.instead)


def takes_place_of(old: Claim, new: Claim, snapshot: Snapshot, config: GpuConfig) -> bool:
    """Whether a new start asks for what the same server was waiting for, in the same words or not."""
    if not (old.ask and new.ask and old.gpus == new.gpus):
        return False
    if isinstance(old.ask, ChosenGpus) and isinstance(new.ask, ChosenGpus):
        if replace(old.ask.request, wait=True) == replace(new.ask.request, wait=True):
            return True
    elif old.ask == new.ask:
        return True
    before, now = (ask.want(snapshot, config, unlimited(config)).candidates for ask in (old.ask, new.ask))
    return bool(now) and now <= before


def made_to_wait(claim: Claim, config: GpuConfig, now: float) -> Claim:
    """Room is being made for it, so it waits though it has not asked to, and though the line is full."""
    deadline = claim.deadline or (None if claim.is_change else now + config.max_wait)
    return changed(claim, has_waited=True, deadline=deadline)


def waiting_for_quota(claim: Claim, quota: str, why: str) -> Claim:
    assert claim.granted
    grant = claim.granted.grant
    want = Want(gpus(grant.count, kind_name(grant.gpu) if grant.gpu else ""))
    return replace(claim, quota=quota, has_waited=True, held_until=None, standing=Standing(0, want, why))
