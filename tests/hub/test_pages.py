"""The hub's own pages: home, "not running", the spawn form and the progress page."""

import html
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.objects import node
from tests.support.browser import log_in, pick
from tests.support.cluster import eventually
from tests.support.nodes import GPU, t4, v100
from tests.support.pods import env

BASE_URL = "/prefix/"
CULLER_TOKEN = "only-for-the-culler"
CONFIG = f"""
import pathlib
pathlib.Path("site").mkdir(exist_ok=True)
for page in ("home", "not_running"):
    main = "{{% block main %}}{{{{ super() }}}}Our help{{% endblock %}}"
    pathlib.Path(f"site/{{page}}.html").write_text('{{% extends "templates/' + page + '.html" %}}' + main)
c.JupyterHub.template_paths = ["site"]
c.JupyterHub.authenticate_prometheus = False
c.JupyterHub.activity_resolution = 0
c.JupyterHub.services += [{{"name": "idle-culler", "api_token": {CULLER_TOKEN!r}}}]
c.JupyterHub.load_roles += [
    {{"name": "culler", "services": ["idle-culler"], "scopes": ["delete:servers"]}},
    {{"name": "guest", "users": ["guest"], "scopes": ["access:servers"]}},
]
c.KubeSpawner.poll_interval = 1
c.KubeSpawner.profile_list = [
    {{"display_name": "Plain", "default": True}},
    {{"display_name": "Other", "kubespawner_override": {{"environment": {{"PROFILE": "other"}}}}}},
    {{"display_name": "Own", "kubespawner_override": {{"extra_resource_limits": {{{GPU!r}: "1"}}}}}},
]
pool = {{"model": "L4", "per_node": 1, "node_selector": {{"pool": "l4"}}, "startup": "15m"}}
c.GPUSpawner.gpu_config = {{"pools": [pool], "limits": [{{"groups": ["one"], "max_gpus": 1}}]}}
gpu_spawner.configure(c)
"""
T4 = {"gpu_model": "T4"}


@pytest.fixture
def user(hub, cluster):
    cluster.add(t4(), v100(), node("cpu"))
    hub.catch_up()
    return hub.user().log_in()


def get(user, path, **options):
    return user.session.get(f"{user.hub.url}/{path}", **options)


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text.replace("</time>", ""))).split())


def link(page, text):
    return html.unescape(re.search(rf'href="([^"]*)">{text}', page.text)[1])


def told(user, text):
    """Waits until the home page says this, and returns the page."""
    return eventually(lambda: text in words(page := get(user, "home")) and page)


def follow(user, url):
    return user.session.get(user.hub.hub.url + url, allow_redirects=False).headers["Location"]


def model_of(server):
    assert server.outcome() is None
    return env(server.pod).get("GPU_SPAWNER_MODEL")


def form_of(user, server=""):
    """Gives a function that posts this form, as often as Back shows it again."""
    page = get(user, f"spawn/{user.name}/{server}".rstrip("/"))
    action = user.hub.hub.url + html.unescape(re.search(r'id="spawn_form"\s+action="([^"]+)"', page.text)[1])
    return lambda **fields: user.session.post(action, fields, allow_redirects=False).headers["Location"]


def test_each_page_tells_of_an_admins_stop_and_resumes_with_the_same_gpu(hub, cluster, user):
    server, path = user.named("lab"), f"/users/{user.name}/servers/lab"
    cluster.hold("t4", {GPU: 1})
    hub.catch_up()
    server.start({"gpu_count": 1, "profile": "other"})
    model = model_of(server)
    hub.api("DELETE", path, hub.user("admin").token).raise_for_status()
    notice = 'Your server "lab" was stopped by an admin on'
    assert "Our help" in words(told(user, notice))
    assert notice in words(get(user, f"spawn/{user.name}/lab"))
    assert notice not in words(get(hub.user("guest").log_in(), f"user/{user.name}/lab/tree"))
    page = get(user, f"user/{user.name}/lab/tree")
    assert notice in words(page)
    assert "Our help" in words(page)

    pending = follow(user, link(page, f"Resume with 1 {model} GPU"))
    assert parse_qs(urlsplit(pending).query) == {"next": [f"/prefix/hub/user/{user.name}/lab/tree"]}
    assert (model_of(server), env(server.pod)["PROFILE"]) == (model, "other")
    saved = hub.api("GET", f"/users/{user.name}").json()["servers"]["lab"]["user_options"]
    assert saved["gpu_model"] == model

    hub.api("DELETE", path, user.token).raise_for_status()
    eventually(lambda: "lab" not in hub.api("GET", f"/users/{user.name}").json()["servers"])
    assert "gpu-stopped" not in get(user, "home").text


def test_a_culled_server_resumes_without_even_its_profiles_gpu(hub, user):
    user.start({"profile": "own"})
    hub.api("DELETE", f"/users/{user.name}/server", CULLER_TOKEN).raise_for_status()
    page = told(user, "by the hub's culler")
    follow(user, link(page, "Resume without a GPU"))
    assert model_of(user) is None
    assert GPU not in user.pod["spec"]["containers"][0]["resources"].get("limits", {})


def test_our_own_routes_say_who_stopped_a_server(hub, user):
    uid = user.start(T4)["metadata"]["uid"]
    eventually(lambda: hub.api("DELETE", f"/gpu/servers/{uid}", hub.user("admin").token).ok)
    follow(user, link(told(user, "was stopped by an admin"), "Resume with 1 T4 GPU"))
    assert model_of(user) == "T4"
    eventually(lambda: hub.api("POST", "/gpu/release", user.token).ok)
    told(user, "to give its GPU back, as you asked. Resume with 1 T4 GPU")


def test_the_pages_lead_to_a_change_that_is_under_way(hub, user):
    user.start(T4)
    assert hub.api("POST", "/gpu/change", user.token, json={"gpu_model": "L4"}).status_code == 202
    user_pod = eventually(lambda: (pod := user.pod) and not pod["spec"].get("nodeName") and pod)
    assert env(user_pod)["GPU_SPAWNER_MODEL"] == "L4"
    progress = link(told(user, "Your server is changing its GPU."), "See the progress")
    assert progress == f"/prefix/hub/gpu/change?user={user.name}&server="
    assert follow(user, "/prefix/hub/spawn").startswith(progress)
    assert hub.metrics()["waiting_servers"] == 0
    assert "gpu_stopped" not in hub.api("GET", f"/users/{user.name}").json()["servers"][""]["state"]


def test_a_deleted_pod_and_a_kill_for_memory_are_told_and_a_cpu_server_is_not(hub, cluster, user):
    killed, plain = user.named("killed"), user.named("plain")
    for server, options in ((user, T4), (killed, {"gpu_model": "V100"}), (plain, {})):
        server.start(options)

    def path(server):
        return path_of({**server.pod, "apiVersion": "v1", "kind": "Pod"})

    def report(phase, state):
        ended = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": "2026-03-02T09:30:00Z"}
        container = killed.pod["status"]["containerStatuses"][0] | {state: {"terminated": ended}}
        status = {"phase": phase, "containerStatuses": [container]}
        cluster.api.patch(f"{path(killed)}/status", {"status": status})

    report("Running", "lastState")
    told(user, "It ran out of memory (RAM) on 2 March at 09:30 UTC, and was restarted")
    report("Failed", "state")
    cluster.api.delete(path(user))
    cluster.api.delete(path(plain))
    eventually(lambda: not hub.api("GET", f"/users/{user.name}").json()["servers"])
    text = words(page := get(user, "home"))
    assert re.search('Your server "killed" was killed on .* because it ran out of memory', text)
    assert re.search("Your server stopped on .* because its pod was deleted", text)
    assert '"plain"' not in text

    cluster.hold("t4", {GPU: 1})
    hub.catch_up()
    pending = follow(user, link(page, "Resume with 1 T4 GPU")).removeprefix("/prefix/hub/")
    eventually(lambda: re.search("is in use.* Resume without a GPU", words(get(user, pending))))


def test_a_link_for_another_gpu_offers_the_change(hub, user):
    user.named("lab").start(T4)
    spawn = f"/prefix/hub/spawn/{user.name}/lab"
    assert follow(user, f"{spawn}?gpu_model=t4&next=/prefix/there") == "/prefix/there"
    for keys in ("gpu_model=V100", "opt-gpu_model=V100"):
        offer = urlsplit(follow(user, f"{spawn}?{keys}&next=/prefix/there"))
        assert offer.path == "/prefix/hub/gpu/change"
        assert {key: value for key, (value,) in parse_qs(offer.query).items()} == {
            "user": user.name,
            "server": "lab",
            "next": "/prefix/there",
            "gpu_count": "1",
            "gpu_model": "V100",
        }
    stranger = hub.user().log_in()
    assert get(stranger, f"spawn/{user.name}/lab?gpu_model=V100", allow_redirects=False).status_code == 404


def test_a_form_that_is_posted_again_changes_the_wait(hub, cluster, user):
    cluster.hold("t4", {GPU: 1})
    hub.catch_up()
    hub.user(user.name, groups=["one"])
    post, second = form_of(user, "lab"), hub.user()
    server, waiting = user.named("lab"), {**T4, "gpu_wait": "true"}
    post(**waiting)
    first_try = server.hear("number 1 in line")
    second.wait(2, **T4)
    selector = hub.api("GET", "/gpu/selector", user.token, params={"user": user.name, "server": "lab"})
    assert "your other servers have" not in selector.json()["html"]
    post(**waiting)
    assert server.hear("number 1 in line") == first_try
    post(**waiting, profile="other")
    assert server.hear("number 1 in line") != first_try  # its link to cancel names another spawn
    told(user, 'Your server "lab" is number 1 in line for 1 T4 GPU.')

    post(gpu_model="V100")
    assert "V100" in model_of(server)
    second.hear("number 1 in line")
    assert follow(user, follow(user, post(**T4))).startswith("/prefix/hub/gpu/change?")


def test_an_open_home_page_comes_to_show_the_turn_and_so_do_the_admins_page_and_the_metrics(
    hub, cluster, user, browser
):
    job, admin = cluster.hold("t4", {GPU: 1}), hub.user("admin").log_in()
    hub.catch_up()
    page = log_in(browser, hub.url, user.name)
    user.start({**T4, "gpu_wait": "background"})
    page.goto(f"{hub.url}/home")
    row = page.locator(".gpu-server")
    expect(row).to_contain_text("Your server runs without a GPU, and is number 1 in line for 1 T4 GPU.")
    assert "The server runs meanwhile." in words(get(admin, "gpu/admin/now"))

    def line():
        found = hub.metrics()
        names = ("waiting_servers", "background_waiting_servers", "held_servers")
        return [*(found[name] for name in names), found["longest_blocked_wait_seconds"]]

    def last_activity():
        return hub.api("GET", f"/users/{user.name}").json()["last_activity"]

    assert line() == [1, 1, 0, 0]
    before = last_activity()
    cluster.api.delete(job)
    expect(row).to_contain_text("It is your turn for 1 T4 GPU. Your server has 5 minutes left to take it.")
    expect(page).to_have_title(re.compile("^Your GPU is ready"))
    assert last_activity() == before
    assert "Held until the user takes it, for 5 minutes at most." in words(get(admin, "gpu/admin/now"))
    assert line() == [1, 1, 1, 0]

    assert hub.api("POST", "/gpu/change", user.token, json={}).status_code == 202
    expect(row).to_contain_text("Your server has 1 T4 GPU.")
    assert "gpu_count=0" in row.get_by_role("link", name="Give back").get_attribute("href")
    page.click("#stop")
    expect(row).to_have_count(0)
    assert "gpu-stopped" not in get(user, "home").text
    assert page.errors == []


def test_the_progress_page_keeps_its_estimate_and_back_allows_another_choice(hub, cluster, user, browser):
    page = log_in(browser, hub.url, user.name)
    page.goto(f"{hub.url}/spawn?gpu_model=L4")
    pod = eventually(lambda: user.pod)["metadata"]
    about = {"kind": "Pod", **{key: pod[key] for key in ("name", "namespace", "uid")}}
    event = {"involvedObject": about, "reason": "TriggeredScaleUp", "message": "pod triggered scale-up"}
    event["lastTimestamp"] = pod["creationTimestamp"]
    metadata = {"name": "scale-up", "namespace": pod["namespace"]}
    cluster.add({"apiVersion": "v1", "kind": "Event", "metadata": metadata, **event})
    expect(page.locator("#progress-message")).to_contain_text("A machine is being started")
    estimate = page.locator("#gpu-estimate")
    expect(estimate).to_have_text(re.compile("a machine starts, which takes about 15 minutes"))
    expect(estimate).to_be_visible()

    page.go_back()
    pick(page, "V100")
    page.get_by_role("button", name="Start", exact=True).click()
    page.wait_for_url(f"**/user/{user.name}/**")
    assert "V100" in model_of(user)
    assert page.errors == []
