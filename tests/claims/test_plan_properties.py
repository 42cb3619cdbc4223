"""Random events with durations, bookings and a lending reservation. The checks count for themselves."""

import random
from collections import Counter

from tests.support.nodes import a100
from tests.support.simulation import Simulation

HOUR, WARNING = 3600, 600
CARDS = {"a": 4, "b": 4, "c": 2, "lent": 4}
OWNER = {"example.org/owner": "vision"}
GROUPS = {"owner0": ["vision"], "owner1": ["vision"]} | {f"student{n}": ["class"] for n in range(4)}
USERS = [*GROUPS, *(f"user{n}" for n in range(6))]
BOOKED = 3
CONFIG = {
    "max_wait": "100h",
    "max_waiting": 100,
    "limits": [{"max_duration": "4h"}],
    "reservations": [{"name": "vision", "groups": ["vision"], "node_selector": OWNER, "lend": True}],
}

HARD_SEEDS = [61, 135, 172, 387, 546, 583, 587, 603, 824, 1207, 1264, 2249]
"""Each reaches a rare case, in which bookings overlap, a member leaves, or owners wait."""


class Run:
    def __init__(self, seed):
        nodes = (a100(name, cards, labels=OWNER if name == "lent" else {}) for name, cards in CARDS.items())
        self.random, self.world = random.Random(seed), Simulation(*nodes, config=CONFIG, groups=GROUPS)
        self.world.book("class", BOOKED, *((start * HOUR, (start + 2) * HOUR) for start in range(3, 200, 9)))
        if seed % 2:  # It overlaps some of the class's times.
            self.world.book("school", 2, *(((at + 0.5) * HOUR, (at + 2) * HOUR) for at in range(4, 200, 6)))
        self.asked, self.promised, self.warned_at, self.seen = {}, {}, {}, Counter()

    def pick(self, wanted):
        return self.random.choice([c.id for c in self.world.claims.values() if wanted(c)] or [None])

    def ask(self):
        choose, name = self.random.choice, f"{self.random.choice(USERS)}/{len(self.asked)}"
        options = {"duration": choose([None, "20m", "1h", "2h", "4h"]), "borrow": self.random.random() < 0.5}
        self.asked[name] = options
        self.world.ask(name, choose([1, 1, 1, 2, 4]), wait=self.random.random() < 0.7, **options)

    def stop(self):
        if name := self.pick(lambda claim: claim.pod or self.random.random() < 0.3):
            self.world.stop(name)

    def extend(self):
        seconds = self.random.choice([1, 2, 4]) * HOUR
        if name := self.pick(lambda claim: claim.pod and claim.end.at < self.world.now + seconds):
            self.seen["refused" if self.world.extend(name, seconds) else "extended"] += 1

    def restart(self):
        for claim in self.world.claims.values():
            if claim.is_recalling:  # The borrowers' warning begins anew.
                del self.promised[claim.id]
        self.world.restart_hub()
        self.note()
        for name in [name for name, claim in self.world.claims.items() if not claim.has_spawn]:
            self.world.resume(name)

    def pass_time(self):
        for _ in range(self.random.choice([1, 2, 8])):
            self.world.run_for(300)
            self.check()

    def go(self):
        events = {self.ask: 8, self.stop: 3, self.extend: 2, self.pass_time: 4, self.restart: 0.3}
        for event in self.random.choices(list(events), list(events.values()), k=90):
            event()
            self.check()

    def note(self):
        world = self.world
        for name, reason in world.stopped_for.items():
            self.seen[reason] += 1
            if reason == "owner":
                assert self.asked[name]["borrow"]
                assert world.now >= self.warned_at[name] + WARNING, "stopped without the whole warning"
        world.stopped_for.clear()
        warned = (claim.id for claim in world.claims.values() if claim.recalled_at)
        self.warned_at = {
            name: self.warned_at.get(name, world.claims[name].recalled_at - WARNING) for name in warned
        }

    def check(self):
        self.note()
        world, claims = self.world, list(self.world.claims.values())
        running = [claim for claim in claims if claim.pod]
        used = Counter()
        for claim in running:
            used[claim.node] += claim.gpus
            assert claim.node != "lent" or claim.user.startswith("owner") or self.asked[claim.id]["borrow"]
        assert all(used[node] <= CARDS[node] for node in CARDS), "promised twice"

        begun = (each.booking for each in world.calendar.occurrences(world.now) if each.start <= world.now)
        if booked := {each.name: each.count for each in begun}:
            public = [claim for claim in running if claim.node != "lent"]
            members = {claim.user for claim in public if claim.user.startswith("student")}
            idle = sum(CARDS.values()) - CARDS["lent"] - sum(claim.gpus for claim in public)
            assert idle + min(len(members), booked.get("class", 0)) >= sum(booked.values()), (
                "the booking is not met"
            )
            self.seen["booking checked"] += 1

        owners = [claim for claim in claims if claim.is_in_line and claim.user.startswith("owner")]
        if recalled := [claim for claim in running if claim.recalled_at]:
            assert all(claim.node == "lent" and not claim.user.startswith("owner") for claim in recalled)
            spare = sum(claim.gpus for claim in recalled) - max(claim.gpus for claim in recalled)
            assert spare < sum(claim.gpus for claim in owners), "more are stopped than are needed"

        for claim in claims:
            if claim.starts_by:
                self.promised[claim.id] = min(claim.starts_by, self.promised.get(claim.id, claim.starts_by))
            if promised := self.promised.get(claim.id):
                assert world.started_at.get(claim.id, world.now) <= promised + 2, f"{claim.id} is late"
                self.seen["promise kept"] += claim.id in world.started_at


def test_promises_and_bookings_are_kept_and_only_the_borrowers_that_are_needed_are_stopped():
    seen = Counter()
    for seed in [*range(20), *HARD_SEEDS]:
        (run := Run(seed)).go()
        seen += run.seen
    assert seen.keys() >= {"extended", "refused", "owner", "booking", "booking checked", "promise kept"}
