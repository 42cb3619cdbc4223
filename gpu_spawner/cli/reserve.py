"""`gpu-spawner reserve`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from gpu_spawner.cli.options import (
    cluster_options,
    config_option,
    plain_errors,
    print_table,
    site_options,
    site_pod,
)
from gpu_spawner.core import hardware
from gpu_spawner.core.config import ConfigError, GpuConfig, parse_config
from gpu_spawner.core.discovery import MODES, Mode
from gpu_spawner.core.dumps import read_snapshot
from gpu_spawner.core.pods import Demand, read_demand
from gpu_spawner.core.policy import RESERVATION_LABEL, Reservation
from gpu_spawner.core.request import quote
from gpu_spawner.core.reserving import (
    Candidate,
    choose,
    find_candidates,
    releasing_patch,
    reserving_patch,
    taints_of,
)
from gpu_spawner.core.wording import gpus, kind_name, listing
from gpu_spawner.files import load_config

if TYPE_CHECKING:
    from gpu_spawner.kube.client import Cluster

Object = Mapping[str, Any]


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
    from gpu_spawner.kube.client import Cluster  # the Kubernetes client takes a second to load

    with plain_errors():
        config = load_config(config_file)
        if name and not as_list and not any(each.name == name for each in config.reservations):
            if config_file and not release:
                raise click.ClickException(f"{config_file} has no reservation named {quote(name)}")
            config = _with_reservation(name, config)
        cluster = Cluster(kubeconfig, context)
        if name and release:
            _release(name, cluster, config, dry_run)
        elif name and model and count:
            reservation = next(each for each in config.reservations if each.name == name)
            nodes = _propose(reservation, model, count, mode, cluster, site_pod(**site), config)
            if not config_file:
                needed = f"reservations: [{{name: {name}, groups: [...]}}]"
                click.echo(
                    f"Nobody is offered these nodes unless the hub's gpu_config has {needed}.", err=True
                )
            _taint(reservation, nodes, cluster, dry_run, yes)
        else:
            _list(name, cluster, config)


def _with_reservation(name: str, config: GpuConfig) -> GpuConfig:
    try:
        added = parse_config({"reservations": [{"name": name, "groups": []}]}).reservations
    except ConfigError as error:
        raise click.BadParameter(error.problems[0][1], param_hint="NAME") from None
    return config.model_copy(update={"reservations": [*config.reservations, *added]})


def _propose(
    reservation: Reservation,
    model: str,
    count: int,
    mode: Mode,
    cluster: "Cluster",
    site: Demand,
    config: GpuConfig,
) -> list[str]:
    """Prints the plan, and returns the nodes that are yet to be tainted."""
    taint = reservation.toleration.as_taint()
    if taint.effect == "NoExecute":
        raise click.ClickException(f"the taint {taint} would evict running pods: use NoSchedule")
    objects, is_counted = _read_cluster(cluster)
    candidates = find_candidates(reservation, model, mode, read_snapshot(objects, config), site, config)
    if (chosen := choose(candidates, count)) is None:
        raise click.ClickException(_why_not(candidates, model, count, mode))
    total, free = sum(each.gpus for each in chosen), sum(each.free for each in chosen)
    of_which = f", of which {free} are free now" if is_counted else ""
    click.echo(f"{gpus(count, model)} can be had. These nodes have {total}{of_which}:\n")
    rows = (
        (c.node.name, c.model, c.gpus, c.free if is_counted else None, "already" if c.is_reserved else "new")
        for c in chosen
    )
    print_table(("NODE", "MODEL", "GPUS", "FREE", "RESERVED"), rows)

    names = {each.node.name for each in chosen}
    pods = [pod for kind, pod in objects if kind == "pod" and pod["spec"].get("nodeName") in names]
    daemons = [pod for pod in pods if _is_daemon(pod)]
    if others := [pod for pod in pods if not _is_daemon(pod)]:
        click.echo("\nRunning on them, and staying until they end:\n")
        print_table(("NODE", "POD", "USER", "GPUS"), (_pod_row(pod, config) for pod in others))
    else:
        click.echo("\nNobody is running on them.")
    if intolerant := [
        p for p in daemons if not any(t.tolerates(taint) for t in read_demand(p["spec"]).tolerations)
    ]:
        owners = listing(pod["metadata"]["ownerReferences"][0]["name"] for pod in intolerant)
        click.echo(
            f"These DaemonSets do not tolerate {taint}, and could not replace a pod there: {owners}.",
            err=True,
        )
    return [c.node.name for c in chosen if not c.is_reserved or RESERVATION_LABEL not in c.node.labels]


def _read_cluster(cluster: "Cluster") -> tuple[list[tuple[str, dict[str, Any]]], bool]:
    """Also whether all that holds a GPU could be read."""
    from gpu_spawner.kube.client import Forbidden

    objects = list(cluster.objects(with_pods=True))
    try:
        return [*objects, *cluster.claims(objects)], True
    except Forbidden as error:
        click.echo(f"Free counts are unknown: {error}", err=True)
        return objects, False


def _why_not(candidates: Sequence[Candidate], model: str, count: int, mode: Mode) -> str:
    if not candidates:
        return f"no node has a GPU that matches {quote(model)} in mode {mode}: see `gpu-spawner inventory`"
    most = sum(each.gpus for each in candidates if not each.obstacle)
    obstacles = "".join(f"\n  {each.node.name} {each.obstacle}" for each in candidates if each.obstacle)
    return f"{gpus(count, model)} cannot be had: the nodes that can be reserved have {most}.{obstacles}"


def _is_daemon(pod: Object) -> bool:
    return any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences") or ())


def _pod_row(pod: Object, config: GpuConfig) -> tuple[object, ...]:
    metadata = pod["metadata"]
    user = (metadata.get("annotations") or {}).get("hub.jupyter.org/username", "")
    held = hardware.count_gpus(read_demand(pod["spec"]).requests, config.resources)
    return pod["spec"]["nodeName"], f"{metadata['namespace']}/{metadata['name']}", user, held


def _taint(
    reservation: Reservation, nodes: Sequence[str], cluster: "Cluster", dry_run: bool, yes: bool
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


def _members(name: str, nodes: Iterable[Object], config: GpuConfig) -> list[Object]:
    def is_member(node: Object) -> bool:
        is_labelled = (node["metadata"].get("labels") or {}).get(RESERVATION_LABEL) == name
        return is_labelled or bool(taints_of(name, node, config))

    return list(filter(is_member, nodes))


def _release(name: str, cluster: "Cluster", config: GpuConfig, dry_run: bool) -> None:
    nodes = [node["metadata"]["name"] for node in _members(name, cluster.nodes(), config)]
    for node in nodes:
        if not dry_run:
            cluster.edit_node(node, partial(releasing_patch, name, config))
        click.echo(f"{'Would release' if dry_run else 'Released'} {node}.")
    if not nodes:
        click.echo(f"No node is reserved for {name}.", err=True)


def _list(only: str | None, cluster: "Cluster", config: GpuConfig) -> None:
    objects = list(cluster.objects(with_pods=False))
    nodes = [item for kind, item in objects if kind == "node"]
    supplies = {node.name: node.supplies for node in read_snapshot(objects, config).nodes or ()}
    labelled = {(node["metadata"].get("labels") or {}).get(RESERVATION_LABEL) for node in nodes}
    groups = {each.name: ", ".join(each.groups) for each in config.reservations}
    rows = []
    for name in [only] if only else sorted({*filter(None, labelled), *groups}):
        for node in _members(name, nodes, config):
            has = ", ".join(f"{s.units} {kind_name(s.gpu)}" for s in supplies[node["metadata"]["name"]])
            taints = ", ".join(
                f"{t['key']}={t.get('value', '')}:{t['effect']}" for t in taints_of(name, node, config)
            )
            rows.append((name, node["metadata"]["name"], has, taints or "missing", groups.get(name)))
    if rows:
        print_table(("RESERVATION", "NODE", "GPUS", "TAINT", "GROUPS"), rows)
    else:
        click.echo("No node is reserved.")
