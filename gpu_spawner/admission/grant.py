"""A grant describes the GPUs that a pod was given.

Running pods keep its facts as JSON, so a key may be added but never renamed or removed.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpu_spawner.admission.sizing import NO_FLOOR, Floor
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.room import Places
from gpu_spawner.gpus.discovery import Gpu
from gpu_spawner.k8s.selectors import Pin, Requirement, Term
from gpu_spawner.k8s.taints import Toleration


@dataclass(frozen=True, slots=True)
class Grant:
    resource: str
    count: int
    gpu: Gpu | None
    """None if the site's pod asks for GPUs by itself, and might get one of several kinds."""
    shared: bool
    tolerations: tuple[Toleration, ...]
    pins: tuple[Pin, ...] = ()
    """The pod's node must match one of these. With none, the pod's affinity is left as it is."""
    preferred: tuple[Requirement, ...] = ()
    reservations: frozenset[str] = frozenset()
    """The reservations whose nodes the pod may use."""
    is_sites_own: bool = False
    startup_seconds: float = 0
    """How long a new machine takes to start, or 0 if no pool can add one for this pod."""
    starts_machine: bool = False
    """Whether a machine must start, because no running node was known to have room."""
    queue: str | None = None
    may_be_mps: bool = False
    """Whether one of the kinds that the pod may get is shared by MPS. It matters if `gpu` is None."""
    places: Places = field(default_factory=Places, compare=False, repr=False)
    """Where the pod could run. `steered` picks one of them."""
    host: str | None = None
    """The host name of the node that the pod prefers."""
    host_weight: int = 0
    joins_gpu_pods: bool = False
    """Whether the pod prefers nodes that have other GPU servers, because it may not name a host."""
    floor: Floor = NO_FLOOR
    """The least CPU and memory of a server with all of these GPUs."""
    images: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The image that a server with these GPUs runs in place of each other one."""

    def applied_to(self, draft: Demand) -> Demand:
        """What the pod will ask of a node once it has this grant."""
        draft = self.floor.under(draft)
        terms = (
            replace(term, labels=term.labels + pin) for term in draft.terms or [Term(())] for pin in self.pins
        )
        return replace(
            draft,
            requests={**draft.requests, self.resource: self.count},
            terms=tuple(terms) or draft.terms,
            tolerations=draft.tolerations + self.tolerations,
        )

    @property
    def facts(self) -> dict[str, object]:
        gpu = self.gpu
        return {
            "model": gpu and gpu.model,
            "mode": gpu and gpu.mode,
            "mig_profile": gpu and gpu.mig_profile,
            "memory_gb": gpu and gpu.memory_gb,
            "shared": self.shared,
            "resource": self.resource,
            "count": self.count,
        }

    @property
    def annotation(self) -> str:
        return json.dumps({"version": 1, **self.facts})

    @property
    def environment(self) -> dict[str, str]:
        return {
            f"GPU_SPAWNER_{key.upper()}": json.dumps(value) if isinstance(value, bool) else str(value)
            for key, value in self.facts.items()
            if value is not None
        }
