"""The hub ends servers whose time is up by itself, and keeps ends and promises across a restart."""

import time
from datetime import datetime

from gpu_spawner.sandbox.agent import NEVER_STARTS
from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually
from tests.support.hub import ADMIN_TOKEN
from tests.support.nodes import GPU, a100, t4
from tests.support.pods import env

CONFIG = f"""
c.JupyterHub.cleanup_servers = False
own = {{"extra_resource_limits": {{"{GPU}": "1"}}}}
c.KubeSpawner.profile_list = [
    {{"slug": "plain", "display_name": "Plain", "default": True}},
    {{"slug": "own", "display_name": "Own", "kubespawner_override": own}},
    {{"slug": "stuck", "display_name": "Stuck", "kubespawner_override": {{"image": {NEVER_STARTS!r}}}}},
]
c.GPUSpawner.gpu_config = {{
    "warn_before": "20m",
    "accounts": {{"vision": {{}}}},
    "limits": [
        {{"max_duration": "8h", "default_duration": "2h"}},
        {{"groups": "brief", "max_duration": "3s"}},
        {{"groups": "frugal", "gpu_hours_per_week": 0.001}},
        {{"groups": "barred", "max_gpus": 0}},
    ],
}}
gpu_spawner.configure(c)
"""
HOUR, T4 = 3600, {"gpu_model": "t4"}


def status(user):
    return user.change(method="GET").json()


def seconds_to(text):
    return datetime.fromisoformat(text).timestamp() - time.time()


def extend(user, duration=None, token=None):
    """With the server's own token, unless another is given."""
    token = token or env(user.pod)["JUPYTERHUB_API_TOKEN"]
    body = {"gpu_duration": duration} if duration else {}
    return user.hub.api("POST", "/gpu/extend", token, params=user.whose, json=body)


def test_ends_extensions_and_promises_outlast_the_hub(hub, cluster):
    cluster.add(t4(), a100(cards=1), node("cpu"))
    hub.catch_up()
    holder, other, waiter = hub.user().named("lab"), hub.user(), hub.user()
    assert "your limit is 8 hours at a time" in holder.refusal({**T4, "gpu_duration": "9h"})
    holder.ask({**T4, "gpu_duration": "15m"})
    holder.hear("Your server will be stopped 15 minutes after it is ready.")
    assert holder.outcome() is None
    answer = holder.report(use="busy").json()
    assert (answer["reason"], answer["max_duration"]) == ("time_limit", 8 * HOUR)
    assert 0 < answer["stop_in"] == answer["ends_in"] <= 15 * 60

    assert extend(holder, "9h").status_code == 400
    assert HOUR < seconds_to(extend(holder).json()["ends_at"]) <= 2 * HOUR
    ends_at = extend(holder, "1m", holder.token).json()["ends_at"]
    assert seconds_to(ends_at) > HOUR, "an extension never shortens"
    assert holder.report(use="busy").json()["stop_in"] is None

    waiter.start({**T4, "gpu_wait": "background"})
    assert status(waiter)["estimated_start"] == ends_at
    event = (second := hub.user()).wait(2, **T4)
    assert seconds_to(event["gpu_estimated_start"]) > 3 * HOUR
    assert "Your turn comes by about <time" in event["html_message"]
    assert "The wait ends after 30 minutes. To wait longer," in event["message"]
    second.stop()
    refused = extend(holder, "3h")
    assert (refused.status_code, refused.json()["reason"]) == (409, "taken")
    other.start({"gpu_model": "a100", "gpu_duration": "1h"})
    others_end = extend(other, "8h").json()["ends_at"]

    eventually(lambda: hub.stored_line() == [waiter.name])
    hub.restart()
    eventually(lambda: status(waiter)["estimated_start"] == ends_at)
    assert [status(holder)["ends_at"], status(other)["ends_at"]] == [ends_at, others_end]
    later = extend(holder, "20h", ADMIN_TOKEN).json()["ends_at"]
    eventually(lambda: status(waiter)["estimated_start"] == later != ends_at)


def test_a_server_that_never_reports_is_stopped_when_its_time_or_its_weeks_hours_are_up(hub, cluster):
    cluster.add(t4(cards=3))
    hub.catch_up()
    chooser, by_profile, frugal = (
        hub.user(groups=["brief"]),
        hub.user(groups=["brief"]),
        hub.user(groups=["frugal"]),
    )
    for user, options in ((chooser, T4), (by_profile, {"profile": "own"}), (frugal, T4)):
        assert user.ask(options) is None
    (waiter := hub.user()).ask({**T4, "gpu_count": 3, "gpu_wait": True})
    assert waiter.outcome() is None
    assert cluster.user_pods().keys() == {waiter.name}
    for user in (chooser, by_profile):
        eventually(lambda user=user: "because its time with its GPU was up" in user.log_in().form())
    eventually(lambda: "your GPU-hours for that week were used up" in frugal.log_in().form())
    assert "You have used all of your" in frugal.refusal(T4)


def test_a_user_who_has_left_the_account_or_may_have_no_gpu_cannot_extend(hub, cluster):
    cluster.add(t4(cards=2))
    hub.catch_up()
    left, barred = hub.user(groups=["vision"]), hub.user()
    for user in (left, barred):
        user.start({**T4, "gpu_duration": "1h"})
    assert extend(left, "2h").ok
    hub.api("DELETE", "/groups/vision/users", json={"users": [left.name]}).raise_for_status()
    hub.api("POST", "/groups/barred", json={"users": [barred.name]}).raise_for_status()
    for user, cause in ((left, "no longer in the group vision"), (barred, "no longer allow a GPU")):
        refusal = extend(user, "3h").json()
        assert refusal["reason"] == "limit"
        assert cause in refusal["message"]
        assert seconds_to(status(user)["ends_at"]) <= 2 * HOUR
        assert seconds_to(extend(user, "3h", ADMIN_TOKEN).json()["ends_at"]) > 2 * HOUR


def test_a_start_that_outlasts_the_weeks_hours_says_so(hub, cluster):
    cluster.add(t4())
    hub.catch_up()
    refusal = hub.user(groups=["frugal"]).refusal({**T4, "profile": "stuck"})
    assert "by the time that your GPU-hours for this week ran out." in refusal
