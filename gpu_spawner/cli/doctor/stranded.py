"""Checks for GPUs that no server can use, because their node lacks the CPU or memory to go with them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpu_spawner.admission.sizing import NO_FLOOR, Floor, describe_floor, floors_of, least, part_of_card
from gpu_spawner.admission.wording import gpus, kind_name, listing
from gpu_spawner.cli.doctor.findings import Finding
from gpu_spawner.cli.doctor.survey import Survey, known
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.servers import PodSummary
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.pods import PerGpu
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.gpus.discovery import Gpu, Supply
from gpu_spawner.k8s.quantity import parse_amounts

_GIB = 2**30
_SMALL_SERVER = Floor(1000, _GIB)
"""What a server is taken to need, for a kind of GPU that has no floor and no running server."""
_WORDS = {"cpu": "CPU", "memory": "memory"}


@dataclass(frozen=True)
class _Machine:
    node: Node
    daemons: Sequence[PodSummary]
    pods: Sequence[PodSummary]
    """Those that come and go."""

    def for_servers(self, resource: str) -> int:
        return max(0, self.node.capacity(resource) - _held(self.daemons, resource))

    def left(self, resource: str) -> int:
        return max(0, self.for_servers(resource) - _held(self.pods, resource))

    def fair_share(self, resource: str, cards: float) -> float:
        all_cards = sum(each.units * part_of_card(self.node, each)[0] for each in self.node.supplies)
        return self.for_servers(resource) * cards / all_cards

    def takes_too_much(self, pod: PodSummary, resource: str) -> bool:
        requests = pod.demand.requests
        parts = (requests.get(s.gpu.resource, 0) * part_of_card(self.node, s)[0] for s in self.node.supplies)
        return requests.get(resource, 0) > self.fair_share(resource, sum(parts))


def stranded_gpus(survey: Survey) -> Iterator[Finding]:
    machines = _machines(survey)
    snapshot = Snapshot(survey.gpu_nodes, pools=survey.config.pools)
    floors = floors_of(snapshot, survey.config)
    servers, fixes = _smallest_servers(machines), _suggestions(machines)
    stranded: dict[tuple[Gpu, str], list[tuple[_Machine, int]]] = defaultdict(list)
    for machine in machines:
        if findings := list(_oversized(machine, floors, fixes)):
            yield from findings
            continue
        # Other workloads hold DRA's devices by ResourceClaims, so pods alone do not show which are free.
        for supply in (s for s in machine.node.supplies if not hardware.is_dra_resource(s.gpu.resource)):
            floor, server = floors.get(supply.gpu, NO_FLOOR), servers.get(supply.gpu)
            if overridden := _overridden_size(supply.gpu.model, snapshot.models, survey.config):
                server = (server or (floor if any(floor) else _SMALL_SERVER))._replace(**overridden)
            count, name = max((_stranded(machine, supply, name, floor, server), name) for name in _WORDS)
            if count:
                stranded[supply.gpu, name].append((machine, count))
    for (gpu, name), found in stranded.items():
        what = gpus(sum(count for _, count in found), f"free {kind_name(gpu)}")
        greedy = [pod for each, _ in found for pod in each.pods if each.takes_too_much(pod, name)]
        yield Finding(
            "warning",
            f"{what} cannot be used, for lack of {_WORDS[name]} on the node{'s' * (len(found) > 1)}.",
            _fix({pod.may_use_gpu(survey.config.resources) for pod in greedy}, fixes[gpu.model]),
            tuple(machine.node.name for machine, _ in found),
            tuple(pod.title for pod in greedy),
        )


def _fix(use_gpus: set[bool], suggestion: str) -> str:
    """`use_gpus` says, of the pods that hold more than their share, whether they have GPUs."""
    moving = "Keep pods that use no GPU off GPU nodes."
    sizing = (
        f"Size servers to their GPUs with {suggestion} in gpu_config. That is only a floor, so take larger "
        "guarantees out of `override` and the profiles too."
    )
    return moving if use_gpus == {False} else f"{sizing} {moving}" if False in use_gpus else sizing


def _machines(survey: Survey) -> list[_Machine]:
    by_node: dict[tuple[str, bool], list[PodSummary]] = defaultdict(list)
    for pod in known(survey.pods):
        if pod.labels.get("component") != "user-placeholder":  # It gives way to a server.
            by_node[pod.node, not {"DaemonSet", "Node"}.isdisjoint(pod.owners)].append(pod)
    return [
        _Machine(node, by_node[node.name, True], by_node[node.name, False])
        for node in survey.gpu_nodes
        if node.supplies and not node.trouble and all(map(node.capacity, _WORDS))
    ]


def _held(pods: Iterable[PodSummary], resource: str) -> int:
    return sum(pod.demand.requests.get(resource, 0) for pod in pods)


def _smallest_servers(machines: Sequence[_Machine]) -> dict[Gpu, Floor]:
    """For each kind of GPU, the least that a running server has for each one."""
    sizes: dict[Gpu, list[Floor]] = defaultdict(list)
    for machine in machines:
        for requests in (pod.demand.requests for pod in machine.pods if pod.user):
            for gpu in (supply.gpu for supply in machine.node.supplies):
                if count := requests.get(gpu.resource):
                    sizes[gpu].append(Floor(*(requests.get(name, 0) // count for name in Floor._fields)))
    return {gpu: least(each) for gpu, each in sizes.items()}


def _overridden_size(model: str, all_models: frozenset[str], config: GpuConfig) -> dict[str, int]:
    """The guarantees that an `override` gives each server of the model, whatever its profile."""
    amounts: dict[str, int] = {}
    for overrides in config.overrides(config.model_keys(model, all_models)):
        for key, name in (("cpu_guarantee", "cpu"), ("mem_guarantee", "memory")):
            with suppress(KeyError, ValueError):  # `validate` reports a value that is not an amount.
                amounts |= parse_amounts(PerGpu(**{name: overrides[key]}).model_dump(exclude_none=True))
    return amounts


def _stranded(machine: _Machine, supply: Supply, name: str, floor: Floor, server: Floor | None) -> int:
    """How many of these GPUs are free, and cannot be used for lack of this resource.

    The profiles are not known here, so the smallest running server stands for the next one. A node that
    still has its free GPUs' share is not short, however large that server is.
    """
    free, left = machine.left(supply.gpu.resource), machine.left(name)
    is_short = left < machine.fair_share(name, free * part_of_card(machine.node, supply)[0])
    if is_short and left < getattr(server or (floor if any(floor) else _SMALL_SERVER), name):
        return free
    return max(0, free - left // amount) if (amount := floor.amounts.get(name)) else 0


def _oversized(machine: _Machine, floors: Mapping[Gpu, Floor], fixes: Mapping[str, str]) -> Iterator[Finding]:
    sized = [(supply, floors[supply.gpu]) for supply in machine.node.supplies if supply.gpu in floors]
    needs = {name: sum(s.units * getattr(floor, name) for s, floor in sized) for name in _WORDS}
    if lacking := [name for name in _WORDS if needs[name] > machine.for_servers(name)]:
        needed = describe_floor(Floor(**{name: needs[name] for name in lacking}))
        has = describe_floor(Floor(**{name: machine.for_servers(name) for name in lacking})) or "none"
        is_any_usable = any(
            all(amount <= machine.for_servers(name) for name, amount in floor.amounts.items())
            for _, floor in sized
        )
        models = sorted({supply.gpu.model for supply, _ in sized})
        yield Finding(
            "warning" if is_any_usable else "error",
            f"By `per_gpu`, a node's {listing(models)} GPUs need {needed}, and it has {has} for servers. "
            + ("They cannot all be used at once." if is_any_usable else "None of them can be used."),
            f"Lower it in gpu_config, to {listing(fixes[model] for model in models)}.",
            (machine.node.name,),
        )


def _suggestions(machines: Sequence[_Machine]) -> dict[str, str]:
    """For each model, the largest `per_gpu` with which all the GPUs of each of its nodes can be used."""
    shares: dict[str, list[Floor]] = defaultdict(list)
    for machine in machines:
        share = Floor(*(int(round(machine.fair_share(name, 1), 3)) for name in Floor._fields))
        for supply in machine.node.supplies:
            shares[supply.gpu.model].append(share)
    return {model: _as_written(model, least(each)) for model, each in shares.items()}


def _as_written(model: str, share: Floor) -> str:
    cpu = share.cpu // 1000 if share.cpu >= 4000 else max(1, share.cpu // 100) / 10
    memory = f"{share.memory // _GIB}G" if share.memory >= 4 * _GIB else f"{max(128, share.memory // 2**20)}M"
    return f"`models: {{{model}: {{per_gpu: {{cpu: {cpu:g}, memory: {memory}}}}}}}`"
