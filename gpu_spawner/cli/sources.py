"""Finds `gpu_config` where an admin keeps it: in its own file, in the chart's values or in a ConfigMap."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpu_spawner.config.schema import MAX_VALUES, GpuConfig, Place, nearest
from gpu_spawner.files import Check, blaming, check_not_empty, checked, line_finder, read_config_text
from gpu_spawner.k8s.documents import InputError, parse_documents
from gpu_spawner.k8s.tree import get

CHART_KEYS = (
    *("config", "rbac", "dra", "sharingConfigMap", "grafanaDashboard", "prometheusRule"),
    *("name", "enabled", "global"),
)
_CONFIG_MAP_KEY = "gpu_config.yaml"
_WATCH_BY_SCOPE = {"cluster": "cluster", "namespace": "namespace", "none": "namespace"}


@dataclass(frozen=True)
class Source:
    document: dict[Any, Any]
    """What the hub would find in its file."""
    config: GpuConfig
    line_of: Callable[[Place], int]
    is_values: bool = False


def read_source(path: str, check: Check = lambda config: None) -> Source:
    """Reads a file that is meant for a running hub, which refuses an empty one."""
    with blaming(path):
        check_not_empty(text := read_config_text(path))
        return _source_in(text, check)


def read_config(path: str | None, check: Check = lambda config: None) -> GpuConfig:
    """Reads the file of `--config`, if one is given."""
    if not path:
        check(config := GpuConfig())
        return config
    with blaming(path):
        return _source_in(read_config_text(path), check).config


def named_groups(config: GpuConfig) -> set[str]:
    return {
        *(group for rule in config.limits for group in rule.groups or ()),
        *(group for reservation in config.reservations for group in reservation.groups),
        *config.accounts,
        *(config.idle.exempt_groups if config.idle else ()),
        *(config.pod.scheduler.group_queues if config.pod.scheduler else ()),
    }


def _source_in(text: str, check: Check) -> Source:
    documents = parse_documents(text, MAX_VALUES)
    if any(get(each, "kind") for each in documents):
        return _from_config_map(documents, check)
    document = _only(documents)
    if isinstance(document, dict) and not document.keys().isdisjoint(CHART_KEYS):
        return _from_values(document, text, check)
    return _from_own_file(text, check)


def _only(documents: list[Any]) -> Any:
    if len(documents) > 1:
        raise InputError(f"it has {len(documents)} documents, and gpu_config is one")
    return documents[0] if documents else {}


def _from_own_file(text: str, check: Check) -> Source:
    document, line_of = _only(parse_documents(text, MAX_VALUES)), line_finder(text)
    return Source(document, checked(document, check, line_of), line_of)


def _from_config_map(documents: list[Any], check: Check) -> Source:
    texts = [text for each in documents if isinstance(text := get(each, "data", _CONFIG_MAP_KEY), str)]
    if len(texts) != 1:
        raise InputError(f"it has {len(texts)} ConfigMaps with {_CONFIG_MAP_KEY}, and should have one")
    with blaming(_CONFIG_MAP_KEY):
        return _from_own_file(texts[0], check)


def _from_values(values: dict[Any, Any], text: str, check: Check) -> Source:
    """Does what the chart's `_helpers.tpl` does."""
    line_in_file, line_of = line_finder(text), line_finder(text, ("config",))
    for key in (str(key) for key in values if key not in CHART_KEYS):
        hint = f"the nearest one is {nearest(key, CHART_KEYS)}"
        hint = "indent it under `config`" if key.lower() in GpuConfig.model_fields else hint
        raise InputError(f"line {line_in_file((key,))}: {key[:100]} is not one of the chart's values: {hint}")
    document = _in_helms_order({} if values.get("config") is None else values["config"])
    config = checked(document, check, line_of)
    scope, at_scope = get(values, "rbac", "scope") or "cluster", f"line {line_in_file(('rbac', 'scope'))}"
    if not (watch := _WATCH_BY_SCOPE.get(str(scope))):
        raise InputError(f"{at_scope}: rbac.scope should be cluster, namespace or none")
    if "watch" in config.model_fields_set and config.watch != watch:
        raise InputError(f"line {line_of(('watch',))}: leave config.watch out: it follows rbac.scope")
    if scope == "none" and not config.pools:
        raise InputError(f"{at_scope}: with rbac.scope none, no GPU is offered unless config.pools has some")
    return Source(document | {"watch": watch}, config.model_copy(update={"watch": watch}), line_of, True)


def _in_helms_order(tree: Any) -> Any:
    """Helm sorts keys, and the order of `models`, `accounts` and `group_queues` has a meaning."""
    if isinstance(tree, dict):
        return {key: _in_helms_order(tree[key]) for key in sorted(tree, key=_helms_rank)}
    return list(map(_in_helms_order, tree)) if isinstance(tree, list) else tree


def _helms_rank(key: object) -> list[tuple[int, int, str]]:
    """Go's YAML library puts signs before numbers, and numbers, by their values, before letters."""
    return [
        (1, len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (2 * part.isalpha(), 0, part)
        for part in re.findall(r"[0-9]+|.", str(key), re.DOTALL)
    ]
