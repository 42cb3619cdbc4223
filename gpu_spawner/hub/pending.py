"""Translates what Kubernetes reports about a pending GPU pod into plain sentences."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.unusable import why_none_works
from gpu_spawner.admission.wording import listing
from gpu_spawner.cluster.pods import WRONG_ZONE, read_demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.gpus.hardware import may_be_gpu_resource
from gpu_spawner.k8s.quantity import parse_quantity

Outlook = Literal["passes", "full", "hopeless", "no_machine", "machine_promised"]
"""Whether waiting can help.

`passes` is a temporary state, and `hopeless` a permanent one. With `full`, the pod fits once a node has room.
With `no_machine`, the autoscaler will not start a node, and with `machine_promised` it is starting one.
"""
_LONGEST_RAW = 2000
_LONGEST_READ = 50_000
_CONDITIONS = {"Unschedulable": "FailedScheduling", "SchedulingGated": "SchedulingGated"}

Wording = Mapping[str, str]
"""Fills in the parts of a sentence that depend on who reads it."""
FOR_USER: Wording = {
    "Pod": "Your server",
    "pod": "your server",
    "its_pod": "your server's pod",
    "tell": ": tell your admin",
    "retry_or_tell": ": try again, or tell your admin",
    "or_ask": ", or ask your admin",
}
FOR_ADMIN: Wording = dict.fromkeys(FOR_USER, "") | {
    "Pod": "The test pod",
    "pod": "the test pod",
    "its_pod": "the test pod",
}

_AT_MAXIMUM = "The cluster has as many machines as it may, so {pod} waits for one to be free."
_NO_MACHINE = "The autoscaler knows no kind of machine that suits {pod}."
_NO_STORAGE = "Your storage is not ready yet."
_NO_IMAGE = "{Pod}'s image does not exist, or may not be downloaded{tell}."
_IN_QUEUE = "{Pod} waits for its turn in the cluster's queue."
# Karpenter's events have the scheduler's reason, so they are recognized by their first words.
_KARPENTER = "^failed to schedule pod"
# Most of Karpenter's messages contain the word "offering". Only these mean that the sole obstacle is that the
# cloud has no such machine.
_SOLD_OUT = (
    "no instance type has the required offering|enough resources, had a required offering"
    "|reserved offering|insufficient ?capacity"
)
_TOO_LARGE = "no instance type ha[sd] enough resources|had the required resources"
_IN_USE = "The GPUs that suit {pod} are in use, so it waits."
_PULL = "Failed|BackOff|ErrImagePull|ImagePullBackOff"
_START = "Failed|StartError|RunContainerError|CreateContainerError"

# Each row has patterns for the event's reason and message, the outlook, and the sentence to show. The first
# row that matches is used.
_ROWS: tuple[tuple[str, str, Outlook, str], ...] = (
    # Karpenter lists a reason for each NodePool in one message. Temporary reasons are matched first, because
    # one NodePool that can work is enough.
    ("FailedScheduling", rf"{_KARPENTER}.*(exceed\w* limits|limits have been exhausted)", "passes",
     _AT_MAXIMUM),
    ("FailedScheduling", rf"{_KARPENTER}.*({_SOLD_OUT})", "passes",
     "The cloud has no such machine to spare at the moment, and the autoscaler keeps asking."),
    ("FailedScheduling", rf"{_KARPENTER}.*({_TOO_LARGE})", "no_machine",
     "No machine that the autoscaler can start has as much CPU, memory and GPUs as {pod} needs."),
    ("FailedScheduling", rf"{_KARPENTER}.*(using label \S+ is not allowed|matchfields is not supported)",
     "no_machine", "The autoscaler starts no machine for a server with this node affinity{tell}."),
    ("FailedScheduling", rf"{_KARPENTER}.*(incompatible|known values|no instance type|not tolerate)",
     "no_machine", _NO_MACHINE),
    ("FailedScheduling", _KARPENTER, "passes", "The autoscaler cannot start a machine just now."),
    ("Nominated|TriggeredScaleUp", "", "machine_promised", "A machine is being started for {pod}."),
    ("NotTriggerScaleUp", r"max .*reached|limit reached", "passes", _AT_MAXIMUM),
    ("NotTriggerScaleUp", r"backoff|not ready for scale-up", "passes",
     "The last machine failed to start, and the autoscaler will try again."),
    ("NotTriggerScaleUp", "persistentvolumeclaim", "passes", _NO_STORAGE),
    ("NotTriggerScaleUp", rf"didn't match|taint|insufficient|{WRONG_ZONE}", "no_machine", _NO_MACHINE),
    ("NotTriggerScaleUp", "", "passes", "The autoscaler is not starting a machine just now."),
    ("FailedScaleUp", "", "passes",
     "The cloud could not start a machine, and the autoscaler will try again."),
    ("FailedScheduling", rf"^(?=.*insufficient).*({WRONG_ZONE})", "full",
     "The free GPUs are not in the zone of your storage, so {pod} waits for another."),
    ("FailedScheduling", r"insufficient \S+/|cannot allocate all claims", "full", _IN_USE),
    ("FailedScheduling", r"insufficient|too many pods", "full",
     "The machines that have your GPU are short of CPU or memory, so {pod} waits."),
    ("FailedScheduling", rf"^(?=.*(not-ready|unreachable|unschedulable)).*({WRONG_ZONE})", "passes",
     "No working machine in the zone of your storage has such a GPU at the moment."),
    ("FailedScheduling", WRONG_ZONE, "hopeless",
     "Your storage is in a zone that has no such GPU: choose another model{or_ask}."),
    ("FailedScheduling", r"persistentvolumeclaim|volumebinding", "passes", _NO_STORAGE),
    ("FailedScheduling", r"device ?class \S+ does not exist", "hopeless",
     "The cluster lacks the DeviceClass of NVIDIA's DRA driver{tell}."),
    ("FailedScheduling", "", "passes", "No machine that suits {pod} is ready at the moment."),
    # These come from Kueue's scheduling gate and from YuniKorn.
    ("SchedulingGated|Scheduling|PodUnschedulable|Informational", "", "passes", _IN_QUEUE),
    # This is expected and not shown, because a pod's ResourceClaimTemplate is created after the pod.
    ("FailedResourceClaimCreation", "not found", "passes", ""),
    ("TaskRejected|ApplicationRejected", "", "hopeless", "The queue rejected {pod}{tell}."),
    ("Scheduled|PodBindSuccessful", "", "passes", "A machine was found for {pod}."),
    ("Pulling", "", "passes", "The machine is downloading {pod}'s image, which can take minutes."),
    ("Pulled", "", "passes", "The image is on the machine."),
    ("Created|Started", "", "passes", "{Pod} is starting."),
    ("InvalidImageName|InspectFailed|ErrImageNeverPull", "", "hopeless",
     "{Pod}'s image is wrongly named or missing{tell}."),
    (_PULL, r"toomanyrequests|too many requests|rate limit|qps exceeded", "passes",
     "The image registry is limiting downloads, and the machine will try again."),
    (_PULL, r"^(?=.*pull).*(: not found|notfound|manifest unknown|does not exist|no match for platform)",
     "hopeless", _NO_IMAGE),
    (_PULL, r"^(?=.*pull).*(unauthorized|access denied|denied:|403 forbidden)", "hopeless", _NO_IMAGE),
    (_PULL, r"pull", "passes", "Downloading {pod}'s image failed, and the machine will try again."),
    (_START, r"unsatisfied condition: cuda", "hopeless",
     "{Pod}'s image needs a newer GPU driver than the machine has{tell}."),
    (_START, r"nvidia-container|cdi devices", "passes",
     "The machine could not hand the GPU to {pod}, and will try again."),
    ("FailedCreatePodSandBox", r"no runtime for|runtime handler", "passes",
     "The machine's GPU runtime is not installed yet, and it will try again."),
    ("FailedPrepareDynamicResources", "", "passes",
     "The machine could not prepare the GPU for {pod}, and will try again."),
    ("FailedAttachVolume|FailedMount", "", "passes", "Your storage is not attached to the machine yet."),
    ("UnexpectedAdmissionError", "", "hopeless",
     "The machine could not hand over the GPU, which may be faulty{retry_or_tell}."),
    ("OutOf.*", "", "hopeless", "The machine turned out to be full: try again."),
    ("Preempted", "", "hopeless", "A more important workload took {pod}'s place: try again."),
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Explanation:
    sentence: str
    raw: str
    """The original message from Kubernetes."""
    outlook: Outlook = "passes"
    is_schedulers: bool = False

    @property
    def text(self) -> str:
        return f"{self.sentence} (Kubernetes says: {self.raw})" if self.raw else self.sentence


def explain(reason: str, message: str, wording: Wording = FOR_USER) -> Explanation | None:
    raw = " ".join(message[:_LONGEST_RAW].split())
    # The part after "preemption:" is ignored. It is about evicting pods, and repeats other nodes' reasons.
    text = " ".join(message[:_LONGEST_READ].split()).lower().partition(" preemption:")[0]
    for reasons, pattern, outlook, sentence in _ROWS:
        if re.fullmatch(reasons, reason) and re.search(pattern, text):
            is_schedulers = reason == "FailedScheduling" and not text.startswith("failed to schedule pod")
            return Explanation(sentence.format_map(wording), raw, outlook, is_schedulers)
    return None


def checked(
    explanation: Explanation, pod: Mapping[str, Any], grant: Grant, snapshot: Snapshot
) -> Explanation:
    """Corrects "in use" if no working node has the GPUs. The scheduler says "insufficient" in both cases."""
    if explanation.sentence != _IN_USE.format_map(FOR_USER):
        return explanation
    if snapshot.nodes is None:
        return replace(explanation, sentence="No machine that suits your server has a free GPU, so it waits.")
    cause = why_none_works(grant.resource, read_demand(pod["spec"]), snapshot)
    return replace(explanation, sentence=cause, outlook="passes") if cause else explanation


def explain_status(status: Mapping[str, Any], wording: Wording = FOR_USER) -> Iterator[Explanation]:
    """Explains the pod's own status, which is available even if the hub does not read events."""
    reports = [
        (_CONDITIONS[condition["reason"]], condition.get("message") or "")
        for condition in status.get("conditions") or ()
        if condition.get("type") == "PodScheduled" and condition.get("reason") in _CONDITIONS
    ]
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if waiting := (container.get("state") or {}).get("waiting"):
            reports.append((waiting.get("reason") or "", waiting.get("message") or ""))
    yield from filter(None, (explain(*report, wording) for report in reports))
    if status.get("phase") in ("Failed", "Succeeded"):
        reason, message = status.get("reason") or "", status.get("message") or ""
        known = explain(reason, message, wording)
        sentence = (
            known.sentence if known else "{Pod} ended as it started{retry_or_tell}.".format_map(wording)
        )
        yield Explanation(sentence, (message or reason)[:_LONGEST_RAW], "hopeless")


def hopeless(seen: Sequence[Explanation], is_placed: bool, grant: Grant) -> Explanation | None:
    """Returns the report that makes further waiting pointless, if any. `seen` is in order, oldest first."""
    if end := next((each for each in seen if each.outlook == "hopeless" and not each.is_schedulers), None):
        return end
    latest = next((each for each in reversed(seen) if each.is_schedulers), None)
    # If the site itself gave the pod its GPUs, it may be waiting for an autoscaler that we do not know of.
    if (
        not latest
        or is_placed
        or grant.is_sites_own
        or any(each.outlook == "machine_promised" for each in seen)
    ):
        return None
    if not grant.startup_seconds:
        return latest if latest.outlook == "hopeless" else None
    if latest.outlook == "full":  # A full node may get room, whatever the autoscaler says.
        return None
    return next((each for each in seen if each.outlook == "no_machine"), None)


def explain_rejection(message: str, wording: Wording = FOR_USER) -> Explanation:
    """Explains why the API server refused to create the pod."""
    raw = message[:_LONGEST_RAW]
    if found := re.search(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)", raw):
        with suppress(ValueError):  # The message may be truncated, or may come from a webhook.
            return _explain_quota(_amounts_in(found[1]), _amounts_in(found[2]), raw, wording)
    return Explanation("Kubernetes rejected {its_pod}{tell}.".format_map(wording), raw, "hopeless")


def _amounts_in(text: str) -> dict[str, Decimal]:
    pairs = (part.split("=") for part in text.split(",") if part)
    return {name: parse_quantity(amount) for name, amount in pairs}


def _explain_quota(
    asked: Mapping[str, Decimal], hard: Mapping[str, Decimal], raw: str, wording: Wording
) -> Explanation:
    what = listing(
        "GPUs" if may_be_gpu_resource(name) or "mig" in name else name.split(".")[-1] for name in asked
    )
    if any(amount > hard.get(name, amount) for name, amount in asked.items()):
        sentence = f"{wording['Pod']} needs more than the hub's whole quota of {what}."
        return Explanation(sentence, raw, "hopeless")
    return Explanation(f"The hub's quota of {what} is used up by other servers.", raw)
