"""Values deep in a manifest, by their path."""

from typing import Any

Path = tuple[str, ...]


def get(tree: Any, *path: str) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def put(tree: dict[str, Any], path: Path, value: Any) -> None:
    """In place. An empty value removes the one that is there, and the parents that it leaves empty."""
    if (get(tree, *path) or None) == (value or None):
        return
    key, rest = path[0], path[1:]
    if rest:
        child = tree.get(key) or {}
        put(child, rest, value)
        value = child
    if value:
        tree[key] = value
    else:
        del tree[key]


def unshared(tree: Any) -> Any:
    """A copy in which no part occurs twice. `deepcopy` would keep two YAML aliases one object."""
    if isinstance(tree, dict):
        return {key: unshared(value) for key, value in tree.items()}
    return [unshared(item) for item in tree] if isinstance(tree, list) else tree
