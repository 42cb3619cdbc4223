"""The record of a claim, and how it changes with its pod. `step` makes the changes that take a decision."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.asks import Ask, Granted
from gpu_spawner.claims.timetable import Span
from gpu_spawner.cluster.lease import End, Lease
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.room import Place, Places
from gpu_spawner.cluster.servers import Server
from gpu_spawner.cluster.snapshot import CandidateKey, Want

State = Literal["waiting", "held", "starting", "pending", "running", "stopping", "ended"]
"""docs/architecture.md says what a claim counts against in each state, and where it is kept."""
NOWHERE = Places()
ServerKey = tuple[str, str]
"""A user's name, and a server's."""


@dataclass(frozen=True, slots=True)
class Standing:
    """How a claim stands in line. `step` works it out anew each time."""

    number: int
    """Its place among those who wait for the same thing, from 1."""
    want: Want
    why: str = ""
    """What it waits for, if that is not just its turn."""
    note: str = ""
    """It is set while borrowers are being stopped for it, and says so."""
    places: Places = NOWHERE
    """Those of the want's places that it would not have to borrow."""
    span: Span = Span()  # noqa: RUF009 (it is a tuple)
    keeps: tuple[Place, ...] = ()
    """The room that is kept for it, if it has no slot in the plan."""
    held_through: float = 0
    """When the slot of a claim that is held ends."""
    last_candidates: frozenset[CandidateKey] = frozenset()
    """The last that it had any of. They tell a GPU that is away for a moment from one that has gone."""
    basis: object = field(default=None, repr=False)
    """What `want` was worked out from."""


class RunningPod(NamedTuple):
    node: str
    demand: Demand


@dataclass(frozen=True, slots=True)
class Claim:
    """Its times are in seconds since 1970, so that they mean the same after a restart."""

    id: str
    user: str
    server: str
    gpus: int
    state: State = "waiting"
    user_id: str | None = None
    ask: Ask | None = None
    """None if the claim is known only from its pod, or if gpu-spawner does not manage its GPUs."""
    joined_at: float = 0
    deadline: float | None = None
    """When the user's wait ends. It is None if the user will not wait, or if the claim is a change."""
    has_waited: bool = False
    held_until: float | None = None
    has_spawn: bool = True
    """False while no spawn awaits it: a restart of the hub has dropped that, or its server is running."""
    is_change: bool = False
    """Whether it is for a running server, which has to restart to get these GPUs. It replaces that server's
    claim, if there is one, and its wait has no end."""
    is_switching: bool = False
    """Whether that restart is under way."""
    beside: RunningPod | None = None
    """That server's pod. Without a GPU it has no claim, but its CPU and memory are still free to this one."""
    may_linger: bool = True
    """Whether the hub can afford one more spawn that stays pending for long."""
    standing: Standing | None = None
    starts_by: float | None = None
    """The time that a waiter has been promised. It is None if that cannot be known."""
    starts_on: str | None = None
    """The node of its slot in the plan."""
    quota: str | None = None
    """Set while it has its GPUs, and waits only for this quota."""
    granted: Granted | None = None
    lease: Lease | None = None
    """It is set with the grant."""
    end: End | None = None
    """It is fixed once the server is ready, and again by each extension. Until then, the lease counts."""
    recalled_at: float | None = None
    """When a borrower will be stopped, while an owner waits for its GPUs."""
    account: str | None = None
    """The account that pays. It is chosen when the claim arrives."""
    groups: frozenset[str] = frozenset()
    """Its user's groups when it was granted."""
    is_slow: bool = False
    """Whether its pod may be without a node for longer than the site's `start_timeout`."""
    demand: Demand | None = None
    node: str | None = None
    """Where its pod runs, or is expected to."""
    moved_at: float = 0
    """When it was granted, or given back. The watches take a moment to show either."""
    pod: Server | None = None
    refusal: Refusal | None = None
    """Why it was ended, unless its server simply stopped."""

    @property
    def key(self) -> ServerKey:
        return self.user, self.server

    @property
    def will_wait(self) -> bool:
        return not self.is_switching if self.is_change else self.deadline is not None

    @property
    def is_in_line(self) -> bool:
        is_waiting = self.state in ("waiting", "held") and self.has_waited
        return is_waiting or (self.state == "starting" and self.quota is not None)

    @property
    def is_recalling(self) -> bool:
        """Whether borrowers are being stopped for it."""
        return bool(self.standing and self.standing.note)

    def ended(self, refusal: Refusal | None = None) -> "Claim":
        """A claim that has a pod still takes room, and ends only when that has gone."""
        has_pod = self.state in ("pending", "running", "stopping")
        state: State = "stopping" if has_pod else "ended"
        return replace(self, state=state, refusal=self.refusal or refusal)


class Transition(NamedTuple):
    before: Claim | None
    after: Claim


def changed(claim: Claim, **values: object) -> Claim:
    """Returns the same object if nothing differs, so that no transition comes of it."""
    differs = any(getattr(claim, key) != value for key, value in values.items())
    return replace(claim, **values) if differs else claim  # type: ignore[arg-type]


def quota_of(namespace: str, resource: str) -> str:
    return f"{namespace}/{resource}"


def id_of(pod: Server) -> str:
    """A server that was started without a grant names no claim."""
    assert pod.uid
    return pod.claim_id or pod.uid


def with_pod(claim: Claim | None, pod: Server) -> Claim:
    """Pods outlive the hub, so a claim that has one needs nothing else."""
    claim = claim or Claim(id_of(pod), pod.user, pod.name, pod.gpus)
    is_given_back = claim.state == "stopping" and claim.pod is not None and claim.pod.uid == pod.uid
    return replace(
        claim,
        state="stopping" if is_given_back else "running" if pod.node else "pending",
        user=pod.user,
        user_id=pod.user_id,
        gpus=pod.gpus,
        standing=None,
        quota=None,
        demand=pod.demand,
        node=pod.node or claim.node,
        pod=pod,
        lease=pod.lease,
        account=pod.lease.account if pod.lease else None,
        groups=claim.groups or frozenset(pod.groups),
    )


def without_pod(claim: Claim) -> Claim:
    """The pod is being deleted, or has gone."""
    return replace(claim.ended(), pod=None, moved_at=claim.moved_at if claim.state == "stopping" else 0)
