"""Gives a running server more time with its GPUs."""

import time

from gpu_spawner.admission.limits import ANYONE, Allowance
from gpu_spawner.admission.request import MalformedRequest
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.durations import duration_of, end_of
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.hub.changing import ChangeRefused
from gpu_spawner.hub.spawner import GPUSpawner

_NO_GPU = Refusal("unavailable", "This server is not running with a GPU.")
_NO_END = Refusal("unavailable", "This server has no end time, so there is nothing to extend.")
_BEYOND_HELP = {
    "owner": Refusal("taken", "Your GPUs are borrowed, and their owners need them back."),
    "hours": Refusal("limit", "Your GPU-hours for this week run out then. Only an admin can extend that."),
    "budget": Refusal("limit", "Your account's budget runs out then. Only an admin can extend that."),
}


def extend(spawner: GPUSpawner, asked: float | None, is_admins: bool) -> None:
    """Lets the server run for so long from now, or for its user's default. Raises ChangeRefused."""
    runtime, now = spawner.gpu_runtime, time.time()
    claim = runtime.controller.running(spawner.server_key)
    if not (claim and claim.state == "running" and spawner.ready) or spawner.gpu_switch:
        raise ChangeRefused(_NO_GPU)
    if not (end := runtime.time_limits.end_of(claim)):
        raise ChangeRefused(_NO_END)
    claim, whole = runtime.controller.claims[claim.id], runtime.allowances()(spawner.user.name)
    allowance = next(iter(whole.choices(claim.account)), whole)
    if not is_admins and (cause := _no_longer_allowed(claim, allowance, runtime.controller.config)):
        raise ChangeRefused(Refusal("limit", f"{cause} Only an admin can extend this server."))
    if asked is None:
        first = claim.lease.seconds if claim.lease else None
        asked = allowance.default_duration or allowance.max_duration or first
    if not asked:
        raise MalformedRequest("You have no usual duration, so say for how long you need the GPU.")
    if isinstance(seconds := duration_of(asked, ANYONE if is_admins else allowance), Refusal):
        raise MalformedRequest(seconds.cause)
    until = now + seconds
    if until > end.at and (end.reason == "owner" or not is_admins) and end.reason in _BEYOND_HELP:
        raise ChangeRefused(_BEYOND_HELP[end.reason])
    is_longer = (own := end_of(claim, now)) and until > own.at
    if is_longer and not is_admins and (refusal := runtime.controller.why_not_extend(claim, until)):
        raise ChangeRefused(refusal)
    runtime.time_limits.extend(claim, until, is_admins)


def _no_longer_allowed(claim: Claim, allowance: Allowance, config: GpuConfig) -> str | None:
    """A user's groups and limits can change while their server runs."""
    if claim.account in config.accounts and claim.account != allowance.account:
        return f"You are no longer in the group {claim.account}, which pays for these GPUs."
    latest = claim.lease.latest_end if claim.lease else None
    if allowance.has_no_gpus and not (latest and latest.reason == "booking_over"):
        return "Your limits no longer allow a GPU."
    return None
