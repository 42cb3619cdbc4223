"""The controller and the watches against the real API server."""

import asyncio
import logging
import signal
from contextlib import asynccontextmanager

from kubernetes_asyncio import client, config

from gpu_spawner.admission.limits import ANYONE
from gpu_spawner.admission.offers import find_offers
from gpu_spawner.claims import joining
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.controller import Controller
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.kube import informer
from gpu_spawner.kube.cluster import WatchedCluster
from gpu_spawner.kube.informer import Informer
from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.api import path_of
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, t4
from tests.support.simulation import chosen

LOG = logging.getLogger("test")


@asynccontextmanager
async def connected(cluster):
    async with await config.new_client_from_config(str(cluster.sandbox.control_plane.kubeconfig)) as api:
        try:
            yield lambda name: getattr(client, name)(api)
        finally:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def controller_of(apis):
    return Controller(WatchedCluster(GpuConfig(), apis, "jupyterhub", LOG), lambda: lambda user: ANYONE, LOG)


def submit(controller, claim_id):
    controller.submit(Claim(claim_id, "ada", "", 1, ask=chosen(count=1)), lambda claim: None)


def server_pod(claim_id, node, **spec):
    pod = objects.pod("jupyter-ada", "jupyterhub", node, {GPU: 1}, **spec)
    pod["metadata"]["labels"] = {"component": "singleuser-server"}
    pod["metadata"]["annotations"] = {"hub.jupyter.org/username": "ada", "gpu-spawner/claim": claim_id}
    return pod


def states(controller):
    return [claim.state for claim in controller.claims.values()]


def free(controller):
    return [
        offer.free
        for offer in find_offers(controller.snapshot(), lambda model: [Demand()], controller.config)
    ]


def test_a_claim_is_counted_once_as_it_becomes_a_pending_and_then_a_running_pod(cluster):
    async def check():
        cluster.add(a100())
        async with connected(cluster) as apis:
            controller = controller_of(apis)
            await until(lambda: free(controller) == [4])
            pod = server_pod("first", None, schedulerName="none-for-now")
            submit(controller, "first")
            assert free(controller) == [3]

            cluster.add(pod)
            cluster.hold("a100", {GPU: 2}, "later")  # once this is counted, the pod has been seen
            await until(lambda: free(controller) == [1])
            restarted = controller_of(apis)
            await until(
                lambda: states(controller) == states(restarted) == ["pending"] and free(restarted) == [1]
            )

            binding = {"metadata": {"name": "jupyter-ada"}, "target": {"name": "a100"}}
            cluster.api.post("/api/v1/namespaces/jupyterhub/pods/jupyter-ada/binding", binding)
            await until(lambda: states(controller) == ["running"] and not controller.snapshot().promises)
            assert free(controller) == [1]
            cluster.api.delete(path_of(pod))
            await until(lambda: not controller.claims)
            assert free(controller) == [2]

    asyncio.run(check())


def test_only_a_request_of_another_shape_waits_for_a_claim_to_land(cluster, monkeypatch):
    monkeypatch.setattr("gpu_spawner.claims.controller.TURN_SECONDS", 60)
    monkeypatch.setattr(joining, "LANDING_SECONDS", 60)

    async def check():
        cluster.add(a100())
        async with connected(cluster) as apis:
            controller = controller_of(apis)
            await until(lambda: free(controller) == [4])
            submit(controller, "first")
            other = asyncio.create_task(controller.settle(chosen(count=2), ("newcomer", "")))
            await asyncio.wait_for(
                asyncio.create_task(controller.settle(chosen(count=1), ("newcomer", ""))), 30
            )
            assert not other.done()

            cluster.add(server_pod("first", "a100"))
            await asyncio.wait_for(other, 30)

    asyncio.run(check())


def test_free_is_unknown_while_the_api_server_hangs(cluster, monkeypatch, caplog):
    monkeypatch.setattr(informer, "WATCH_SECONDS", 1)
    monkeypatch.setattr(informer, "GRACE_SECONDS", 2)
    api_server = cluster.sandbox.control_plane.api_server

    async def check():
        cluster.add(t4())
        async with connected(cluster) as apis:
            controller = controller_of(apis)
            await until(lambda: free(controller) == [1])
            api_server.signal(signal.SIGSTOP)
            try:
                await until(lambda: free(controller) == [None])
            finally:
                api_server.signal(signal.SIGCONT)
            cluster.hold("t4", {GPU: 1})
            await until(lambda: free(controller) == [0])

    asyncio.run(check())
    assert "gpu-spawner cannot read" in caplog.text


def test_a_paged_list_is_whole_and_an_expired_watch_lists_again(cluster, monkeypatch, caplog):
    monkeypatch.setattr(informer, "PAGE_SIZE", 2)
    # The server has no history of a kind from before it was defined, so version 1 has expired for it.
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object"}},
    }
    names = {"plural": "things", "kind": "Thing"}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "things.example.org"},
        "spec": {"group": "example.org", "scope": "Cluster", "names": names, "versions": [version]},
    }
    cluster.add(definition)

    def is_established():
        conditions = cluster.api.get(path_of(definition))["status"]["conditions"] or ()
        return ("Established", "True") in [(c["type"], c["status"]) for c in conditions]

    eventually(is_established)
    things = [{"apiVersion": "example.org/v1", "kind": "Thing", "metadata": {"name": n}} for n in "abcde"]
    cluster.add(*things)

    def name(item):
        assert item["metadata"]["name"] != "e", "one that cannot be read"
        return item["metadata"]["name"]

    async def check():
        async with connected(cluster) as apis:
            watches = []

            async def request(**query):
                if query.get("watch"):
                    watches.append(query)
                    if len(watches) == 1:
                        assert sorted(watched.records.values()) == ["a", "b", "c", "d"]
                        cluster.api.delete(path_of(things[0]))
                        query["resource_version"] = "1"
                list_things = apis("CustomObjectsApi").list_cluster_custom_object
                return await list_things("example.org", "v1", "things", **query)

            watched = Informer("things", "", request, name, LOG)
            task = asyncio.create_task(watched.run())
            await until(lambda: sorted(watched.records.values()) == ["b", "c", "d"])
            assert not task.done()

    asyncio.run(check())
    assert caplog.text.count("leaves out e,") == 2  # once in each list
    assert "cannot read things" not in caplog.text


def test_a_request_waits_for_the_watch_to_show_that_a_stopped_servers_pod_is_gone(cluster, monkeypatch):
    monkeypatch.setattr("gpu_spawner.claims.controller.TURN_SECONDS", 60)
    monkeypatch.setattr(joining, "LANDING_SECONDS", 60)

    async def check():
        pod = server_pod("from-before-a-restart", "t4")
        cluster.add(t4(), pod)
        async with connected(cluster) as apis:
            controller = controller_of(apis)
            await until(lambda: free(controller) == [0] and states(controller) == ["running"])
            await until(lambda: "from-before-a-restart" in controller.cluster)
            cluster.api.delete(path_of(pod))  # with no `await`, so the watch cannot have heard of it
            controller.end_pods(("ada", ""))
            await controller.settle(chosen(count=1), ("newcomer", ""))
            assert free(controller) == [1]

    asyncio.run(check())
