"""The words of messages: the terms of the hub and of the commands, and the names of GPUs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_spawner.gpus.discovery import Gpu

_MOST_LISTED = 12
_FLAGS = {
    "gpu_count": "--count",
    "gpu_model": "--model",
    "gpu_mode": "--mode",
    "gpu_mig_profile": "--mig-profile",
    "gpu_min_memory_gb": "--min-memory-gb",
    "gpu_wait": "--wait",
    "gpu_duration": "--duration",
    "gpu_borrow": "--borrow",
    "gpu_account": "--account",
}
Vocabulary = Mapping[str, str]
"""A front end's words for the placeholders that any `Message` may use."""
HUB_TERMS: Vocabulary = {
    **{key: key for key in _FLAGS},
    "pod": "server",
    "author": "site",
    "cluster": "This cluster",
    "ask_for_none": "",
}
COMMAND_TERMS: Vocabulary = {**HUB_TERMS, **_FLAGS, "ask_for_none": ", so --count must be 0"}


@dataclass(frozen=True, slots=True)
class Message:
    """A sentence that each front end words in its own terms.

    Text from users and from the cluster belongs in `facts`, and never in the template.
    """

    template: str
    facts: Mapping[str, object] = field(default_factory=dict)
    """A tuple of texts or messages is worded as a list of alternatives."""
    plain: str | None = None
    """The template for a user of the hub, who may know only the form, and neither keys nor Kubernetes."""


def worded(message: Message | str, terms: Vocabulary = HUB_TERMS) -> str:
    if isinstance(message, str):
        return message
    facts = {
        name: listing((worded(each, terms) for each in fact), "or") if isinstance(fact, tuple) else fact
        for name, fact in message.facts.items()
    }
    template = message.plain if message.plain and terms is HUB_TERMS else message.template
    return template.format(**terms, **facts)


def listing(items: Iterable[str], last: str = "and") -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > _MOST_LISTED:
        unique[_MOST_LISTED:] = [f"{len(unique) - _MOST_LISTED} more"]
    return f"{', '.join(unique[:-1])} {last} {unique[-1]}" if len(unique) > 1 else "".join(unique)


def printable(text: str) -> str:
    """The text with a space in place of each line break and control character."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def gpus(count: int, kind: str = "") -> str:
    return " ".join(filter(None, (str(count), kind, "GPU" if count == 1 else "GPUs")))


def duration(seconds: float) -> str:
    """A rounded duration, such as `3 minutes`."""
    unit, size = ("hour", 3600) if seconds >= 7200 else ("minute", 60) if seconds >= 60 else ("second", 1)
    count = max(1, round(seconds / size))
    return f"{count} {unit}{'' if count == 1 else 's'}"


def exact_duration(seconds: float) -> str:
    """A duration to the second, such as `1 hour 30 minutes`."""
    parts, left = [], max(1, round(seconds))
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1)):
        if left >= (2 * size if unit == "day" else size):
            count, left = divmod(left, size)
            parts.append(f"{count} {unit}{'' if count == 1 else 's'}")
    return " ".join(parts)


def access(modes: Iterable[str]) -> str:
    """Modes in the form's words, such as `shared or MIG access`."""
    return f"{listing((mode.replace('mig', 'MIG') for mode in modes), 'or')} access"


def kind_name(gpu: Gpu) -> str:
    """The name of a kind of GPU, such as `T4`, `shared T4` or `A100-40GB slice 1g.5gb`."""
    if gpu.mig_profile:
        return f"{gpu.model} slice {gpu.mig_profile}"
    return f"shared {gpu.model}" if gpu.sharing else gpu.model


def granted(facts: Mapping[str, Any]) -> str:
    """The GPUs that a grant's facts describe, such as `1 shared T4 GPU`. Only the count is always known."""
    model = facts.get("model") or ""
    if profile := facts.get("mig_profile"):
        return gpus(facts["count"], f"{model} slice {profile}")
    return gpus(facts["count"], f"shared {model}".strip() if facts.get("shared") else model)


def subject(asked_model: str | None, gpus: Iterable[Gpu]) -> str:
    """The words for these GPUs that go before "GPU" in a sentence, such as `shared T4 or L4`."""
    kinds = list(gpus)
    if not asked_model and len({gpu.model for gpu in kinds}) > 1:
        return "suitable"
    if len({kind_name(gpu) for gpu in kinds}) == 1:
        return kind_name(kinds[0])
    models = listing((gpu.model for gpu in kinds), "or")
    prefix = {"exclusive": "", "shared": "shared ", "mig": "MIG "}
    modes = {gpu.mode for gpu in kinds}
    return f"{prefix[modes.pop()]}{models}" if len(modes) == 1 else models


def free_instead(free: Mapping[Gpu, int], startable: Sequence[Gpu], known: bool) -> str:
    """Sentences that name the GPUs which can be had now. `known` says that `free` is exact."""
    if not known:
        kinds = [*free, *startable]
        return f"You can ask for: {listing(map(kind_name, kinds), 'or')}." if kinds else ""
    totals: dict[str, int] = {}
    # Whole cards come first, so that a long list of slices cannot crowd out a model.
    for gpu in sorted(free, key=lambda gpu: gpu.mode == "mig"):
        totals[kind_name(gpu)] = totals.get(kind_name(gpu), 0) + free[gpu]
    now = totals and f"Free now: {listing(f'{count} {name}' for name, count in totals.items())}."
    later = startable and f"A machine can be started for: {listing(map(kind_name, startable), 'or')}."
    return f"{now or ''} {later or ''}".strip()
