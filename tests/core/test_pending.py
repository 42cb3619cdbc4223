"""The scheduler's and the quota's real words are in tests/hub. These parts do not run in the sandbox."""

import pytest

from gpu_spawner.core.grant import Grant
from gpu_spawner.core.pending import explain, explain_rejection, explain_status, hopeless

NO_NODE = (
    "FailedScheduling",
    "0/2 nodes are available: 2 node(s) didn't match Pod's node affinity/selector.",
)
FULL = ("FailedScheduling", "0/2 nodes are available: 1 Insufficient nvidia.com/gpu. preemption: 0/2 nodes")
ZONE = ("FailedScheduling", "0/1 nodes are available: 1 node(s) had volume node affinity conflict.")
NO_GROUP = ("NotTriggerScaleUp", "pod didn't trigger scale-up: 1 node(s) had untolerated taint {a: b}")
AT_MAXIMUM = ("NotTriggerScaleUp", f"{NO_GROUP[1]}, 1 max node group size reached")
NO_POOL = (
    "FailedScheduling",
    'Failed to schedule pod, incompatible requirements, label "x" does not have known values',
)
AT_LIMIT = ("FailedScheduling", f"{NO_POOL[1]}; all available instance types exceed limits for nodepool")
COMING = ("TriggeredScaleUp", "pod triggered scale-up: [{gpus 0->1 (max: 2)}]")


def pull(cause):
    return "Failed", f'Failed to pull image "lab:1": {cause}'


def grant(**fields):
    return Grant("nvidia.com/gpu", 1, None, False, (), **fields)


POOL = grant(startup_seconds=900)


@pytest.mark.parametrize(
    ("reports", "given", "words", "is_hopeless"),
    [
        ([FULL], grant(), "GPUs that suit your server are in use", False),
        ([NO_NODE], grant(), "No machine that suits", False),
        ([ZONE], grant(), "storage is in a zone", True),
        ([ZONE], POOL, "storage is in a zone", False),
        ([ZONE], grant(is_sites_own=True), "storage is in a zone", False),
        ([ZONE, FULL], grant(), "in use", False),
        ([(ZONE[0], f"{ZONE[1]} 1 Insufficient nvidia.com/gpu")], grant(), "not in the zone", False),
        ([NO_NODE, NO_GROUP], POOL, "knows no kind of machine", True),
        ([NO_NODE, NO_POOL], POOL, "knows no kind of machine", True),
        (
            [NO_NODE, (NO_GROUP[0], "2 pod has unbound immediate PersistentVolumeClaims")],
            POOL,
            "storage",
            False,
        ),
        ([(ZONE[0], f"{ZONE[1]} 1 node(s) were unschedulable")], grant(), "No working machine", False),
        ([FULL, NO_GROUP], POOL, "knows no kind of machine", False),
        ([NO_NODE, COMING, NO_GROUP], POOL, "knows no kind of machine", False),
        ([NO_NODE, AT_MAXIMUM], POOL, "as many machines as it may", False),
        ([NO_NODE, AT_LIMIT], POOL, "as many machines as it may", False),
        ([("Nominated", "Pod should schedule on: nodeclaim/gpus-1")], POOL, "being started", False),
        (
            [("NotTriggerScaleUp", "pod didn't trigger scale-up: 1 in backoff after failed scale-up")],
            POOL,
            "try again",
            False,
        ),
        (
            [pull('rpc error: code = NotFound desc = failed to resolve reference "lab:1"')],
            POOL,
            "does not exist",
            True,
        ),
        (
            [pull("pull access denied, repository does not exist or may require authorization")],
            POOL,
            "does not exist",
            True,
        ),
        ([pull("dial tcp: i/o timeout")], POOL, "will try again", False),
        ([pull("429 Too Many Requests - toomanyrequests: access denied for now")], POOL, "limiting", False),
        ([("BackOff", 'Back-off pulling image "lab:1"')], POOL, "will try again", False),
        (
            [("Failed", "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.6")],
            POOL,
            "newer GPU driver",
            True,
        ),
        (
            [("UnexpectedAdmissionError", "Allocate failed due to no healthy devices present")],
            POOL,
            "may be faulty",
            True,
        ),
        ([("OutOfnvidia.com/gpu", "Node didn't have enough resource")], POOL, "turned out to be full", True),
    ],
)
def test_each_report_is_one_sentence_and_only_what_cannot_heal_ends_the_wait(
    reports, given, words, is_hopeless
):
    seen = [explain(*report) for report in reports]
    assert words in seen[-1].sentence
    assert seen[-1].raw == reports[-1][1]
    assert bool(hopeless(seen, False, given)) is is_hopeless


def test_a_pod_that_has_ended_is_hopeless_whatever_the_reason():
    [explanation] = explain_status({"phase": "Failed", "reason": "Evicted", "message": "Low on disk."})
    assert (explanation.outlook, explanation.raw) == ("hopeless", "Low on disk.")


@pytest.mark.parametrize(
    ("asked", "hard", "sentence"),
    [
        ("limits.cpu=500m", "limits.cpu=700m", "The hub's quota of cpu is used up by other servers."),
        ("limits.cpu=900m", "limits.cpu=700m", "Your server needs more than the hub's whole quota of cpu."),
        (
            "requests.memory=1Gi,requests.nvidia.com/mig-1g.5gb=1",
            "requests.memory=2G,requests.nvidia.com/mig-1g.5gb=1",
            "The hub's quota of memory and GPUs is used up by other servers.",
        ),
    ],
)
def test_a_quota_that_is_used_up_differs_from_one_that_is_too_small(asked, hard, sentence):
    message = f'pods "a" is forbidden: exceeded quota: q, requested: {asked}, used: {hard}, limited: {hard}'
    assert explain_rejection(message).sentence == sentence
