import re

from gpu_spawner.sandbox.objects import node
from tests.support.hub import race, running_hub
from tests.support.nodes import GPU, a100, t4, v100
from tests.support.pods import assert_no_gpu, env, tolerated

LIMITS = """
c.GPUSpawner.gpu_config = {"limits": [
    {"max_gpus": 2, "models": ["V100", "T4"]},
    {"groups": ["research"], "max_gpus": 4, "models": "any", "group_max_gpus": 3, "default_gpus": 2},
    {"groups": ["guests"], "max_gpus": 0},
]}
gpu_spawner.configure(c)
"""
CONFIG = f"""
own = {{"extra_resource_limits": {{"{GPU}": 1}}}}
c.KubeSpawner.profile_list = [
    {{"display_name": "Plain", "slug": "plain"}},
    {{"display_name": "Own", "slug": "own", "kubespawner_override": own}},
]

for slug, amounts in {{
    "volcano": {{"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "3000"}},
    "tencent": {{"tencent.com/vcuda-core": "20", "tencent.com/vcuda-memory": "10"}},
}}.items():
    override = {{"extra_resource_limits": amounts, "tolerations": [{{"operator": "Exists"}}]}}
    c.KubeSpawner.profile_list.append({{"display_name": slug, "kubespawner_override": override}})

def add_gpus(spawner, pod):
    if spawner.name == "hooked":
        pod.spec.containers[0].resources.limits = {{"{GPU}": "3"}}
    if spawner.name == "fraction":
        pod.metadata.annotations["gpu-fraction"] = "0.5"
    return pod

c.KubeSpawner.modify_pod_hook = add_gpus
{LIMITS}"""


def test_a_limit_holds_on_every_way_in(hub, cluster):
    cluster.add(a100(), v100(cards=4), node("cpu"))
    hub.catch_up()
    user, admin = hub.user().log_in(), hub.user("admin").log_in()
    too_many = "This server asks for 3 GPUs, but your limit is 2."
    assert user.submit({"gpu_count": "3"}) == too_many
    assert user.follow_link("gpu_count=3") == too_many
    assert user.refusal({"gpu_count": 3}) == too_many
    assert_no_gpu(user.start())  # a call with no body replays nothing that was refused
    user.stop()
    assert user.named("hooked").refusal({}) == too_many
    assert "you may not have this A100" in user.refusal({"gpu_model": "a100"})
    answer = admin.session.get(f"{hub.url}/spawn/{user.name}?gpu_count=3", allow_redirects=False)
    assert too_many in (user.outcome() if answer.is_redirect else answer.text)

    assert [(o["model"], o["max_count"]) for o in hub.offers(user.token)] == [("V100-SXM2-16GB", 2)]
    assert [o["max_count"] for o in hub.offers()] == [4, 4]
    assert "A100" not in user.form()
    assert "You may not use GPUs" in hub.user(groups=["guests"]).named("fraction").refusal({})


def test_of_eight_servers_started_at_once_two_get_gpus_whoever_asks(hub, cluster):
    cluster.add(a100(cards=8), v100(cards=8))
    hub.catch_up()
    for options in ({"gpu_count": 1}, {"profile": "own"}):
        user = hub.user()
        outcomes = race([user.named(f"s{i}") for i in range(8)], options)
        assert outcomes.count(None) == 2
        assert all("your other servers have 2" in outcome for outcome in filter(None, outcomes))
    assert [pod["spec"]["nodeName"] for pod in cluster.user_pods().values()] == ["v100"] * 4


def test_gpus_that_the_site_gets_in_its_own_way_count_and_their_pods_are_left_alone(hub, cluster):
    amounts = {"volcano.sh/vgpu-number": 8, "volcano.sh/vgpu-memory": 9000}
    amounts |= {"tencent.com/vcuda-core": 100, "tencent.com/vcuda-memory": 32}
    cluster.add(node("other", amounts), a100())
    hub.catch_up()
    assert "You may not use GPUs" in hub.user(groups=["guests"]).refusal({"profile": "tencent"})
    assert "not known to be such" in hub.user().refusal({"profile": "tencent"})

    user = hub.user(groups=["research"])
    pod = user.start({"profile": "tencent"})
    assert ("NVIDIA_VISIBLE_DEVICES" in env(pod), pod["spec"].get("affinity"), tolerated(pod)) == (
        False,
        None,
        {""},
    )
    user.named("fraction").start({})
    assert "its members have 2" in user.named("third").refusal({"profile": "volcano"})
    user.stop()
    user.named("third").start({"profile": "volcano"})
    assert "its members have 3" in user.refusal({"gpu_count": 1})


def test_a_group_shares_its_cap_and_a_stopped_server_frees_it(hub, cluster):
    cluster.add(a100(cards=8), t4())
    hub.catch_up()
    first, second = (hub.user(groups=["research"]).log_in() for _ in range(2))
    assert re.search(r'value="A100[^>]*checked', first.form())
    assert re.search(r'value="2" selected', first.form())
    first.start({"gpu_count": 2})
    assert "is 3 GPUs at a time, and its members have 2" in second.form()
    assert "The limit of your group research" in second.refusal({"gpu_count": 2})
    first.stop()
    second.start({"gpu_count": 3})


def test_limits_hold_across_a_crash_and_a_user_without_gpus_has_no_form(sandbox, cluster):
    cluster.add(v100(cards=4), node("cpu"))
    with running_hub(sandbox, LIMITS) as hub:
        user = hub.user()
        user.named("first").start({"gpu_count": 2})
        hub.restart()
        assert "your other servers have 2" in user.refusal({"gpu_count": 1})

        guest = hub.user(user.name, groups=["guests"]).log_in()
        assert hub.offers(guest.token) == []
        assert guest.session.get(f"{hub.url}/spawn", allow_redirects=False).is_redirect
        assert guest.outcome() is None  # though a GPU was the last thing saved
        assert_no_gpu(guest.pod)
        hub.stop_all()
