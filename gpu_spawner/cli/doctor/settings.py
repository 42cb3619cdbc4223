"""Checks that what `gpu_config` names is in the cluster."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from gpu_spawner.admission.wording import kind_name, listing
from gpu_spawner.cli.doctor.findings import Finding, Severity
from gpu_spawner.cli.doctor.survey import Survey, known
from gpu_spawner.cli.gpu_operator.nodes import PluginNode, assign
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pools import planned_nodes
from gpu_spawner.config.policy import Pool
from gpu_spawner.config.schema import GpuConfig, Place, describe_place
from gpu_spawner.gpus.discovery import Supply
from gpu_spawner.gpus.names import select_models


def wanted_runtime_classes(config: GpuConfig) -> set[str]:
    extras = [override.get("extra_pod_config") for override in config.overrides(config.models)]
    keys = ("runtimeClassName", "runtime_class_name")
    names = [extra.get(key) for extra in extras if isinstance(extra, dict) for key in keys]
    return {str(name) for name in ([config.pod.runtime_class] if config.pod.runtime_class else names) if name}


def runtime_class(survey: Survey) -> Iterator[Finding]:
    for name in sorted(wanted_runtime_classes(survey.config)):
        if name not in (present := known(survey.runtime_classes)):
            others = f"Name one that exists ({listing(sorted(present), 'or')})" if present else "Create it"
            yield Finding(
                "error",
                f"The RuntimeClass {name} does not exist, so Kubernetes rejects GPU pods.",
                f"{others}, or take it out of gpu_config: where the default runtime provides GPUs, "
                "none is needed.",
            )


def unmatched(survey: Survey) -> Iterator[Finding]:
    if not survey.has_config:
        return
    config, running = survey.config, survey.gpu_nodes
    # One machine of each pool is included, even if the pool is at its maximum.
    boundless = (pool.model_copy(update={"max_nodes": None}) for pool in config.pools)
    nodes = running + [next(planned_nodes(pool, 0, running)) for pool in boundless]
    yield from _models(config, nodes)
    yield from _taints(config, nodes, running)
    yield from _selected_nodes(config, nodes, running)
    yield from _pools(config, running)
    yield from _sharing(config, [host.for_sharing for host in known(survey.hosts) if host.for_sharing])
    if (label := config.model_label) and running and not any(label in node.labels for node in running):
        fix = "Compare it with `kubectl get nodes --show-labels`."
        yield _finding(("model_label",), f"no GPU node has the label {label}", fix)
    advertised = {name.removesuffix(".shared") for node in nodes for name in node.allocatable}
    for name in config.resources:
        if name.removesuffix(".shared") not in advertised:
            fix = "Compare it with Allocatable in `kubectl describe node NODE`."
            yield _finding(("resources", name), "no GPU node advertises this resource", fix)


def _finding(place: Place, problem: str, fix: str, severity: Severity = "warning") -> Finding:
    return Finding(severity, f"{describe_place(place)}: {problem}.", fix)


def _unknown_model(place: Place, name: str, models: Collection[str]) -> Iterator[Finding]:
    if not select_models(name, models):
        fix = f"The models here are {listing(sorted(models))}. " if models else ""
        fix += "Correct it, remove it, or describe nodes that scale from zero in `pools`."
        yield _finding(place, f"{name!r} matches no GPU", fix)


def _models(config: GpuConfig, nodes: Sequence[Node]) -> Iterator[Finding]:
    kinds = {supply.gpu for node in nodes for supply in node.supplies}
    models, modes = {gpu.model for gpu in kinds}, sorted({gpu.mode for gpu in kinds})
    for name in config.models:
        yield from _unknown_model(("models",), name, models)
    for index, rule in enumerate(config.limits):
        for name in rule.models or ():
            if name.lower() != "any":
                yield from _unknown_model(("limits", index, "models"), name, models)
        if rule.modes and modes and set(rule.modes).isdisjoint(modes):
            yield _finding(
                ("limits", index, "modes"),
                f"no GPU is offered as {listing(rule.modes, 'or')}, so the rule's users can have none",
                f"Allow {listing(modes, 'or')}, or divide some cards with `gpu-spawner sharing`.",
            )


def _taints(config: GpuConfig, nodes: Sequence[Node], running: Sequence[Node]) -> Iterator[Finding]:
    taints = {taint for node in nodes for taint in node.taints}
    found = f"GPU nodes have {listing(sorted(map(str, taints)))}." if taints else "GPU nodes have no taints."
    may_come = any(
        not pool.taints and not any(pool.has(node.labels) for node in running) for pool in config.pools
    )
    for index, (text, toleration) in enumerate(zip(config.tolerate, config.tolerations, strict=True)):
        if not any(map(toleration.tolerates, taints)):
            fix = f"{found} Correct it or remove it. If it is a pool's, list it in that pool's `taints`."
            problem = f"no GPU node has the taint {text}"
            yield _finding(("tolerate", index), problem, fix, "note" if may_come else "warning")
    for index, reservation in enumerate(config.reservations):
        if not (reservation.node_selector or any(map(reservation.toleration.tolerates, taints))):
            yield _finding(
                ("reservations", index),
                f"no node is reserved for {reservation.name} now",
                f"When it is needed, run `gpu-spawner reserve {reservation.name} --model MODEL --gpus N`.",
                "note",
            )


def _selected_nodes(config: GpuConfig, nodes: Sequence[Node], running: Sequence[Node]) -> Iterator[Finding]:
    """Checks the reservations that have a `node_selector`."""
    for index, reservation in enumerate(config.reservations):
        place, selector = ("reservations", index, "node_selector"), reservation.node_selector
        if selector and not any(reservation.selects(node.labels) for node in nodes):
            problem = f"it matches no GPU node, so nothing is reserved for {reservation.name}"
            yield _finding(place, problem, _labelling(selector, nodes))
        for number, pool in enumerate(config.pools):
            selected = {reservation.selects(node.labels) for node in running if pool.has(node.labels)}
            if selected == {True} and not reservation.selects(pool.node_selector):
                yield _finding(
                    ("pools", number),
                    f"its nodes are reserved for {reservation.name}, but its new machines are offered to all",
                    f"Add the labels of {describe_place(place)} to the pool's `node_selector`.",
                )
    for node in running:
        if len(owners := config.reservations_on(node.labels, node.taints)) > 1:
            yield Finding(
                "warning",
                f"Nodes are reserved for {listing(each.name for each in owners)} at once, so only a member "
                "of each is offered them.",
                "Put each node in one reservation. To share nodes, list both groups in one.",
                (node.name,),
            )


def _labelling(selector: Mapping[str, str], nodes: Sequence[Node]) -> str:
    seen = sorted({f"{key}={node.labels[key]}" for node in nodes for key in selector if key in node.labels})
    found = f"GPU nodes have {listing(seen)}." if seen else f"No GPU node has {listing(selector, 'or')}."
    labels = " ".join(f"{key}={value}" for key, value in selector.items())
    return f"{found} Correct it, or run `kubectl label node NODE {labels}`."


def _sharing(config: GpuConfig, nodes: Sequence[PluginNode]) -> Iterator[Finding]:
    models = listing(sorted(node.model for node in nodes if node.model))
    for index, entry in enumerate(config.sharing):
        is_for_pool = any(
            (select_models(entry.model, [pool.model]) if entry.model else True)
            and entry.node_selector.items() <= pool.node_selector.items()
            for pool in config.pools
        )
        if not (entry.is_default or is_for_pool or assign([entry], nodes)):
            fix = "Correct its `model` or `node_selector`, or remove it."
            fix += f" NVIDIA's nodes here have {models}." if models else ""
            yield _finding(("sharing", index), f"it is for no node, so {entry.name} divides nothing", fix)


def _bears_out(supply: Supply, pool: Pool) -> bool:
    gpu = supply.gpu
    may_be_its_model = bool(select_models(pool.model, [gpu.model])) or not gpu.is_identified
    is_its_kind = (gpu.resource, gpu.mode) == (pool.resource, pool.access)
    return may_be_its_model and is_its_kind and supply.units >= pool.per_node


def _pools(config: GpuConfig, running: Sequence[Node]) -> Iterator[Finding]:
    for index, pool in enumerate(config.pools):
        supplies = [supply for node in running if pool.has(node.labels) for supply in node.supplies]
        if supplies and not any(_bears_out(supply, pool) for supply in supplies):
            has = listing(f"{s.units} {kind_name(s.gpu)} as {s.gpu.resource}" for s in supplies)
            yield _finding(
                ("pools", index),
                f"it promises {pool.per_node} {pool.access} {pool.model} as {pool.resource}, "
                f"but its running nodes have {has}",
                "Correct the pool, or narrow its `node_selector`.",
            )
