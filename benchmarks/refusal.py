"""How long a user waits to hear that a GPU is taken, beside a stock KubeSpawner with a GPU profile.

Run it from the checkout: .venv/bin/python -m benchmarks.refusal
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.cluster import Sandbox
from tests.support.hub import running_hub
from tests.support.nodes import GPU, t4

NODES = 100
STOCK_TIMEOUT = 30  # Zero to JupyterHub's is 300
STOCK = f"""
c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
c.KubeSpawner.start_timeout = {STOCK_TIMEOUT}
c.KubeSpawner.profile_list = [
    {{"display_name": "T4", "kubespawner_override": {{"extra_resource_limits": {{"{GPU}": 1}}}}}}
]
"""


def seconds_to_refusal(user, options):
    started = time.perf_counter()
    outcome = user.ask(options) or user.outcome()
    assert outcome is not None, "the server started"
    return time.perf_counter() - started


def main():
    request = {"gpu_model": "t4"}
    with Sandbox() as sandbox:
        sandbox.create(objects.namespace("elsewhere"))
        for name in (f"t4-{i}" for i in range(NODES)):
            sandbox.create(t4(name, taints=[]), objects.pod(name, "elsewhere", name, {GPU: 1}))
        with running_hub(sandbox, "gpu_spawner.configure(c)") as hub:
            hub.expect_free({"T4": 0})
            alone = [seconds_to_refusal(hub.user(), request) for _ in range(20)]
            with ThreadPoolExecutor(20) as pool:
                together = list(pool.map(seconds_to_refusal, [hub.user() for _ in range(20)], [request] * 20))
        with running_hub(sandbox, STOCK) as hub:
            stock = seconds_to_refusal(hub.user(), {"profile": "t4"})

    print(f"stock, start_timeout {STOCK_TIMEOUT}: {stock:.1f} s")
    for name, times in (("20 users in turn", alone), ("20 users at once", together)):
        median, slowest = statistics.median(times), max(times)
        print(f"{name}: median {median:.2f} s, slowest {slowest:.2f} s, {slowest / stock:.3f} of stock")


if __name__ == "__main__":
    main()
