"""The kinds of workload, and where each keeps its pod."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.documents import InputError
from gpu_spawner.core.placement import Manifest
from gpu_spawner.core.tree import Path, get, put, unshared
from gpu_spawner.core.workloads import devfile

OWNER_LABELS = "ownerLabels"
"""Beside a pod's `metadata` and `spec`: the labels of the object that makes it, where Kueue looks."""


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    group: str
    spec: Path
    metadata: Path | None
    """None where there is no pod spec, but the content of a devfile."""
    owner: Path | None = None
    replicas: Path | None = None


_SPEC, _METADATA = ("spec", "template", "spec"), ("spec", "template", "metadata")
_JOB = ("spec", "jobTemplate")
KINDS = (
    Kind("Pod", "", ("spec",), ("metadata",)),
    Kind("Job", "batch", _SPEC, _METADATA, (), ("spec", "parallelism")),
    Kind("CronJob", "batch", _JOB + _SPEC, _JOB + _METADATA, _JOB, (*_JOB, "spec", "parallelism")),
    Kind("Deployment", "apps", _SPEC, _METADATA, (), ("spec", "replicas")),
    Kind("StatefulSet", "apps", _SPEC, _METADATA, (), ("spec", "replicas")),
    # Its template has no metadata: the controller copies the Notebook's own to the pod.
    Kind("Notebook", "kubeflow.org", _SPEC, ("metadata",)),
    Kind("DevWorkspace", "workspace.devfile.io", ("spec", "template"), None),
)
_DEVFILE = Kind("devfile", "", (), None)


@dataclass(frozen=True, slots=True)
class Workload:
    kind: Kind
    document: Manifest

    @property
    def name(self) -> str:
        return str(get(self.document, "metadata", "name") or "")

    @property
    def namespace(self) -> str:
        return str(get(self.document, "metadata", "namespace") or "")

    @property
    def title(self) -> str:
        return f"{self.kind.name} {self.name or get(self.document, 'metadata', 'generateName') or ''}".strip()

    @property
    def is_object(self) -> bool:
        """False for a devfile, which is not applied to a cluster and must be alone in its file."""
        return self.kind is not _DEVFILE

    @property
    def replicas(self) -> int:
        count = get(self.document, *self.kind.replicas) if self.kind.replicas else None
        return count if isinstance(count, int) else 1

    def read_pod(self) -> Manifest:
        kind, spec = self.kind, get(self.document, *self.kind.spec) or {}
        if kind.metadata is None:
            pod = devfile.read_pod(spec)
        else:
            pod = {"metadata": get(self.document, *kind.metadata) or {}, "spec": spec}
        if not pod["spec"].get("containers"):
            if kind.metadata is None:
                raise InputError("it has no container component of its own: add one to give the GPU to")
            raise InputError(f"it has no container under {'.'.join(kind.spec)}")
        if kind.owner is not None:
            pod[OWNER_LABELS] = get(self.document, *kind.owner, "metadata", "labels") or {}
        copy: Manifest = unshared(pod)
        return copy

    def write_pod(self, pod: Manifest) -> None:
        """In place."""
        kind = self.kind
        if kind.metadata is None:
            devfile.write_pod(get(self.document, *kind.spec), pod)
            return
        put(self.document, kind.spec, pod["spec"])
        put(self.document, kind.metadata, pod.get("metadata"))
        if kind.owner is not None:
            put(self.document, (*kind.owner, "metadata", "labels"), pod.get(OWNER_LABELS))


def find_workloads(documents: Sequence[Any], version: str = "", kind: str = "") -> Iterator[Workload]:
    """Also inside lists. The items of a JobList, as the API server sends it, do not say what they are."""
    for document in documents:
        if isinstance(document, list):
            yield from find_workloads(document, version, kind)
        elif isinstance(document, dict):
            own_version = str(document.get("apiVersion") or version)
            own_kind = str(document.get("kind") or kind).lower()
            if own_kind.endswith("list") and isinstance(document.get("items"), list):
                yield from find_workloads(document["items"], own_version, own_kind.removesuffix("list"))
            elif "schemaVersion" in document and not own_kind:
                yield Workload(_DEVFILE, document)
            else:
                # Volcano's Job and OpenKruise's StatefulSet differ from these only by their group.
                identity = own_kind, own_version.rpartition("/")[0].lower()
                yield from (Workload(k, document) for k in KINDS if (k.name.lower(), k.group) == identity)
