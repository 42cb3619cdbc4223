"""`gpu-spawner inventory`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from gpu_spawner.admission.candidates import why_hidden
from gpu_spawner.admission.limits import unlimited
from gpu_spawner.admission.offers import Offer, find_offers
from gpu_spawner.admission.sizing import NO_FLOOR, Floor, describe_floor, floors_of
from gpu_spawner.admission.unusable import likely_model_label, remedy
from gpu_spawner.admission.wording import duration, kind_name, listing
from gpu_spawner.cli.options import (
    check_standard_input,
    cluster_options,
    config_option,
    plain_errors,
    print_table,
    say,
    site_options,
    site_pod,
)
from gpu_spawner.cli.snapshots import from_option, load_snapshot
from gpu_spawner.cli.sources import read_config
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Gpu

_MOST_LINES = 12
"""If more nodes than this are hidden for the same reason, they are listed on one line."""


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
    check_standard_input(*dumps, config_file)
    site = site_pod(node_selector, tolerate, priority_class)
    with plain_errors():
        config = read_config(config_file)
        snapshot = load_snapshot(dumps, kubeconfig, context, config)
    if priority_class and priority_class not in snapshot.priorities:
        click.echo(f"Priority class {priority_class} was not found, and counts as 0.", err=True)

    offers = find_offers(snapshot, lambda model: [site], config)
    nodes = sorted(snapshot.running_nodes, key=lambda node: node.name)
    # Each pool is listed once, as the first of the machines that it can start.
    pools = {id(node.planned_by): node for node in reversed(snapshot.startable_nodes)}
    nodes += [replace(node, name=node.name.partition(",")[0]) for node in reversed(pools.values())]
    floors = floors_of(snapshot, config)
    hidden = [(node, reason) for node in nodes if (reason := _why_hidden(node, site, config, floors))]
    if as_json:
        report = {
            "offers": [offer.to_json() for offer in offers],
            "hidden": [_hidden_json(node, reason) for node, reason in hidden],
        }
        click.echo(json.dumps(report, indent=2))
    else:
        _print_offers(offers)
        for note in dict.fromkeys(note for node in nodes for note in _notes(node)):
            say(note)
        _print_hidden(hidden)


def _why_hidden(node: Node, site: Demand, config: GpuConfig, floors: Mapping[Gpu, Floor]) -> str | None:
    if reason := why_hidden(node, site, config):
        owners = config.reservations_on(node.labels, node.taints)
        is_lent = all(each.lend for each in owners) and not why_hidden(node, site, config, unlimited(config))
        return f"{reason}, which lends it" if is_lent else reason
    if all(floors.get(supply.gpu, NO_FLOOR).most_on(node, site) == 0 for supply in node.supplies):
        return "has less CPU or memory than `per_gpu` asks for"
    return None


def _hidden_json(node: Node, reason: str) -> dict[str, Any]:
    gpus = [{**supply.gpu.to_json(), "total": supply.units} for supply in node.supplies]
    return {"node": node.name, "reason": reason, "fix": remedy(node), "gpus": gpus}


def _print_offers(offers: Sequence[Offer]) -> None:
    if offers:
        print_table(("MODEL", "MODE", "MEMORY", "FREE", "TOTAL", "PER SERVER", "RESOURCE"), map(_row, offers))
    else:
        click.echo("No GPUs are on offer.")
    for offer in offers:
        if size := describe_floor(offer.floor):
            say(f"A server gets at least {size} with each {kind_name(offer.gpu)}.")
        if offer.startup_seconds:
            machines = f"machines that start in about {duration(offer.startup_seconds)}"
            say(f"The counts of {kind_name(offer.gpu)} include {machines}.")
    if any(offer.simulated for offer in offers):
        click.echo("\nThese GPUs are simulated.")


def _notes(node: Node) -> Iterator[str]:
    """Yields advice about a node that offers less than it could."""
    if node.supplies and (fix := remedy(node)):
        yield f"Some nodes advertise more than is offered. {fix}"
    if not all(supply.gpu.is_identified for supply in node.supplies):
        label = likely_model_label(node) or "LABEL"
        yield f"Some nodes' model is unknown. If a label names it, set `model_label: {label}` in gpu_config."


def _print_hidden(hidden: Sequence[tuple[Node, str]]) -> None:
    if hidden:
        click.echo("\nHidden GPU nodes:")
    groups: dict[tuple[str, str | None], list[Node]] = {}
    for node, reason in hidden:
        groups.setdefault((reason, None if node.supplies else remedy(node)), []).append(node)
    for (reason, fix), nodes in groups.items():
        if len(nodes) > _MOST_LINES:
            say(f"  Each of {len(nodes):,} nodes {reason}: {listing(node.name for node in nodes)}")
        else:
            for node in nodes:
                gpus = ", ".join(f"{supply.units} {kind_name(supply.gpu)}" for supply in node.supplies)
                say(f"  {node.name} ({gpus}) {reason}" if gpus else f"  {node.name} {reason}")
        if fix:
            say(f"    {fix}")


def _row(offer: Offer) -> tuple[object, ...]:
    gpu = offer.gpu
    mode = " ".join(filter(None, (gpu.mode, gpu.mig_profile, gpu.sharing and f"({gpu.sharing})")))
    memory = gpu.memory_gb and f"{gpu.memory_gb} GB"
    return gpu.model, mode, memory, offer.free, offer.total, offer.max_count, gpu.resource
