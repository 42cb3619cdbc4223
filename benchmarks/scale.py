"""A hub with gpu-spawner beside a stock KubeSpawner with a static GPU profile, on a large cluster.

Run it from the checkout: .venv/bin/python -m benchmarks.scale [NODES ...]
"""

import itertools
import json
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from operator import itemgetter

import psutil

from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.agent import NEVER_STARTS
from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.cluster import Sandbox
from tests.support.hub import User, running_hub
from tests.support.nodes import GPU, a100, t4, v100

PODS_A_NODE, CHANGES_A_SECOND, CHURN_SECONDS, WAITERS, BOOKINGS = 10, 100, 15, 200, 10
# In both hubs: the longest stall of the event loop since the last reading, and requests other than watches.
PROBE = """
import asyncio, gc, json, time
from kubernetes_asyncio.client.rest import RESTClientObject
from tornado.web import RequestHandler

figures, collecting = {"stall": 0, "collection": 0, "requests": 0}, []

def collect(phase, info):
    collecting.append(time.perf_counter())
    if phase == "stop":
        figures["collection"] = max(figures["collection"], collecting.pop() - collecting.pop())

async def tick():
    while not hasattr(JupyterHub.instance(), "http_server") or not JupyterHub.instance().http_server:
        await asyncio.sleep(0.01)
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.01)
        figures["stall"] = max(figures["stall"], time.perf_counter() - before - 0.01)

def request(client, method, url, query_params=None, *more, send=RESTClientObject.request, **options):
    figures["requests"] += "watch" not in dict(query_params or ())
    return send(client, method, url, query_params, *more, **options)

class Figures(RequestHandler):
    def get(self):
        self.write(json.dumps(figures))
        figures.update(stall=0, collection=0, requests=0)

from jupyterhub.app import JupyterHub
RESTClientObject.request = request
gc.callbacks.append(collect)
c.JupyterHub.extra_handlers.append(("/api/figures", Figures))
ticking = asyncio.ensure_future(tick())
"""
SIZES = '[{"display_name": "Small"}, {"display_name": "Large", "kubespawner_override": {"cpu_guarantee": 2}}]'
OURS = f"""{PROBE}
c.JupyterHub.concurrent_spawn_limit = {2 * WAITERS}
c.GPUSpawner.gpu_config = {{
    "max_waiting": {WAITERS}, "limits": [{{"groups": "timed", "max_duration": "8h"}}]
}}
c.KubeSpawner.profile_list = {SIZES}
gpu_spawner.configure(c)
"""
STOCK = f"""{PROBE}
c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
c.KubeSpawner.profile_list = {SIZES} + [{{"display_name": "A100", "kubespawner_override": {{
    "extra_resource_limits": {{"{GPU}": 1}},
    "node_selector": {{"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}},
    "tolerations": [{{"key": "{GPU}", "operator": "Exists"}}],
}}}}]
"""


def workload(name, node, gpus):
    """About 3 kB, as real pods are. The node agent leaves it alone."""
    pod = objects.pod(
        name, "elsewhere", node, {"cpu": "500m", "memory": "1Gi", **({GPU: gpus} if gpus else {})}
    )
    variables = [{"name": f"SETTING_{index}", "value": "x" * 20} for index in range(12)]
    pod["spec"]["containers"][0] |= {"image": NEVER_STARTS, "env": variables}
    return pod


def fill(sandbox, count):
    kinds = itertools.cycle([a100, v100, t4, lambda name: t4(name, replicas=4)])
    nodes = [next(kinds)(f"node-{index}") for index in range(count)]
    pods = [
        workload(f"pod-{n}-{p}", f"node-{n}", int(p == 0)) for n in range(count) for p in range(PODS_A_NODE)
    ]
    sandbox.create(objects.namespace("elsewhere"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sandbox.create, nodes + pods))


@contextmanager
def churning(sandbox, count):
    """Creates and deletes GPU pods. Yields a list that has an entry for each change."""
    done, changes = threading.Event(), []

    def churn(lane, lanes=4):
        began = time.monotonic()
        for step in itertools.count():
            pod = workload(f"churn-{lane}-{step}", f"node-{(4 * step + 1) % count}", 1)
            sandbox.create(pod)
            sandbox.api.delete(path_of(pod))
            changes.extend((step, step))
            if done.wait(max(0, began + 2 * lanes * (step + 1) / CHANGES_A_SECOND - time.monotonic())):
                return

    with ThreadPoolExecutor(4) as pool:
        lanes = [pool.submit(churn, lane) for lane in range(4)]
        yield changes
        done.set()
        for lane in lanes:
            lane.result()


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def in_turns(times, ours, stock):
    """The median of each, and their ratio."""
    pairs = [(ours(), stock()) for _ in range(times)]
    medians = [statistics.median(each) for each in zip(*pairs, strict=True)]
    return f"{1000 * medians[0]:.1f} ms, {medians[0] / medians[1]:.2f} of stock's {1000 * medians[1]:.1f} ms"


def figures(hub):
    return json.loads(hub.api("GET", "/figures").text)


def free_a100s(hub):
    return next((offer["free"] for offer in hub.offers() if offer["model"].startswith("A100")), None)


def seconds_until_shown(sandbox, hub):
    before, pod = free_a100s(hub), workload("shown", "node-0", 1)
    began = time.perf_counter()
    sandbox.create(pod)
    while free_a100s(hub) == before:
        time.sleep(0.005)
    seconds = time.perf_counter() - began
    sandbox.api.delete(path_of(pod))
    while free_a100s(hub) != before:
        time.sleep(0.005)
    return seconds


def spawn(hub, options):
    user = hub.user()
    seconds = timed(lambda: user.ask(options) or user.outcome())
    assert user.pod["status"]["phase"] == "Running"
    user.stop()
    return seconds


def measure(count):
    print(f"\n{count} GPU nodes, {PODS_A_NODE * count} pods", flush=True)
    with Sandbox() as sandbox:
        fill(sandbox, count)
        with running_hub(sandbox, STOCK) as stock, running_hub(sandbox, OURS) as ours:
            while free_a100s(ours) is None:
                time.sleep(0.2)
            stalls = [1000 * figures(hub)["stall"] for hub in (ours, stock)]
            print("  longest stall through the first listing: {:.0f} ms; stock's {:.0f} ms".format(*stalls))
            users = [hub.user().log_in() for hub in (ours, stock)]
            views = [lambda user=user: timed(user.form) for user in users]
            in_turns(20, *views)
            figures(ours)
            print(f"  form: {in_turns(300, *views)}")
            print(f"  Kubernetes requests in 300 views: {figures(ours)['requests']}")
            print(f"  a user's first form: {in_turns(30, *(first_view(hub) for hub in (ours, stock)))}")

            process = psutil.Process(ours.hub.process.popen.pid)
            figures(ours)
            with churning(sandbox, count) as changes:
                used = sum(process.cpu_times()[:2])
                time.sleep(CHURN_SECONDS)
                used, made = sum(process.cpu_times()[:2]) - used, len(changes)
                print(f"  with {made / CHURN_SECONDS:.0f} pod changes a second:")
                print(f"    CPU for one, the probe's included: {1000 * used / made:.2f} ms")
                print(f"    form: {in_turns(200, *views)}")
                slowest = max(seconds_until_shown(sandbox, ours) for _ in range(20))
                print(f"    a change shows in the offers after at most {1000 * slowest:.0f} ms")
            print(f"    longest stall: {1000 * figures(ours)['stall']:.0f} ms")

            measure_line(sandbox, count, ours, views)

            spawns = lambda: spawn(ours, {"gpu_model": "a100"}), lambda: spawn(stock, {"profile": "a100"})
            # Many, because KubeSpawner and the hub both look for the server after pauses of random length.
            print(f"  GPU spawn: {in_turns(150, *spawns)}")
            memory = [
                psutil.Process(hub.hub.process.popen.pid).memory_info().rss / 2**20 for hub in (ours, stock)
            ]
            print(
                f"  memory: {memory[0] - memory[1]:.0f} MiB more than stock's {memory[1]:.0f} MiB", flush=True
            )
            measure_plan(sandbox, count, ours, views[1])


def measure_plan(sandbox, count, ours, stocks_view):
    """The user has a time limit, and each row of the form says for how long its GPUs are free."""
    for n in range(BOOKINGS):
        start = datetime.now(UTC) + timedelta(hours=2 + 12 * n)
        times = {
            "start": start,
            "end": start + timedelta(hours=2),
            "weekly_until": start + timedelta(weeks=14),
        }
        booking = {"name": f"class-{n}", "groups": ["class"], "gpu_model": "A100", "gpu_count": 30}
        booking |= {key: moment.isoformat() for key, moment in times.items()}
        ours.api("POST", "/gpu/bookings", json=booking).raise_for_status()
    view = partial(timed, ours.user(groups=["timed"]).log_in().form)
    print(f"  with a time limit and {BOOKINGS} weekly bookings:")
    print(f"    form: {in_turns(200, view, stocks_view)}")
    figures(ours)
    with churning(sandbox, count):
        print(f"    form, with those changes: {in_turns(200, view, stocks_view)}")
    print(f"    longest stall: {1000 * figures(ours)['stall']:.0f} ms", flush=True)


def measure_line(sandbox, count, ours, views):
    """A full line, of four kinds of request. Every node has one GPU in use, so none of them fits."""
    requests = [("a100", 4, "exclusive"), ("v100", 2, "exclusive"), ("t4", 1, "exclusive"), ("", 4, "")]
    waiters = [ours.user() for _ in range(WAITERS)]
    for user, (model, gpus, mode) in zip(waiters, itertools.cycle(requests)):
        user.ask({"gpu_model": model, "gpu_count": gpus, "gpu_mode": mode, "gpu_wait": True})
        user.hear("in line")
    process = psutil.Process(ours.hub.process.popen.pid)
    figures(ours)
    with churning(sandbox, count):
        used = sum(process.cpu_times()[:2])
        time.sleep(CHURN_SECONDS)
        print(f"  with those changes, and {WAITERS} in line:")
        print(f"    CPU: {(sum(process.cpu_times()[:2]) - used) / CHURN_SECONDS:.0%} of a core")
        print(f"    form: {in_turns(200, *views)}")
    stall, collection = (1000 * seconds for seconds in itemgetter("stall", "collection")(figures(ours)))
    print(f"    longest stall: {stall:.0f} ms; longest garbage collection: {collection:.0f} ms")
    with ThreadPoolExecutor(10) as pool:  # JupyterHub cannot cancel hundreds of spawns at once.
        list(pool.map(User.stop, waiters))


def first_view(hub):
    return lambda: timed(hub.user().log_in().form)


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (100, 1000)):
        measure(size)
