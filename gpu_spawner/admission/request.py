"""Reads a request from the `gpu_*` keys of a form, a link, a REST body or saved options."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any, Literal

from gpu_spawner.admission.wording import Message, worded
from gpu_spawner.config.fields import parse_duration
from gpu_spawner.config.schema import nearest
from gpu_spawner.gpus.discovery import MODES, Mode

MAX_TEXT = 200
MAX_NUMBER = 10_000
_NEAR = 0.75


class MalformedRequest(ValueError):
    """Its text names the key at fault, in the hub's words. A command words `why` in its own."""

    def __init__(self, why: Message | str) -> None:
        super().__init__(worded(why))
        self.why = why


def _malformed(key: str, problem: str) -> MalformedRequest:
    return MalformedRequest(Message("{" + key + "} {problem}", {"problem": problem}))


@dataclass(frozen=True, slots=True)
class Terms:
    """On what terms GPUs are asked for. They apply to a profile's own GPUs too."""

    duration: float | None = None
    """In seconds."""
    borrow: bool = False
    account: str | None = None

    def to_options(self) -> dict[str, Any]:
        length = self.duration and duration_option(self.duration)
        options = {"gpu_duration": length, "gpu_borrow": self.borrow, "gpu_account": self.account}
        return {key: value for key, value in options.items() if value}


def duration_option(seconds: float) -> str:
    """A duration as `gpu_duration` takes it, such as `90m`."""
    unit, size = next((each for each in (("h", 3600), ("m", 60)) if not seconds % each[1]), ("s", 1))
    return f"{seconds / size:.10g}{unit}"


@dataclass(frozen=True, slots=True)
class Request:
    count: int = 0
    model: str | None = None
    mode: Mode | None = None
    mig_profile: str | None = None
    min_memory_gb: float | None = None
    wait: bool | Literal["background"] = False
    """`background` starts the server without a GPU, and waits in line while it runs."""
    terms: Terms = field(default=Terms(), compare=False)
    """They are left out of comparisons, so that requests for the same GPUs share their cached results."""

    def to_options(self) -> dict[str, Any]:
        """The request as saved in `user_options`. With a count of 0, `gpu_wait` is for a profile's GPU."""
        keys = (key for key in _READERS if key not in _TERMS)
        given = {key: value for key in keys if (value := getattr(self, key.removeprefix("gpu_")))}
        return {"gpu_count": self.count} | given | self.terms.to_options()


def has_gpu_prefix(key: object) -> bool:
    return isinstance(key, str) and key.strip().lower().startswith("gpu_")


def quote(value: object) -> str:
    """A user's value in quotes for a message, shortened and on one line."""
    text = repr(value[:41]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 42 else f"{text[:38]}..."


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise _malformed(key, f"must be text, not {_show(value)}.")
    return value


def _number(key: str, value: object, kind: str = "a number") -> float:
    if isinstance(value, str) and re.fullmatch(r"\+?[0-9]+(\.[0-9]*)?", value):
        number = float(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    else:
        number = -1
    if not 0 <= number <= MAX_NUMBER:
        raise _malformed(key, f"must be {kind} from 0 to {MAX_NUMBER}, not {_show(value)}.")
    return int(number) if number == int(number) else number


def _count(key: str, value: object) -> int:
    number = _number(key, value, "a whole number")
    if not isinstance(number, int):
        raise _malformed(key, f"must be a whole number, not {_show(value)}.")
    return number


def _mode(key: str, value: object) -> str:
    mode = _text(key, value).lower()
    if mode not in MODES:
        raise _malformed(key, f"must be exclusive, shared or mig, not {_show(value)}.")
    return mode


def _profile(key: str, value: object) -> str:
    return _text(key, value).lower().replace("+", ".")  # Kubernetes spells 1g.10gb+me with a dot


def _flag(key: str, value: object, valid: str = "true or false") -> bool:
    word = str(value).lower() if isinstance(value, str | int) else ""
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise _malformed(key, f"must be {valid}, not {_show(value)}.")
    return word in ("true", "yes", "on", "1")


def _wait(key: str, value: object) -> bool | str:
    if isinstance(value, str) and value.lower() == "background":
        return "background"
    return _flag(key, value, "true, false or background")


def _duration(key: str, value: object) -> float:
    with suppress(ValueError):
        if isinstance(value, str) and (seconds := parse_duration(value)) >= 1:
            return round(seconds)
    raise _malformed(key, f"must be a time from 1s to 366d, such as 90m or 4h, not {_show(value)}.")


def _show(value: object) -> str:
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else quote(value)


_TERMS: dict[str, Callable[[str, object], Any]] = {
    "gpu_duration": _duration,
    "gpu_borrow": _flag,
    "gpu_account": _text,
}
_READERS: dict[str, Callable[[str, object], Any]] = {
    "gpu_count": _count,
    "gpu_model": _text,
    "gpu_mode": _mode,
    "gpu_mig_profile": _profile,
    "gpu_min_memory_gb": lambda key, value: _number(key, value) or None,
    "gpu_wait": _wait,
    **_TERMS,
}
REQUEST_KEYS = frozenset(_READERS)


def check_spelling(keys: Iterable[str], may_be_sites: bool) -> None:
    """Refuse a key that seems to be a misspelled `gpu_*` key.

    If the site may have keys of its own (`may_be_sites`), only a plain slip is refused. A slip has no letter
    that the right key lacks: `gpu_modle` is one, and `gpu_node` is not.
    """
    for key in sorted(key for key in keys if has_gpu_prefix(key) and key not in _READERS):
        typed = key.strip().lower()[4:40]
        # By letters alone, `gpu_modle` is as near to `gpu_mode` as to `gpu_model`.
        same_letters = (each for each in _READERS if sorted(each[4:]) == sorted(typed))
        right = (meant := next(same_letters, None) or nearest(key, _READERS))[4:]
        is_slip = set(typed) <= set(right) and abs(len(typed) - len(right)) <= 1
        if SequenceMatcher(None, typed, right).ratio() >= _NEAR and (is_slip or not may_be_sites):
            raise MalformedRequest(f"{quote(key)} is not a GPU option. Did you mean {meant}?")


def parse_request(options: Mapping[str, object]) -> Request:
    """Read the request from the options. Other keys belong to the site, and are ignored."""
    values: dict[str, Any] = {}
    for key, value in options.items():
        if key not in _READERS:
            continue
        if isinstance(value, str):
            value = value.strip()
            if len(value) > MAX_TEXT:
                raise _malformed(key, f"is longer than {MAX_TEXT} characters.")
        if value is not None and value != "":
            values[key.removeprefix("gpu_")] = _READERS[key](key, value)

    names = (key.removeprefix("gpu_") for key in _TERMS)
    terms = Terms(**{name: values.pop(name) for name in names if name in values})
    count = values.setdefault("count", 1 if values.keys() - {"wait"} else 0)
    if not count:
        return Request(wait=values.get("wait", False), terms=terms)
    if "mig_profile" in values and values.setdefault("mode", "mig") != "mig":
        raise MalformedRequest(Message("{gpu_mig_profile} goes with {gpu_mode} mig, not {mode}.", values))
    if count > 1 and values.get("mode") == "shared":
        raise _malformed("gpu_count", "is at most 1 for a shared GPU: a second share adds no speed.")
    if count > 1 and values.get("mode") == "mig":
        raise _malformed("gpu_count", "is at most 1 for a MIG slice: choose a larger slice instead.")
    return Request(**values, terms=terms)


def parse_form(fields: Mapping[str, list[str]]) -> Request:
    """Read the request from a form or a query string, where each key has a list of values."""
    options = {}
    for key, values in fields.items():
        given = {value.strip() for value in values if isinstance(value, str)} - {""}
        if len(given) > 1 and key in _READERS:
            raise _malformed(key, "is given more than once, with different values.")
        options[key] = next(iter(given), "")
    return parse_request(options)
