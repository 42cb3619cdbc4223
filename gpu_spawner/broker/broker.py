"""Keeps the snapshot current, and counts each grant from its admission until its pod takes over."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.nodes import read_node
from gpu_spawner.core.pods import Demand, Pod, Priority, read_pod
from gpu_spawner.core.snapshot import Coverage, Snapshot, Usage, priorities_of, read_priority_class
from gpu_spawner.kube.informer import Informer
from gpu_spawner.kube.paging import UNFINISHED_PODS

# Together they stay well inside the two seconds in which a refusal is due.
FIRST_LIST_SECONDS = 1.0
TURN_SECONDS = 0.6
# A pod that has no node after this long is stuck, and not worth waiting for.
LANDING_SECONDS = 3.0


class Broker:
    def __init__(
        self, config: GpuConfig, apis: Callable[[str], Any], namespace: str, log: logging.Logger
    ) -> None:
        """Starts watching. `apis` gives the async Kubernetes client of an API group, by class name."""
        self.config = config
        self._usage = Usage()
        self._claims: dict[str, Demand] = {}
        self._unplaced: dict[str, Demand] = {}
        self._landing: dict[str, tuple[object, float]] = {}
        self._priorities_seen: dict[str, Priority] = {}

        core = apis("CoreV1Api")
        everywhere = config.watch == "cluster"
        list_pods = (
            core.list_pod_for_all_namespaces if everywhere else partial(core.list_namespaced_pod, namespace)
        )
        self._nodes = Informer(
            "nodes",
            "it cannot tell which GPUs there are",
            core.list_node,
            partial(read_node, site_resources=config.resources),
            log,
        )
        self._pods = Informer(
            "pods in all namespaces" if everywhere else f"pods in {namespace}",
            "it cannot tell how many GPUs are free",
            partial(list_pods, field_selector=UNFINISHED_PODS),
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
        self._informers: list[Informer[Any]] = [self._nodes, self._pods, self._classes]
        self._tasks = [asyncio.create_task(informer.run()) for informer in self._informers]

    def snapshot(self) -> Snapshot:
        coverage: Coverage = "none"
        if self._nodes.is_live and self._pods.is_live:
            coverage = "all" if self.config.watch == "cluster" else "some"
        return Snapshot(
            nodes=list(self._nodes.records.values()) if self._nodes.has_listed else None,
            usage=self._usage,
            claims=[*self._unplaced.values(), *self._claims.values()],
            priorities=self._priorities_seen | priorities_of(self._classes.records.values()),
            coverage=coverage,
        )

    async def first_list(self) -> None:
        """Returns at once, except in the first moments after start-up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_LIST_SECONDS):
                for informer in self._informers:
                    await informer.has_tried.wait()

    async def turn(self, shape: object) -> None:
        """Give claims of another shape a moment to reach their nodes.

        Where a claim will land is a guess. Among equal requests a wrong guess changes no verdict. Among
        unequal ones it can: a 1-GPU pod may land on the only node that had 2 GPUs free.
        """
        deadline = time.monotonic() + TURN_SECONDS
        while (now := time.monotonic()) < deadline and self._pods.is_live:
            if all(other == shape or now > until for other, until in self._landing.values()):
                return
            await asyncio.sleep(0.02)

    def claim(self, claim_id: str, demand: Demand, shape: object = None) -> None:
        """Call this with no `await` since the snapshot that the grant was judged on."""
        self._claims[claim_id] = demand
        self._landing[claim_id] = shape, time.monotonic() + LANDING_SECONDS

    def release(self, claim_id: str) -> None:
        self._claims.pop(claim_id, None)
        self._landing.pop(claim_id, None)

    def _pod_changed(self, key: str, old: Pod | None, new: Pod | None) -> None:
        self._unplaced.pop(key, None)
        if old:
            self._usage.remove(old)
        if not new:
            return
        self._usage.add(new)
        if new.priority_class:
            self._priorities_seen[new.priority_class] = new.priority
        # From here on the pod is its own claim, which is how claims outlive a restart of the hub.
        if new.waiting:
            self._unplaced[key] = new.waiting
        if new.claim_id:
            self._claims.pop(new.claim_id, None)
            if new.node:
                self._landing.pop(new.claim_id, None)
