"""Opens a ledger record when a server's pod gets a node, and ends it when the pod is deleted."""

import asyncio
import time
from dataclasses import replace
from datetime import datetime
from functools import partial

from gpu_spawner.claims.claim import Transition
from gpu_spawner.claims.controller import Controller
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.servers import Server
from gpu_spawner.usage.buffer import Buffer
from gpu_spawner.usage.rules import Holding, Record, holding_of, price_of


class Recorder:
    def __init__(self, controller: Controller, buffer: Buffer) -> None:
        self._cluster, self._buffer = controller.cluster, buffer
        self._claims: set[str] = set()
        """The ids of the claims whose pods have had a node."""
        self._guessed: dict[str, Server] = {}
        """The servers whose model is a guess, because their node's GPUs are not known yet.

        The key is the claim.
        """
        self._seen_at = 0.0
        controller.listeners.append(self._note)
        self._cluster.roster.listeners.append(self._follow_users)

    async def keep_looking(self) -> None:
        while True:
            self.look()
            await asyncio.sleep(1)

    def look(self) -> None:
        """Brings the open records in line with the pods. It does nothing while the pods cannot be read."""
        if not self._cluster.server_pods.is_live:
            return
        self._seen_at = time.time()
        # These pods disappeared while the hub was down.
        for claim_id in self._buffer.open.keys() - self._claims:
            self._buffer.end(claim_id)
        if self._guessed:
            self._correct_guesses()

    def _follow_users(self) -> None:
        self._buffer.change_all(self._cluster.roster.follow)
        self._buffer.is_due.set()

    def recover(self, in_ledger: list[Record], from_fallback: list[Record]) -> None:
        """Takes over earlier records.

        They keep the GPUs and the price first recorded, even if the node or the price has changed since.
        """
        self._buffer.recover(in_ledger, from_fallback)
        self._buffer.change_all(self._cluster.roster.follow)
        for record in (*in_ledger, *from_fallback):
            self._guessed.pop(record.claim_id, None)

    def current(self) -> list[Record]:
        """Returns every record that needs to be written."""
        self.look()
        for claim_id in self._claims:
            record = self._buffer.open[claim_id]
            self._buffer.open[claim_id] = replace(record, ended_at=max(record.ended_at, self._seen_at))
        return [*self._buffer.open.values(), *self._buffer.ended.values()]

    def _note(self, transition: Transition) -> None:
        claim, pod = transition.after, transition.after.pod
        if pod and pod.node and claim.id not in self._claims:
            self._begin(claim.id, pod)
        elif not pod and claim.id in self._claims:
            self._end(claim.id)

    def _begin(self, claim_id: str, server: Server) -> None:
        self._claims.add(claim_id)
        node = next((node for node in self._cluster.nodes or () if node.name == server.node), None)
        if not _has_gpus_of(server, node) and claim_id not in self._buffer.open:
            self._guessed[claim_id] = server
        holding, now = holding_of(server, node, self._cluster.config.resources), time.time()
        start = min(now, placed_at(server) or now)
        record = Record(claim_id, server.user, server.name, server.groups, holding, start, now)
        account, price = server.lease.account if server.lease else None, self._price_of(holding)
        self._buffer.begin(replace(record, user_id=server.user_id, account=account, price=price))

    def _price_of(self, holding: Holding) -> float | None:
        config = self._cluster.config
        if all(each.price_per_hour is None for each in config.models.values()):
            return None
        return price_of(holding.model, self._cluster.snapshot().models, config)

    def _corrected(self, holding: Holding, record: Record) -> Record:
        price = self._price_of(holding) if record.price is None else record.price
        return replace(record, holding=holding, price=price)

    def _end(self, claim_id: str) -> None:
        self._claims.remove(claim_id)
        self._guessed.pop(claim_id, None)
        # After an outage of the API server, it is not known when the pod went. The record then ends when the
        # pod was last seen.
        self._buffer.end(claim_id, time.time() if self._cluster.server_pods.is_live else self._seen_at)

    def _correct_guesses(self) -> None:
        nodes = {node.name: node for node in self._cluster.nodes or ()}
        for claim_id, server in list(self._guessed.items()):
            if _has_gpus_of(server, node := nodes.get(server.node or "")):
                holding = holding_of(server, node, self._cluster.config.resources)
                self._buffer.change(claim_id, partial(self._corrected, holding))
                self._buffer.is_due.set()
                del self._guessed[claim_id]


def placed_at(server: Server) -> float | None:
    return datetime.fromisoformat(server.placed_at).timestamp() if server.placed_at else None


def _has_gpus_of(server: Server, node: Node | None) -> bool:
    """Whether the node's GPUs are known.

    Nodes and pods have separate watches, so the pod may be seen first.
    """
    requests = server.demand.requests if server.demand else {}
    return node is not None and any(node.supplies_of(name) for name, n in requests.items() if n)
