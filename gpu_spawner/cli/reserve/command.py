"""`gpu-spawner reserve`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from gpu_spawner.admission.request import quote
from gpu_spawner.admission.wording import gpus, kind_name, listing
from gpu_spawner.cli.options import (
    check_standard_input,
    cluster_options,
    config_option,
    load_with_reservation,
    plain_errors,
    print_table,
    site_options,
    site_pod,
)
from gpu_spawner.cli.reserve.plan import (
    Candidate,
    choose,
    find_candidates,
    releasing_patch,
    reservations_on,
    reserving_patch,
)
from gpu_spawner.cli.snapshots import read_live
from gpu_spawner.cli.sources import read_config
from gpu_spawner.cluster.dumps import read_snapshot
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.servers import PodSummary, summarize_pod
from gpu_spawner.config.policy import RESERVATION_LABEL, Reservation
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import MODES, Mode
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.k8s.taints import Taint
from gpu_spawner.k8s.tree import texts_at
from gpu_spawner.kube.client import Cluster


@click.command()
@click.argument("name", required=False)
@click.option("--model", metavar="MODEL", help="Matched as gpu_model is, such as A100.")
@click.option("--gpus", "count", type=click.IntRange(1, 100_000), metavar="N", help="At least this many.")
@click.option(
    "--mode", type=click.Choice(MODES, case_sensitive=False), default="exclusive", show_default=True
)
@click.option("--release", is_flag=True, help="Give the reservation's nodes back.")
@click.option("--list", "as_list", is_flag=True, help="Show the nodes that are reserved.")
@click.option("--dry-run", is_flag=True, help="Show what would be done, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@config_option
@cluster_options
@site_options
def reserve(
    name: str | None,
    model: str | None,
    count: int | None,
    mode: Mode,
    release: bool,
    as_list: bool,
    dry_run: bool,
    yes: bool,
    config_file: str | None,
    kubeconfig: str | None,
    context: str | None,
    **site: Any,
) -> None:
    """Taint whole nodes for the reservation NAME, so that only its groups are offered them.

    Nothing is evicted. The taint is the one in --config, or else reserved=NAME:NoSchedule.
    """
    if [release, as_list, bool(model or count)].count(True) != 1 or bool(model) != bool(count):
        raise click.UsageError("give --model and --gpus, or --release, or --list")
    if not name and not as_list:
        raise click.UsageError("give the reservation's NAME")
    with plain_errors():
        if name and release:
            _release(name, Cluster(kubeconfig, context), read_config(config_file), dry_run)
        elif model and count:
            check_standard_input(config_file, will_ask=not (dry_run or yes))
            config, reservation = load_with_reservation(config_file, name)
            assert reservation, "it has a name"
            if reservation.node_selector:
                raise InputError(_by_labels(reservation))
            cluster = Cluster(kubeconfig, context)
            nodes = _propose(reservation, model, count, mode, cluster, site_pod(**site), config)
            if not config_file:
                needed = f"reservations: [{{name: {name}, groups: [...]}}]"
                click.echo(
                    f"Nobody is offered these nodes unless the hub's gpu_config has {needed}.", err=True
                )
            _taint(reservation, nodes, cluster, dry_run, yes)
        else:
            _list(name, Cluster(kubeconfig, context), read_config(config_file))


def _by_labels(reservation: Reservation) -> str:
    labels = " ".join(f"{key}={value}" for key, value in (reservation.node_selector or {}).items())
    return (
        f"The reservation {reservation.name} has a node_selector, so its nodes are those with {labels}, and "
        "they need no taint. To change which they are, edit gpu_config or use `kubectl label node`."
    )


def _propose(
    reservation: Reservation,
    model: str,
    count: int,
    mode: Mode,
    cluster: Cluster,
    site: Demand,
    config: GpuConfig,
) -> list[str]:
    """Prints the plan, and returns the nodes that are yet to be tainted."""
    taint = reservation.toleration.as_taint()
    if taint.effect == "NoExecute":
        raise InputError(f"the taint {taint} would evict running pods: use NoSchedule")
    pods = list(cluster.pods())
    snapshot = read_live(cluster, pods, config)
    candidates = find_candidates(reservation, model, mode, snapshot, site, config)
    if (chosen := choose(candidates, count)) is None:
        raise InputError(_why_not(candidates, model, count, mode))

    is_counted = snapshot.coverage == "all"
    total, free = sum(each.gpus for each in chosen), sum(each.free for each in chosen)
    of_which = f", of which {free} are free now" if is_counted else ""
    click.echo(f"{gpus(count, model)} can be had. These nodes have {total}{of_which}:\n")
    rows = (
        (c.node.name, c.model, c.gpus, c.free if is_counted else None, "already" if c.is_reserved else "new")
        for c in chosen
    )
    print_table(("NODE", "MODEL", "GPUS", "FREE", "RESERVED"), rows)
    names = {each.node.name for each in chosen}
    _print_pods([pod for pod in map(summarize_pod, pods) if pod.node in names], taint, config)
    return [c.node.name for c in chosen if not c.is_reserved or RESERVATION_LABEL not in c.node.labels]


def _print_pods(pods: Sequence[PodSummary], taint: Taint, config: GpuConfig) -> None:
    if others := [pod for pod in pods if "DaemonSet" not in pod.owners]:
        click.echo("\nRunning on them, and staying until they end:\n")
        rows = ((pod.node, pod.title, pod.user, pod.count_gpus(config.resources)) for pod in others)
        print_table(("NODE", "POD", "USER", "GPUS"), rows)
    else:
        click.echo("\nNobody is running on them.")
    if shut_out := [pod for pod in pods if "DaemonSet" in pod.owners and not pod.tolerates(taint)]:
        names = listing(pod.owners["DaemonSet"] for pod in shut_out)
        click.echo(
            f"These DaemonSets do not tolerate {taint}, and could not replace a pod there: {names}.", err=True
        )


def _why_not(candidates: Sequence[Candidate], model: str, count: int, mode: Mode) -> str:
    if not candidates:
        return f"no node has a GPU that matches {quote(model)} in mode {mode}: see `gpu-spawner inventory`"
    most = sum(each.gpus for each in candidates if not each.obstacle)
    obstacles = "".join(f"\n  {each.node.name} {each.obstacle}" for each in candidates if each.obstacle)
    return f"{gpus(count, model)} cannot be had: the nodes that can be reserved have {most}.{obstacles}"


def _taint(
    reservation: Reservation, nodes: Sequence[str], cluster: Cluster, dry_run: bool, yes: bool
) -> None:
    if not nodes:
        click.echo("They are reserved already.", err=True)
        return
    action = f"taint {listing(nodes)} with {reservation.toleration.as_taint()}"
    if dry_run:
        click.echo(f"Would {action}. Nothing was changed.", err=True)
        return
    if not yes:
        click.confirm(f"\n{action[0].upper()}{action[1:]}?", abort=True, err=True)
    for node in nodes:
        cluster.edit_node(node, partial(reserving_patch, reservation))
        click.echo(f"Reserved {node}.")
    click.echo(f"To undo it: gpu-spawner reserve {reservation.name} --release", err=True)


def _release(name: str, cluster: Cluster, config: GpuConfig, dry_run: bool) -> None:
    nodes = [node["metadata"]["name"] for node in cluster.nodes() if name in reservations_on(node, config)]
    for node in nodes:
        if not dry_run:
            cluster.edit_node(node, partial(releasing_patch, name, config))
        click.echo(f"{'Would release' if dry_run else 'Released'} {node}.")
    reservation = next((each for each in config.reservations if each.name == name), None)
    if reservation and reservation.node_selector:
        if not nodes:
            raise InputError(f"Nothing was released. {_by_labels(reservation)}")
        click.echo(_by_labels(reservation), err=True)
    elif not nodes:
        click.echo(f"No node is reserved for {name}.", err=True)


def _list(only: str | None, cluster: Cluster, config: GpuConfig) -> None:
    objects = list(cluster.fleet())
    nodes = [item for kind, item in objects if kind == "node"]
    supplies = {node.name: node.supplies for node in read_snapshot(objects, config).nodes or ()}
    groups = {each.name: ", ".join(each.groups) + " (lends)" * each.lend for each in config.reservations}
    rows: list[tuple[str | None, ...]] = []
    for node in nodes:
        node_name = node["metadata"]["name"]
        has = ", ".join(f"{supply.units} {kind_name(supply.gpu)}" for supply in supplies[node_name])
        labels = texts_at(node, "metadata", "labels")
        marks = {each.name: "not needed" for each in config.reservations if each.selects(labels)}
        for name, taints in reservations_on(node, config).items():
            marks[name] = ", ".join(map(str, taints)) or marks.get(name, "missing")
        names = (name for name in marks if not only or name == only)
        rows += [(name, node_name, has, marks[name], groups.get(name)) for name in names]
    if rows:
        print_table(("RESERVATION", "NODE", "GPUS", "TAINT", "GROUPS"), sorted(rows))
    else:
        click.echo(f"No node is reserved for {only}." if only else "No node is reserved.")
    if not groups:
        click.echo(
            "For a reservation with a node_selector, or a taint other than reserved=NAME:NoSchedule that you "
            "set with kubectl, give --config.",
            err=True,
        )
