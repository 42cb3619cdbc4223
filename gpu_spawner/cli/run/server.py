"""A run's folder on its server, reached through Jupyter Server's own API for contents, files and terminals.

A terminal starts at once, where a kernel takes a second, and it has the environment that the user knows.
"""

import base64
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import requests
import websocket

from gpu_spawner.cli.run.failures import RunFailure
from gpu_spawner.cli.run.hub import PATIENCE_SECONDS, Away, Connection, Json, json_of, patiently
from gpu_spawner.cli.run.remote import supervisor
from gpu_spawner.cli.run.remote.supervisor import END, HEADER, LASTING, PULSE_SECONDS, READY

# As Base64, it stays below the 1 MiB that nginx allows by default.
_UPLOAD_BYTES = 750_000
_DOWNLOAD_BYTES = 4 * 2**20
_SHELL_SECONDS = 120
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07]*\x07)")


class RunFolder:
    patience: float = PATIENCE_SECONDS
    is_lasting = False
    """Whether it is on a volume that outlasts the server. That is known after `launch`."""

    def __init__(self, url: str, token: str, run_id: str, check: Callable[[], object]) -> None:
        """`check` is called when the server does not answer. It raises if the hub has stopped that."""
        self._url, self._connection, self._check = url, Connection(token), check
        self.frames_read: dict[str, int] = {}
        """By log, where `frames` goes on."""
        self.name = supervisor.FOLDER_PREFIX + run_id
        self._path = f'"$JUPYTER_SERVER_ROOT/{self.name}"'

    def send(self, job: Json, archive: IO[bytes]) -> None:
        self._patiently(lambda: self._put("", {"type": "directory"}))
        scripts = ["supervisor.py", *["execute_notebook.py"] * bool(job["notebook"])]
        files: dict[str, IO[bytes]] = {"job.json": BytesIO(json.dumps(job).encode()), "work.tar.gz": archive}
        files |= {name: BytesIO(Path(supervisor.__file__).with_name(name).read_bytes()) for name in scripts}
        for name, file in files.items():
            self._patiently(partial(self._upload, name, file))

    def _upload(self, name: str, file: IO[bytes]) -> None:
        """A second try begins again, because the server appends a chunk that it gets twice."""
        count = max(1, -(-file.seek(0, os.SEEK_END) // _UPLOAD_BYTES))
        file.seek(0)
        for number in range(1, count + 1):
            content = base64.b64encode(file.read(_UPLOAD_BYTES)).decode()
            chunk = {"chunk": number if number < count else -1} if count > 1 else {}
            self._put(f"/{name}", {"type": "file", "format": "base64", "content": content, **chunk})

    def _put(self, path: str, model: Json) -> None:
        self._ask("PUT", f"api/contents/{self.name}{path}", json=model)

    def launch(self, *arguments: str) -> None:
        line = f"env python3 -I {self._path}/supervisor.py {' '.join(arguments)}"
        if READY not in (said := self._patiently(lambda: self._type(line))):
            self._patiently(self._check)
            lines = [each.strip() for each in _ESCAPES.sub("", said).splitlines() if each.strip()]
            raise RunFailure(f"The run cannot begin. {lines[-1] if lines else ''}".strip())
        self.is_lasting = LASTING in said

    def remove(self) -> None:
        """Through the contents API, it would go to the trash, and stay on the volume."""
        self._patiently(lambda: self._type(f"rm -rf {self._path}"))

    def _type(self, command: str) -> str:
        """Runs it in a new terminal. Returns what it has said by its end, or by the time that it is ready."""
        name = json_of(self._ask("POST", "api/terminals", missing="terminals", json={})).get("name")
        url, said = f"ws{self._url.removeprefix('http')}terminals/websocket/{name}", ""
        try:
            connection = websocket.create_connection(
                url,
                timeout=min(_SHELL_SECONDS, self.patience),
                header={"Authorization": self._connection.authorization},
                redirect_limit=0,
                sslopt={
                    "ca_certs": os.environ.get("REQUESTS_CA_BUNDLE") or requests.utils.DEFAULT_CA_BUNDLE_PATH
                },
            )
            with closing(connection):
                connection.send(json.dumps(["stdin", f" exec {command}\r"]))
                while READY not in said and (message := json.loads(connection.recv()))[0] != "disconnect":
                    said = said[-2000:] + (message[1] if message[0] == "stdout" else "")
        except (websocket.WebSocketException, OSError, ValueError) as error:
            raise Away(f"The server's terminal does not answer ({str(error)[:100]}).") from None
        return said

    def frames(self, log: str, follow: bool = True) -> Iterator[tuple[int, bytes]]:
        """Yields a log's frames, up to its last. Without `follow`, it yields only those that are there."""
        offset, buffer, grew_at = self.frames_read.get(log, 0), b"", time.monotonic()
        while True:
            if data := self._read(log, offset):
                offset, buffer, grew_at, start = offset + len(data), buffer + data, time.monotonic(), 0
                while len(buffer) >= (body := start + HEADER.size):
                    kind, size = HEADER.unpack_from(buffer, start)
                    if len(buffer) < body + size:
                        break
                    yield kind, buffer[body : (start := body + size)]
                    if kind == END:
                        return
                    self.frames_read[log] = offset - len(buffer) + start
                buffer = buffer[start:]
            elif not follow:
                return
            elif time.monotonic() > grew_at + 9 * PULSE_SECONDS:
                raise RunFailure("The command has vanished. Its server may have run out of memory or disk.")
            if len(data) < _DOWNLOAD_BYTES:
                time.sleep(min(0.5, 0.01 + (time.monotonic() - grew_at) / 5 + min(0.1, offset / 2**12)))

    def download(self, name: str, file: IO[bytes]) -> None:
        while data := self._read(name, file.tell()):
            file.write(data)

    def _read(self, name: str, offset: int) -> bytes:
        """It asks for one byte that it has, because a range past the end is an error in the server's log."""
        first = max(0, offset - 1)
        headers = {"Range": f"bytes={first}-{offset + _DOWNLOAD_BYTES - 1}"}
        answer: requests.Response = self._patiently(
            lambda: self._ask("GET", f"files/{self.name}/{name}", missing="file", headers=headers)
        )
        return answer.content[offset - first if answer.status_code == 206 else offset :]

    def _patiently(self, attempt: Callable[[], Any]) -> Any:
        def checked() -> Any:
            try:
                return attempt()
            except Away:
                self._check()
                raise

        return patiently(checked, self.patience)

    def _ask(self, method: str, path: str, missing: str = "", **options: Any) -> requests.Response:
        options["timeout"] = min(60, self.patience)
        response = self._connection.ask(method, self._url + path, **options)
        if (code := response.status_code) < 300:
            return response
        message = json_of(response).get("message")
        said = f"The server answers {code}{f': {message}' if message else ''}."
        # The proxy passes a request to the hub, which redirects it, while it has no route to the server.
        if code < 400 or code > 500 or code in (424, 429):
            raise Away(said)
        # The server asks the hub about the token now and then, and the hub may just have been away.
        self._check()
        if (response := self._connection.ask(method, self._url + path, **options)).status_code < 300:
            return response
        if code == 404 and missing == "terminals":
            raise RunFailure("The server has no terminals, and a run needs one. Ask your admin.")
        if code == 404 and missing:
            raise RunFailure(f"The server has no {path.removeprefix('files/')} any more.", "missing")
        raise RunFailure(said)
