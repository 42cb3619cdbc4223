"""Watches the cluster, and keeps a snapshot of it current."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from gpu_spawner.cluster.constraints import Constraints
from gpu_spawner.cluster.fleet import Fleet
from gpu_spawner.cluster.nodes import Node, read_node
from gpu_spawner.cluster.pods import Pod, Priority, read_pod
from gpu_spawner.cluster.servers import Server
from gpu_spawner.cluster.snapshot import Coverage, Promise, Snapshot
from gpu_spawner.cluster.usage import Usage, priorities_of, read_priority_class
from gpu_spawner.cluster.users import Roster
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.kube import UNFINISHED_PODS
from gpu_spawner.kube.constraints import WatchedConstraints
from gpu_spawner.kube.devices import PublishedDevices
from gpu_spawner.kube.informer import Informer
from gpu_spawner.kube.servers import ServerPods

_NO_USAGE = Usage()


class WatchedCluster:
    def __init__(
        self,
        config: GpuConfig,
        apis: Callable[[str], Any],
        namespace: str,
        log: logging.Logger,
        component: str = "singleuser-server",
        has_user_namespaces: bool = False,
        roster: Roster | None = None,
    ) -> None:
        """Starts watching. `apis` gives the async Kubernetes client of an API group, by class name."""
        self.config = config
        self.roster = roster or Roster()
        self.listeners: list[Callable[[], None]] = []
        """Each is called when a node, a pod or the configuration has changed."""
        self.server_listeners: list[Callable[[Server | None, Server | None], None]] = []
        """Each is given the pod of a user's server as it was, and as it is now."""
        self._fleet: Fleet | None = None
        self._is_fleet_current = False
        self._last_snapshot: Snapshot | None = None
        self._former_nodes: dict[object, Node] = {}
        self._usage = Usage()
        self._unplaced: dict[str, Promise] = {}
        self._claim_ids: Counter[str] = Counter()
        self._priorities_seen: dict[str, Priority] = {}

        core = apis("CoreV1Api")
        everywhere = config.watch == "cluster"
        in_all, in_own = core.list_pod_for_all_namespaces, partial(core.list_namespaced_pod, namespace)
        self._nodes = Informer(
            "nodes",
            "it cannot tell which GPUs there are",
            core.list_node,
            lambda manifest: read_node(manifest, self.config.resources, self.config.model_label),
            log,
            self._node_changed,
        )
        self._pods = Informer(
            "pods in all namespaces" if everywhere else f"pods in {namespace}",
            "it cannot tell how many GPUs are free",
            partial(in_all if everywhere else in_own, field_selector=UNFINISHED_PODS),
            read_pod,
            log,
            self._pod_changed,
        )
        self._classes = Informer(
            "priorityclasses",
            "a class counts as priority 0 until a pod that has it is seen",
            apis("SchedulingV1Api").list_priority_class,
            read_priority_class,
            log,
        )
        self.server_pods = ServerPods(
            core,
            None if has_user_namespaces else namespace,
            component,
            config.resources,
            self.roster,
            log,
            self._server_changed,
        )
        self._devices = PublishedDevices(apis("CustomObjectsApi"), everywhere, log, self._nodes_changed)
        self._constraints = WatchedConstraints(apis, None if has_user_namespaces else namespace, log)
        self.watches: dict[str, Informer[Any] | ServerPods] = {
            "nodes": self._nodes,
            "pods": self._pods,
            "servers": self.server_pods,
        }
        self._informers: list[Informer[Any]] = [
            self._nodes,
            self._pods,
            self._classes,
            *self._devices.informers,
            *self._constraints.informers,
        ]
        for informer in self._informers:
            informer.start()

    def reconfigure(self, config: GpuConfig) -> None:
        """Goes on with another configuration, which must have the same `watch`."""
        old, self.config = self.config, config
        # The records keep only what discovery made of a node, so the nodes have to be listed again.
        if (old.resources, old.model_label) != (config.resources, config.model_label):
            self._nodes.is_live = False  # Until then, nobody in line is judged by the old ones.
            self._nodes.start()
        if old.resources.keys() != config.resources.keys():
            self.server_pods.count_resources(config.resources)
        # A new fleet has nothing cached, even for a configuration that differs only in the order of its keys.
        self._fleet = self._last_snapshot = None
        self._nodes_changed()

    @property
    def nodes(self) -> Fleet | None:
        if not self._is_fleet_current and self._nodes.has_listed:
            self._is_fleet_current = True
            # Our own ResourceClaims seldom change a node, and the old fleet has all that was worked out.
            if (fleet := Fleet(self._devices.add_to(self._nodes.records.values()))) != self._fleet:
                self._fleet = fleet
        return self._fleet

    @property
    def constraints(self) -> Constraints:
        return self._constraints.current

    def snapshot(self) -> Snapshot:
        """The cluster without the hub's claims. It is the same object for as long as nothing has changed."""
        # Pods are of no use without their nodes. And what was heard of them before the permission was taken
        # away would never be brought up to date. The hub's own servers are then counted by their claims.
        has_pods = self._nodes.has_listed and not self._pods.is_forbidden
        snapshot = Snapshot(
            nodes=self.nodes,
            usage=self._usage if has_pods else _NO_USAGE,
            promises=list(self._unplaced.values()) if has_pods else (),
            counted=self if has_pods else (),
            priorities=self._priorities_seen | priorities_of(self._classes.records.values()),
            coverage=self._coverage(),
            pools=self.config.pools,
            former_nodes=list(self._former_nodes.values()),
        )
        if self._last_snapshot is None or snapshot != self._last_snapshot:
            self._last_snapshot = snapshot
        return self._last_snapshot

    def __contains__(self, claim_id: object) -> bool:
        """Whether the watch of pods has this claim's pod. A pod that names no claim goes by its UID."""
        return claim_id in self._claim_ids or claim_id in self._pods.records

    async def first_list(self) -> None:
        for informer in self._informers:
            await informer.has_tried.wait()
        await self.server_pods.first_list()

    def _coverage(self) -> Coverage:
        if self._nodes.is_live and self._pods.is_live:
            return "all" if self.config.watch == "cluster" and self._devices.is_counted else "some"
        # Where a permission is lacking, the hub's own servers can still be counted.
        has_only_pools = self.config.pools and not self._nodes.has_listed
        has_only_nodes = self._nodes.is_live and self._pods.is_forbidden
        return "some" if (has_only_pools or has_only_nodes) and self.server_pods.is_live else "none"

    def _note_change(self) -> None:
        for listener in self.listeners:
            listener()

    def _server_changed(self, key: str, old: Server | None, new: Server | None) -> None:
        for listener in self.server_listeners:
            listener(old, new)

    def _node_changed(self, key: str, old: Node | None, new: Node | None) -> None:
        if old and old.supplies:
            self._former_nodes |= {pool.pin: old for pool in self.config.pools if pool.has(old.labels)}
        self._nodes_changed()

    def _nodes_changed(self) -> None:
        self._is_fleet_current = False
        self._note_change()

    def _pod_changed(self, key: str, old: Pod | None, new: Pod | None) -> None:
        self._last_snapshot = None  # its `usage` is the same object, and would compare equal
        self._unplaced.pop(key, None)
        if old:
            self._usage.remove(old)
            if old.claim_id:
                self._claim_ids[old.claim_id] -= 1
                if not self._claim_ids[old.claim_id]:
                    del self._claim_ids[old.claim_id]
        if new:
            self._usage.add(new)
            if new.claim_id:
                self._claim_ids[new.claim_id] += 1
            if new.priority_class:
                self._priorities_seen[new.priority_class] = new.priority
            if new.waiting:
                self._unplaced[key] = Promise(new.waiting, claim_id=new.claim_id)
        self._note_change()
