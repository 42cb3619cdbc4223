"""Finds reservations that contradict each other, or that would keep nobody out."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from gpu_spawner.config.policy import Reservation
from gpu_spawner.gpus import hardware
from gpu_spawner.k8s.selectors import outside
from gpu_spawner.k8s.taints import Toleration

_MOST_LABELS = 16
_MOST_TERMS = 32
"""Each term of a pod's affinity becomes this many at most, to keep the pod off reserved nodes."""


def reservation_problems(
    reservations: Sequence[Reservation], tolerated: Sequence[Toleration], site_resources: Collection[str]
) -> Iterator[tuple[tuple[str | int, ...], str]]:
    for index, reservation in enumerate(reservations):
        clashes = (_clash(reservation, earlier) for earlier in reservations[:index])
        for problem in filter(None, (_problem_of(reservation, tolerated, site_resources), *clashes)):
            yield ("reservations", index), problem
    selectors = [each.node_selector for each in reservations if each.node_selector]
    if len(set().union(*selectors)) > _MOST_LABELS or any(islice(outside(selectors), _MOST_TERMS, None)):
        problem = "the node selectors combine too many labels for a pod's affinity to rule them out"
        yield ("reservations",), f"{problem}: let one label name each node's owner"


def _problem_of(
    reservation: Reservation, tolerated: Sequence[Toleration], site_resources: Collection[str]
) -> str | None:
    if reservation.node_selector:
        return "it has both `node_selector` and `taint`: keep one of them" if reservation.taint else None
    toleration = reservation.toleration
    if hardware.tolerates_gpu_taint(toleration, site_resources):
        return f"every GPU pod tolerates {toleration.key}: use a taint of its own"
    if any(map(toleration.overlaps, tolerated)):
        return "`tolerate` covers its taint, which would open its nodes to everyone"
    if toleration.effect == "PreferNoSchedule":
        return "a PreferNoSchedule taint keeps nobody out: use NoSchedule"
    return None


def _clash(reservation: Reservation, earlier: Reservation) -> str | None:
    """Selectors with different labels may overlap too, but only the cluster can show that."""
    ours, theirs = reservation.node_selector, earlier.node_selector
    if earlier.name == reservation.name or (
        not (ours or theirs) and earlier.toleration.overlaps(reservation.toleration)
    ):
        return f"it has the name or the taint of the earlier reservation {earlier.name}"
    if ours and theirs and (earlier.selects(ours) or reservation.selects(theirs)):
        problem = f"its node_selector overlaps that of the earlier reservation {earlier.name}"
        return f"{problem}: to share nodes, list both groups in one reservation"
    return None
