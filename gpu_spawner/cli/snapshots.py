"""Loads a snapshot for a command, from a live cluster or from saved kubectl output."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import click

from gpu_spawner.cli.options import say
from gpu_spawner.cluster.dra import has_slices
from gpu_spawner.cluster.dumps import objects_in, read_snapshot
from gpu_spawner.cluster.snapshot import Coverage, Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.files import blaming, read_dump
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.k8s.tree import Object, get, text_at
from gpu_spawner.kube.client import Cluster, Forbidden

_SAVE_DRA = "save `kubectl get nodes,pods,resourceslices,resourceclaims -A -o yaml`."

from_option = click.option(
    "--from",
    "dumps",
    metavar="FILE",
    multiple=True,
    help="Read saved `kubectl get nodes,pods -A -o yaml` (or json), not a live cluster. "
    "For DRA, save resourceslices, resourceclaims and any devicetaintrules too. "
    "`-` is standard input. May be repeated.",
)


def load_snapshot(
    dumps: Sequence[str], kubeconfig: str | None, context: str | None, config: GpuConfig
) -> Snapshot:
    """Reads the files of `--from`, or else as much of the live cluster as the hub would read."""
    if dumps:
        return saved_snapshot(dumps, saved_objects(dumps), config)
    cluster = Cluster(kubeconfig, context)
    return read_live(cluster, cluster.pods() if config.watch == "cluster" else None, config)


def read_live(cluster: Cluster, pods: Iterable[Object] | None, config: GpuConfig) -> Snapshot:
    """Reads the live cluster. If the caller may not list something, it warns and continues without it."""
    try:
        objects = list(cluster.fleet())
    except Forbidden as error:
        if not config.pools:
            raise
        say(f"Only the pools in the configuration are known: {error}", err=True)
        return Snapshot(None, coverage="none", pools=config.pools)
    if pods is None:
        return read_snapshot(objects, config, "none")
    coverage: Coverage = "all"
    try:
        if has_slices(objects):
            objects += [("resourceclaim", claim) for claim in cluster.dra("resourceclaims")]
    except Forbidden as error:
        say(f"Free counts are unknown: {error}", err=True)
        coverage = "some"
    try:
        return read_snapshot(chain(objects, (("pod", pod) for pod in pods)), config, coverage)
    except Forbidden as error:
        say(f"Free counts are unknown: {error}", err=True)
        return read_snapshot(objects, config, "none")


def saved_objects(paths: Sequence[str]) -> list[tuple[str, Object]]:
    objects: list[tuple[str, Object]] = []
    for path in paths:
        with blaming(path):
            objects += objects_in(read_dump(path))
    return objects


def saved_snapshot(
    paths: Sequence[str], objects: Sequence[tuple[str, Object]], config: GpuConfig
) -> Snapshot:
    with blaming(", ".join(paths)):
        snapshot = read_snapshot(objects, config)
        if not snapshot.nodes:
            raise InputError("it has no Nodes: save them with `kubectl get nodes,pods -A -o yaml`")

    pods = [item for kind, item in objects if kind == "pod"]
    namespaces = {text_at(pod, "metadata", "namespace") for pod in pods}
    if not pods:
        say("There are no pods in what was read, so every GPU counts as free.", err=True)
    elif len(namespaces) == 1:
        say("The pods are all of one namespace. Unless they were saved with -A, fewer may be free.", err=True)

    if not has_slices(objects):
        if not snapshot.running_nodes or any(not node.supplies for node in snapshot.running_nodes):
            say(f"If GPUs come by DRA, {_SAVE_DRA}", err=True)
        return snapshot
    has_claims = any(kind == "resourceclaim" for kind, _ in objects)
    if not has_claims and any(get(pod, "spec", "resourceClaims") for pod in pods):
        say(f"Free counts are unknown without the pods' ResourceClaims: {_SAVE_DRA}", err=True)
        return replace(snapshot, coverage="some")
    return snapshot
