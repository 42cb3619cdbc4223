"""The selector beside a site's profiles, in KubeSpawner's own form."""

import json
import re

import jupyterhub
import pytest
from playwright.sync_api import expect

from gpu_spawner.sandbox.objects import node
from tests.support.browser import log_in, offer, pick
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, t4, v100
from tests.support.pods import assert_no_gpu, env, limits

CONFIG = """
def profile(name, options=None, **override):
    override["environment"] = {"PROFILE": name}
    return {"display_name": name, "kubespawner_override": override, "profile_options": options or {}}

images = {"image": {"display_name": "Image", "choices": {
    name: {"display_name": name, "kubespawner_override": {"image": name}} for name in ("plain", "torch")
}}}
one_gpu = {"nvidia.com/gpu": "1"}
on_t4 = {"nvidia.com/gpu.product": "Tesla-T4"}
CPU = profile("CPU", images, node_selector={"pool": "cpu"})
T4 = profile("T4", images, extra_resource_limits=one_gpu, node_selector=on_t4, mem_limit="8G")
PROFILES = {
    "cpu-first": [CPU, T4],
    "gpu-first": [T4, CPU],
    "gpu-only": [T4],
    "any-gpu": [profile("Any", extra_resource_limits=one_gpu)],
    "pinned": [
        profile("Pinned", extra_resource_limits=one_gpu, node_selector={"kubernetes.io/hostname": "t4"}),
    ],
    "callable": [profile("Called", extra_resource_limits=lambda spawner: one_gpu), CPU],
    "clash": [CPU, profile("Counted", {"gpu_count": {"choices": {
        n: {"display_name": n, "kubespawner_override": {"extra_resource_limits": {"nvidia.com/gpu": n}}}
        for n in "12"
    }}})],
    "two-options": [profile("Two", {
        "card": {"display_name": "Card", "choices": {
            "no": {"display_name": "No", "kubespawner_override": {}},
            "yes": {"display_name": "Yes", "kubespawner_override": {"extra_resource_limits": one_gpu}},
        }},
        "node": {"display_name": "Node", "choices": {
            "any": {"display_name": "Any", "kubespawner_override": {}},
            "t4": {"display_name": "T4", "kubespawner_override": {"node_selector": on_t4}},
        }},
    })],
    "by-option": [profile("Only", {"node": {"display_name": "Node", "choices": {
        "cpu": {"display_name": "Small", "kubespawner_override": {"node_selector": {"pool": "cpu"}}},
        "t4": {"display_name": "With a T4", "kubespawner_override": {"node_selector": on_t4}},
    }}})],
}

def profiles(spawner):
    return next((PROFILES[g.name] for g in spawner.user.groups if g.name in PROFILES), [])

def mark(spawner, pod):
    if spawner.user.name == "counts-on-a-gpu":
        spawner.extra_resource_limits["nvidia.com/gpu"]
    pod.metadata.annotations["hook-saw"] = str(dict(spawner.extra_resource_limits))
    return pod

def mark_early(spawner):
    spawner.environment["EARLY"] = str(len(spawner.extra_resource_limits))

c.KubeSpawner.profile_list = profiles
c.KubeSpawner.group_overrides = {
    "all": {"groups": ["site-wide"], "spawner_override": {"extra_resource_limits": one_gpu}},
}
c.KubeSpawner.pre_spawn_hook = mark_early
c.KubeSpawner.modify_pod_hook = mark
c.GPUSpawner.gpu_config = {
    "models": {"A100": {"override": {"mem_guarantee": "32G"}}},
    "limits": [{"groups": ["guests"], "max_gpus": 0}],
}
gpu_spawner.configure(c)
"""


@pytest.fixture(autouse=True)
def _nodes(hub, cluster):
    cluster.add(node("cpu", labels={"pool": "cpu"}), t4(), a100())
    hub.catch_up()


@pytest.fixture
def take_t4(hub, cluster):
    def take():
        job = cluster.hold("t4", {GPU: 1})
        hub.catch_up()
        return lambda: cluster.api.delete(job)

    return take


@pytest.fixture
def open_form(browser, hub):
    pages = []

    def open_form(group):
        user = hub.user(groups=[group])
        pages.append(log_in(browser, hub.url, user.name))
        return user, pages[-1]

    yield open_form
    for page in pages:
        page.context.close()


def summary(pod):
    return env(pod).get("PROFILE"), pod["spec"]["nodeName"], limits(pod).get(GPU)


def start(page, user):
    page.get_by_role("button", name="Start").click()
    eventually(lambda: user.pod is not None)
    assert user.outcome() is None
    return summary(user.pod)


def test_a_user_who_chose_no_profile_gets_one_that_can_have_the_gpu(hub):
    user = hub.user(groups=["cpu-first"]).log_in()
    for ask in (
        lambda: user.follow_link("gpu_model=t4"),
        lambda: user.submit({"gpu_model": "T4", "profile": "cpu", "profile-option-cpu--image": "plain"}),
        lambda: user.ask({"gpu_model": "t4"}) or user.outcome(),
    ):
        assert ask() is None
        assert (summary(user.pod), user.saved_options["profile"]) == (("T4", "t4", "1"), "t4")
        user.stop()
    assert summary(hub.user(groups=["by-option"]).start({"gpu_model": "t4"})) == ("Only", "t4", "1")


def test_a_user_who_chose_a_profile_is_told_which_would_work(hub):
    user = hub.user(groups=["cpu-first"]).log_in()
    message = 'The profile "CPU" cannot have this GPU. Choose the profile "T4".'
    assert user.refusal({"profile": "cpu", "gpu_model": "t4"}) == message
    assert user.submit({"gpu_model": "T4", "profile": "cpu", "profile-option-cpu--image": "torch"}) == message
    assert hub.user(groups=["by-option"]).refusal({"profile": "only", "gpu_model": "t4"}) == (
        'The profile "Only" cannot have this GPU. Choose the profile "Only" with Node set to "With a T4".'
    )


def test_an_unknown_profile_or_choice_is_named(hub):
    user = hub.user(groups=["cpu-first"]).log_in()
    assert user.follow_link("gpu_model=t4&profile=nope").startswith(
        "You have no profile 'nope': choose cpu or t4."
    )
    assert "use plain or torch" in user.refusal({"gpu_model": "t4", "profile": "t4", "image": "nope"})


def test_a_count_of_0_is_no_gpu_whatever_the_default_profile_has(hub):
    for group, profile in (
        ("gpu-first", "CPU"),
        ("gpu-only", "T4"),
        ("site-wide", None),
        ("callable", "CPU"),
    ):
        pod = hub.user(groups=[group]).start({"gpu_count": 0})
        assert_no_gpu(pod)
        assert (summary(pod), pod["metadata"]["annotations"]["hook-saw"]) == ((profile, "cpu", None), "{}")


def test_a_server_that_fails_for_want_of_the_gpu_that_we_took_away_does_not_count(hub):
    hub.user().start({})  # a success resets the hub's count of failures
    seen = len(hub.log)
    for _ in range(3):
        assert "no node on which your server could run without a GPU" in hub.user(groups=["pinned"]).refusal(
            {"gpu_count": 0}
        )
        assert "Tell your admin." in hub.user("counts-on-a-gpu", ["site-wide"]).refusal({"gpu_count": 0})
    assert "consecutive" not in hub.log[seen:]


def test_a_user_who_may_have_no_gpu_starts_without_the_one_that_everyone_gets(hub):
    assert_no_gpu(hub.user(groups=["site-wide", "guests"]).start({}))


def test_the_selector_works_with_a_profile_whose_option_has_the_name_of_one_of_our_keys(hub):
    user = hub.user(groups=["clash"]).log_in()
    assert user.follow_link("gpu_model=t4") is None
    assert summary(user.pod) == ("Counted", "t4", "1")
    user.stop()
    fields = {
        "gpu_model": "a100",
        "gpu_count": "3",
        "profile": "counted",
        "profile-option-counted--gpu_count": "2",
    }
    assert user.submit(fields) is None
    user.stop()
    assert summary(user.start()) == ("Counted", "a100", "3")  # as it was saved
    assert "set by the form only" in hub.user().refusal({"gpu_request": {"gpu_count": 1}})


def test_options_that_say_nothing_of_gpus_give_the_profiles_own(hub):
    user = hub.user(groups=["gpu-first"]).log_in()
    assert user.follow_link("colour=red") is None
    assert summary(user.pod) == ("T4", "t4", "1")
    user.stop()
    # As the form of the first release saved an untouched selector.
    assert summary(user.start({"profile": "t4", "gpu_count": 0})) == ("T4", "t4", "1")


def test_hooks_see_the_selectors_gpu_in_the_spawners_settings(hub):
    pod = hub.user().start({"gpu_model": "a100", "gpu_count": 2})
    assert (pod["metadata"]["annotations"]["hook-saw"], env(pod)["EARLY"]) == (str({GPU: 2}), "1")
    pod = hub.user(groups=["gpu-only"]).start(
        {"gpu_model": "a100"}
    )  # whose profile writes its amount as text
    assert pod["metadata"]["annotations"]["hook-saw"] == str({GPU: "1"})
    pod = hub.user().start({"gpu_count": 0})
    assert (pod["metadata"]["annotations"]["hook-saw"], env(pod)["EARLY"]) == ("{}", "0")


def test_a_models_memory_guarantee_raises_the_profiles_limit(hub):
    pod = hub.user(groups=["gpu-only"]).start({"gpu_model": "a100"})
    assert (pod["spec"]["nodeName"], limits(pod)["memory"]) == ("a100", str(32 * 2**30))


def test_the_profiles_model_stays_for_as_long_as_it_can_serve_the_request(hub, cluster):
    cluster.add(v100("small", labels={f"{GPU}.memory": "8192"}))
    hub.catch_up()
    assert hub.user(groups=["gpu-only"]).start({"gpu_count": 1})["spec"]["nodeName"] == "t4"
    assert hub.user(groups=["gpu-only"]).start({"gpu_count": 1})["spec"]["nodeName"] == "small"


def test_a_profiles_own_gpu_that_is_taken_is_refused_at_once_or_waited_for(hub, take_t4):
    give_back = take_t4()
    first, second = hub.user(groups=["cpu-first"]), hub.user()
    assert first.refusal({"profile": "t4"}).startswith("The only T4 GPU is in use.")
    assert first.refusal({"profile": "t4"}).endswith("Or wait in line.")
    assert "in line for 1 T4 GPU" in first.wait(1, profile="t4")["message"]
    second.wait(2, gpu_model="t4")
    assert first.pod is None
    give_back()
    assert first.outcome() is None
    assert (summary(first.pod), second.pod) == (("T4", "t4", "1"), None)


def test_gpu_wait_alone_asks_for_one_gpu(hub):
    assert limits(hub.user().start({"gpu_wait": True})) == {GPU: "1"}


def test_a_profile_for_any_gpu_is_recorded_with_the_one_that_it_gets(hub, cluster, take_t4):
    cluster.add(v100(replicas=2))
    take_t4()
    pod = hub.user(groups=["any-gpu"]).start({})
    grant = json.loads(pod["metadata"]["annotations"]["gpu-spawner/grant"])
    assert pod["spec"]["nodeName"] == "a100"
    assert (grant["model"], grant["mode"], grant["shared"]) == ("A100-SXM4-40GB", "exclusive", False)


def test_the_form_switches_to_a_profile_that_can_have_the_gpu_and_back(open_form):
    user, page = open_form("cpu-first")
    offer(page, "NVIDIA T4").check()
    expect(page.locator("#profile-item-t4")).to_be_checked()
    expect(page.locator("#gpu-profile-note")).to_have_text(
        'The profile is now "T4", which can have this GPU.'
    )
    offer(page, "No GPU").check()
    expect(page.locator("#profile-item-cpu")).to_be_checked()
    offer(page, "A100").check()
    assert start(page, user) == ("T4", "a100", "1")


def test_the_form_leaves_a_chosen_profile_and_names_the_one_that_would_work(open_form):
    _, page = open_form("cpu-first")
    page.locator("#profile-item-cpu").click()
    offer(page, "NVIDIA T4").check()
    expect(page.get_by_role("status")).to_contain_text('Choose the profile "T4" below.')
    expect(page.locator("#profile-item-cpu")).to_be_checked()


def test_the_form_never_says_no_gpu_above_a_profile_that_has_one(open_form):
    user, page = open_form("gpu-first")
    expect(offer(page, 'The profile "T4" has 1 T4 GPU')).to_be_checked()
    offer(page, "No GPU").check()
    expect(page.locator("#profile-item-cpu")).to_be_checked()
    page.locator("#profile-item-t4").click()
    expect(offer(page, "No GPU")).not_to_be_checked()
    assert start(page, user) == ("T4", "t4", "1")


def test_the_form_shows_a_gpu_that_one_option_adds_while_another_picks_the_node(open_form):
    user, page = open_form("two-options")
    page.locator("[name=profile-option-two--card]").select_option("yes")
    page.locator("[name=profile-option-two--node]").select_option("t4")
    expect(offer(page, 'The profile "Two" has 1 GPU')).to_be_checked()
    assert start(page, user) == ("Two", "t4", "1")


def test_the_form_keeps_a_refused_choice_and_asks_how_to_wait_for_it(open_form, hub, take_t4):
    user, page = open_form("cpu-first")
    give_back = take_t4()
    page.goto(f"{hub.url}/spawn/{user.name}/second?gpu_model=t4")
    page.goto(f"{hub.url}/spawn/{user.name}/second")
    expect(offer(page, "NVIDIA T4")).to_be_checked()
    expect(page.get_by_role("status")).to_have_text("Your choice is not free now. How do you want to wait?")
    page.get_by_label("Wait on the next page").check()
    page.get_by_role("button", name="Start").click()
    named = user.named("second")
    expect(page.locator("#progress-message")).to_contain_text("number 1 in line")
    give_back()
    assert named.outcome() is None
    assert summary(named.pod) == ("T4", "t4", "1")
    assert "data-kept" not in user.log_in().form()


def test_the_form_keeps_a_refused_profile_and_its_options(open_form, take_t4):
    user, page = open_form("cpu-first")
    take_t4()
    page.locator("#profile-item-t4").click()
    page.locator("[name=profile-option-t4--image]").select_option("torch")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("body")).to_contain_text("The only T4 GPU is in use.")
    page.goto(f"{user.hub.url}/spawn")
    expect(offer(page, 'The profile "T4" has')).to_be_checked()
    expect(page.locator("[name=profile-option-t4--image]")).to_have_value("torch")
    expect(page.get_by_role("radio", name="Do not wait")).to_be_checked()
    expect(page.get_by_role("radio", name="Start without a GPU")).to_be_hidden()
    page.get_by_label("Wait on the next page").check()
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#progress-message")).to_contain_text("number 1 in line")


def test_a_running_server_is_offered_what_its_profile_can_have(open_form, hub, take_t4):
    user, page = open_form("cpu-first")
    user.named("small").start({"profile": "cpu"})
    page.goto(f"{hub.url}/gpu/change?user={user.name}&server=small")
    expect(page.locator("#gpu-notes")).to_contain_text("Other GPUs need another profile")
    expect(page.get_by_role("radio")).to_have_count(1)
    expect(offer(page, "No GPU")).not_to_be_checked()

    user.start({"profile": "t4", "gpu_model": "a100", "gpu_count": 3})
    take_t4()
    page.goto(f"{hub.url}/gpu/change?gpu_model=a100&gpu_count=4&gpu_wait=background")
    expect(offer(page, "A100")).to_be_checked()
    expect(page.get_by_label("Number of GPUs")).to_have_value("4")
    expect(page.get_by_role("radio", name="Do not wait")).to_be_checked()
    pick(page, "NVIDIA T4")
    ways = page.get_by_role("group", name="How to wait").get_by_role("radio")
    expect(ways).to_have_accessible_name(re.compile("You keep working"))
    expect(ways).to_be_checked()
    with page.expect_response("**/api/gpu/selector*") as refresh:
        pick(page, "No GPU")
    assert refresh.value.ok
    expect(offer(page, "No GPU")).to_be_checked()  # though the profile has a GPU
    expect(ways).to_have_count(0)
    assert page.errors == []


def test_a_refusal_on_the_waiting_page_leads_back_to_the_form(open_form, hub, cluster, take_t4):
    user, page = open_form("cpu-first")
    take_t4()
    page.goto(f"{hub.url}/spawn?gpu_model=t4&gpu_wait=true")
    expect(page.locator("#progress-message")).to_contain_text("number 1 in line")
    expect(page.get_by_role("link", name="Choose again")).to_be_hidden()
    cluster.api.delete("/api/v1/nodes/t4")
    page.get_by_role("link", name="Choose again").click()
    expect(offer(page, "A100")).to_be_enabled()
    assert user.pod is None


@pytest.mark.skipif(jupyterhub.version_info[0] < 6, reason="JupyterHub 5 has no such button")
def test_stop_server_on_the_waiting_page_stops_the_server_that_waits(open_form, hub, take_t4):
    user, page = open_form("cpu-first")
    take_t4()
    running = user.start({"profile": "cpu"})["metadata"]["uid"]
    user.named("second").wait(1, gpu_model="t4")
    page.goto(f"{hub.url}/spawn-pending/{user.name}/second")
    expect(page.locator("#progress-message")).to_contain_text("number 1 in line")
    page.get_by_role("button", name="Stop Server").click()
    eventually(lambda: list(hub.api("GET", f"/users/{user.name}").json()["servers"]) == [""])
    assert user.pod["metadata"]["uid"] == running
