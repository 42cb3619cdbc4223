"""Watches the pods of users' GPU servers, in each namespace where the hub has created one.

This needs no permissions beyond KubeSpawner's, which lists and watches the same pods.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gpu_spawner.cluster.servers import Server, read_server
from gpu_spawner.cluster.users import Roster
from gpu_spawner.kube import UNFINISHED_PODS
from gpu_spawner.kube.informer import Informer


class ServerPods:
    def __init__(
        self,
        core_api: Any,
        namespace: str | None,
        component: str,
        site_resources: Collection[str],
        roster: Roster,
        log: logging.Logger,
        on_change: Callable[[str, Server | None, Server | None], None],
    ) -> None:
        """Starts watching the hub's own `namespace`, or all if that is None."""
        self.by_uid: dict[str, Server] = {}
        self._api, self._home, self._component = core_api, namespace, component
        self._resources, self._roster, self._log, self._on_change = site_resources, roster, log, on_change
        self._resources_ever = set(site_resources)
        self._user_ids: dict[tuple[str, str], str | None] = {}
        """The user id for each pod that this hub created, by the pod's namespace and name."""
        self._watches: dict[str | None, Informer[Server]] = {}
        self._awaited: list[Informer[Server]] = []
        """The watches that start-up waits for, because they may find pods from before the hub restarted."""
        self._watch(namespace)
        roster.listeners.append(self._follow_users)

    def expect(self, namespace: str, pod_name: str, user: str) -> None:
        """Notes whose a pod is. Call it before creating a pod, and at start-up for each running pod."""
        self._user_ids[namespace, pod_name] = self._roster.id_of(user)
        if self._home and namespace not in self._watches:
            self._watch(namespace)

    def count_resources(self, site_resources: Collection[str]) -> None:
        """Changes the site's own GPU resources. A server that counts already does so until it ends."""
        self._resources = site_resources
        self._resources_ever.update(site_resources)
        for watch in self._watches.values():
            watch.start()

    @property
    def has_listed(self) -> bool:
        return all(watch.has_listed for watch in self._needed())

    @property
    def is_live(self) -> bool:
        return all(watch.is_live for watch in self._needed())

    @property
    def age(self) -> float | None:
        ages = [watch.age for watch in self._needed()]
        return None if None in ages else max(age or 0 for age in ages)

    async def first_list(self) -> None:
        for watch in self._awaited:
            await watch.has_tried.wait()

    def _needed(self) -> list[Informer[Server]]:
        """Returns the watches that must work before GPUs can be counted.

        A profile's namespace that the hub may no longer read is left out, so that the others still count.
        """
        return [
            watch
            for namespace, watch in self._watches.items()
            if namespace == self._home
            or (not watch.is_forbidden and (watch in self._awaited or watch.has_tried.is_set()))
        ]

    def _watch(self, namespace: str | None) -> None:
        api = self._api
        request = (
            partial(api.list_namespaced_pod, namespace) if namespace else api.list_pod_for_all_namespaces
        )
        watch = self._watches[namespace] = Informer(
            "users' pods" if namespace == self._home else f"users' pods in {namespace}",
            "it cannot tell who holds GPUs",
            partial(request, field_selector=UNFINISHED_PODS, label_selector=f"component={self._component}"),
            self._read,
            self._log,
            lambda uid, _, new: self._set(uid, new),
        )
        if not self._watches[self._home].has_listed:
            self._awaited.append(watch)
        watch.start()

    def _read(self, manifest: Mapping[str, Any]) -> Server | None:
        """Reads a pod.

        Outside the hub's namespace only this hub's users count, as other hubs may be there.
        """
        namespace, name = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        resources = self._resources_ever if manifest["metadata"]["uid"] in self.by_uid else self._resources
        if not (server := read_server(manifest, resources)):
            return None
        if not server.user_id:
            server = replace(server, user_id=self._user_ids.get((namespace, name)))
        return server if self._home in (None, namespace) or self._roster.has(server.user_id) else None

    def _set(self, uid: str, new: Server | None) -> None:
        old = self.by_uid.pop(uid, None)
        if new:
            # A pod keeps the user that it was first seen with, even if its name is later expected for
            # another.
            new = replace(new, user=old.user, user_id=old.user_id) if old else new
            new = self.by_uid[uid] = self._roster.follow(new)
        self._on_change(uid, old, new)

    def _follow_users(self) -> None:
        for uid, server in list(self.by_uid.items()):
            if self._roster.follow(server) is not server:
                self._set(uid, server)
