"""GET /hub/api/gpu/offers, and the route that an open form refreshes from."""

from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, t4, v100

CONFIG = """
c.KubeSpawner.node_selector = {"pool": "users"}
c.KubeSpawner.tolerations = [{"key": "dedicated", "value": "user"}]
c.KubeSpawner.profile_list = [
    {"display_name": "Usual"},
    {"display_name": "Spot", "kubespawner_override": {"tolerations": [{"key": "spot", "value": "true"}]}},
]
c.JupyterHub.load_groups = {"lab": {"users": ["member"]}}
c.Spawner.group_overrides = {
    "lab": {"groups": ["lab"], "spawner_override": {"node_selector": {"pool": "lab"}}},
}
c.GPUSpawner.gpu_config = {"models": {"t4": {"label": "Small <b>one</b>", "description": "For courses"}}}
gpu_spawner.configure(c)
"""
USERS = {"pool": "users"}


def test_the_shape_of_an_offer(hub, cluster):
    cluster.add(t4(cards=2, replicas=4, labels=USERS))
    cluster.hold("t4", {GPU: 1})
    hub.catch_up()
    assert hub.offers(hub.user().token) == [
        {
            "model": "T4",
            "name": "Small <b>one</b>",
            "description": "For courses",
            "mode": "shared",
            "mig_profile": None,
            "sharing": "time-slicing",
            "resource": GPU,
            "memory_gb": 16,
            "total": 8,
            "free": 7,
            "max_count": 1,
            "max_free": 1,
            "simulated": True,
            "reserved": False,
            "waiting": 0,
            "startable": 0,
            "startup_seconds": None,
            "per_gpu": None,
        }
    ]
    assert "Small &lt;b&gt;one&lt;/b&gt;" in hub.user().log_in().form()
    assert "resourceslices" not in hub.log  # which this hub may not read


def test_counts_follow_the_cluster(hub, cluster):
    cluster.add(a100(labels=USERS))
    hub.expect_free({"A100-SXM4-40GB": 4})
    job = cluster.hold("a100", {GPU: 3})
    hub.expect_free({"A100-SXM4-40GB": 1})
    eventually(lambda: cluster.api.get(job)["status"]["phase"] == "Running")
    cluster.api.patch(f"{job}/status", {"status": {"phase": "Succeeded"}})
    hub.expect_free({"A100-SXM4-40GB": 4})
    cluster.api.patch("/api/v1/nodes/a100", {"spec": {"unschedulable": True}})
    hub.expect_free({})
    cluster.api.patch("/api/v1/nodes/a100", {"spec": {"unschedulable": False}})
    hub.expect_free({"A100-SXM4-40GB": 4})
    cluster.api.delete("/api/v1/nodes/a100")
    hub.expect_free({})


def test_each_user_is_offered_what_one_of_their_pods_can_reach(hub, cluster):
    cluster.add(
        t4("dedicated", labels=USERS, taints=["dedicated=user:NoSchedule"]),
        t4("other-team", labels=USERS, taints=["team=other:NoSchedule"]),
        v100(labels=USERS, taints=["spot=true:NoSchedule"]),
        a100(labels={"pool": "lab"}),
    )
    user, member = hub.user(), hub.user("member")
    hub.expect_free({"T4": 1, "V100-SXM2-16GB": 2}, user.token)
    hub.expect_free({"A100-SXM4-40GB": 4}, member.token)

    assert 'Choose the profile "Spot".' in user.refusal({"gpu_model": "v100", "profile": "usual"})
    assert "ruled out by the site's node selector" in user.refusal({"gpu_model": "a100"})
    assert user.start({"gpu_model": "v100", "profile": "spot"})["spec"]["nodeName"] == "v100"
    assert member.start({"gpu_count": 1})["spec"]["nodeName"] == "a100"


def test_page_views_make_no_kubernetes_request(hub, cluster):
    def lists():
        metrics = cluster.api._send("GET", "/metrics").text.splitlines()
        counts = [
            line for line in metrics if line.startswith("apiserver_request_total") and 'verb="LIST"' in line
        ]
        # KubeSpawner lists the pods of its own namespace again every few seconds.
        counts = [line for line in counts if 'scope="cluster"' in line]
        return [line for line in counts if 'resource="nodes"' in line or 'resource="pods"' in line]

    cluster.add(node("cpu", labels=USERS), t4(labels=USERS))
    hub.catch_up()
    user = hub.user().log_in()
    before = lists()
    for _ in range(5):
        assert "1 of 1 free" in user.form()
        assert hub.offers()
    assert lists() == before != []


def test_who_may_read_the_routes(hub):
    owner, other, admin = hub.user(), hub.user(), hub.user("admin")
    selector = f"/gpu/selector?user={owner.name}"
    for path in ("/gpu/offers", selector):
        assert hub.api("GET", path, token=None).status_code == 403
        assert hub.api("GET", path, token="wrong").status_code == 403
    assert hub.api("GET", selector, owner.token).status_code == 200
    assert hub.api("GET", selector, admin.token).status_code == 200
    assert hub.api("GET", selector, other.token).status_code == 404
    assert hub.api("GET", f"/gpu/selector?user={other.name}/&server=x", other.token).status_code == 404
    assert hub.api("GET", "/gpu/selector?user=nobody", admin.token).status_code == 404

    session = owner.log_in().session
    script = {"Sec-Fetch-Mode": "cors"}
    assert session.get(f"{hub.url}/api/gpu/offers", headers=script).status_code == 403
    with_token = {**script, "X-XSRFToken": session.cookies["_xsrf"]}
    assert session.get(f"{hub.url}/api/gpu/offers", headers=with_token).status_code == 200
