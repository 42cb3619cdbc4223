"""A hub whose answers to a user's server are scripted. tests/hub has the same server under a real one."""

import json
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from gpu_spawner.config.fields import parse_duration

TOKEN = "the-servers-own"
OWNER = "some one"


class Hub(ThreadingHTTPServer):
    interval = 0.3

    def reset(self):
        self.stop_at, self.reason, self.is_failing = None, None, False
        self.has_routes, self.has_gpu, self.refusal = True, True, None
        self.end_at, self.end_reason, self.max_duration = None, None, None
        self.calls, self.pages, self.extensions = [], [], []
        self.tell("none")

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def environment(self):
        names = {"API_URL": f"{self.url}/hub/api", "API_TOKEN": TOKEN, "USER": OWNER, "SERVER_NAME": "a&b"}
        return {f"JUPYTERHUB_{name}": value for name, value in names.items()}

    def warn(self, seconds=3000, reason=None):
        self.reason, self.stop_at = reason, time.monotonic() + seconds

    def end(self, seconds, reason="time_limit", max_duration=4 * 3600):
        """Sets the server's end time. The last ten minutes have a warning."""
        self.end_reason, self.max_duration, self.end_at = reason, max_duration, time.monotonic() + seconds
        self.reason, self.stop_at = reason, self.end_at if seconds <= 600 else None

    def tell(self, state, place=None, message=None, what="1 H100 GPU", start=None):
        until = (datetime.now(UTC) + timedelta(minutes=5)).isoformat() if state == "held" else None
        what = None if state == "none" else what
        self.change = {"state": state, "place": place, "held_until": until, "what": what, "message": message}
        self.change["estimated_start"] = start and start.isoformat()

    def answer(self, call, body):
        if self.is_failing:
            return 503, None
        if call == "POST activity":
            if body["keep"] and not self.reason:
                self.stop_at = None
            stop_in, ends_in = (at and max(0, at - time.monotonic()) for at in (self.stop_at, self.end_at))
            answer = {"interval": self.interval, "stop_in": stop_in, "reason": self.reason}
            if self.end_at:  # An older hub has none of these keys.
                answer |= {
                    "ends_in": ends_in,
                    "end_reason": self.end_reason,
                    "max_duration": self.max_duration,
                }
            return 200, answer
        self.calls.append(call)
        if not self.has_routes:
            return 404, None
        if call == "DELETE change":
            self.tell("none")
            return 204, None
        if call == "POST release":
            return (409, {"message": self.refusal}) if self.refusal else (202, None)
        if call == "POST extend":
            return self._extend(body)
        return 200, {**self.change, "has_gpu": self.has_gpu}

    def _extend(self, body):
        self.extensions.append(body)
        if self.refusal:
            return 409, {"message": self.refusal}
        asked = parse_duration(body.get("gpu_duration", "2h"))
        self.end(seconds := max(asked, self.end_at - time.monotonic()))
        return 200, {"ends_at": (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        _, is_api, route = self.path.partition("/hub/api/gpu/")
        if self.path.startswith("/hub/gpu/change?"):
            self.server.pages.append(dict(parse_qsl(urlsplit(self.path).query)))
            status, answer = 204, None  # with which a browser stays where it is
        elif not is_api:
            status, answer = 404, None
        elif self.headers["Authorization"] != f"token {TOKEN}":
            status, answer = 403, {"message": "Forbidden"}
        else:
            status, answer = self.server.answer(f"{self.command} {route}", body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode() if answer else b"")

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def scripted_hub():
    with Hub(("127.0.0.1", 0), _Handler) as hub:
        hub.reset()
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        yield hub
        hub.shutdown()
