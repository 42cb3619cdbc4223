"""A request, from the `gpu_*` keys of a form, a link, a REST body or saved options."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.config import nearest
from gpu_spawner.core.discovery import MODES, Mode

MAX_TEXT = 200
MAX_NUMBER = 10_000


class MalformedRequest(ValueError):
    """The message names the key at fault, and is for the user."""


@dataclass(frozen=True, slots=True)
class Request:
    count: int = 0
    model: str | None = None
    mode: Mode | None = None
    mig_profile: str | None = None
    min_memory_gb: float | None = None
    wait: bool = False

    def to_options(self) -> dict[str, Any]:
        """As saved. "No GPU" is saved too, so that an earlier choice cannot be replayed."""
        if not self.count:
            return {"gpu_count": 0}
        return {key: value for key in _READERS if (value := getattr(self, key.removeprefix("gpu_")))}


def is_request_key(key: object) -> bool:
    return isinstance(key, str) and key.strip().lower().startswith("gpu_")


def quote(value: object) -> str:
    """A user's value, short and on one line."""
    text = repr(value[:41] if isinstance(value, str) else value)
    return text if len(text) <= 42 else f"{text[:38]}..."


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise MalformedRequest(f"{key} must be text, not {_show(value)}.")
    return value


def _number(key: str, value: object, kind: str = "a number") -> float:
    if isinstance(value, str) and re.fullmatch(r"\+?[0-9]+(\.[0-9]*)?", value):
        number = float(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    else:
        number = -1
    if not 0 <= number <= MAX_NUMBER:
        raise MalformedRequest(f"{key} must be {kind} from 0 to {MAX_NUMBER}, not {_show(value)}.")
    return int(number) if number == int(number) else number


def _count(key: str, value: object) -> int:
    number = _number(key, value, "a whole number")
    if not isinstance(number, int):
        raise MalformedRequest(f"{key} must be a whole number, not {_show(value)}.")
    return number


def _mode(key: str, value: object) -> str:
    mode = _text(key, value).lower()
    if mode not in MODES:
        raise MalformedRequest(f"{key} must be exclusive, shared or mig, not {_show(value)}.")
    return mode


def _profile(key: str, value: object) -> str:
    return _text(key, value).lower().replace("+", ".")  # Kubernetes spells 1g.10gb+me with a dot


def _flag(key: str, value: object) -> bool:
    word = str(value).lower() if isinstance(value, str | int) else ""
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise MalformedRequest(f"{key} must be true or false, not {_show(value)}.")
    return word in ("true", "yes", "on", "1")


def _show(value: object) -> str:
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else quote(value)


_READERS: dict[str, Callable[[str, object], Any]] = {
    "gpu_count": _count,
    "gpu_model": _text,
    "gpu_mode": _mode,
    "gpu_mig_profile": _profile,
    "gpu_min_memory_gb": lambda key, value: _number(key, value) or None,
    "gpu_wait": _flag,
}
REQUEST_KEYS = frozenset(_READERS)


def parse_request(options: Mapping[str, object]) -> Request:
    """Keys that do not start with `gpu_` are the site's, and are passed over."""
    values: dict[str, Any] = {}
    for key, value in options.items():
        if not is_request_key(key):
            continue
        if key not in _READERS:
            raise MalformedRequest(
                f"{quote(key)} is not a GPU option. Did you mean {nearest(key, _READERS)}?"
            )
        if isinstance(value, str):
            value = value.strip()
            if len(value) > MAX_TEXT:
                raise MalformedRequest(f"{key} is longer than {MAX_TEXT} characters.")
        if value is not None and value != "":
            values[key.removeprefix("gpu_")] = _READERS[key](key, value)

    count = values.setdefault("count", 1 if values.keys() - {"wait"} else 0)
    if not count:
        return Request()
    if "mig_profile" in values and values.setdefault("mode", "mig") != "mig":
        raise MalformedRequest(f"gpu_mig_profile goes with gpu_mode mig, not {values['mode']}.")
    if count > 1 and values.get("mode") == "shared":
        raise MalformedRequest("gpu_count is at most 1 for a shared GPU: a second share adds no speed.")
    if count > 1 and values.get("mode") == "mig":
        raise MalformedRequest("gpu_count is at most 1 for a MIG slice: choose a larger slice instead.")
    return Request(**values)


def parse_form(fields: Mapping[str, list[str]]) -> Request:
    """A form or a query string, where each key has a list of values."""
    options = {}
    for key, values in fields.items():
        given = {value.strip() for value in values if isinstance(value, str)} - {""}
        if len(given) > 1 and key in _READERS:
            raise MalformedRequest(f"{key} is given more than once, with different values.")
        options[key] = next(iter(given), "")
    return parse_request(options)
