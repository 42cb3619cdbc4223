"""Replays a workload through the real `step`, beside a model of the first release's rules.

Run it from the checkout: .venv/bin/python -m benchmarks.line [TRACE]
Each task then runs again with a declared duration: the next of 1, 2, 4 and 8 hours. It still ends when it
did, which is mostly much earlier.
TRACE is a CSV file with the columns start_s, end_s and gpus. Without it, the workload is made from a seed.
"""

import csv
import heapq
import random
import statistics
import sys
from pathlib import Path

from tests.support.nodes import a100
from tests.support.simulation import Simulation

CARDS, LOAD, LONGEST, TRACE_BEGINS = 8, 0.7, 8 * 3600, 9_900_000


def made_up(seed=1, tasks=3600):
    """Bursts of mostly single-GPU tasks, most of which are short. One in fifty asks for more."""
    choose, now = random.Random(seed), 0
    for _ in range(tasks):
        now += choose.expovariate(1 / (2400 if choose.random() < 0.1 else 100))
        gpus = choose.choices([1, 2, 4, 8], [980, 5, 5, 10])[0]
        yield now, min(LONGEST, choose.lognormvariate(7, 1.6)), gpus


def from_trace(path):
    with Path(path).open() as file:
        for row in csv.DictReader(file):
            if (start := int(row["start_s"])) > TRACE_BEGINS:
                yield start, min(LONGEST, int(row["end_s"]) - start), int(row["gpus"])


def squeezed(tasks, nodes):
    """Moves the arrivals closer together, until the mean load is `LOAD` of the cluster."""
    first, last = tasks[0][0], tasks[-1][0]
    span = sum(seconds * gpus for _, seconds, gpus in tasks) / (LOAD * nodes * CARDS)
    return [((start - first) * span / (last - first), seconds, gpus) for start, seconds, gpus in tasks]


class Present:
    """The real `step`. Each pod lands on the node that it is steered to."""

    def __init__(self, nodes, declares=False):
        config = {"max_wait": "168h", "max_waiting": 10_000}
        self._world = Simulation(*(a100(f"node-{n}", CARDS) for n in range(nodes)), config=config)
        self._declares, self._promised = declares, {}
        self.promises, self.late = 0, []

    def arrive(self, now, task, gpus, seconds):
        self._world.now = now
        hours = next(hours for hours in (1, 2, 4, 8) if seconds <= hours * 3600)
        self._world.wait(str(task), gpus, duration=f"{hours}h" if self._declares else None)
        return self._started()

    def leave(self, now, task):
        self._world.now = now
        self._world.stop(str(task))
        return self._started()

    def _started(self):
        started, self._world.started_at = self._world.started_at, {}
        for name, at in started.items():
            if promised := self._promised.pop(name, None):
                self.promises += 1
                self.late += [at - promised] if at > promised + 1e-3 else []
        for claim in self._world.claims.values():
            if claim.starts_by:  # The earliest time that it was ever shown counts, and so the first does too.
                self._promised[claim.id] = min(claim.starts_by, self._promised.get(claim.id, claim.starts_by))
        return list(map(int, started))


class Released:
    """Each pod goes to the emptiest node, and each waiter keeps the three nodes closest to fitting it."""

    def __init__(self, nodes):
        self._free, self._line, self._running = [CARDS] * nodes, [], {}

    def arrive(self, now, task, gpus, seconds):
        self._line.append((task, gpus))
        return self._serve()

    def leave(self, now, task):
        node, gpus = self._running.pop(task)
        self._free[node] += gpus
        return self._serve()

    def _serve(self):
        free, started, unkept = self._free, [], list(range(len(self._free)))
        for task, gpus in self._line:
            if not unkept:
                break
            if free[node := max(unkept, key=free.__getitem__)] >= gpus:
                free[node] -= gpus
                self._running[task] = node, gpus
                started.append(task)
            else:
                unkept = sorted(sorted(unkept, key=lambda node: -free[node])[3:])
        self._line = [each for each in self._line if each[0] not in started]
        return started


def replay(rules, tasks, nodes):
    """Returns the mean wait and that of multi-GPU tasks in minutes, and the GPU-hours idle meanwhile."""
    events = [(start, True, task) for task, (start, _, _) in enumerate(tasks)]
    waits, waiting, free, idle, before = {}, 0, nodes * CARDS, 0, 0
    while events:
        now, is_arrival, task = heapq.heappop(events)
        idle, before = idle + free * (now - before) * bool(waiting), now
        waiting += is_arrival
        free += 0 if is_arrival else tasks[task][2]
        _, seconds, gpus = tasks[task]
        for started in rules.arrive(now, task, gpus, seconds) if is_arrival else rules.leave(now, task):
            start, seconds, gpus = tasks[started]
            waits[started], waiting, free = (now - start) / 60, waiting - 1, free - gpus
            heapq.heappush(events, (now + seconds, False, started))
    assert len(waits) == len(tasks), "some tasks never started"
    of_large = [wait for task, wait in waits.items() if tasks[task][2] > 1]
    return statistics.mean(waits.values()), statistics.mean(of_large), idle / 3600


if __name__ == "__main__":
    workload = sorted(from_trace(sys.argv[1]) if sys.argv[1:] else made_up())
    print(f"{len(workload)} tasks, {sum(gpus > 1 for *_, gpus in workload)} of them with several GPUs")
    for size in (4, 8):
        arrivals = squeezed(workload, size)
        released = replay(Released(size), arrivals, size)
        for declares in (False, True):
            ours = replay(rules := Present(size, declares), arrivals, size)
            print(f"{size} nodes of {CARDS} GPUs, {'with' if declares else 'without'} declared durations")
            titles = "mean wait, minutes", "of multi-GPU requests", "GPU-hours idle while someone waits"
            for title, now, then in zip(titles, ours, released, strict=True):
                print(f"  {title}: {now:.1f}, {now / then:.2f} of the released rules' {then:.1f}", flush=True)
            if declares:
                late = f"{len(rules.late)} started later, by up to {max(rules.late, default=0):.0f} s"
                print(f"  {rules.promises} were promised a time, and {late}", flush=True)
