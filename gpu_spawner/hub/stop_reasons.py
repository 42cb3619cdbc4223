"""The reasons for which a GPU server stops unasked: how a pod shows them, and how a user is told."""

from collections.abc import Mapping
from typing import Any

from gpu_spawner.admission.wording import duration, printable
from gpu_spawner.k8s.tree import Object, get, text_at

_LONGEST_DETAIL = 300
_WORDS = {
    "idle": "was stopped on {when} to give its GPU back: the GPU had been idle for {idle}, and no cell or "
    "terminal command was running.",
    "released": "was stopped on {when} to give its GPU back, as you asked.",
    "time_limit": "was stopped on {when}, because its time with its GPU was up.",
    "booking": "was stopped on {when}, because its GPU was booked for a group from then on.",
    "booking_over": "was stopped on {when}, because your group's booking ended.",
    "waiter": "was stopped on {when}, because its GPU had been promised to someone in line from then on.",
    "owner": "was stopped on {when}, because the owners of its borrowed GPU needed it back.",
    "hours": "was stopped on {when}, because your GPU-hours for that week were used up.",
    "budget": "was stopped on {when}, because your account's budget for that month was spent.",
    "admin": "was stopped by an admin on {when}.",
    "culler": "was stopped on {when} by the hub's culler, which stops servers that have been inactive or "
    "running for too long.",
    "service": "was stopped on {when} by the hub's service {detail}.",
    "hub": "was stopped by the hub on {when}.",
    "memory": "was killed on {when}, because it ran out of memory. That is the machine's memory (RAM), not "
    "the GPU's. Load less data at once, or start a server that has more.",
    "evicted": "was evicted from its machine on {when}. Kubernetes says: {detail}",
    "deleted": "stopped on {when}, because its pod was deleted. That happens when its machine is drained or "
    "taken away, or when more urgent work needs it.",
    "crashed": "crashed on {when}, with the exit code {detail}.",
}


def reason_of(pod: Object | None) -> tuple[str, str] | None:
    """The reason and the detail for a server whose pod has ended. None if it was shut down from inside."""
    if not pod:
        return "deleted", ""
    status = pod.get("status") or {}
    ended = _ending(pod, "state")
    if ended.get("reason") == "OOMKilled":
        return "memory", ""
    disruptions = (
        each
        for each in status.get("conditions") or ()
        if (each["type"], each["status"]) == ("DisruptionTarget", "True")
    )
    # Jupyter exits with 0 when it is evicted, so the code alone does not tell.
    if eviction := status if status.get("reason") else next(disruptions, None):
        detail = text_at(eviction, "message") or text_at(eviction, "reason")
        return "evicted", printable(detail[:_LONGEST_DETAIL]).strip()
    if get(pod, "metadata", "deletionTimestamp") or not ended:
        return "deleted", ""
    return ("crashed", str(ended["exitCode"])) if ended["exitCode"] else None


def restarted_for_memory(pod: Object | None) -> str | None:
    """When the running container's forerunner was killed for memory, as a Kubernetes timestamp."""
    ended = _ending(pod, "lastState")
    return ended.get("finishedAt") if ended.get("reason") == "OOMKilled" else None


def _ending(pod: Object | None, state: str) -> Object:
    containers = (
        each for each in get(pod, "status", "containerStatuses") or () if each["name"] == "notebook"
    )
    return get(next(containers, None), state, "terminated") or {}


def told(stop: Mapping[str, Any], when: str) -> str:
    """What follows "Your server" in the notice. A later release may have saved a reason that is new to us."""
    words = _WORDS.get(stop.get("reason", "idle"), _WORDS["hub"])
    return words.format(when=when, idle=duration(stop.get("idle_seconds", 0)), detail=stop.get("detail", ""))
