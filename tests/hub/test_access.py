"""Who may use each route, and that names stay text on every page."""

import csv
import html
import json
import re
from itertools import product
from urllib.parse import quote

import pytest
from tornado.web import RequestHandler

from gpu_spawner.hub.routes import ROUTES
from gpu_spawner.sandbox.cluster import DRA_RULES, GPU_RULES
from gpu_spawner.sandbox.dra import device, device_classes
from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually
from tests.support.hub import User, new_session
from tests.support.nodes import dra_node, t4
from tests.support.pods import env
from tests.support.workloads import run


def marked(word):
    return f"<img src={word}>&\"'[red]"


USER, GROUP, SERVER = f"={marked('user')}", marked("group"), marked("server")
RULES = GPU_RULES + DRA_RULES
GPU_CONFIG = {
    "models": {"T4": {"label": marked("label"), "description": marked("description")}},
    "pools": [
        {
            "model": marked("pool"),
            "mig_profile": marked("slice"),
            "per_node": 1,
            "node_selector": {"pool": "a"},
        }
    ],
    "limits": [{"groups": [GROUP], "group_max_gpus": 1}],
    "idle": {"stop_after": "1s", "warn_before": "0.5s"},
}
CONFIG = f"""
c.JupyterHub.load_groups = {{{GROUP!r}: {{"users": [{USER!r}]}}}}
c.GPUSpawner.gpu_config = {GPU_CONFIG!r}
gpu_spawner.configure(c)
"""

LOGIN, HOME = "to /hub/login", "to /hub/home"
CALLERS = ("nobody", "other", "owner", "admin")
# Each is asked about the owner's server. The answers are in the order of CALLERS.
EXPECTED = {
    ("GET", "/api/gpu/offers"): (403, 200, 200, 200),
    ("POST", "/api/gpu/activity"): (403, 403, 403, 403),  # only a server may, with its own token
    ("GET", "/api/gpu/selector"): (403, 404, 200, 200),
    ("GET", "/gpu/cancel"): (LOGIN, 404, HOME, HOME),
    ("GET", "/gpu/change"): (LOGIN, 403, 200, 200),
    ("POST", "/gpu/change"): (403, 403, 400, 400),  # with no GPU picked
    ("GET", "/api/gpu/change"): (403, 403, 200, 200),
    ("POST", "/api/gpu/change"): (403, 403, 400, 400),  # with no request in the body
    ("DELETE", "/api/gpu/change"): (403, 403, 204, 204),
    ("POST", "/api/gpu/release"): (403, 403, 409, 409),  # of a server that has no GPU
    ("POST", "/api/gpu/extend"): (403, 403, 400, 400),  # with an unknown key in the body
    ("POST", "/api/gpu/verdict"): (403, 403, 200, 200),
    ("GET", "/api/gpu/runs"): (403, 200, 200, 200),  # always the caller's own
    ("PUT", "/api/gpu/runs/([0-9a-f]{8})"): (403, 400, 400, 400),  # with an unknown key in the body
    ("POST", "/api/gpu/runs/([0-9a-f]{8})"): (403, 404, 404, 404),
    ("DELETE", "/api/gpu/runs/([0-9a-f]{8})"): (403, 404, 404, 404),
    ("GET", "/gpu/home"): (403, 200, 200, 200),
    ("GET", "/gpu/restart"): (LOGIN, 404, "to /hub/spawn-pending/owner", "to /hub/spawn-pending/owner"),
    ("POST", "/api/gpu/resume"): (403, 404, 200, 200),
    ("DELETE", "/api/gpu/line/([^/]+)"): (403, 409, 409, 409),  # of a wait that has ended
    ("GET", "/gpu/me"): (LOGIN, 200, 200, 200),
    ("GET", "/api/gpu/me"): (403, 200, 200, 200),
    ("GET", "/api/gpu/usage"): (403, 200, 200, 200),
    ("DELETE", "/api/gpu/servers/([^/]+)"): (403, 409, 409, 409),  # of a pod that has gone
    ("GET", "/api/gpu/bookings"): (403, 200, 200, 200),  # those of the caller's groups
    ("POST", "/api/gpu/bookings"): (403, 403, 403, 400),  # with no booking in the body
    ("GET", "/api/gpu/bookings/([^/]+)"): (403, 403, 403, 404),
    ("DELETE", "/api/gpu/bookings/([^/]+)"): (403, 403, 403, 404),
    ("POST", "/api/gpu/bookings/([^/]+)/make-way"): (403, 403, 403, 404),
    ("GET", "/gpu/admin"): (LOGIN, 403, 403, 200),
    ("GET", "/gpu/admin/now"): (403, 403, 403, 200),
    ("GET", "/gpu/admin/static/(.*)"): (200, 200, 200, 200),
    ("HEAD", "/gpu/admin/static/(.*)"): (200, 200, 200, 200),
    ("GET", "/gpu/static/(.*)"): (200, 200, 200, 200),
    ("HEAD", "/gpu/static/(.*)"): (200, 200, 200, 200),
}


def test_every_route_has_an_expectation():
    served = {
        (method.upper(), route)
        for route, handler, *_ in ROUTES
        for method in ("get", "head", "post", "put", "patch", "delete")
        if getattr(handler, method) is not getattr(RequestHandler, method)
    }
    assert served == EXPECTED.keys()


def browse(user, method, route, **options):
    """As a page of the hub's own would."""
    headers = {"X-XSRFToken": user.session.cookies.get("_xsrf", "")}
    return user.session.request(
        method, user.hub.url + route, headers=headers, allow_redirects=False, **options
    )


def logged_in(user):
    user.log_in().session.get(f"{user.hub.url}/home")  # which renews the XSRF cookie
    return user


def test_every_route_as_nobody_as_another_user_and_as_an_admin(hub, cluster):
    cluster.add(t4(), node("cpu"))
    hub.catch_up()
    users = {name: logged_in(hub.user(name)) for name in CALLERS[1:]}
    users["nobody"] = User(hub, "nobody")
    users["nobody"].session = new_session()
    users["owner"].start({"gpu_model": "T4"})
    eventually(lambda: "owner" in hub.api("GET", "/gpu/usage").text)
    users["owner"].stop()
    users["owner"].start({"gpu_count": 0})
    tokens = {name: users[name].token for name in CALLERS[1:]}
    asking = {"params": {"user": "owner", "attempt": "guess", "run": "earlier"}, "json": {"use": "busy"}}

    def answer(name, method, route):
        route = route.replace("(.*)", "admin.js" if "admin" in route else "selector.js")
        route = route.replace("([^/]+)", "gone").replace("([0-9a-f]{8})", "0123abcd")
        responses = [browse(users[name], method, route, **asking)]
        if route.startswith("/api/"):
            responses.append(hub.api(method, route.removeprefix("/api"), tokens.get(name, "wrong"), **asking))
            assert responses[0].status_code == responses[1].status_code, (name, route)
        for response in responses:
            if response.ok and not response.is_redirect and name in ("nobody", "other"):
                assert "owner" not in response.text, (name, route)
        location = responses[0].headers.get("Location")
        return f"to {location.partition('?')[0]}" if location else responses[0].status_code

    assert {key: tuple(answer(name, *key) for name in CALLERS) for key in EXPECTED} == EXPECTED
    assert "owner" in browse(users["admin"], "GET", "/api/gpu/usage").text
    assert users["owner"].pod


@pytest.mark.parametrize(
    "path", ["..%2Froutes.py", "%2E%2E/templates/selector.html", "%00", "a" * 5000], ids=len
)
def test_the_static_route_serves_its_own_folder_alone(module_hub, path):
    with new_session() as session:
        assert session.get(f"{module_hub.url}/gpu/static/{path}").status_code in (403, 404)


def test_no_query_is_a_server_error(module_hub):
    admin = logged_in(module_hub.user("admin"))
    keys = {
        "/api/gpu/selector": ("user", "server"),
        "/gpu/cancel": ("user", "server", "attempt"),
        "/gpu/restart": ("user", "server", "gpu", "next"),
        "/api/gpu/usage": ("by", "format", "since", "until"),
        "/gpu/admin": ("user", "period", "from", "to"),
    }
    for route, names in keys.items():
        for key, value in product(names, ("\0%s%(a)s{0}/!user=a", "9" * 5000, b"\xff")):
            response = browse(admin, "GET", route, params={"user": "admin", "attempt": "a", key: value})
            assert response.status_code in (200, 302, 400, 404), (route, key)


def assert_text(page, *words):
    """No name has become an element, and these are there to read."""
    page = re.sub(r'user: "[^\n]*",', "", page)  # JupyterHub's own script has the name, in a string
    assert not re.findall(r"<img src=\w+>", page, re.IGNORECASE)
    assert [word for word in words if marked(word) not in html.unescape(page)] == []


def test_markup_in_names_stays_text(hub, cluster):
    # A product's name loses its punctuation on the way to a model's, and a profile's does not.
    cluster.add(t4(), *device_classes(), *dra_node(devices=[device(marked("product"), 4864, marked("dra"))]))
    hub.catch_up()
    admin, user, waiter = logged_in(hub.user("admin")), User(hub, quote(USER), ""), hub.user()
    browser = logged_in(User(hub, USER))
    assert_text(browser.form(), "label", "description", "slice", "dra")
    refusal = browse(browser, "GET", "/spawn", params={"gpu_count": marked("count")})
    assert_text(refusal.text.partition("spawn-error-msg")[2].partition("</p>")[0], "slice", "dra")

    # JupyterHub 6 takes no markup in a server's name.
    server = user.named(quote(SERVER))
    if not hub.api("POST", server._path, json={"gpu_model": "T4"}).ok:
        assert hub.api("GET", "/").json()["version"] >= "6"
        server = user.named("plain")
        assert server.ask({"gpu_model": "T4"}) is None
    assert server.outcome() is None
    user.ask({"gpu_count": 1})
    assert_text(user.hear(GROUP).get("html_message", ""))  # the page shows `message` as text
    assert_text(browse(browser, "GET", f"/spawn-pending/{user.name}").text)
    assert_text(browser.form(), "group")
    assert_text(browse(browser, "GET", "/api/gpu/selector", params={"user": USER}).json()["html"], "group")

    assert waiter.ask({"gpu_mig_profile": marked("slice")}) is None
    assert_text(waiter.hear(marked("slice"))["html_message"], "slice")

    def reports():
        for by, name in (("user", f"'{USER}"), ("group", GROUP)):
            table = hub.api("GET", "/gpu/usage", params={"by": by, "format": "csv"}).text
            assert name in [row[0] for row in csv.reader(table.splitlines())]
        return True

    eventually(reports)
    assert USER in run("usage", "--ledger", hub.hub.folder / "gpu-spawner.sqlite").stdout
    page = browse(admin, "GET", "/gpu/admin", params={"user": "<img src=user>"}).text
    assert_text(page, "user", "slice", "dra", *["server"] * (server.server != "plain"))

    (pod,) = (pod for pod in cluster.user_pods().values() if json.dumps(USER) in json.dumps(pod))
    token, idle = env(pod)["JUPYTERHUB_API_TOKEN"], {"use": "idle", "is_running": False}

    def is_stopped():
        answer = hub.api("POST", "/gpu/activity", token, json=idle)
        return answer.ok and answer.json()["stop_in"] == 0

    eventually(is_stopped)

    def notice():
        page = browse(browser, "GET", f"/spawn/{user.name}/{server.server}").text
        assert "gpu-stopped" in page
        assert_text(page, "label")
        return True

    eventually(notice)
