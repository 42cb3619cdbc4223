"""What has to change for a cluster to be as the `sharing` key says, and no longer as it said before."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_spawner.core import hardware, mig
from gpu_spawner.core.config import ConfigError, Place
from gpu_spawner.core.documents import InputError
from gpu_spawner.core.pods import read_pod
from gpu_spawner.core.sharing.manifests import plugin_config
from gpu_spawner.core.sharing.nodes import PluginNode, assign, check_cards
from gpu_spawner.core.sharing.operator import Installation, PolicySettings, dig, digest, read_embedded
from gpu_spawner.core.sharing.settings import KEY_LABEL, LAYOUT_LABEL, SharingEntry, mig_strategies
from gpu_spawner.core.wording import listing

# What was there before us, for the way back. The first two are on nodes, the others on the ClusterPolicy.
FORMER_KEY = "gpu-spawner/former-plugin-config"
FORMER_LAYOUT = "gpu-spawner/former-mig-config"
FORMER_DEFAULT = "gpu-spawner/former-default"
FORMER_STRATEGY = "gpu-spawner/former-mig-strategy"
LOADED_ANNOTATION = "gpu-spawner/sharing-loaded"
"""On a node: the key that its plugin was started with, and a digest of it. The plugin does not notice an
edit to the ConfigMap, so this is how a restart is still made after Helm's edit, or an interrupted run."""

Edits = Mapping[str, str | None]
"""Of labels or annotations. None removes one."""


@dataclass(frozen=True, slots=True)
class NodeChange:
    name: str
    labels: Mapping[str, tuple[str, str]]
    """Each before and after."""
    annotations: Edits
    needs_restart: bool
    loaded: Edits
    """Written once the plugin has been restarted."""


@dataclass(frozen=True, slots=True)
class Plan:
    data_before: Mapping[str, str]
    data: Mapping[str, str]
    keys_before: frozenset[str]
    keys: frozenset[str]
    """Those of `data` that are ours."""
    settings_before: PolicySettings
    settings: PolicySettings
    policy_annotations: Edits
    nodes: Sequence[NodeChange]
    notes: Sequence[str]

    @property
    def restarts_all(self) -> bool:
        return self.settings != self.settings_before

    @property
    def is_empty(self) -> bool:
        same_map = (self.data, self.keys) == (self.data_before, self.keys_before)
        return same_map and not (self.restarts_all or self.policy_annotations or self.nodes)


@dataclass(frozen=True, slots=True)
class _Setting:
    value: str
    former: str | None
    """What to go back to. None where we have changed nothing."""


def _settle(current: str, wanted: str | None, former: str | None) -> _Setting:
    if wanted is None:
        return _Setting(current if former is None else former, None)
    return _Setting(wanted, current if former is None and current != wanted else former)


def _settle_key(
    current: str, wanted: str | None, former: str | None, ours: Collection[str], data: Collection[str]
) -> _Setting:
    """A label or the default: it goes back to somebody else's key only if that still exists."""
    theirs = (former or "") if current in ours else current
    if wanted:
        return _Setting(wanted, theirs or None)
    return _Setting(theirs if theirs == current or (theirs in data and theirs not in ours) else "", None)


def make_plan(entries: Sequence[SharingEntry], cluster: Installation) -> Plan:
    if problems := list(_layout_problems(entries, cluster)):
        raise ConfigError(problems)
    before, wanted = cluster.settings, {entry.name: plugin_config(entry) for entry in entries}
    # Helm takes a key out of the ConfigMap that it renders, and leaves the labels that name it.
    loaded = {node.annotations.get(LOADED_ANNOTATION, "").partition(":")[0] for node in cluster.nodes}
    ours = cluster.our_keys | set(wanted) | (loaded - {"", *cluster.data})
    data = {key: text for key, text in cluster.data.items() if key not in ours}
    for key, text in wanted.items():
        data[key] = cluster.data[key] if digest(cluster.data.get(key, "")) == digest(text) else text

    remembered = dig(cluster.policy, "metadata.annotations") or {}
    our_default = next((entry.name for entry in entries if entry.is_default), None)
    default = _settle_key(before.default, our_default, remembered.get(FORMER_DEFAULT), ours, data)
    assigned = assign(entries, cluster.nodes)
    keys, layouts = {}, {}
    for node in cluster.nodes:
        name, layout = (entry.name, entry.mig_layout) if (entry := assigned.get(node.name)) else (None, None)
        keys[node.name] = _settle_key(node.key, name, node.annotations.get(FORMER_KEY), ours, data)
        # The MIG manager keeps the slices when its label is merely removed.
        current = node.layout or (mig.NO_LAYOUT if layout not in (None, mig.NO_LAYOUT) else "")
        layouts[node.name] = _settle(current, layout, node.annotations.get(FORMER_LAYOUT))
    planned = [(n, keys[n.name].value or default.value, layouts[n.name].value) for n in cluster.nodes]
    check_cards(entries, planned)

    strategy = _mig_strategy(entries, before.mig_strategy, remembered.get(FORMER_STRATEGY), planned, data)
    # The plugin does not start with an empty ConfigMap.
    config_map = cluster.name if entries else "" if ours and not data else before.config_map
    settings = PolicySettings(config_map, default.value, strategy.value)
    if config_map and settings != before:
        _check_keys_exist(planned, data, cluster.name)

    changes = []
    for node, key, _ in planned:
        stamp = f"{key}:{digest(data[key])}" if key in wanted else None
        change = NodeChange(
            node.name,
            labels={
                label: (node.labels.get(label, ""), setting.value)
                for label, setting in ((KEY_LABEL, keys[node.name]), (LAYOUT_LABEL, layouts[node.name]))
                if node.labels.get(label, "") != setting.value
            },
            annotations=_edits(
                node.annotations,
                {FORMER_KEY: keys[node.name].former, FORMER_LAYOUT: layouts[node.name].former},
            ),
            needs_restart=settings == before and key in wanted and _is_stale(node, key, data[key], cluster),
            loaded=_edits(node.annotations, {LOADED_ANNOTATION: stamp}),
        )
        if change.labels or change.annotations or change.needs_restart or change.loaded:
            changes.append(change)
    return Plan(
        cluster.data,
        data,
        cluster.our_keys,
        frozenset(wanted),
        before,
        settings,
        _edits(remembered, {FORMER_DEFAULT: default.former, FORMER_STRATEGY: strategy.former}),
        changes,
        list(_notes(entries, cluster, planned, data, settings)),
    )


def _edits(current: Mapping[str, str], wanted: Edits) -> Edits:
    return {key: value for key, value in wanted.items() if current.get(key) != value}


def _is_stale(node: PluginNode, key: str, text: str, cluster: Installation) -> bool:
    stamp, stored = f"{key}:{digest(text)}", f"{key}:{digest(cluster.data.get(key, ''))}"
    if key == (node.key or cluster.settings.default):
        return node.annotations.get(LOADED_ANNOTATION, stored) != stamp
    # A new label is noticed at once, but an edit takes a minute to reach the plugin's volume.
    return stored != stamp


def _layout_problems(entries: Sequence[SharingEntry], cluster: Installation) -> Iterator[tuple[Place, str]]:
    known = cluster.layouts
    for index, entry in enumerate(entries):
        place, layout = ("sharing", index, "mig_layout"), entry.mig_layout
        if not layout:
            continue
        if dig(cluster.policy, "spec.migManager.enabled") is False:
            yield place, "the ClusterPolicy has migManager.enabled: false, so nothing would make the slices"
        elif known and layout not in known:
            yield place, f"the MIG manager's ConfigMap has no layout {layout}; it has {listing(known)}"
        elif not known and not mig.is_stock_layout(layout):
            yield (
                place,
                f"the MIG manager has no layout {layout}: use all-balanced, or one such as all-1g.10gb",
            )


def _mig_strategy(
    entries: Sequence[SharingEntry],
    current: str,
    former: str | None,
    planned: Sequence[tuple[PluginNode, str, str]],
    data: Mapping[str, str],
) -> _Setting:
    """One value holds for the whole cluster, so it must suit the nodes that others have partitioned too."""

    def harmed_by(strategy: str) -> Iterator[str]:
        for node, key, layout in planned:
            used = strategy or dig(read_embedded(data.get(key, "")), "flags.migStrategy")
            is_served = used == "mixed" or (used == "single" and mig.only_profile(layout))
            if strategy != current and node.is_partitioned(layout) and not is_served:
                yield node.name

    original, suitable = current if former is None else former, mig_strategies(entries)
    for strategy in (original, current, *suitable):
        if strategy in suitable and not any(harmed_by(strategy)):
            return _Setting(strategy, None if strategy == original else original)
    raise InputError(
        f"these entries cannot work with the ClusterPolicy's mig.strategy ({current or 'not set'}), and any "
        f"other would break the slices of {listing(harmed_by(suitable[0]))}. "
        "Give those nodes an entry with their mig_layout, so that each node can have its own strategy."
    )


def _check_keys_exist(
    planned: Sequence[tuple[PluginNode, str, str]], data: Collection[str], name: str
) -> None:
    if stranded := [f"{node.name} ({key})" for node, key, _ in planned if key and key not in data]:
        raise InputError(
            f"the plugin would not start on {listing(stranded)}: the ConfigMap {name} has no such key. "
            f"Add it, or remove the label {KEY_LABEL} or the ClusterPolicy's default that names it."
        )


def _notes(
    entries: Sequence[SharingEntry],
    cluster: Installation,
    planned: Sequence[tuple[PluginNode, str, str]],
    data: Mapping[str, str],
    settings: PolicySettings,
) -> Iterator[str]:
    in_use = {key for _, key, _ in planned}
    for entry in entries:
        if entry.name not in in_use:
            yield f"No node is selected by {entry.name} now. Run this again when there is one."
        if (
            entry.name not in cluster.our_keys
            and cluster.data.get(entry.name, data[entry.name]) != data[entry.name]
        ):
            yield f"The key {entry.name} was written by someone else, and the entry of that name replaces it."
    sliced = [
        node.name for node, _, layout in planned if node.is_partitioned(layout) and layout == node.layout
    ]
    if sliced and settings.mig_strategy != cluster.settings.mig_strategy:
        yield f"The new mig.strategy may change the resource names of the slices on {listing(sliced)}."
    former = (dig(cluster.policy, "metadata.annotations") or {}).get(FORMER_STRATEGY, settings.mig_strategy)
    if former != settings.mig_strategy and former in mig_strategies(entries):
        yield f"mig.strategy is not put back to {former or 'unset'}: that would break other nodes' slices."
    if settings != cluster.settings and dig(cluster.policy, "spec.daemonsets.updateStrategy") == "OnDelete":
        yield "updateStrategy is OnDelete, so delete the plugin's and feature discovery's pods afterwards."


def holders(plan: Plan, cluster: Installation, site_resources: Collection[str]) -> list[tuple[str, str]]:
    """Each pod that holds a GPU on a node that the plan would disturb, after the name of its node."""
    disturbed = {node.name for node in plan.nodes if node.labels or node.needs_restart}
    if plan.restarts_all:
        disturbed = {node.name for node in cluster.nodes}
    return sorted(
        (pod.node, "{namespace}/{name}".format_map(manifest["metadata"]))
        for manifest in cluster.pods
        if (pod := read_pod(manifest))
        and pod.node in disturbed
        and any(
            hardware.is_gpu_resource(name, site_resources) or hardware.may_be_gpu_resource(name)
            for name in pod.requests
        )
    )
