"""Every parser, with good input for it and the one error that it may raise.

Each is followed by what uses its result, because a value that breaks the next step was not read safely.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import click
import yaml
from pydantic import TypeAdapter, ValidationError

from gpu_spawner.admin.series import parse_series
from gpu_spawner.admission.candidates import why_hidden
from gpu_spawner.admission.request import MalformedRequest, Request, parse_form, parse_request
from gpu_spawner.checks.visibility import count_left
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.durations import end_of
from gpu_spawner.cli.doctor.checks import examine
from gpu_spawner.cli.doctor.survey import plugin_config_map
from gpu_spawner.cli.gpu_operator.installation import digest
from gpu_spawner.cli.gpu_operator.manifests import printed
from gpu_spawner.cli.inject.kinds import find_workloads
from gpu_spawner.cli.inject.output import normalized, rewritten
from gpu_spawner.cli.inject.placement import give_gpu, give_no_gpu
from gpu_spawner.cli.options import site_pod
from gpu_spawner.cli.sharing.diff import describe
from gpu_spawner.cli.sharing.harm import check_harmless
from gpu_spawner.cli.sharing.plan import make_plan
from gpu_spawner.cli.usage import _api_of
from gpu_spawner.cluster.annotations import (
    CLAIM_ANNOTATION,
    GRANT_ANNOTATION,
    GROUPS_ANNOTATION,
    LEASE_ANNOTATION,
)
from gpu_spawner.cluster.servers import read_server
from gpu_spawner.config.fields import Duration
from gpu_spawner.config.schema import parse_config
from gpu_spawner.gpus.probe import is_such, own_words, read_devices
from gpu_spawner.hub.pending import explain, explain_rejection
from gpu_spawner.idle.rules import Report
from gpu_spawner.k8s.documents import InputError, decode, key_lines, parse_documents
from gpu_spawner.k8s.quantity import parse_amounts
from gpu_spawner.k8s.taints import Toleration
from gpu_spawner.k8s.tree import unshared
from gpu_spawner.nvml.granted import mismatch, read_grant
from gpu_spawner.nvml.sample import blank_device
from gpu_spawner.sandbox.dra import device
from gpu_spawner.sandbox.objects import node
from gpu_spawner.usage.period import read_period
from gpu_spawner.usage.rules import holding_of
from tests.support.installations import cluster_policy, installation, survey
from tests.support.nodes import GPU, L4, a100, dra_node, priority_class, t4
from tests.support.workloads import VERSIONS, workload
from tests.support.world import World, job

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIG = {
    "tolerate": ["gpu=server:NoSchedule"],
    "keep_cpu_tolerations": False,
    "watch": "cluster",
    "models": {
        "T4": {"label": "Small", "description": "Für Kurse", "override": {"cpu_limit": 4}},
        "A100": {"per_gpu": {"cpu": 8, "memory": "60G"}, "price_per_hour": 1.5, "images": {"r:4": "r-a:4"}},
    },
    "pod": {
        "runtime_class": "nvidia",
        "shm_size": "8Gi",
        "images": {"uni/r:4": "uni/r-cuda:4"},
        "scheduler": {"kind": "kueue", "queue": "all", "group_queues": {"lab": "own"}},
    },
    "resources": {"example.org/a40": "A40"},
    "limits": [
        {"max_gpus": 2, "default_gpus": 1, "modes": ["exclusive", "shared"], "gpu_hours_per_week": 12.5},
        {"groups": ["lab"], "users": ["ada"], "models": ["A100", "T4"], "group_max_gpus": 8},
        {"max_duration": "8h", "default_duration": "90m"},
    ],
    "reservations": [
        {"name": "course", "groups": ["class"], "taint": "reserved=course:NoSchedule"},
        {"name": "lab", "groups": ["lab"], "node_selector": {"example.org/owner": "lab"}, "lend": True},
    ],
    "accounts": {"lab": {"budget_per_month": 2000}, "class": {}},
    "warn_before": "10m",
    "pools": [
        {"model": "L4", "per_node": 2, "node_selector": {"pool": "l4"}, "max_nodes": 3, "startup": "10m"},
        {
            "model": "H100",
            "per_node": 7,
            "node_selector": {"pool": "h"},
            "mig_profile": "1g.10gb",
            "taints": ["a"],
        },
    ],
    "max_wait": "1h 30m",
    "max_waiting": 5,
    "ledger_url": "sqlite:///hours.sqlite",
    "sharing": [
        {"name": "big", "model": "A100 40GB", "replicas": {"mig-1g.5gb": 2}, "mig_layout": "all-1g.5gb"},
        {"name": "small", "node_selector": {"pool": "t4"}, "replicas": 4, "rename": True},
    ],
    "idle": {"stop_after": "2h", "warn_before": "10m", "exempt_groups": ["lab"], "dry_run": True},
}
_TERM = {"matchExpressions": [{"key": "nvidia.com/gpu.count", "operator": "Gt", "values": ["0"]}]}
_SPEC = {
    "nodeSelector": {"nvidia.com/gpu.present": "true"},
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [_TERM]},
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": _TERM}],
        }
    },
    "tolerations": [{"key": GPU, "operator": "Equal", "value": "present", "effect": "NoSchedule"}],
    "priorityClassName": "high",
    "volumes": [{"name": "data", "emptyDir": {}}],
}
_CONTAINER = {"name": "main", "env": [{"name": "A", "value": "1"}], "resources": {"limits": {GPU: 1}}}
_WAITING = job(None, {GPU: 1, "cpu": "500m"}, "waiting", priority=5, overhead={"cpu": "1"}, **_SPEC)
_WAITING["metadata"]["annotations"] = {CLAIM_ANNOTATION: "claim", "hub.jupyter.org/username": "ada"}
_CLAIM = {
    "kind": "ResourceClaim",
    "metadata": {"name": "theirs"},
    "status": {
        "allocation": {
            "devices": {"results": [{"driver": "gpu.nvidia.com", "pool": "mixed", "device": "gpu-0"}]}
        }
    },
}
NODES = [
    [a100(slices={"1g.5gb": 7}), t4(replicas=4)],
    [node("amd", {"amd.com/gpu": 2}, {"amd.com/gpu.product-name": "MI300X", "amd.com/gpu.vram": "192G"})],
    [node("intel", {"gpu.intel.com/i915": 4}, {"gpu.intel.com/product": "Flex_170"})],
    [node("cloud", {GPU: 1}, {"node.kubernetes.io/instance-type": "g5.xlarge"}, ["other=team:NoExecute"])],
]
PODS = [t4(), job("t4", {GPU: 1}, initContainers=[_CONTAINER]), _WAITING, priority_class("high", 5)]
DRA = [*dra_node(devices=(L4, device("NVIDIA A100-SXM4-40GB", 4864, "1g.5gb"))), _CLAIM]
_PLUGIN_LABEL = "nvidia.com/device-plugin.config"
_CONFIG_MANAGER = {
    "name": "config-manager",
    "env": [{"name": "NODE_LABEL", "value": _PLUGIN_LABEL}, {"name": "CONFIG_FILE_SRCDIR", "value": "/all"}],
    "volumeMounts": [{"name": "all", "mountPath": "/all"}],
}
_PLUGIN = job(
    "t4", {}, initContainers=[_CONFIG_MANAGER], volumes=[{"name": "all", "configMap": {"name": "keys"}}]
)
_PLUGIN["metadata"] |= {
    "labels": {"app": "plugin"},
    "ownerReferences": [{"kind": "DaemonSet", "name": "plugin"}],
}
_PARTITIONED = a100(
    slices={"1g.5gb": 7},
    labels={
        _PLUGIN_LABEL: "old",
        "nvidia.com/mig.config": "all-1g.5gb",
        "nvidia.com/mig.config.state": "pending",
        "nvidia.com/gpu.compute.major": "8",
        "nvidia.com/gpu.compute.minor": "0",
    },
)
_PARTITIONED["metadata"]["annotations"] = {
    "gpu-spawner/sharing-loaded": "old:0",
    "gpu-spawner/former-plugin-config": "theirs",
    "gpu-spawner/former-mig-config": "all-disabled",
}
_POLICY = cluster_policy(
    devicePlugin={"enabled": True, "config": {"name": "keys", "default": "theirs"}},
    migManager={"config": {"name": "layouts"}},
    mig={"strategy": "single"},
)
_POLICY["metadata"]["annotations"] = {"gpu-spawner/former-mig-strategy": "none"}
_KEYS = {
    "metadata": {"annotations": {"gpu-spawner/sharing-keys": "old"}},
    "data": {"old": "flags: {migStrategy: single}\n", "theirs": "version: v1\n"},
}
_LAYOUTS = {"data": {"config.yaml": "mig-configs:\n  all-1g.5gb: []\n"}}
_LIVE = {"node": _PARTITIONED, "pod": job("a100", {GPU: 1}, **_SPEC)}
_WORLD = World(a100(), t4(replicas=4), *DRA)
_GRANT = _WORLD.ask(model="A100", mode="exclusive")
_GPUS = [{**blank_device(0), "name": "NVIDIA A100", "uuid": "GPU-12ab", "memory_total_bytes": 2**35}]
_ALIASED = """\
kind: Pod  # with a comment
apiVersion: v1
metadata: {name: &name train}
spec:
  containers:
  - &a
    name: *name
    command: ["sh", 'x']
    args:
    - |
      echo 1
  - <<: *a
    name: second
"""


@dataclass(frozen=True)
class Parser:
    read: Callable
    samples: list
    error: type[Exception] | tuple[()] = ()

    def survives(self, value):
        """True for a value, and False for its own error. It raises anything else."""
        try:
            self.read(value)
        except self.error as error:
            if not str(error).strip():
                raise
            return False
        return True


def _use(world):
    json.dumps([offer.to_json() for offer in world.offers], allow_nan=False)
    for each in sorted(world.snapshot.running_nodes, key=lambda each: each.name):
        why_hidden(each, world.draft, world.config)
    world.take(count=1)
    world.ask(model="a100 80gb")


def _request(options):
    request = parse_request(options)
    assert parse_request(json.loads(json.dumps(request.to_options()))) == request
    verdict = _WORLD.ask(**{key.removeprefix("gpu_"): v for key, v in request.to_options().items()})
    getattr(verdict, "message", "").encode()


def _config(data):
    world = World(NODES[0][1], config=data, groups=["lab"])
    _use(world)
    printed(world.config.sharing, "name", "namespace")


def _file(text):
    text = decode(text.encode(errors="surrogatepass"))
    documents = parse_documents(text)
    key_lines(text)
    for document in documents:
        parse_config(document)


def _inject(text, request=Request(1, "A100", "exclusive")):  # noqa: B008
    before = parse_documents(text := normalized(decode(text.encode(errors="surrogatepass"))))
    after = unshared(before)
    for each in find_workloads(after):
        give_gpu(each, request, _WORLD.snapshot, _WORLD.config) if request else give_no_gpu(
            each, _WORLD.config
        )
    return rewritten(text, before, after)


def _inject_object(manifest):
    try:
        text = yaml.dump(manifest, Dumper=yaml.CSafeDumper, sort_keys=False)
    except UnicodeError:  # half a surrogate pair, which only JSON can spell
        text = json.dumps(manifest)
    _inject(text)


def _take_back(record):
    pod = json.loads(_INJECTED)
    pod["metadata"]["annotations"]["gpu-spawner/injected"] = _as_text(record)
    _inject(json.dumps(pod), None)


def _doctor(objects):
    node, pod = objects.get("node", t4()), objects.get("pod", _PLUGIN)
    for findings in examine(survey([node, NODES[3][0]], [pod], CONFIG)).values():
        assert all(isinstance(name, str) for each in findings for name in each.nodes + each.pods)
    plugin_config_map(pod)


def _sharing(objects):
    node, pod, *operators = map(objects.get, ("node", "pod", "policy", "keys", "layouts"))
    cluster = installation([node or t4()], [pod or _PLUGIN], *operators)
    for entries in (parse_config(CONFIG).sharing, []):
        plan = make_plan(entries, cluster)
        "".join([*describe(plan, cluster), *plan.notes])
        with suppress(InputError):  # the sample has a pod that holds a GPU
            check_harmless(plan, cluster, ())


def _annotations(values):
    own = {key: _as_text(value) for key, value in values.items()}
    metadata = {"annotations": _WAITING["metadata"]["annotations"] | own}
    server = read_server({**_WAITING, "metadata": metadata}, ())
    holding = holding_of(server, None, ())
    assert server.gpus == holding.count == 1
    "".join([holding.model, holding.mig_profile or "", *server.groups]).encode()
    if end := end_of(Claim("claim", "ada", "", 1, lease=server.lease), now=1.8e9):
        datetime.fromtimestamp(end.at, UTC)


def _booking(data):
    """The route takes only an object. What it stores must give the same times again."""
    series = parse_series(data if isinstance(data, dict) else {})
    stored = json.loads(json.dumps(series.to_json()).encode())
    assert parse_series(stored).to_booking().times == series.to_booking().times
    assert all(start < end for start, end in series.to_booking().times)


def _environment(values):
    mismatch(read_grant({str(key): str(value) for key, value in values.items()}), _GPUS)


def _message(text):
    reason, _, message = text.partition(" ")
    explain(reason, message)


def _termination(report):
    assert own_words(report).isprintable()
    for each in read_devices(report):
        assert str(each).isprintable()
        is_such(each, _GRANT.gpu)


def _period(text):
    start, end = read_period(*text.partition("|")[::2], now=1.8e9)
    assert start <= end


def _as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


_INJECTED = _inject(json.dumps(workload("Pod", containers=[_CONTAINER], **_SPEC)))
_RECORD = json.loads(_INJECTED)["metadata"]["annotations"]["gpu-spawner/injected"]
_OPTIONS = {"gpu_count": 1, "gpu_model": "A100", "gpu_mode": "mig", "gpu_mig_profile": "1g.5gb"}
_TERMS = {"gpu_min_memory_gb": "16", "gpu_wait": "yes", "gpu_duration": "1h 30m", "gpu_borrow": True}
_LEASE = {"seconds": 7200, "latest_end": [1.8e9, "booking"], "account": "lab", "gpu_hours_per_week": 10}
_BOOKING = {"name": "cs 101", "groups": ["class"], "gpu_model": "T4", "gpu_mode": "shared", "gpu_count": 30}
_WEEKLY = {"start": "2027-03-21T01:30", "end": "2027-03-21T02:30", "weekly_until": "2027-11-07"}
_ONCE = {"start": "2027-10-31T02:30+01:00", "end": "2027-10-31T12:00Z", "gpus_per_member": 2}
_REPORT = {"use": "busy", "utilization": 0.5, "is_running": True, "keep": False}

PARSERS = {
    "request": Parser(_request, [_OPTIONS | {"gpu_account": "lab"}, _TERMS], MalformedRequest),
    "booking": Parser(
        _booking, [_BOOKING | times | {"timezone": "Europe/Berlin"} for times in (_WEEKLY, _ONCE)], InputError
    ),
    "link": Parser(
        lambda text: parse_form({key: values for key, *values in (p.split("=") for p in text.split("&"))}),
        ["gpu_count=2=2&gpu_model=A100&gpu_min_memory_gb=1.5&gpu_wait=on&profile=x"],
        MalformedRequest,
    ),
    "quantity": Parser(lambda text: parse_amounts({"cpu": text}), ["500m", "1.5Gi", "12e3"], ValueError),
    "duration": Parser(TypeAdapter(Duration).validate_python, ["1h 30m", "0.5s"], ValidationError),
    "taint": Parser(Toleration.parse, ["example.org/gpu=a-100:NoSchedule"], ValueError),
    "node selector": Parser(lambda text: site_pod([text], [], ""), ["pool=users"], click.BadParameter),
    "configuration": Parser(_config, [CONFIG], InputError),
    "configuration file": Parser(_file, [yaml.dump(CONFIG), json.dumps(CONFIG, indent=1)], InputError),
    "ConfigMap value": Parser(digest, [_ALIASED]),
    "Nodes": Parser(lambda items: _use(World(*items)), NODES, InputError),
    "Pods": Parser(lambda items: _use(World(*items)), [PODS, [{"kind": "List", "items": PODS}]], InputError),
    "slices and claims": Parser(lambda items: _use(World(*items)), [DRA], InputError),
    "objects of doctor": Parser(
        _doctor, [_LIVE, {"node": t4(labels={"pool": "l4"}), "pod": _PLUGIN}], InputError
    ),
    "objects of sharing": Parser(
        _sharing, [_LIVE | {"policy": _POLICY, "keys": _KEYS, "layouts": _LAYOUTS}], InputError
    ),
    "workload": Parser(
        _inject_object, [workload(kind, containers=[_CONTAINER], **_SPEC) for kind in VERSIONS], InputError
    ),
    "manifest file": Parser(
        _inject, [_ALIASED, (EXAMPLES / "devspaces/devfile.yaml").read_text()], InputError
    ),
    "record of inject": Parser(_take_back, [_RECORD, json.loads(_RECORD)], InputError),
    "grant in annotations": Parser(
        _annotations, [{GRANT_ANNOTATION: _GRANT.facts, GROUPS_ANNOTATION: ["lab"], LEASE_ANNOTATION: _LEASE}]
    ),
    "grant in the environment": Parser(_environment, [_GRANT.environment]),
    "CUDA_VISIBLE_DEVICES": Parser(lambda text: count_left(_GPUS, text), ["0,GPU-12,MIG-GPU-1/2"]),
    "event": Parser(
        _message,
        [
            "FailedScheduling 0/3 nodes: 1 Insufficient nvidia.com/gpu, 1 unschedulable. preemption: none",
            "FailedScheduling Failed to schedule pod, no instance type",
            "NotTriggerScaleUp max node group size",
            'Failed Failed to pull image "x": not there',
        ],
    ),
    "rejection": Parser(
        explain_rejection, ["exceeded quota: q, requested: cpu=2,pods=1, used: cpu=3, limited: cpu=4,pods=9"]
    ),
    "activity report": Parser(
        lambda value: Report.model_validate_json(_as_text(value).encode(errors="surrogatepass")),
        [_REPORT, json.dumps(_REPORT)],
        ValidationError,
    ),
    "termination message": Parser(
        _termination,
        [
            "GPU 0: NVIDIA A100 (UUID: GPU-1)\n  MIG 1g.5gb Device 0: (UUID: MIG-2)",
            "GPU 0: A100 (UUID: GPU-1)",
        ],
    ),
    "usage period": Parser(_period, ["7d|1h", "2026-03-01|2026-03-02T09:00:00.5+01:00"], InputError),
    "hub address": Parser(_api_of, ["https://example.org:8/a/hub/home", "http://[::1]:8000"], InputError),
}
