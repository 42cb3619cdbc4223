"""Opens a record when a server's pod has a node, and ends it when the pod goes."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial

from gpu_spawner.broker.books import Books
from gpu_spawner.broker.broker import Broker
from gpu_spawner.core.records import Record, holding_of
from gpu_spawner.core.servers import Server


class Recorder:
    def __init__(self, broker: Broker, books: Books, on_change: Callable[[], None]) -> None:
        self._broker, self._books, self._on_change = broker, books, on_change
        self._claims: dict[str, str] = {}
        """Of the pods that have a node, by their uid."""
        self._on_unknown_nodes: dict[str, Server] = {}
        self._seen_at = 0.0
        broker.server_listeners.append(self._server_changed)

    def look(self) -> None:
        """Call it every second or so. It concludes nothing while the pods cannot be read."""
        if not self._broker.is_watching_servers:
            return
        self._seen_at = time.time()
        for claim_id in self._books.open.keys() - self._claims.values():  # they went while no hub ran
            self._books.end(claim_id)
            self._on_change()
        nodes = {node.name: node for node in self._broker.nodes or ()} if self._on_unknown_nodes else {}
        for claim_id, server in list(self._on_unknown_nodes.items()):
            if node := nodes.get(server.node or ""):
                holding = holding_of(server, node, self._broker.config.resources)
                self._books.change(claim_id, partial(replace, holding=holding))
                del self._on_unknown_nodes[claim_id]
                self._on_change()

    def recover(self, stored: list[Record]) -> None:
        """What a server held stays as first recorded, even if its node has been relabelled since."""
        self._books.recover(stored)
        for record in stored:
            self._on_unknown_nodes.pop(record.claim_id, None)

    def current(self) -> list[Record]:
        """All that there is to write."""
        self.look()
        for claim_id in self._claims.values():
            record = self._books.open[claim_id]
            self._books.open[claim_id] = replace(record, ended_at=max(record.ended_at, self._seen_at))
        return [*self._books.open.values(), *self._books.ended.values()]

    def _server_changed(self, uid: str, server: Server | None) -> None:
        now = time.time()
        if server and server.node and uid not in self._claims:
            # A server that was started before gpu-spawner was turned on has no claim.
            claim_id = self._claims[uid] = server.claim_id or uid
            node = next((node for node in self._broker.nodes or () if node.name == server.node), None)
            if not node and claim_id not in self._books.open:
                self._on_unknown_nodes[claim_id] = server
            holding = holding_of(server, node, self._broker.config.resources)
            start = (
                min(now, datetime.fromisoformat(server.placed_at).timestamp()) if server.placed_at else now
            )
            self._books.begin(Record(claim_id, server.user, server.name, server.groups, holding, start, now))
            self._on_change()
        elif not server and uid in self._claims:
            claim_id = self._claims.pop(uid)
            if claim_id not in self._claims.values():
                self._on_unknown_nodes.pop(claim_id, None)
                # A list after an outage tells that the pod is gone, but not since when.
                self._books.end(claim_id, now if self._broker.is_watching_servers else self._seen_at)
                self._on_change()
