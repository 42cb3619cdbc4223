"""Waiting for a GPU and giving one back, in the server. tests/panel/test_change.py has the pages."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta

import nbformat
import pytest
from tornado.httpclient import HTTPClientError

import gpu_spawner
from gpu_spawner.lab import change, reporting
from tests.lab.hub import OWNER, TOKEN, scripted_hub
from tests.lab.identity import Visitors
from tests.support.nvml import GIB, NO_SUCH_PID

GUEST = {"Cookie": "visitor=guest"}
REST_SECONDS = 0.6


@pytest.fixture
def hub():
    with scripted_hub() as hub:
        yield hub


@pytest.fixture
def jp_server_config(jp_server_config, hub, monkeypatch):
    for name, value in {**hub.environment, "GPU_SPAWNER_COUNT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    jp_server_config["ServerApp"]["identity_provider_class"] = Visitors
    jp_server_config["GPUMonitor"] |= {"line_interval": 0.05, "release_after": REST_SECONDS}
    return jp_server_config


@pytest.fixture
def listen(server, jp_ws_fetch):
    sockets = []

    async def listen(route="change/stream", **options):
        sockets.append(await jp_ws_fetch(f"gpu-spawner/api/{route}", **options))
        return sockets[-1]

    yield listen
    for socket in sockets:
        socket.close()


async def hear(socket, wanted=lambda message: True):
    async with asyncio.timeout(60):
        while not wanted(message := json.loads(await socket.read_message())):
            pass
    return message


async def soon(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def call(server, method, route, **options):
    body = {"body": ""} if method == "POST" else {}
    try:
        return (await server.fetch("gpu-spawner/api", route, method=method, **body | options)).code
    except HTTPClientError as error:
        return error.code, json.loads(error.response.body)["message"]


async def start_notebook(server, path):
    await server.fetch("api/contents", path, method="PUT", body=json.dumps({"type": "notebook"}))
    body = json.dumps({"path": path, "type": "notebook", "kernel": {"name": "python3"}})
    session = json.loads((await server.fetch("api/sessions", method="POST", body=body)).body)
    client = server.app.kernel_manager.get_kernel(session["kernel"]["id"]).client()
    client.start_channels()
    await client.wait_for_ready(60)
    return client


async def test_pages_hear_of_the_place_and_the_hold_and_that_is_no_activity(server, hub, listen):
    hub.tell("waiting", place=2)
    before = server.app.web_app.last_activity()
    pages = [await listen(), await listen()]
    assert await hear(pages[0]) == {
        "user": OWNER,
        "server": "a&b",
        "state": "waiting",
        "place": 2,
        "what": "1 H100 GPU",
        "message": None,
        "has_gpu": True,
        "held_seconds": None,
        "start_seconds": None,
        "release": {"is_on": False, "problem": None},
    }
    hub.is_failing = True
    for _ in range(3):
        assert (await hear(pages[0]))["place"] == 2
    hub.is_failing = False
    hub.tell("held")
    for page in pages:
        assert 240 < (await hear(page, lambda message: message["state"] == "held"))["held_seconds"] <= 300
    assert (await server.get("change"))["state"] == "held"
    assert await call(server, "DELETE", "change") == 204
    await hear(pages[1], lambda message: message["state"] == "none")
    assert server.app.web_app.last_activity() == before


async def test_with_no_wait_the_hub_is_asked_only_when_a_page_comes_or_asks(server, hub, listen, monkeypatch):
    monkeypatch.setattr(change, "_REPEAT_SECONDS", 0.02)
    page = await listen()
    for _ in range(10):
        assert (await hear(page))["state"] == "none"
    assert hub.calls == ["GET change"]
    hub.tell("waiting", place=1)
    assert (await server.get("change"))["place"] == 1
    hub.tell("held")
    await hear(page, lambda message: message["state"] == "held")


async def test_a_message_is_cleared_without_ending_a_newer_wait(server, hub):
    hub.tell("none", message="Your hold has lapsed.")
    assert await call(server, "DELETE", "change/message") == 204
    assert hub.change["message"] is None
    hub.tell("waiting", place=1, message="No node has one.")
    assert await call(server, "DELETE", "change/message") == 204
    assert hub.change["state"] == "waiting"


async def test_a_guest_hears_nothing_and_can_do_nothing(server, hub, listen):
    hub.tell("waiting", place=1)
    assert await hear(await listen(headers=dict(GUEST))) is None
    for asked in (
        "GET change",
        "DELETE change",
        "DELETE change/message",
        "POST extend",
        "POST release",
        "DELETE release",
    ):
        status, message = await call(server, *asked.split(), headers=dict(GUEST))
        assert (status, message) == (403, "Only the owner of a server on a hub can do this.")
    assert hub.calls == []


async def test_nothing_is_offered_or_promised_that_the_hub_cannot_do(server, hub, listen):
    hub.has_gpu = False
    assert await call(server, "POST", "release") == (409, "This server has no GPU to give back.")
    hub.has_routes = False
    assert await hear(await listen()) is None
    assert "cannot take a GPU back" in (await call(server, "POST", "release"))[1]
    hub.is_failing = True
    assert (await call(server, "POST", "release"))[0] == 502


async def test_a_start_time_is_rounded_up_to_the_minute_and_dropped_once_past(server, hub):
    minute = datetime.now(UTC).replace(second=0, microsecond=0)
    for start, promised in ((601, 660), (600, 600)):
        hub.tell("waiting", place=1, start=minute + timedelta(seconds=start))
        before = time.time()
        seconds = (await server.get("change"))["start_seconds"]
        assert before - 0.1 <= minute.timestamp() + promised - seconds <= time.time() + 0.1
    hub.tell("waiting", place=1, start=minute)
    assert (await server.get("change"))["start_seconds"] is None


async def test_every_page_hears_of_an_extension_at_once_and_a_refusal_keeps_its_words(server, hub, listen):
    hub.end(300)
    hub.interval = 3600
    pages = [await listen("warning"), await listen("warning", headers=dict(GUEST))]
    await call(server, "POST", "keep")
    message = await hear(pages[0], lambda message: message["end"])
    assert message["stop"]["reason"] == message["end"]["reason"] == "time_limit"

    answer = await server.fetch("gpu-spawner/api/extend", method="POST", body='{"gpu_duration": "3h"}')
    assert json.loads(answer.body)["seconds"] == pytest.approx(3 * 3600, abs=60)
    for page in pages:
        message = await hear(page, lambda message: message["end"] and not message["stop"])
        assert message["end"] == {
            "reason": "time_limit",
            "seconds": pytest.approx(3 * 3600, abs=60),
            "max_duration": 4 * 3600,
        }

    hub.refusal = "100% of them are booked. Up to 45 minutes would work."
    assert await call(server, "POST", "extend") == (409, hub.refusal)
    assert (await call(server, "POST", "extend", body="{"))[0] == 400
    assert (await call(server, "POST", "extend", body=" " * 2000))[0] == 413
    assert hub.extensions == [{"gpu_duration": "3h"}, {}]
    hub.is_failing = True
    told = "The hub did not answer: HTTP 503: Service Unavailable"
    for route in ("extend", "keep", "release"):
        assert await call(server, "POST", route) == (502, told)


async def test_only_an_idle_warning_is_an_event_and_lapses_while_the_hub_is_down(
    server, hub, listen, monkeypatch
):
    monkeypatch.setattr(reporting, "_FORGOTTEN_AFTER_REPORTS", 0)
    events = []

    async def note(logger, schema_id, data):
        events.append(data["stop_in"])

    async def after_an_outage():
        hub.is_failing = False
        await call(server, "POST", "keep")
        hub.is_failing = True
        await call(server, "POST", "keep")
        return await hear(await listen("warning"))

    server.app.event_logger.add_listener(schema_id=reporting.EVENT, listener=note)
    hub.end(300)
    message = await after_an_outage()
    assert (message["stop"]["reason"], message["end"]["reason"], events) == ("time_limit", "time_limit", [])
    hub.end(7200)
    hub.warn(300, "idle")
    message = await after_an_outage()
    assert (message["stop"], message["end"]["reason"]) == (None, "time_limit")
    assert (events[0], events[-1]) == (pytest.approx(300, abs=60), None)


async def test_a_notebook_that_ends_with_release_runs_to_its_end_and_keeps_its_output(
    server, hub, nvml, jp_root_dir, jp_http_port, jp_base_url, monkeypatch
):
    nvml.add()
    server.app.identity_provider.token = TOKEN
    monkeypatch.setenv("JUPYTERHUB_SERVICE_URL", f"http://:{jp_http_port}{jp_base_url}")
    (jp_root_dir / "work").mkdir()
    (jp_root_dir / "work/train-output.ipynb").write_text("from last week")

    async def fetch(*parts, **options):
        return await plain_fetch(*parts, headers={"Authorization": f"token {TOKEN}"}, **options)

    plain_fetch, server.fetch = server.fetch, fetch
    kernel = await start_notebook(server, "work/train.ipynb")
    kernel.execute("print('loss 0.25')")
    kernel.execute("import gpu_spawner, os, time; gpu_spawner.release()")
    kernel.execute("while not os.path.exists('go'): time.sleep(0.05)\n6 * 7")
    await server.until(lambda answer: answer["release"]["is_on"], "change")
    since = time.monotonic()
    await server.until(lambda _: time.monotonic() > since + 2 * REST_SECONDS)
    assert "POST release" not in hub.calls

    (jp_root_dir / "work/go").touch()
    await soon(lambda: "POST release" in hub.calls)
    kept = nbformat.read(jp_root_dir / "work/train-output-2.ipynb", 4)
    nbformat.validate(kept)
    first, second, third = (cell.outputs[0] for cell in kept.cells)
    assert (first.text, third.data["text/plain"]) == ("loss 0.25\n", "42")
    assert "once nothing has run for 0.6 seconds" in second.text
    assert (jp_root_dir / "work/train-output.ipynb").read_text() == "from last week"
    kernel.stop_channels()


async def test_a_busy_gpu_is_work_and_pages_are_warned_before_the_stop(server, hub, nvml, listen):
    (gpu := nvml.add(utilization=80)).run(NO_SUCH_PID, GIB)
    await server.get()
    warning = await listen("warning")
    assert await call(server, "POST", "release") == 202
    since = time.monotonic()
    await server.until(lambda _: time.monotonic() > since + 2 * REST_SECONDS)
    assert "POST release" not in hub.calls

    hub.is_failing, gpu.utilization = True, 0
    stop = (await hear(warning, lambda message: message["stop"] and message["stop"]["seconds"] == 0))["stop"]
    assert stop == {"reason": "finished", "seconds": 0, "has_begun": False}
    hub.is_failing = False
    await hear(warning, lambda message: message["stop"] and message["stop"]["has_begun"])
    assert await call(server, "DELETE", "release") == (409, "The server is already being stopped.")
    assert hub.calls.count("POST release") == 1


async def test_it_can_be_called_off_and_a_refusal_is_told(server, hub, nvml, listen):
    nvml.add()
    (extension,) = server.app.extension_manager.extension_apps["gpu_spawner.lab"]
    extension.finishing.rest_seconds = 3600
    page = await listen()
    assert await call(server, "POST", "release") == 202
    await hear(page, lambda message: message["release"]["is_on"])
    assert await call(server, "DELETE", "release") == 204
    await hear(page, lambda message: not message["release"]["is_on"])

    extension.finishing.rest_seconds, hub.refusal = 0.1, "Not <now>."
    assert await call(server, "POST", "release") == 202
    told = await hear(page, lambda message: message["release"]["problem"])
    assert told["release"] == {"is_on": False, "problem": "Not <now>."}
    assert (await hear(await listen("warning")))["stop"] is None
    assert hub.calls.count("POST release") == 1


async def test_the_server_runs_on_if_output_cannot_be_kept(server, hub, nvml, monkeypatch):
    def as_if_full(model, path):
        raise OSError("No space left on device")

    nvml.add()
    kernel = await start_notebook(server, "train.ipynb")
    await kernel.execute("print('loss 0.25')", reply=True)
    monkeypatch.setattr(server.app.contents_manager, "save", as_if_full)
    assert await call(server, "POST", "release") == 202
    told = await server.until(lambda answer: not answer["release"]["is_on"], "change")
    assert told["release"]["problem"].endswith("could not be written to a file: No space left on device")
    assert "POST release" not in hub.calls
    kernel.stop_channels()


async def test_release_does_not_go_past_an_extension_that_refuses(
    server, hub, jp_http_port, jp_base_url, monkeypatch
):
    monkeypatch.setenv("JUPYTERHUB_SERVICE_URL", f"http://127.0.0.1:{jp_http_port}{jp_base_url}")
    with pytest.raises(RuntimeError, match="The server answered 403"):
        await asyncio.to_thread(gpu_spawner.release)
    assert hub.calls == []
