"""How soon free turns unknown when the API server fails, and how soon it is right again afterwards.

Run it from the checkout: .venv/bin/python -m benchmarks.recovery [seconds of outage ...]
"""

import sys
import time
from contextlib import ExitStack

from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.cluster import GPU_RULES, Sandbox
from tests.support.cluster import OTHER_NAMESPACE, Cluster
from tests.support.hub import at_once, running_hub
from tests.support.nodes import GPU
from tests.support.proxy import OUTAGES, FaultyProxy

TARGET_SECONDS = 30
# KubeSpawner's own watch gives up after 51 seconds.
OUTAGE_SECONDS = (25, 42, 65)
FAULTS = (*OUTAGES, "expire")


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure(cluster, fault, proxy, hub, outage):
    """Each fault has a hub, a proxy and a model of its own, so that all can run at once."""
    model = f"Card-{fault}"

    def wait_for(free):
        while [offer["free"] for offer in hub.offers() if offer["model"].lower() == model.lower()] != [free]:
            time.sleep(0.25)

    def take():
        return cluster.hold(f"gpu-{fault}", {GPU: 1}, f"job-{fault}")

    wait_for(1)
    user, ends_at = hub.user().log_in(), time.monotonic() + outage
    proxy.fail(fault)
    # An expired watch is no outage: counts stay known, and the time is that of a change to show.
    unknown = None if fault == "expire" else seconds(lambda: wait_for(None))
    form = seconds(user.form)
    time.sleep(max(0, ends_at - time.monotonic()))
    job = take()
    if fault != "expire":
        proxy.recover(resets=False)
    right = seconds(lambda: wait_for(0))
    proxy.recover()
    cpu = seconds(user.start)
    user.stop()
    cluster.api.delete(job)
    return unknown, right, form, cpu


def main():
    outages = [float(argument) for argument in sys.argv[1:]] or OUTAGE_SECONDS
    with Sandbox() as sandbox, ExitStack() as stack:
        cluster = Cluster(sandbox)
        cluster.add(objects.namespace(OTHER_NAMESPACE), objects.node("cpu"))
        proxies, hubs = [stack.enter_context(FaultyProxy(sandbox)) for _ in FAULTS], []
        for fault, proxy in zip(FAULTS, proxies, strict=True):
            cluster.add(objects.nvidia_node(f"gpu-{fault}", f"Card-{fault}", 16384))
            kubeconfig = proxy.route(sandbox.hub_account(f"behind-{fault}", GPU_RULES))
            hub = stack.enter_context(running_hub(sandbox, "gpu_spawner.configure(c)", kubeconfig=kubeconfig))
            (user := hub.user()).start()  # so that KubeSpawner is watching too
            user.stop()
            hubs.append(hub)

        def rounds(fault, proxy, hub):
            return [measure(cluster, fault, proxy, hub, outage) for outage in outages]

        results = at_once(rounds, FAULTS, proxies, hubs)

    print(f"Seconds, after outages of {', '.join(f'{outage:g}' for outage in outages)} s")
    print(f"{'':8}{'to unknown':22}{'to right again':22}{'the form meanwhile':22}a CPU spawn afterwards")
    slowest = 0
    for fault, rows in zip(FAULTS, results, strict=True):
        columns = list(zip(*rows, strict=True))
        cells = (" ".join("-" if each is None else f"{each:.2f}" for each in column) for column in columns)
        print(f"{fault:8}" + "".join(f"{cell:22}" for cell in cells).rstrip())
        slowest = max(slowest, *filter(None, columns[0] + columns[1]))
    print(f"The slowest took {slowest:.1f} s, and the target is {TARGET_SECONDS}.")
    sys.exit(slowest > TARGET_SECONDS)


if __name__ == "__main__":
    main()
