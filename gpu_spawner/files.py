"""Reads the files that an admin names: the configuration, manifests and saved kubectl output."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_spawner.config.schema import MAX_VALUES, ConfigError, GpuConfig, Place, describe_place, parse_config
from gpu_spawner.k8s.documents import InputError, decode, key_lines, parse_documents
from gpu_spawner.k8s.tree import get

MAX_CONFIG_MIB = 1
MAX_MANIFESTS_MIB = 32
MAX_DUMP_MIB = 512

Check = Callable[[GpuConfig], None]
"""A check beyond the schema's. It raises a `ConfigError`."""


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds the file's name to any error in reading or parsing it."""
    name = "standard input" if path == "-" else os.fspath(path)
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    except InputError as error:
        raise InputError("\n".join(f"{name}: {line}" for line in str(error).splitlines())) from None


def _read_text(path: str | os.PathLike[str], max_mib: int) -> str:
    limit = max_mib * 2**20
    if path == "-":
        data = sys.stdin.buffer.read(limit + 1)
    else:
        # Only `~/` is expanded, because `expanduser` raises for a name that merely starts with `~`.
        full = Path(path).expanduser() if os.fspath(path).startswith("~/") else Path(path)
        with full.open("rb") as file:
            data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"larger than the limit of {max_mib} MiB")
    return decode(data)


def read_dump(path: str) -> list[Any]:
    """Parses saved kubectl output. The path `-` means standard input."""
    return parse_documents(_read_text(path, MAX_DUMP_MIB))


def read_manifests(path: str) -> str:
    """Returns the text of the manifests for `inject` to edit. The path `-` means standard input."""
    return _read_text(path, MAX_MANIFESTS_MIB)


def line_finder(text: str, under: Place = ()) -> Callable[[Place], int]:
    """Gives the line of a key of the `gpu_config` that is at `under` in the text.

    A key that is missing or comes from an alias gets the line of its parent.
    """
    lines = {tuple(map(str.lower, path)): line for path, line in key_lines(text).items()}

    def line_of(place: Place) -> int:
        path = tuple(str(part).lower() for part in (*under, *place))
        return next((lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in lines), 1)

    return line_of


def read_config_text(path: str | os.PathLike[str]) -> str:
    return _read_text(path, MAX_CONFIG_MIB)


def check_not_empty(text: str) -> None:
    """What a failed `command > file` or a failed pipe leaves must not lift every limit."""
    if not text.strip():
        raise InputError("it is empty: write {} if you want the defaults")


def checked(document: object, check: Check, line_of: Callable[[Place], int]) -> GpuConfig:
    """Parses a file's `gpu_config`, and gives each problem its line."""
    try:
        config = parse_config(document)
        check(config)
    except ConfigError as error:
        raise InputError(
            "\n".join(
                f"line {line_of(place)}: {describe_place(place)}: {problem}"
                for place, problem in error.problems
            )
        ) from None
    return config


def config_in(text: str, check: Check) -> GpuConfig:
    documents = parse_documents(text, MAX_VALUES)
    if len(documents) > 1:
        raise InputError(f"it has {len(documents)} documents, and gpu_config is one")
    document = documents[0] if documents else {}
    if get(document, "config") is not None:
        raise InputError("it looks like the Helm chart's values: give only what is under `config`")
    if get(document, "kind") == "ConfigMap":
        raise InputError("it is a whole ConfigMap: give only what is under `gpu_config.yaml`")
    return checked(document, check, line_finder(text))


def load_config(source: object, check: Check = lambda config: None) -> GpuConfig:
    """Loads `gpu_config` from a dict or a file's path."""
    if source and isinstance(source, str | os.PathLike):
        with blaming(source):
            return config_in(read_config_text(source), check)
    config = parse_config(source or {})
    check(config)
    return config


def overrides_in(config: GpuConfig) -> dict[Place, dict[str, Any]]:
    """The sections that only KubeSpawner can check, by their places."""
    sections: dict[Place, dict[str, Any]] = {("pod", "override"): config.pod.override}
    sections |= {("models", key, "override"): model.override for key, model in config.models.items()}
    return {place: overrides for place, overrides in sections.items() if overrides}
