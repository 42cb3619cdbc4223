"""A live cluster, for the command line."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from gpu_spawner.core.documents import InputError
from gpu_spawner.core.dra import API as DRA_API
from gpu_spawner.core.dra import has_slices
from gpu_spawner.kube.paging import PAGE_SIZE, UNFINISHED_PODS

_TIMEOUTS = (5.0, 30.0)
_EDIT_ATTEMPTS = 5
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClusterError(InputError):
    """The message is for the person at the command line."""


class Forbidden(ClusterError):
    pass


class NotFound(ClusterError):
    pass


class Conflict(ClusterError):
    pass


class Cluster:
    """The cluster that kubectl would talk to, or else the one that this pod runs in."""

    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        settings = client.Configuration()
        path = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        has_file = any(Path(part).expanduser().is_file() for part in path.split(os.pathsep))
        try:
            if not (has_file or kubeconfig) and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(settings)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
            elif has_file:
                config.load_kube_config(path, context, settings, persist_config=False)
                contexts, current = config.list_kube_config_contexts(path)
                chosen = next((each for each in contexts if each["name"] == context), current)
                self.namespace = chosen["context"].get("namespace") or "default"
            else:
                raise ClusterError(f"no kubeconfig at {path}: set KUBECONFIG, or use --kubeconfig")
        except ClusterError:
            raise
        except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError) as error:
            raise ClusterError(f"cannot use the kubeconfig {path}: {error}") from None
        settings.retries = 0
        self._host = settings.host
        self._client = client.ApiClient(settings)

    def nodes(self) -> Iterator[dict[str, Any]]:
        return self.pages("nodes", client.CoreV1Api(self._client).list_node)

    def pods(self) -> Iterator[dict[str, Any]]:
        request = client.CoreV1Api(self._client).list_pod_for_all_namespaces
        return self.pages("pods in all namespaces", request, field_selector=UNFINISHED_PODS)

    def priority_classes(self) -> Iterator[dict[str, Any]]:
        return self.pages("priority classes", client.SchedulingV1Api(self._client).list_priority_class)

    def objects(self, with_pods: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """What a snapshot is read from, but for `claims`."""
        yield from (("node", item) for item in self.nodes())
        with suppress(Forbidden):
            yield from (("priorityclass", item) for item in self.priority_classes())
        with suppress(Forbidden, NotFound):
            yield from (("resourceslice", item) for item in self.dra("resourceslices"))
        if with_pods:
            yield from (("pod", item) for item in self.pods())

    def claims(self, objects: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, dict[str, Any]]]:
        """What holds the devices of the slices among `objects`. Unless they are read, free is unknown."""
        if has_slices(objects):
            yield from (("resourceclaim", item) for item in self.dra("resourceclaims"))

    def dra(self, plural: str) -> Iterator[dict[str, Any]]:
        """Raises NotFound on a cluster that is too old."""
        return self.pages(
            plural, partial(self.api("CustomObjectsApi").list_cluster_custom_object, *DRA_API, plural)
        )

    def edit_node(self, name: str, patch_for: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """A patch replaces the whole list of taints, so it holds only if the Node has not changed since."""
        api = self.api("CoreV1Api")
        for attempts_left in reversed(range(_EDIT_ATTEMPTS)):
            with suppress(*[Conflict] if attempts_left else []):
                node = self.call(f"change node {name}", api.read_node, name)
                patch = patch_for(node)
                patch.setdefault("metadata", {})["resourceVersion"] = node["metadata"]["resourceVersion"]
                self.call(f"change node {name}", api.patch_node, name, patch)
                return

    def api(self, name: str) -> Any:
        """Such as `AppsV1Api`. Its methods are for `call` and `pages`."""
        return getattr(client, name)(self._client)

    def call(
        self, what: str, request: Callable[..., Any], *arguments: object, **options: object
    ) -> dict[str, Any]:
        """The answer as plain JSON. `what` follows "cannot" in an error."""
        try:
            response = request(*arguments, _preload_content=False, _request_timeout=_TIMEOUTS, **options)
            answer: dict[str, Any] = json.loads(response.data)
        except client.ApiException as error:
            kind = {403: Forbidden, 404: NotFound, 409: Conflict}.get(error.status or 0, ClusterError)
            raise kind(
                f"cannot {what} at {self._host}: {error.status} {error.reason}{_detail(error.body)}"
            ) from None
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise ClusterError(f"cannot reach the cluster at {self._host}: {reason}") from None
        return answer

    def pages(self, what: str, request: Callable[..., Any], **query: str) -> Iterator[dict[str, Any]]:
        """The items of a list, fetched a page at a time."""
        while True:
            page = self.call(f"list {what}", request, limit=PAGE_SIZE, **query)
            yield from page.get("items") or ()
            if not (token := page["metadata"].get("continue")):
                return
            query["_continue"] = token


def _detail(body: Any) -> str:
    try:
        return f" ({json.loads(body)['message'][:500]})"
    except (ValueError, TypeError, LookupError):
        return ""
