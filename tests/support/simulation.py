"""Drives the real `step` with a made-up clock. It plays the hub, and a scheduler that obeys the steering."""

from dataclasses import replace
from functools import cache

from gpu_spawner.admission.limits import allowance_of
from gpu_spawner.admission.offers import find_offers
from gpu_spawner.admission.request import parse_request
from gpu_spawner.claims.asks import ChosenGpus, Draft
from gpu_spawner.claims.bookings import NO_BOOKINGS, Booking, Calendar
from gpu_spawner.claims.claim import Claim, with_pod, without_pod
from gpu_spawner.claims.counts import for_newcomer
from gpu_spawner.claims.durations import end_of
from gpu_spawner.claims.extensions import why_not_extend
from gpu_spawner.claims.rules import step
from gpu_spawner.cluster.fleet import Fleet
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.nodes import read_node
from gpu_spawner.cluster.pods import Demand, Pod, Priority
from gpu_spawner.cluster.servers import Server
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.cluster.usage import Usage
from gpu_spawner.config.schema import parse_config
from gpu_spawner.k8s.quantity import parse_amounts

_STORED = ("ask", "joined_at", "deadline", "held_until", "is_change", "starts_by", "starts_on")


@cache
def chosen(needs=(), **options):
    request = parse_request({f"gpu_{key}": value for key, value in options.items()})
    return ChosenGpus(request, (Draft((), Demand(parse_amounts(dict(needs)) | {"pods": 1})),))


class Simulation:
    """A claim's id is its user's name, and then "/" and its server's name if it has one."""

    def __init__(self, *nodes, config=None, groups=None):
        self.config, self.groups = parse_config(config or {}), groups or {}
        self.now, self.coverage, self.lands_at_once = 1000.0, "all", True
        self.claims, self.ended, self.started_at = {}, {}, {}
        self.pods, self.usage = {}, Usage()
        self.nodes, self.calendar, self.stopped_for = Fleet(), NO_BOOKINGS, {}
        self.set_nodes(*nodes)

    @property
    def snapshot(self):
        return Snapshot(
            self.nodes, self.usage, (), self.pods, coverage=self.coverage, pools=self.config.pools
        )

    @property
    def line(self):
        """Each waiter's number."""
        return {claim.id: claim.standing.number for claim in self.claims.values() if claim.standing}

    @property
    def free(self):
        offers = find_offers(for_newcomer(self.snapshot, self.claims), lambda model: [Demand()], self.config)
        return sum(offer.free for offer in offers)

    def state(self, name):
        """The claim's state, or its node once it runs, or the reason why it ended."""
        if claim := self.claims.get(name):
            return claim.node if claim.state == "running" else claim.state
        return self.ended[name].refusal.reason if self.ended[name].refusal else "ended"

    def allowance(self, user):
        allowance = allowance_of(user, self.groups.get(user, ()), self.config)
        members = {g: {u for u, its in self.groups.items() if g in its} for g in allowance.group_caps}
        return replace(allowance, members=members) if members else allowance

    def set_nodes(self, *nodes):
        self.nodes = Fleet(read_node(node, {}) for node in nodes)
        self.step()

    def hold(self, node, name="job", **amounts):
        """Another workload takes room. `gpus` stands for nvidia.com/gpu."""
        requests = {"nvidia.com/gpu" if key == "gpus" else key: n for key, n in amounts.items()}
        self._bind(name, node, parse_amounts(requests))
        self.step()

    def ask(self, name, count=1, needs=None, may_linger=True, **options):
        user, _, server = name.partition("/")
        ask = chosen(tuple((needs or {}).items()), count=count, **options)
        deadline = self.now + self.config.max_wait if ask.request.wait else None
        self.claims[name] = Claim(
            name, user, server, count, ask=ask, joined_at=self.now, deadline=deadline, may_linger=may_linger
        )
        self.step()
        return self.state(name)

    def wait(self, name, count=1, **options):
        return self.ask(name, count, wait=True, **options)

    def change(self, server, count=1, wait=True, needs=None, beside=None, **options):
        """For a running server. The claim's id is the server's, and then "+"."""
        user, _, name = server.partition("/")
        ask = chosen(tuple((needs or {}).items()), count=count, **options)
        claim = Claim(f"{server}+", user, name, count, ask=ask, joined_at=self.now, beside=beside)
        self._put(replace(claim, has_spawn=False, is_change=True, is_switching=not wait))
        self.step()
        return self.state(claim.id)

    def stop(self, name):
        """A server, a waiter or another workload."""
        if pod := self.pods.pop(name, None):
            self.usage.remove(pod)
        if claim := self.claims.get(name):
            self._put(without_pod(claim))
        self.step()

    def restart_hub(self):
        """Keeps what the database and the pods do."""
        before, self.claims = self.claims, {}
        for claim in before.values():
            if claim.pod:
                self._put(replace(with_pod(None, claim.pod), end=claim.end))
            elif claim.has_waited:
                state = "held" if claim.held_until else "waiting"
                stored = {key: getattr(claim, key) for key in _STORED}
                self._put(
                    Claim(claim.id, *claim.key, claim.gpus, state, has_waited=True, has_spawn=False, **stored)
                )
            else:
                self._put(claim.ended())
        self.step()

    def resume(self, name):
        self._put(replace(self.claims[name], has_spawn=True))
        self.step()
        return self.state(name)

    def advance(self, seconds):
        self.now += seconds
        self.step()

    def book(self, name, count, *times, per_user=1, **options):
        """For the group of that name. Each time is a start and an end, in seconds from now."""
        times = tuple((self.now + start, self.now + end) for start, end in times)
        offer = chosen(count=1, **options).request
        self.calendar = Calendar(
            [*self.calendar.bookings, Booking(name, frozenset([name]), offer, count, per_user, times)]
        )
        self.step()

    def end(self, name):
        """When the hub will stop a server, and why."""
        claim = self.claims[name]
        recall = claim.recalled_at and End(claim.recalled_at, "owner")
        return min(filter(None, (end_of(claim, self.now), recall)), default=None)

    def extend(self, name, seconds):
        """Returns the refusal, if there is one."""
        claim, until = self.claims[name], self.now + seconds
        inputs = self.claims, self.snapshot, self.allowance, self.config, self.calendar, self.now
        if not (refusal := why_not_extend(claim, until, *inputs)):
            self._put(replace(claim, end=End(until, "time_limit")))
            self.step()
        return refusal

    def run_for(self, seconds):
        """Passes time, and stops each server as its end comes."""
        until = self.now + seconds
        while True:
            ends = {name: self.end(name) for name, claim in self.claims.items() if claim.pod}
            others = [time for each in self.calendar.occurrences(self.now) for time in each[:2]]
            others += (claim.starts_by or claim.held_until or 0 for claim in self.claims.values())
            times = [until, *(end.at for end in ends.values() if end), *(t for t in others if t > self.now)]
            self.now = max(self.now, min(times))
            for name, end in ends.items():
                if end and end.at <= self.now:
                    self.stopped_for[name] = end.reason
                    self.usage.remove(self.pods.pop(name))
                    self._put(without_pod(self.claims[name]))
            self.step()
            if self.now >= until:
                return

    def land(self, name, node=None):
        claim = self.claims[name]
        node = node or claim.node
        self._bind(name, node, claim.demand.requests)
        pod = Server(*claim.key, claim.gpus, claim.demand, name, node=node, uid=name, lease=claim.lease)
        self._put(
            replace(with_pod(claim, replace(pod, groups=tuple(claim.groups))), end=end_of(claim, self.now))
        )
        self.started_at[name] = self.now

    def step(self):
        """Until nothing changes any more, as the controller does."""
        while True:
            inputs = self.claims, self.snapshot, self.allowance, self.config, self.now, self.calendar
            self.claims, transitions = step(*inputs)
            self.ended |= {claim.id: claim for _, claim in transitions if claim.state == "ended"}
            started = [claim for _, claim in transitions if claim.state == "starting"]
            if not started:
                return
            for claim in started:
                if self.lands_at_once and claim.node in self.nodes.by_name:
                    self.land(claim.id)

    def _bind(self, name, node, requests):
        self.pods[name] = Pod(node, "", Priority(), requests, None, None)
        self.usage.add(self.pods[name])

    def _put(self, claim):
        if claim.state == "ended":
            self.claims.pop(claim.id, None)
            self.ended[claim.id] = claim
        else:
            self.claims[claim.id] = claim
