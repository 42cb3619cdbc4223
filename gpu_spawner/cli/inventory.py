"""`gpu-spawner inventory`."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.documents import InputError
from gpu_spawner.core.dumps import objects_in, read_snapshot
from gpu_spawner.core.nodes import Node
from gpu_spawner.core.offers import Offer, find_offers, why_hidden
from gpu_spawner.core.pods import Demand
from gpu_spawner.core.selectors import Requirement
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.taints import Toleration
from gpu_spawner.core.wording import kind_name
from gpu_spawner.files import blaming, load_config, read_dump


@click.command()
@click.option(
    "--from",
    "dumps",
    metavar="FILE",
    multiple=True,
    help="Read saved `kubectl get nodes,pods -A -o yaml` (or json), not a live cluster. "
    "`-` is standard input. May be repeated.",
)
@click.option("--config", "config_file", metavar="FILE", help="The hub's gpu_config, as YAML.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as the hub's offers route does.")
@click.option("--kubeconfig", metavar="FILE", help="As for kubectl.")
@click.option("--context", metavar="NAME", help="As for kubectl.")
@click.option(
    "--node-selector", metavar="KEY=VALUE", multiple=True, help="Your users' pods select this label."
)
@click.option("--tolerate", metavar="TAINT", multiple=True, help="Your users' pods tolerate this taint.")
@click.option("--priority-class", metavar="NAME", default="", help="Your users' pods have this class.")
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
    site = _site_pod(node_selector, tolerate, priority_class)
    try:
        config = load_config(config_file)
        snapshot = _read_saved(dumps, config) if dumps else _read_live(kubeconfig, context, config)
    except InputError as error:
        raise click.ClickException(str(error)) from None
    if priority_class and priority_class not in snapshot.priorities:
        click.echo(f"Priority class {priority_class} was not found, and counts as 0.", err=True)

    offers = find_offers(snapshot, lambda model: [site], config)
    nodes = sorted(snapshot.gpu_nodes, key=lambda node: node.name)
    hidden = [(node, reason) for node in nodes if (reason := why_hidden(node, site, config))]
    if as_json:
        report = {
            "offers": [offer.to_json() for offer in offers],
            "hidden": [_hidden_json(*h) for h in hidden],
        }
        click.echo(json.dumps(report, indent=2))
    else:
        _print_tables(offers, hidden)


def _site_pod(node_selector: Sequence[str], tolerate: Sequence[str], priority_class: str) -> Demand:
    pairs = [text.partition("=") for text in node_selector]
    if not all(key and equals for key, equals, _ in pairs):
        raise click.BadParameter("write it as KEY=VALUE", param_hint="--node-selector")
    try:
        tolerations = tuple(map(Toleration.parse, tolerate))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--tolerate") from None
    selector = tuple(Requirement(key, "In", (value,)) for key, _, value in pairs)
    return Demand(selector=selector, tolerations=tolerations, priority_class=priority_class)


def _read_saved(paths: Sequence[str], config: GpuConfig) -> Snapshot:
    objects: list[tuple[str, Mapping[str, Any]]] = []
    for path in paths:
        with blaming(path):
            objects += objects_in(read_dump(path))
    with blaming(", ".join(paths)):
        snapshot = read_snapshot(objects, config)
        if not snapshot.nodes:
            raise InputError("it has no Nodes: save them with `kubectl get nodes,pods -A -o yaml`")
    if not any(kind == "pod" for kind, _ in objects):
        click.echo("There are no pods in what was read, so every GPU counts as free.", err=True)
    return snapshot


def _read_live(kubeconfig: str | None, context: str | None, config: GpuConfig) -> Snapshot:
    # Imported here because the Kubernetes client takes a second to load.
    from gpu_spawner.kube.listing import Cluster, ClusterError, Forbidden

    try:
        cluster = Cluster(kubeconfig, context)
        objects = [("node", item) for item in cluster.nodes()]
        with suppress(Forbidden):
            objects += [("priorityclass", item) for item in cluster.priority_classes()]
        if config.watch == "cluster":
            try:
                return read_snapshot(chain(objects, (("pod", item) for item in cluster.pods())), config)
            except Forbidden as error:
                click.echo(f"Free counts are unknown: {error}", err=True)
        return read_snapshot(objects, config, coverage="none")
    except ClusterError as error:
        raise click.ClickException(str(error)) from None


def _hidden_json(node: Node, reason: str) -> dict[str, Any]:
    gpus = [{**supply.gpu.to_json(), "total": supply.units} for supply in node.supplies]
    return {"node": node.name, "reason": reason, "gpus": gpus}


def _print_tables(offers: Sequence[Offer], hidden: Sequence[tuple[Node, str]]) -> None:
    # Lines in a pipe are never folded, so that grep finds a node and its reason together.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    table = Table(box=None, pad_edge=False)
    for title in ("MODEL", "MODE", "MEMORY", "FREE", "TOTAL", "PER SERVER", "RESOURCE"):
        table.add_column(title, overflow="fold")
    for offer in offers:
        gpu = offer.gpu
        table.add_row(
            gpu.model,
            " ".join(filter(None, (gpu.mode, gpu.mig_profile, gpu.sharing and f"({gpu.sharing})"))),
            f"{gpu.memory_gb} GB" if gpu.memory_gb else "unknown",
            "unknown" if offer.free is None else str(offer.free),
            str(offer.total),
            str(offer.max_count),
            gpu.resource,
        )
    console.print(table if offers else "No GPUs are on offer.")
    if any(offer.simulated for offer in offers):
        console.print("\nThese GPUs are simulated.")
    if hidden:
        console.print("\nHidden GPU nodes:")
    for node, reason in hidden:
        gpus = ", ".join(f"{supply.units} {kind_name(supply.gpu)}" for supply in node.supplies)
        console.print(f"  {node.name} ({gpus}) {reason}" if gpus else f"  {node.name} {reason}")
