"""Node selector requirements, matched as Kubernetes matches them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True, slots=True, order=True)
class Requirement:
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return {"Gt": difference > 0, "Lt": difference < 0}.get(self.operator, False)

    def to_manifest(self) -> dict[str, Any]:
        manifest = {"key": self.key, "operator": self.operator}
        return {**manifest, "values": list(self.values)} if self.values else manifest


Pin = tuple[Requirement, ...]
"""Label requirements that keep a pod on nodes with one kind of GPU."""


def outside(selectors: Sequence[Mapping[str, str]]) -> Iterator[Pin]:
    """Yields pins, of which a node matches one exactly if it matches none of these node selectors.

    Affinity has no "not all of these labels". So the nodes are split by one label at a time, the commonest
    first, and selectors that differ only in one label's value need no more pins than one does.
    """
    if not selectors:
        yield ()
    elif all(selectors):
        values: defaultdict[str, list[str]] = defaultdict(list)
        for name, value in (item for selector in selectors for item in selector.items()):
            values[name].append(value)
        key = min(values, key=lambda name: (-len(values[name]), len(set(values[name])), name))
        named, others = sorted(set(values[key])), [each for each in selectors if key not in each]
        yield from ((Requirement(key, "NotIn", tuple(named)), *rest) for rest in outside(others))
        for value in named:
            its = [{k: each[k] for k in each if k != key} for each in selectors if each.get(key) == value]
            yield from ((Requirement(key, "In", (value,)), *rest) for rest in outside(its + others))


@dataclass(frozen=True, slots=True)
class Term:
    """One of a pod's `nodeSelectorTerms`. A node matches it by meeting all of its requirements."""

    labels: tuple[Requirement, ...]
    fields: tuple[Requirement, ...] = ()

    @classmethod
    def from_manifest(cls, term: Mapping[str, Any]) -> "Term":
        def read(part: str) -> tuple[Requirement, ...]:
            return tuple(
                Requirement(
                    str(item["key"]), str(item["operator"]), tuple(map(str, item.get("values") or ()))
                )
                for item in term.get(part) or ()
            )

        return cls(read("matchExpressions"), read("matchFields"))

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return (
            bool(self.labels or self.fields)
            and all(requirement.matches(labels) for requirement in self.labels)
            and all(requirement.matches({"metadata.name": name}) for requirement in self.fields)
        )


def required_terms(spec: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the spec's required node affinity terms. The list is the spec's own, not a copy."""
    return (_node_affinity(spec).get(REQUIRED) or {}).get("nodeSelectorTerms") or []


def preferred_terms(spec: Mapping[str, Any]) -> list[dict[str, Any]]:
    return _node_affinity(spec).get(PREFERRED) or []


def _node_affinity(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    return (spec.get("affinity") or {}).get("nodeAffinity") or {}
