"""`gpu-spawner inventory`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import click

from gpu_spawner.cli.options import (
    cluster_options,
    config_option,
    plain_errors,
    print_table,
    say,
    site_options,
    site_pod,
)
from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.documents import InputError
from gpu_spawner.core.dra import has_slices
from gpu_spawner.core.dumps import objects_in, read_snapshot
from gpu_spawner.core.nodes import Node
from gpu_spawner.core.offers import Offer, find_offers
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.spots import why_hidden
from gpu_spawner.core.wording import duration, kind_name
from gpu_spawner.core.workloads.tree import get
from gpu_spawner.files import blaming, load_config, read_dump

_SAVE_DRA = "save `kubectl get nodes,pods,resourceslices,resourceclaims -A -o yaml`."

from_option = click.option(
    "--from",
    "dumps",
    metavar="FILE",
    multiple=True,
    help="Read saved `kubectl get nodes,pods -A -o yaml` (or json), not a live cluster. "
    "For DRA, save resourceslices and resourceclaims too. "
    "`-` is standard input. May be repeated.",
)


@click.command()
@from_option
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as the hub's offers route does.")
@cluster_options
@site_options
def inventory(
    dumps: Sequence[str],
    config_file: str | None,
    as_json: bool,
    kubeconfig: str | None,
    context: str | None,
    node_selector: Sequence[str],
    tolerate: Sequence[str],
    priority_class: str,
) -> None:
    """Show the GPUs that the spawn form would offer, and the GPU nodes that it would hide."""
    site = site_pod(node_selector, tolerate, priority_class)
    with plain_errors():
        config = load_config(config_file)
        snapshot = load_snapshot(dumps, kubeconfig, context, config)
    if priority_class and priority_class not in snapshot.priorities:
        click.echo(f"Priority class {priority_class} was not found, and counts as 0.", err=True)

    offers = find_offers(snapshot, lambda model: [site], config)
    nodes = sorted(snapshot.running_nodes, key=lambda node: node.name)
    hidden = [(node, reason) for node in nodes if (reason := why_hidden(node, site, config))]
    if as_json:
        report = {
            "offers": [offer.to_json() for offer in offers],
            "hidden": [_hidden_json(*h) for h in hidden],
        }
        click.echo(json.dumps(report, indent=2))
    else:
        _print_tables(offers, hidden)


def load_snapshot(
    dumps: Sequence[str], kubeconfig: str | None, context: str | None, config: GpuConfig
) -> Snapshot:
    """From the files of `--from`, or else from the live cluster."""
    return _read_saved(dumps, config) if dumps else _read_live(kubeconfig, context, config)


def _read_saved(paths: Sequence[str], config: GpuConfig) -> Snapshot:
    objects: list[tuple[str, Mapping[str, Any]]] = []
    for path in paths:
        with blaming(path):
            objects += objects_in(read_dump(path))
    with blaming(", ".join(paths)):
        snapshot = read_snapshot(objects, config)
        if not snapshot.nodes:
            raise InputError("it has no Nodes: save them with `kubectl get nodes,pods -A -o yaml`")
    kinds = {kind for kind, _ in objects}
    if "pod" not in kinds:
        click.echo("There are no pods in what was read, so every GPU counts as free.", err=True)
    if not has_slices(objects):
        if not snapshot.running_nodes or any(not node.supplies for node in snapshot.running_nodes):
            click.echo(f"If GPUs come by DRA, {_SAVE_DRA}", err=True)
    elif "resourceclaim" not in kinds and any(get(item, "spec", "resourceClaims") for _, item in objects):
        click.echo(f"Free counts are unknown without the pods' ResourceClaims: {_SAVE_DRA}", err=True)
        return replace(snapshot, coverage="some")
    return snapshot


def _read_live(kubeconfig: str | None, context: str | None, config: GpuConfig) -> Snapshot:
    from gpu_spawner.kube.client import Cluster, Forbidden  # the Kubernetes client takes a second to load

    cluster = Cluster(kubeconfig, context)
    try:
        objects = list(cluster.objects(with_pods=False))
    except Forbidden as error:
        if not config.pools:
            raise
        click.echo(f"Only the pools in the configuration are known: {error}", err=True)
        return Snapshot(None, coverage="none", pools=config.pools)
    if config.watch == "cluster":
        try:
            pods = (("pod", item) for item in cluster.pods())
            return read_snapshot(chain(objects, cluster.claims(objects), pods), config)
        except Forbidden as error:
            click.echo(f"Free counts are unknown: {error}", err=True)
    return read_snapshot(objects, config, coverage="none")


def _hidden_json(node: Node, reason: str) -> dict[str, Any]:
    gpus = [{**supply.gpu.to_json(), "total": supply.units} for supply in node.supplies]
    return {"node": node.name, "reason": reason, "gpus": gpus}


def _print_tables(offers: Sequence[Offer], hidden: Sequence[tuple[Node, str]]) -> None:
    if offers:
        print_table(("MODEL", "MODE", "MEMORY", "FREE", "TOTAL", "PER SERVER", "RESOURCE"), map(_row, offers))
    else:
        click.echo("No GPUs are on offer.")
    for offer in (offer for offer in offers if offer.startup_seconds):
        machines = f"machines that start in about {duration(offer.startup_seconds or 0)}"
        say(f"The counts of {kind_name(offer.gpu)} include {machines}.")
    if any(offer.simulated for offer in offers):
        click.echo("\nThese GPUs are simulated.")
    if hidden:
        click.echo("\nHidden GPU nodes:")
    for node, reason in hidden:
        gpus = ", ".join(f"{supply.units} {kind_name(supply.gpu)}" for supply in node.supplies)
        say(f"  {node.name} ({gpus}) {reason}" if gpus else f"  {node.name} {reason}")


def _row(offer: Offer) -> tuple[object, ...]:
    gpu = offer.gpu
    mode = " ".join(filter(None, (gpu.mode, gpu.mig_profile, gpu.sharing and f"({gpu.sharing})")))
    memory = gpu.memory_gb and f"{gpu.memory_gb} GB"
    return gpu.model, mode, memory, offer.free, offer.total, offer.max_count, gpu.resource
