"""The parts of `gpu_config` that say who may have what, and which machines can be started."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field, model_validator

from gpu_spawner.config.fields import (
    Count,
    Duration,
    Hours,
    LabelKey,
    LabelValue,
    ModelName,
    ModeName,
    Money,
    Name,
    OneOrMany,
    ResourceName,
    Section,
    TaintText,
    Word,
)
from gpu_spawner.gpus.cards import profile_in
from gpu_spawner.gpus.discovery import Mode, Sharing
from gpu_spawner.gpus.hardware import GKE_SHARING
from gpu_spawner.k8s.selectors import Pin, Requirement
from gpu_spawner.k8s.taints import Taint, Toleration

RESERVATION_LABEL = "gpu-spawner/reservation"


class Limit(Section):
    groups: Annotated[list[Name], OneOrMany] | None = Field(
        None, description="The rule applies to members of these JupyterHub groups."
    )
    users: Annotated[list[Name], OneOrMany] | None = Field(
        None,
        description="The rule applies to these users. A rule with neither `groups` nor `users` applies to "
        "everyone.",
    )
    max_gpus: Count | None = Field(
        None,
        description="The most GPUs that a user may hold at once, over all their servers. A shared GPU or a "
        "MIG slice counts as one.",
    )
    models: Annotated[list[ModelName], OneOrMany] | None = Field(
        None,
        description="The models that the user may request, matched in the same way as `gpu_model`. `any` "
        "removes an earlier rule's restriction.",
    )
    modes: Annotated[list[ModeName], OneOrMany] | None = Field(
        None, description="The modes that the user may request, out of `exclusive`, `shared` and `mig`."
    )
    default_gpus: Count | None = Field(
        None,
        description="The number of GPUs that the form preselects, if they are free. Links and REST "
        "requests ignore it.",
    )
    group_max_gpus: Count | None = Field(
        None,
        description="The most GPUs that all members of a group may hold together. Each of the rule's "
        "groups is counted separately.",
    )
    gpu_hours_per_week: Hours | None = Field(
        None,
        description="The GPU-hours that each user may use in a week, counted from Monday 00:00 UTC. Once "
        "they are used up, the user's GPU servers are stopped. A shared GPU or a MIG slice counts as its "
        "fraction of a card.",
    )
    max_duration: Duration | None = Field(
        None, description="The longest that a user may ask to hold GPUs for, at a start or an extension."
    )
    default_duration: Duration | None = Field(
        None,
        description="How long a server holds its GPUs if its user does not say. The default is "
        "`max_duration`.",
    )

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.max_gpus is not None and (self.default_gpus or 0) > self.max_gpus:
            raise ValueError("default_gpus is more than max_gpus")
        if self.max_duration is not None and (self.default_duration or 0) > self.max_duration:
            raise ValueError("default_duration is more than max_duration")
        if self.group_max_gpus is not None and self.users is not None and self.groups is None:
            raise ValueError("group_max_gpus needs groups")
        return self


class Reservation(Section):
    name: Annotated[LabelValue, Field(min_length=1)] = Field(
        description="The reservation's name, as given to `gpu-spawner reserve`."
    )
    groups: Annotated[list[Name], OneOrMany] = Field(
        description="The JupyterHub groups whose members may use the reserved nodes."
    )
    taint: TaintText | None = Field(
        None, description="The taint on the reserved nodes. The default is `reserved=NAME:NoSchedule`."
    )
    node_selector: dict[LabelKey, LabelValue] | None = Field(
        None,
        min_length=1,
        description="Reserves the nodes that have these labels, with no taint. That binds only this hub's "
        "users.",
    )
    lend: bool = Field(
        False,
        description="Lets other users borrow idle GPUs of these nodes. Their servers are stopped when an "
        "owner needs the GPUs.",
    )

    @cached_property
    def toleration(self) -> Toleration:
        return Toleration.parse(self.taint or f"reserved={self.name}:NoSchedule")

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.node_selector is not None and self.node_selector.items() <= labels.items()


class Account(Section):
    budget_per_month: Money | None = Field(
        None,
        description="What the account's servers may cost in a calendar month, counted in UTC. Once it is "
        "spent, they are stopped.",
    )


class Pool(Section):
    model: ModelName = Field(description="The GPU model of the pool's nodes.")
    per_node: Annotated[Count, Field(ge=1)] = Field(description="How many units of `resource` each node has.")
    node_selector: dict[LabelKey, LabelValue] = Field(
        min_length=1,
        description="Labels that only this pool's nodes have. The autoscaler must know them before it "
        "starts a node.",
    )
    max_nodes: Count | None = Field(
        None, description="The most nodes that the pool can have, including those that are running."
    )
    startup: Duration = Field(
        "15m", validate_default=True, description="How long a new node takes to be ready."
    )
    resource: ResourceName = Field(
        "nvidia.com/gpu", description="The GPU resource that the pool's nodes advertise."
    )
    mode: ModeName | None = Field(
        None,
        description="`exclusive`, `shared` or `mig`. The default is `exclusive`, unless the pool's other "
        "keys imply sharing or MIG.",
    )
    sharing: Annotated[Sharing, Word] | None = Field(
        None,
        description="`time-slicing` or `mps`. By default a shared pool is time-sliced, unless "
        "`node_selector` has GKE's sharing label with the value `mps`.",
    )
    mig_profile: Annotated[str, Field(max_length=63), Word] | None = Field(
        None,
        description="The MIG profile, such as `1g.10gb`. Set it if `resource` does not name the profile.",
    )
    memory_gb: Annotated[Count, Field(ge=1)] | None = Field(
        None, description="The memory of one GPU in GB. Set it if the model's name does not imply the size."
    )
    taints: Annotated[list[TaintText], OneOrMany] = Field(
        [],
        description="The taints on the pool's nodes. Pods that may run in this pool get tolerations for "
        "them.",
    )

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.mode == "mig" and not self.profile:
            raise ValueError("mode mig needs mig_profile, or a resource such as nvidia.com/mig-1g.10gb")
        if self.mode and self.mode != self.access:
            keys = "resource, mig_profile, sharing or node_selector"
            raise ValueError(f"mode is {self.mode}, but {keys} makes it {self.access}")
        return self

    @property
    def profile(self) -> str | None:
        return (profile_in(self.resource) or self.mig_profile or "").replace("+", ".") or None

    @property
    def is_shared(self) -> bool:
        is_said = self.mode == "shared" or self.sharing is not None or self._gke_sharing != "none"
        return is_said or self.resource.endswith(".shared")

    @property
    def is_mps(self) -> bool:
        return (self.sharing or self._gke_sharing) == "mps"

    @property
    def needs_host_ipc(self) -> bool:
        """Whether the pool uses GKE's own MPS, whose daemon is reachable only with `hostIPC`."""
        return self.is_mps and any(key.startswith("cloud.google.com/") for key in self.node_selector)

    @property
    def _gke_sharing(self) -> str:
        return self.node_selector.get(GKE_SHARING, "").lower() or "none"

    @property
    def access(self) -> Mode:
        return "mig" if self.profile else "shared" if self.is_shared else "exclusive"

    @cached_property
    def pin(self) -> Pin:
        return tuple(Requirement(key, "In", (value,)) for key, value in self.node_selector.items())

    @cached_property
    def node_taints(self) -> tuple[Taint, ...]:
        return tuple(Toleration.parse(text).as_taint() for text in self.taints)

    def has(self, labels: Mapping[str, str]) -> bool:
        return self.node_selector.items() <= labels.items()
