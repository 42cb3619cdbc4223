"""The admin's page and a scrape, with 4,000 GPUs, 3,000 GPU servers and 100,000 records in the ledger."""

import statistics
import time

from gpu_spawner.sandbox.cluster import HUB_NAMESPACE, Sandbox
from gpu_spawner.sandbox.objects import pod
from gpu_spawner.store.database import Store
from gpu_spawner.store.location import FILE_NAME
from gpu_spawner.store.made_up import made_up_records
from tests.support.cluster import eventually
from tests.support.hub import running_hub
from tests.support.nodes import GPU, a100

NODES, SERVERS, RECORDS = 500, 3000, 100_000
CONFIG = "c.JupyterHub.authenticate_prometheus = False\ngpu_spawner.configure(c)"


def server(number):
    manifest = pod(f"jupyter-user{number}", HUB_NAMESPACE, f"node-{number % NODES}", {GPU: 1})
    manifest["metadata"]["labels"] = {"component": "singleuser-server"}
    manifest["metadata"]["annotations"] = {"hub.jupyter.org/username": f"user{number}"}
    return manifest


with Sandbox() as sandbox:
    sandbox.create(*(a100(f"node-{n}", 8) for n in range(NODES)), *map(server, range(SERVERS)))
    with running_hub(sandbox, CONFIG) as hub:
        users = {f"user{n}": [] for n in range(SERVERS)}
        eventually(lambda: hub.metrics().get("ledger_writing") == 1)
        Store(str(hub.hub.folder / FILE_NAME)).write(made_up_records(users, time.time(), 52, RECORDS))
        session = hub.user("admin").log_in().session
        eventually(lambda: f"first 50 of {SERVERS:,} servers" in session.get(f"{hub.url}/gpu/admin/now").text)
        for route in ("metrics", "gpu/admin/now", "gpu/admin", "gpu/admin?period=52w"):
            answers = [session.get(f"{hub.url}/{route}") for _ in range(9)]
            assert all(each.ok and "no charts" not in each.text for each in answers)
            median = statistics.median(each.elapsed.total_seconds() for each in answers)
            print(f"/hub/{route}: {median:.2f} s, {len(answers[-1].content) / 1000:.0f} kB")
