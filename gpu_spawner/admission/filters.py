"""Narrows the candidates to those that can serve a request, and says why if none is left."""

from collections.abc import Callable, Iterable, Sequence

from gpu_spawner.admission.candidates import (
    NOT_SELECTED,
    TAINTED,
    Candidate,
    Candidates,
    describe_limit,
    sized,
)
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.request import Request, quote
from gpu_spawner.admission.unusable import why_not_offered
from gpu_spawner.admission.verdicts import Reason
from gpu_spawner.admission.wording import Message, access, listing, subject
from gpu_spawner.cluster.fleet import CachingTuple
from gpu_spawner.cluster.snapshot import CandidateKey, Snapshot
from gpu_spawner.gpus.names import select_models, select_vendor
from gpu_spawner.k8s.quantity import describe_amount

_STALE = " That is the last that the hub heard, as it cannot read the cluster at the moment."


class Refused(Exception):
    """Raised by the filter that leaves no candidate. `refusal_with_offers` makes a verdict of it."""

    def __init__(self, reason: Reason, why: Message | str) -> None:
        self.reason, self.why = reason, why


def suitable(
    request: Request, candidates: Sequence[Candidate], snapshot: Snapshot, allowance: Allowance
) -> Candidates:
    """The candidates that could serve the request if nothing else ran on the cluster."""

    def narrow(
        wanted: Callable[[Candidate], bool],
        template: str,
        facts: Callable[[], dict[str, object]] = dict,
        reason: Reason = "impossible",
        plain: str | None = None,
    ) -> None:
        nonlocal candidates
        if not (kept := list(filter(wanted, candidates))):
            kind = subject(request.model, (candidate.gpu for candidate in candidates))
            raise Refused(reason, Message(template, {"kind": kind, **facts()}, plain))
        candidates = kept

    if request.model:
        models, vendor = select_models(request.model, snapshot.models), select_vendor(request.model)
        candidates = [each for each in candidates if each.gpu.model in models or each.gpu.vendor == vendor]
    if not candidates:
        raise _not_offered(request.model, snapshot)
    if request.mode:
        narrow(
            lambda candidate: candidate.gpu.mode == request.mode,
            "No {kind} GPU is offered with {gpu_mode} {mode}.",
            lambda: {"mode": request.mode},
            plain=f"No {{kind}} GPU is offered with {access([request.mode])}.",
        )
    if request.mig_profile:
        narrow(
            lambda candidate: candidate.gpu.mig_profile == request.mig_profile,
            "No {kind} GPU is offered with {gpu_mig_profile} {profile}.",
            lambda: {"profile": quote(request.mig_profile)},
            plain="No {kind} GPU is offered with the slice size {profile}.",
        )
    if least := request.min_memory_gb:
        narrow(
            lambda candidate: (candidate.gpu.memory_gb or 0) >= least,
            "No {kind} GPU is known to have the {least:g} GB that {gpu_min_memory_gb} asks for.",
            lambda: {"least": least},
        )
    narrow(
        lambda candidate: candidate.is_allowed,
        "{limit}, so you may not have this {kind} GPU.",
        lambda: {"limit": describe_limit(allowance)},
        "limit",
    )
    narrow(
        lambda candidate: not candidate.hidden,
        "No {kind} GPU can be used now: every node that has one {obstacles}.",
        lambda: {"obstacles": tuple(map(_obstacle, candidates))},
        "out_of_service" if any(candidate.node.trouble for candidate in candidates) else "impossible",
    )
    narrow(
        lambda candidate: candidate.at_most(candidate.supply.units) >= request.count,
        "{gpu_count} is {count}, but one {pod} can have at most {most} of the {kind} GPUs.",
        lambda: {"count": request.count, "most": max(each.at_most(each.supply.units) for each in candidates)},
        plain="You asked for {count}, but one server can have at most {most} of the {kind} GPUs.",
    )
    candidates = sized(request.count, candidates)
    narrow(
        lambda candidate: not _beyond_capacity(candidate),
        "No node with {kind} GPUs is large enough: the {pod} needs {shortage}.",
        lambda: {"shortage": _shortage(candidates, _beyond_capacity)},
    )
    return CachingTuple(candidates)


def _obstacle(candidate: Candidate) -> Message | str | None:
    is_not_selected = not (candidate.node.trouble or candidate.draft.selects(candidate.node))
    if is_not_selected:
        return NOT_SELECTED
    if (hidden := candidate.hidden or "").startswith(TAINTED):
        return Message("{hidden}", {"hidden": hidden}, plain="is closed to your server")
    return hidden


def _not_offered(model: str | None, snapshot: Snapshot) -> Refused:
    facts = {"model": quote(model), "seen": why_not_offered(model, snapshot)}

    def about_model(template: str) -> Message:
        matching = (" that matches {gpu_model} {model}", " that matches {model}") if model else ("", "")
        return Message(template % matching[0], facts, plain=template % matching[1])

    if facts["seen"]:
        return Refused("out_of_service", about_model("No GPU%s can be used now. {seen}"))
    if model:
        return Refused("impossible", about_model("{cluster} has no GPU%s."))
    return Refused("impossible", Message("{cluster} has no GPUs to offer{ask_for_none}."))


def fits(count: int, candidate: Candidate, snapshot: Snapshot) -> bool:
    """Whether the candidate has room now for a pod with this many GPUs."""
    has_gpus = snapshot.room(candidate.node, candidate.gpu.resource, candidate.draft) >= count
    return has_gpus and not _lacking(candidate, snapshot)


def kept_from(count: int, candidates: Iterable[Candidate], snapshot: Snapshot) -> frozenset[CandidateKey]:
    """The candidates on which a pod with this many GPUs could only run in room that is kept for the line."""
    kept = snapshot.left.kept_nodes
    on_kept_nodes = (candidate for candidate in candidates if candidate.node.name in kept) if kept else ()
    return frozenset(candidate.key for candidate in on_kept_nodes if not fits(count, candidate, snapshot))


def why_none_fits(request: Request, candidates: Sequence[Candidate], snapshot: Snapshot) -> Refused:
    def free(candidate: Candidate) -> int:
        return snapshot.room(candidate.node, candidate.gpu.resource, candidate.draft)

    def lacking(candidate: Candidate) -> list[str]:
        return _lacking(candidate, snapshot)

    def taken() -> str:
        what = subject(request.model, (candidate.gpu for candidate in candidates))
        total = sum(candidate.supply.units for candidate in candidates)
        if ahead := snapshot.waiting_for({candidate.key for candidate in candidates}):
            return f"The {what} GPUs are in use, or kept for the {ahead} waiting in line."
        if most := max(map(free, candidates)):
            return (
                f"No node has {request.count} {what} GPUs free: the most is {most}, and the rest are in use."
            )
        if total == 1:
            return f"The only {what} GPU is in use."
        if request.count == 1:
            return f"All {total} {what} GPUs are in use."
        return f"All {what} GPUs on nodes that have {request.count} or more are in use."

    if not (unused := [candidate for candidate in candidates if free(candidate) >= request.count]):
        return Refused("taken", taken() + (_STALE if snapshot.coverage == "none" else ""))
    template = (
        "The free {kind} GPUs are on nodes that are otherwise full: the {pod} needs {shortage} beside them."
    )
    kind = subject(request.model, (candidate.gpu for candidate in unused))
    return Refused("no_room", Message(template, {"kind": kind, "shortage": _shortage(unused, lacking)}))


def _lacking(candidate: Candidate, snapshot: Snapshot) -> list[str]:
    """The resources other than GPUs, such as memory, of which the node has too little free."""
    needs = (
        (name, amount) for name, amount in candidate.draft.requests.items() if name != candidate.gpu.resource
    )
    return [name for name, amount in needs if amount > snapshot.room(candidate.node, name, candidate.draft)]


def _beyond_capacity(candidate: Candidate) -> list[str]:
    return [name for name, n in candidate.draft.requests.items() if n > candidate.node.capacity(name)]


def _shortage(candidates: Iterable[Candidate], lacking: Callable[[Candidate], list[str]]) -> str:
    """The amounts that are missing on the node that lacks the fewest resources, in words."""
    closest = min(candidates, key=lambda candidate: len(lacking(candidate)))
    return listing(describe_amount(name, closest.draft.requests[name]) for name in lacking(closest))
