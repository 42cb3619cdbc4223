"""Which `sharing` entry is for which node of a live cluster, and whether its cards can do that."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core import hardware, mig
from gpu_spawner.core.config import ConfigError, Place
from gpu_spawner.core.discovery import discover
from gpu_spawner.core.names import select_models
from gpu_spawner.core.nodes import GPU_PRESENT_LABEL, read_node
from gpu_spawner.core.sharing.manifests import PRODUCT_LABEL
from gpu_spawner.core.sharing.settings import KEY_LABEL, LAYOUT_LABEL, WHOLE_CARD, SharingEntry, card_problems
from gpu_spawner.core.wording import listing


@dataclass(frozen=True, slots=True)
class PluginNode:
    """A node on which NVIDIA's device plugin runs."""

    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    model: str
    """Empty if no label tells."""
    has_slices: bool

    @property
    def key(self) -> str:
        return self.labels.get(KEY_LABEL, "")

    @property
    def layout(self) -> str:
        return self.labels.get(LAYOUT_LABEL, "")

    def is_partitioned(self, layout: str) -> bool:
        """Once it has this layout. Slices can also have been made by hand, with no label."""
        return layout not in ("", mig.NO_LAYOUT) or (layout == self.layout and self.has_slices)

    def has(self, selector: Mapping[str, str]) -> bool:
        """Sharing adds to the product's label, which must not end the match."""
        product = self.labels.get(PRODUCT_LABEL, "")
        plain = (PRODUCT_LABEL, re.sub(r"(-MIG-.+|-SHARED)$", "", product))
        return all(pair == plain or pair in self.labels.items() for pair in selector.items())


def plugin_nodes(manifests: Iterable[Mapping[str, Any]]) -> list[PluginNode]:
    nodes = []
    for manifest in manifests:
        metadata = manifest["metadata"]
        labels = metadata.get("labels") or {}
        gpus = [each.gpu for each in read_node(manifest, {}).supplies]
        is_labelled = (
            labels.get(GPU_PRESENT_LABEL) == "true" or PRODUCT_LABEL in labels or KEY_LABEL in labels
        )
        if is_labelled or any(hardware.vendor_of(gpu.resource) == "NVIDIA" for gpu in gpus):
            # From the labels alone, since a node advertises nothing while its plugin restarts.
            model = next(discover(labels, {WHOLE_CARD: 1}, {})).gpu.model
            nodes.append(
                PluginNode(
                    metadata["name"],
                    labels,
                    metadata.get("annotations") or {},
                    "" if model == "NVIDIA-GPU" else model,
                    has_slices=any(gpu.mig_profile for gpu in gpus),
                )
            )
    return nodes


def assign(entries: Sequence[SharingEntry], nodes: Sequence[PluginNode]) -> dict[str, SharingEntry]:
    """The entry of each node that one selects. The default selects none."""
    all_models = {node.model for node in nodes}
    assigned: dict[str, SharingEntry] = {}
    problems: list[tuple[Place, str, str]] = []
    for index, entry in enumerate(entries):
        models = select_models(entry.model, all_models) if entry.model else all_models
        for node in nodes:
            # Feature discovery takes its labels away while it restarts.
            has_model = node.model in models or (not node.model and node.key == entry.name)
            if entry.is_default or not has_model or not node.has(entry.node_selector):
                continue
            if (first := assigned.setdefault(node.name, entry)) is not entry:
                problem = f"{first.name} is for the same nodes: narrow one of them by model or node_selector"
                problems.append((("sharing", index), problem, node.name))
    _refuse(problems)
    return assigned


def check_cards(entries: Sequence[SharingEntry], planned: Iterable[tuple[PluginNode, str, str]]) -> None:
    """Each node comes with the key and the layout that it is to have."""
    places = {entry.name: index for index, entry in enumerate(entries)}
    problems: list[tuple[Place, str, str]] = []
    for node, key, layout in planned:
        if key not in places:
            continue
        entry = entries[places[key]]
        has_mig = {"true": True, "false": False}.get(node.labels.get("nvidia.com/mig.capable", ""))
        found = list(card_problems(entry, node.model, has_mig, _capability(node.labels)))
        if entry.strategy == "mps" and node.is_partitioned(layout):
            found.append(
                (("strategy",), f"MPS does not work on MIG slices: set mig_layout to {mig.NO_LAYOUT}")
            )
        problems += [(("sharing", places[key], *place), problem, node.name) for place, problem in found]
    _refuse(problems)


def _capability(labels: Mapping[str, str]) -> tuple[int, int] | None:
    major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}", "") for part in ("major", "minor"))
    return (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else None


def _refuse(problems: Iterable[tuple[Place, str, str]]) -> None:
    nodes: dict[tuple[Place, str], list[str]] = {}
    for place, problem, node in problems:
        nodes.setdefault((place, problem), []).append(node)
    if nodes:
        raise ConfigError([(place, f"on {listing(names)}, {text}") for (place, text), names in nodes.items()])
